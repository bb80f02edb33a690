"""Rows of T + 1 ids, located in their files and then copied a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from loader.stored.stretches import DocumentStretch, DocumentStretches, Stretches
from loader.stored.token_array import TokenArray


def padding(array: TokenArray, width: int) -> bytes:
    return np.full(width, array.vocabulary.eos_id, array.dtype).tobytes()


def repeated(data: bytes, count: int) -> np.ndarray:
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
    stretches: DocumentStretches | None = None  # Only if they were asked for.
    untrained: Stretches | None = None  # The ids whose labels are ignored: excluded, or under a conversation's mask.

    @staticmethod
    def of(data: bytes, filled: np.ndarray) -> "Rows":
        """The rows that lie end to end in `data`."""
        borders = np.arange(len(filled) + 1) * (len(data) // len(filled))
        return Rows(repeated(data, len(filled)), borders[:-1], borders[1:], np.ones_like(filled), filled)

    @staticmethod
    def merge(groups: list[tuple[np.ndarray, "Rows"]]) -> "Rows":
        """Interleave groups of rows, given the place of each row."""
        if len(groups) == 1:
            return groups[0][1]
        order = np.concatenate([places for places, _ in groups]).argsort(kind="stable")
        part_order = np.concatenate([places.repeat(rows.counts) for places, rows in groups]).argsort(kind="stable")
        return Rows(
            np.concatenate([rows.buffers for _, rows in groups])[part_order],
            np.concatenate([rows.starts for _, rows in groups])[part_order],
            np.concatenate([rows.stops for _, rows in groups])[part_order],
            np.concatenate([rows.counts for _, rows in groups])[order],
            np.concatenate([rows.filled for _, rows in groups])[order],
            DocumentStretches.join([rows.stretches.moved(places) for places, rows in groups if rows.stretches]),
            Stretches.join([rows.untrained.moved(places) for places, rows in groups if rows.untrained]),
        )

    def gather(self, size: int) -> Iterator[tuple[int, bytes]]:
        """Copy `size` rows at a time. It yields how many they are, and their bytes end to end."""
        parts = zip(self.buffers.tolist(), self.starts.tolist(), self.stops.tolist())
        firsts = np.arange(0, len(self.counts), size)
        row_counts = np.minimum(size, len(self.counts) - firsts).tolist()
        for rows, count in zip(row_counts, np.add.reduceat(self.counts, firsts).tolist()):
            yield rows, b"".join([buffer[start:stop] for buffer, start, stop in islice(parts, count)])

    def stretches_by_row(self) -> list[list[DocumentStretch]]:
        return self.stretches.by_row(len(self.counts)) if self.stretches else [[] for _ in self.counts]

    def copied(self) -> "Rows":
        """The same rows, in memory of their own."""
        [(_, data)] = self.gather(len(self.counts))
        stretches = self.stretches.named() if self.stretches else None
        return replace(Rows.of(data, self.filled), stretches=stretches, untrained=self.untrained)
