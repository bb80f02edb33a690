"""Rows of T + 1 ids: even cuts of a token array, or documents packed whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from loader.stored.token_array import Span, TokenArray


def count_windows(tokens: int, context_length: int, stride: int) -> int:
    return max(0, 1 + (tokens - (context_length + 1)) // stride)


def _repeated(data: bytes, count: int) -> np.ndarray:
    buffers = np.empty(count, object)
    buffers.fill(memoryview(data))
    return buffers


@dataclass
class Rows:
    """Rows that are located but not yet copied. A row is one or more parts, and a part is `buffer[start:stop]`."""

    buffers: np.ndarray  # For each part, row after row. A map lives as long as it is named here.
    starts: np.ndarray
    stops: np.ndarray
    counts: np.ndarray  # Of each row's parts.
    filled: np.ndarray  # Ids in each row that are not padding.
    spans: list[list[Span]] | None = None

    @staticmethod
    def of(data: bytes, filled: np.ndarray, spans: list[list[Span]] | None) -> "Rows":
        """The rows that lie end to end in `data`."""
        borders = np.arange(len(filled) + 1) * (len(data) // len(filled))
        return Rows(_repeated(data, len(filled)), borders[:-1], borders[1:], np.ones_like(filled), filled, spans)

    @staticmethod
    def merge(groups: list[tuple[np.ndarray, "Rows"]]) -> "Rows":
        """Interleave groups of rows, given the place of each row."""
        if len(groups) == 1:
            return groups[0][1]
        order = np.concatenate([places for places, _ in groups]).argsort(kind="stable")
        part_order = np.concatenate([places.repeat(rows.counts) for places, rows in groups]).argsort(kind="stable")
        spans = [row for _, rows in groups for row in rows.spans or []]
        return Rows(
            np.concatenate([rows.buffers for _, rows in groups])[part_order],
            np.concatenate([rows.starts for _, rows in groups])[part_order],
            np.concatenate([rows.stops for _, rows in groups])[part_order],
            np.concatenate([rows.counts for _, rows in groups])[order],
            np.concatenate([rows.filled for _, rows in groups])[order],
            list(map(spans.__getitem__, order.tolist())) if spans else None,
        )

    def gather(self, size: int) -> Iterator[tuple[int, bytes]]:
        """Copy `size` rows at a time. It yields how many they are, and their bytes end to end."""
        parts = zip(self.buffers.tolist(), self.starts.tolist(), self.stops.tolist())
        firsts = np.arange(0, len(self.counts), size)
        row_counts = np.minimum(size, len(self.counts) - firsts).tolist()
        for rows, count in zip(row_counts, np.add.reduceat(self.counts, firsts).tolist()):
            yield rows, b"".join([buffer[start:stop] for buffer, start, stop in islice(parts, count)])

    def copied(self) -> "Rows":
        """The same rows, in memory of their own."""
        [(_, data)] = self.gather(len(self.counts))
        return Rows.of(data, self.filled, self.spans)


class RowTable(Protocol):
    """The rows of one token array, in their unshuffled order."""

    count: int

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows: ...


def _rows(array: TokenArray, owners: np.ndarray, starts: np.ndarray, lengths: np.ndarray, with_spans: bool) -> Rows:
    """Rows from ranges of the array, given the row that each range belongs to."""
    pieces = array.cut(starts, starts + lengths)
    owners, lengths = owners[pieces.owners], pieces.stops - pieces.starts
    buffers, places = array.locate(pieces)
    counts = np.bincount(owners)
    filled = np.add.reduceat(lengths, counts.cumsum() - counts)
    rows = Rows(buffers, places, places + array.dtype.itemsize * lengths, counts, filled)
    if with_spans:
        rows.spans = [[] for _ in counts]
        for row, *piece in zip(owners.tolist(), *(column.tolist() for column in pieces[1:])):
            rows.spans[row] += array.spans(*piece)
    return rows


class ConcatRows:
    """`concat`: the array cut every `stride` ids."""

    def __init__(self, array: TokenArray, context_length: int, stride: int) -> None:
        self._array, self._width, self._stride = array, context_length + 1, min(stride, array.tokens)
        self.count = count_windows(array.tokens, context_length, stride)

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows:
        owners = np.arange(len(indices))
        return _rows(self._array, owners, indices * self._stride, np.full_like(owners, self._width), with_spans)


def padding(array: TokenArray, width: int) -> bytes:
    return np.full(width, array.vocabulary.eos_id, array.dtype).tobytes()


class PackingIndex(Protocol):
    count: int

    def pieces_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many pieces each row has, and those pieces: each a start and a length in the token array."""
        ...


class PackedRows:
    """`best_fit`: the pieces that an index names, and then padding."""

    def __init__(self, array: TokenArray, context_length: int, index: PackingIndex) -> None:
        self._array, self._width, self._index = array, context_length + 1, index
        self._padding = padding(array, self._width)
        self.count = index.count

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows:
        counts, pieces = self._index.pieces_of(indices)
        rows = _rows(self._array, np.arange(len(indices)).repeat(counts), pieces[:, 0], pieces[:, 1], with_spans)
        short = rows.filled < self._width
        ends = rows.counts.cumsum()[short]
        return Rows(
            np.insert(rows.buffers, ends, _repeated(self._padding, len(ends))),
            np.insert(rows.starts, ends, self._array.dtype.itemsize * rows.filled[short]),
            np.insert(rows.stops, ends, len(self._padding)),
            rows.counts + short,
            rows.filled,
            rows.spans,
        )
