"""The rows of a source in their unshuffled order: even cuts of its ids, or documents packed whole."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from loader.stored.rows import Rows, padding, repeated
from loader.stored.view import View


def count_windows(tokens: int, context_length: int, stride: int) -> int:
    return max(0, 1 + (tokens - (context_length + 1)) // stride)


class Holders(NamedTuple):
    """The rows that hold some of a document. A row has `context_length` + 1 ids, of which the last is only a label."""

    rows: np.ndarray
    firsts: np.ndarray  # The place in each of the document's first id there.
    counts: np.ndarray  # Of the document's ids in each.


class RowTable(Protocol):
    view: View
    count: int

    def read(self, indices: np.ndarray, with_stretches: bool) -> Rows: ...

    def rows_of(self, start: int, stop: int) -> Holders:
        """Where a document is, given its place in the token array. One that is not selected is in no row."""
        ...


class ConcatRows:
    """`concat`: the ids cut every `stride`, from the id at `first` on."""

    def __init__(self, view: View, context_length: int, stride: int, first: int = 0) -> None:
        self.view, self._width, self._stride = view, context_length + 1, min(stride, view.tokens)
        self._first, self.count = first, count_windows(view.tokens - first, context_length, stride)

    def read(self, indices: np.ndarray, with_stretches: bool) -> Rows:
        return self.view.read(self._first + indices * self._stride, self._width, with_stretches)

    def rows_of(self, start: int, stop: int) -> Holders:
        start, stop = (self.view.count_before(np.array([start, stop])) - self._first).tolist()
        end = min(self.count, -(-stop // self._stride)) if start < stop else 0
        rows = np.arange(max(0, (start - self._width) // self._stride + 1), end)
        firsts, ends = ((place - rows * self._stride).clip(0, self._width) for place in (start, stop))
        return Holders(rows, firsts, ends - firsts)


class PackingIndex(Protocol):
    count: int

    def pieces_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many pieces each row has, and those pieces: each a start and a length in the token array."""
        ...


class PackedRows:
    """`best_fit`: the pieces that an index names, and then padding."""

    def __init__(self, view: View, context_length: int, index: PackingIndex) -> None:
        self.view, self._width, self._index = view, context_length + 1, index
        self._padding = padding(view.array, self._width)
        self.count = index.count

    def read(self, indices: np.ndarray, with_stretches: bool) -> Rows:
        counts, pieces = self._index.pieces_of(indices)
        starts, lengths = pieces.T
        rows = self.view.read_ranges(np.arange(len(indices)).repeat(counts), starts, starts + lengths, with_stretches)
        short = rows.filled < self._width
        ends = rows.counts.cumsum()[short]
        return replace(
            rows,
            buffers=np.insert(rows.buffers, ends, repeated(self._padding, len(ends))),
            starts=np.insert(rows.starts, ends, self.view.array.dtype.itemsize * rows.filled[short]),
            stops=np.insert(rows.stops, ends, len(self._padding)),
            counts=rows.counts + short,
        )

    def rows_of(self, start: int, stop: int) -> Holders:
        """Groups of documents are packed in order, each on its own. So a bisection of the rows ends in the document's
        group or at its edge, and ever more rows around that place are read until all its pieces are found."""
        if not np.diff(self.view.count_before(np.array([start, stop]))).item():
            return Holders(*np.zeros((3, 0), np.int64))
        near = bisect_left(range(self.count), start, key=lambda row: self._index.pieces_of(np.array([row]))[1][0, 0])
        reach, wanted = 1 << 10, -(-(stop - start) // (self._width - 1))
        while True:
            rows = np.arange(max(0, near - reach), min(self.count, near + reach))
            counts, pieces = self._index.pieces_of(rows)
            starts, lengths = pieces.T
            if len(own := np.flatnonzero((start <= starts) & (starts < stop))) == wanted or len(rows) == self.count:
                before = lengths.cumsum() - lengths
                before -= before[counts.cumsum() - counts].repeat(counts)
                return Holders(rows.repeat(counts)[own], before[own], lengths[own])
            reach *= 4
