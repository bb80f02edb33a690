"""The files of folders and archives that give no record, and the table that lists them."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from corpus_cli.core.errors import some
from corpus_cli.core.files import atomic_file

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
    """Each row with its subset."""
    if (root / TABLE).exists():
        with (root / TABLE).open(encoding="utf-8", errors="replace", newline="") as file:
            for row in csv.reader(file):
                if len(row) == 5 and row[4].isdecimal():
                    yield row[0], LeftOut(row[1], row[2], row[3], int(row[4]))


def write_table(root: Path, rows: Iterable[tuple[str, LeftOut]]) -> None:
    with atomic_file(root / TABLE) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text)
        writer.writerow(["subset", *LeftOut._fields])
        writer.writerows((subset, *row) for subset, row in rows)
        text.detach()
