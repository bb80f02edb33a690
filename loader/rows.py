"""Rows of T + 1 ids: windows of the stream, or documents packed whole."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from loader.stream import Pieces, Span, Stream, counting


def count_windows(tokens: int, context_length: int, stride: int) -> int:
    return max(0, 1 + (tokens - (context_length + 1)) // stride)


@dataclass
class Rows:
    """Rows that are not yet copied: one join of `parts` gathers them."""

    parts: list[Any]
    counts: np.ndarray  # Of each row's parts.
    filled: np.ndarray  # Ids in each row that are not padding.
    spans: list[list[Span]] | None = None

    @staticmethod
    def merge(groups: list[tuple[np.ndarray, "Rows"]]) -> "Rows":
        """Interleave groups of rows, given the place of each row."""
        if len(groups) == 1:
            return groups[0][1]
        order = np.concatenate([places for places, _ in groups]).argsort()
        part_order = np.concatenate([places.repeat(rows.counts) for places, rows in groups]).argsort(kind="stable")
        parts = [part for _, rows in groups for part in rows.parts]
        spans = [row for _, rows in groups for row in rows.spans or []]
        return Rows(
            list(map(parts.__getitem__, part_order.tolist())),
            np.concatenate([rows.counts for _, rows in groups])[order],
            np.concatenate([rows.filled for _, rows in groups])[order],
            list(map(spans.__getitem__, order.tolist())) if spans else None,
        )


class RowTable(Protocol):
    """The rows of one stream, in their unshuffled order."""

    count: int

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows: ...


def _spans(stream: Stream, pieces: Pieces, rows: np.ndarray, count: int) -> list[list[Span]]:
    spans: list[list[Span]] = [[] for _ in range(count)]
    for row, *piece in zip(rows.tolist(), *(column.tolist() for column in pieces[1:])):
        spans[row] += stream.spans(*piece)
    return spans


class Windows:
    """`concat`: the stream cut every `stride` ids."""

    def __init__(self, stream: Stream, context_length: int, stride: int) -> None:
        self._stream, self._width, self._stride = stream, context_length + 1, stride
        self.count = count_windows(stream.tokens, context_length, stride)

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows:
        starts, count = indices * self._stride, len(indices)
        pieces = self._stream.cut(starts, starts + self._width)
        spans = _spans(self._stream, pieces, pieces.owners, count) if with_spans else None
        return Rows(self._stream.views(pieces), np.bincount(pieces.owners), np.full(count, self._width), spans)


def padding(stream: Stream, width: int) -> memoryview:
    return memoryview(np.full(width, stream.vocabulary.eos_id, stream.dtype).tobytes())


class Packed:
    """`best_fit`: row r holds `pieces[firsts[r]:firsts[r + 1]]`, each a start and a length in the stream."""

    def __init__(self, stream: Stream, context_length: int, firsts: np.ndarray, pieces: np.ndarray) -> None:
        self._stream, self._width, self._firsts, self._pieces = stream, context_length + 1, firsts, pieces
        self._padding = padding(stream, self._width)
        self.count = len(firsts) - 1

    def read(self, indices: np.ndarray, with_spans: bool) -> Rows:
        stream, firsts = self._stream, self._firsts[indices]
        counts = self._firsts[indices + 1] - firsts
        starts, lengths = self._pieces[firsts.repeat(counts) + counting(counts)].T
        pieces, ends = stream.cut(starts, starts + lengths), counts.cumsum()
        filled = np.add.reduceat(lengths, ends - counts)
        short = np.flatnonzero(filled < self._width)
        owners = np.arange(len(indices)).repeat(counts)
        parts = stream.views(pieces)
        parts += [self._padding[start:] for start in (filled[short] * stream.dtype.itemsize).tolist()]
        order = np.concatenate([owners, short]).argsort(kind="stable")
        spans = _spans(stream, pieces, owners, len(indices)) if with_spans else None
        return Rows(list(map(parts.__getitem__, order.tolist())), counts + (filled < self._width), filled, spans)
