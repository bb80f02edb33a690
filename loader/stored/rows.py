"""Rows of T + 1 ids: windows of the array, or documents packed whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from loader.stored.maps import MEMORY, place_of
from loader.stored.token_array import Span, TokenArray, counting


def count_windows(tokens: int, context_length: int, stride: int) -> int:
    return max(0, 1 + (tokens - (context_length + 1)) // stride)


@dataclass
class Rows:
    """Rows that are located but not yet copied. Each is made of parts of MEMORY, which lie in the buffers `held`."""

    parts: np.ndarray  # A start and a stop for each, row after row.
    counts: np.ndarray  # Of each row's parts.
    filled: np.ndarray  # Ids in each row that are not padding.
    held: list[Any]
    spans: list[list[Span]] | None = None

    @staticmethod
    def of(data: bytes, filled: np.ndarray, spans: list[list[Span]] | None) -> "Rows":
        """The rows that lie end to end in `data`."""
        borders = place_of(data) + np.arange(len(filled) + 1) * (len(data) // len(filled))
        return Rows(np.column_stack([borders[:-1], borders[1:]]), np.ones_like(filled), filled, [data], spans)

    @staticmethod
    def merge(groups: list[tuple[np.ndarray, "Rows"]]) -> "Rows":
        """Interleave groups of rows, given the place of each row."""
        if len(groups) == 1:
            return groups[0][1]
        order = np.concatenate([places for places, _ in groups]).argsort(kind="stable")
        part_order = np.concatenate([places.repeat(rows.counts) for places, rows in groups]).argsort(kind="stable")
        spans = [row for _, rows in groups for row in rows.spans or []]
        return Rows(
            np.concatenate([rows.parts for _, rows in groups]).take(part_order, axis=0),
            np.concatenate([rows.counts for _, rows in groups])[order],
            np.concatenate([rows.filled for _, rows in groups])[order],
            [rows.held for _, rows in groups],
            list(map(spans.__getitem__, order.tolist())) if spans else None,
        )

    def gather(self, size: int) -> Iterator[tuple[int, Any]]:
        """Copy `size` rows at a time. It yields how many they are, and a buffer that holds them end to end."""
        starts, stops = self.parts.T.copy()
        width = int((stops - starts)[: self.counts[0]].sum())
        # One item for each byte that a row could start at. NumPy refuses the shape for rows that are much longer.
        every_row = np.ndarray(len(MEMORY) - width, f"V{width}", MEMORY, strides=(1,)) if width < 2**15 else None
        firsts = np.arange(0, len(self.counts), size)
        counts = np.minimum(size, len(self.counts) - firsts).tolist()
        borders = [0, *np.add.reduceat(self.counts, firsts).cumsum().tolist()]
        for count, start, stop in zip(counts, borders, borders[1:]):
            if stop - start == count and every_row is not None:
                yield count, every_row[starts[start:stop]]
            else:
                parts = zip(starts[start:stop].tolist(), stops[start:stop].tolist())
                yield count, b"".join([MEMORY[begin:end] for begin, end in parts])

    def copied(self) -> "Rows":
        """The same rows, in memory of their own."""
        [(_, data)] = self.gather(len(self.counts))
        return Rows.of(bytes(data), self.filled, self.spans)


class RowTable(Protocol):
    """The rows of one array, in their unshuffled order."""

    count: int

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows: ...


def _rows(array: TokenArray, owners: np.ndarray, starts: np.ndarray, lengths: np.ndarray, with_spans: bool) -> Rows:
    """Rows from ranges of the array, given the row that each range belongs to."""
    pieces = array.cut(starts, starts + lengths)
    owners, lengths = owners[pieces.owners], pieces.stops - pieces.starts
    places, maps = array.locate(pieces)
    counts = np.bincount(owners)
    parts = np.column_stack([places, places + array.dtype.itemsize * lengths])
    rows = Rows(parts, counts, np.add.reduceat(lengths, counts.cumsum() - counts), [maps])
    if with_spans:
        rows.spans = [[] for _ in counts]
        for row, *piece in zip(owners.tolist(), *(column.tolist() for column in pieces[1:])):
            rows.spans[row] += array.spans(maps, *piece)
    return rows


class ConcatRows:
    """`concat`: the array cut every `stride` ids."""

    def __init__(self, array: TokenArray, context_length: int, stride: int) -> None:
        self._array, self._width, self._stride = array, context_length + 1, stride
        self.count = count_windows(array.tokens, context_length, stride)

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows:
        owners = np.arange(len(indices))
        return _rows(self._array, owners, indices * self._stride, np.full_like(owners, self._width), with_spans)


def padding(array: TokenArray, width: int) -> bytes:
    return np.full(width, array.vocabulary.eos_id, array.dtype).tobytes()


class PackedRows:
    """`best_fit`: row r holds `pieces[firsts[r]:firsts[r + 1]]`, each a start and a length in the array."""

    def __init__(self, array: TokenArray, context_length: int, firsts: np.ndarray, pieces: np.ndarray) -> None:
        self._array, self._width, self._firsts, self._pieces = array, context_length + 1, firsts, pieces
        self._padding = padding(array, self._width)
        self.count = len(firsts) - 1

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows:
        firsts = self._firsts[indices]
        counts = self._firsts[indices + 1] - firsts
        starts, lengths = self._pieces.take(firsts.repeat(counts) + counting(counts), axis=0).T
        rows = _rows(self._array, np.arange(len(indices)).repeat(counts), starts, lengths, with_spans)
        short = rows.filled < self._width
        pad_starts = place_of(self._padding) + self._array.dtype.itemsize * rows.filled[short]
        pads = np.column_stack([pad_starts, np.full_like(pad_starts, place_of(self._padding) + len(self._padding))])
        parts = np.insert(rows.parts, rows.counts.cumsum()[short], pads, axis=0)
        return replace(rows, parts=parts, counts=rows.counts + short, held=[rows.held, self._padding])
