"""The lines that `dedup --passages` cut. Only their places are stored, and each pass over a shard leaves them out.

The table is MAGIC and then rows of `CUT` in source order. Places count bytes of the text as the filter left it.
"""

import os
from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from corpus_cli.core.files import digest_ranges
from corpus_cli.core.manifest.dedup import Cuts
from corpus_cli.core.tables import changed

MAGIC = b"corpus cuts 1\n"
# A line's `length` leaves out its line feed. A holder's shard is its place in the list.
CUT = np.dtype(
    [(name, "<u4") for name in ("record", "start", "length", "holder_shard", "holder_record", "holder_start", "state")]
)
# A row's state is APPLIED, or has these bits: its document was removed for losing too much, or was restored.
APPLIED, REMOVED, RESTORED = 0, 1, 2
ROWS_AT_A_TIME = 1 << 16


def find_record(path: Path, row: np.dtype, rows: range, record: int, offset: int = 0) -> int:
    """The first of these rows that is for this record or a later one. A row begins with its record, as uint32."""
    with path.open("rb", 0) as file:

        def record_at(index: int) -> int:
            return int.from_bytes(os.pread(file.fileno(), 4, offset + index * row.itemsize), "little")

        return rows.start + bisect_left(rows, record, key=record_at)


def check_cuts(root: Path, cuts: Cuts | None) -> None:
    if cuts:
        path, place = root / cuts.path, cuts.place
        if not path.exists():
            raise changed(path, "dedup")
        with path.open("rb") as file:
            if digest_ranges(file, (place.start, place.length)).hexdigest() != place.sha256:
                raise changed(path, "dedup")


def cuts_between(root: Path, cuts: Cuts | None, first: int, last: int) -> np.ndarray:
    """A shard's rows from one record to another, applied or not. The caller has called `check_cuts`."""
    if not cuts:
        return np.empty(0, CUT)
    path, offset, rows = root / cuts.path, cuts.place.start, range(cuts.place.length // CUT.itemsize)
    start, stop = (find_record(path, CUT, rows, record, offset) for record in (first, last + 1))
    return np.fromfile(path, CUT, stop - start, offset=offset + start * CUT.itemsize)


def all_cuts(root: Path, cuts: Cuts | None) -> Iterator[np.ndarray]:
    """All of a shard's rows, in pieces. They are hashed before the first is given."""
    check_cuts(root, cuts)
    if cuts:
        with (root / cuts.path).open("rb") as file:
            file.seek(cuts.place.start)
            for left in range(cuts.place.length // CUT.itemsize, 0, -ROWS_AT_A_TIME):
                yield np.fromfile(file, CUT, min(left, ROWS_AT_A_TIME))


def applied(rows: np.ndarray) -> np.ndarray:
    return rows[rows["state"] == APPLIED]


def bytes_cut(root: Path, cuts: Cuts | None, records: np.ndarray) -> np.ndarray:
    """How much shorter the cuts make each document. `records` are all those of a stretch of the shard."""
    rows = applied(cuts_between(root, cuts, int(records[0]), int(records[-1])))
    return np.bincount(records.searchsorted(rows["record"]), rows["length"] + 1, len(records)).astype(np.int64)


def spans_by_record(rows: np.ndarray) -> dict[int, list[tuple[int, int, int]]]:
    """The applied cuts of each document: its record, and each line's start and length."""
    spans = applied(rows)[["record", "start", "length"]].tolist()
    return {record: list(its) for record, its in groupby(spans, itemgetter(0))}


def without_lines(text: bytes | memoryview, spans: list[tuple[int, int, int]]) -> bytes:
    """The other lines, joined by line feeds."""
    pieces, position = [], 0
    for _, start, length in spans:
        pieces.append(text[position:start])
        position = start + length + 1
    rest = b"".join([*pieces, text[position:]])
    return rest[:-1] if position > len(text) else rest  # The last line has no line feed of its own.
