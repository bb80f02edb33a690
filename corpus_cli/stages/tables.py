"""Files that a manifest or a receipt hashes, and the table of skipped records."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from corpus_cli.core.files import atomic_file, sha256_of
from corpus_cli.core.manifest import DownloadManifest, RawShard, Stored
from corpus_cli.core.tasks import Executor, Progress, advance, ticker
from corpus_cli.core.workspace import Workspace


class StoredWriter:
    """A file that is hashed as it is written."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path, self._digest = file, path, hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._digest.update(data)

    @property
    def size(self) -> int:
        return self._file.tell()

    @property
    def stored(self) -> Stored:
        return Stored(self._path, self._digest.hexdigest())


@contextmanager
def stored_file(workspace: Workspace, path: Path) -> Iterator[StoredWriter]:
    with atomic_file(path) as file:
        yield StoredWriter(file, workspace.relative(path))


def intact(workspace: Workspace, *files: Stored) -> bool:
    return all(sha256_of(workspace.root / file.path) == file.sha256 for file in files)


def _check_shard(workspace: Workspace, shard: RawShard) -> None:
    workspace.checked_shard(shard)
    advance(shard.raw_bytes)


def check_shards(workspace: Workspace, download: DownloadManifest, executor: Executor, progress: Progress) -> None:
    tick = ticker(progress, "check", sum(shard.raw_bytes for shard in download.shards))
    executor.map(partial(_check_shard, workspace), download.shards, tick)


def skip_writer(file: StoredWriter) -> Callable[[int, str], None]:
    """Lists one shard's skipped records, as the last two columns of the table."""
    return lambda record, reason: file.write(b'%d,"%b"\n' % (record, reason.replace('"', '""').encode()))


@contextmanager
def write_skipped(workspace: Workspace, download: DownloadManifest, lists: list[Stored]) -> Iterator[Stored]:
    """Join the shards' lists into the table, which takes its name once the block ends well."""
    with stored_file(workspace, workspace.manifests / "skipped.csv") as table:
        table.write(b"shard,record,reason\n")
        for shard, stored in zip(download.shards, lists):
            with (workspace.root / stored.path).open("rb") as rows:
                for row in rows:
                    table.write(b"%b,%b" % (shard.name.encode(), row))
        yield table.stored
