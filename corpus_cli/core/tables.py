"""Files that are hashed as they are written, and the CSV tables that list records in source order."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK, atomic_file, digest_ranges, read_range
from corpus_cli.core.manifest import Slice, Stored, Table


class StoredWriter:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path, self._digest = file, path, hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._digest.update(data)

    def append(self, path: Path) -> None:
        with path.open("rb") as file:
            shutil.copyfileobj(file, self, CHUNK)

    def write_slice(self, chunks: Iterable[bytes]) -> Slice:
        """Write one shard's rows, and say where they lie."""
        start, digest = self._file.tell(), hashlib.sha256()
        for chunk in chunks:
            self.write(chunk)
            digest.update(chunk)
        return Slice(start, self._file.tell() - start, digest.hexdigest())

    @property
    def stored(self) -> Stored:
        return Stored(self._path, self._digest.hexdigest())


@contextmanager
def stored_file(root: Path, path: Path) -> Iterator[StoredWriter]:
    with atomic_file(path) as file:
        yield StoredWriter(file, str(path.relative_to(root)))


def intact(root: Path, *files: Stored) -> bool:
    return all(file.is_intact(root) for file in files)


def changed(path: Path, stage: str, what: str = "") -> CorpusError:
    state = "has changed: its sha256 is not the manifest's" if path.exists() else "is missing"
    return CorpusError(f"{what} ({path}) {state}" if what else f"{path} {state}", f"run `corpus {stage}` to mend it")


def lacks_text(root: Path) -> CorpusError:
    return CorpusError(
        f"{root} holds tokens alone, and this needs the text",
        "run it in the workspace that they were made in, or fetch the text again with `corpus download`",
    )


def rows_of(root: Path, table: Table) -> Iterator[bytes]:
    """One shard's tombstones, each a line with no end. They are hashed before the first is given."""
    path, place = root / table.path, table.place
    if not path.exists():
        raise changed(path, table.stage)
    with path.open("rb") as file:
        if digest_ranges(file, (place.start, place.length)).hexdigest() != place.sha256:
            raise changed(path, table.stage)
        rest = b""
        for chunk in read_range(file, place.start, place.length):
            *rows, rest = (rest + chunk).split(b"\n")
            yield from rows


def record_of(row: bytes) -> int:
    """The record that a tombstone is for. The names of shards hold no comma."""
    return int(row.partition(b",")[0].rpartition(b":")[2])


def skip_writer(file: StoredWriter) -> Callable[[int, str], None]:
    """Lists one shard's skipped records, as the last two columns of the table."""
    return lambda record, reason: file.write(b'%d,"%b"\n' % (record, reason.replace('"', '""').encode()))


@contextmanager
def write_skipped(root: Path, lists: Iterable[tuple[str, Stored]]) -> Iterator[Stored]:
    """Join the lists of these shards into the table, which takes its name once the block ends well."""
    with stored_file(root, root / "manifests" / "skipped.csv") as table:
        table.write(b"shard,record,reason\n")
        for name, stored in lists:
            with (root / stored.path).open("rb") as rows:
                for row in rows:
                    table.write(b"%b,%b" % (name.encode(), row))
        yield table.stored
