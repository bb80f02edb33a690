"""The files of folders and archives that give no record, and the table that lists them."""

import csv
import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import atomic_file
from corpus_cli.core.manifest import RawShard
from corpus_cli.core.settings import DEFAULT_SUBSET

TABLE = "manifests/left-out.csv"


class LeftOut(NamedTuple):
    source: str  # The folder, glob or archive.
    path: str  # One that ends in a slash is a folder that was not entered.
    reason: str
    files: int = 1  # More where `path` is a glob.


def printable(path: str) -> str:
    """A name may hold bytes that are not UTF-8."""
    return path if path.isascii() else path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def note(source: str, rows: list[LeftOut]) -> str:
    reasons: Counter[str] = Counter()
    for row in rows:
        reasons[row.reason] += row.files
    names = some(sorted(row.path if row.path.isprintable() else repr(row.path) for row in rows))
    why = "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common())
    return f"Left out of {source}: {names} ({why})."


def read_table(root: Path) -> Iterator[tuple[str, LeftOut]]:
    """Each row with its subset. `damaged_subsets` tells whether any is lost."""
    if (root / TABLE).exists():
        with (root / TABLE).open(encoding="utf-8", errors="replace", newline="") as file, suppress(csv.Error):
            for row in csv.reader(file):
                if len(row) == 5 and row[4].isdecimal():
                    yield row[0], LeftOut(row[1], row[2], row[3], int(row[4]))


def _as_csv(rows: Iterable[tuple[str, LeftOut]]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["subset", *LeftOut._fields])
    writer.writerows((subset, *row) for subset, row in rows)
    return text.getvalue().encode()


def write_table(root: Path, rows: Iterable[tuple[str, LeftOut]]) -> None:
    with atomic_file(root / TABLE) as file:
        file.write(_as_csv(rows))


def rows_sha256(subset: str, rows: list[LeftOut]) -> str:
    """Each subset has its own hash, since each is listed on its own."""
    return hashlib.sha256(_as_csv((subset, row) for row in rows)).hexdigest() if rows else ""


def damaged_subsets(root: Path, shards: Iterable[RawShard], is_strict: bool = False) -> list[str]:
    """Those whose rows are not the ones that were written. If strict, a stray byte anywhere counts against all."""
    hashes = {shard.subset: shard.left_out_sha256 for shard in shards if shard.left_out_sha256}
    rows = list(read_table(root)) if hashes else []
    damaged = [name for name in hashes if rows_sha256(name, [row for its, row in rows if its == name]) != hashes[name]]
    if is_strict and rows and not damaged and (root / TABLE).read_bytes() != _as_csv(rows):
        return list(hashes)
    return damaged


def damage(root: Path, subsets: list[str]) -> CorpusError:
    state = "has changed" if (root / TABLE).exists() else "is missing"
    whose = f" of {some(subsets)}, each with its --subset" * (subsets != [DEFAULT_SUBSET])
    return CorpusError(f"{root / TABLE} {state}", f"build the recipe, or give `corpus download` the sources{whose}")
