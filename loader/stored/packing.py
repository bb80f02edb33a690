"""Best-fit packing: documents stay whole where they fit, longer ones are split, and no token is dropped."""

from bisect import bisect_left, insort
from collections.abc import Iterator

import numpy as np

from loader.stored.token_array import counting
from loader.stored.view import View

GROUP = 1 << 17  # Documents that are packed together. It is part of the order.


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each length, by best fit decreasing.

    1. Take the lengths from the longest to the shortest.
    2. Put each into the open row with the least room that still holds it.
    3. If no row does, open a new one.

    All pieces of one length are placed at once, into runs of rows that have equal room. So the loop's cost grows with
    the number of distinct lengths, which is at most `capacity`, and hardly with the number of documents.
    """
    order = np.argsort(-lengths, kind="stable")
    distinct, counts = np.unique(lengths, return_counts=True)
    spaces: list[int] = []  # The distinct amounts of room that open rows have, sorted.
    open_rows: dict[int, list[tuple[int, int]]] = {}  # For each amount, runs of rows: the first, and how many.
    placed: list[tuple[int, int, int]] = []  # The first row, pieces to a row, and pieces.
    rows = 0
    for length, count in zip(distinct[::-1].tolist(), counts[::-1].tolist()):
        while count:
            if (at := bisect_left(spaces, length)) < len(spaces):
                space = spaces[at]
                first, run = open_rows[space].pop()
                if not open_rows[space]:
                    del open_rows[spaces.pop(at)]
            else:
                space, first, run = capacity, rows, -(-count // (capacity // length))
                rows += run
            each = space // length
            taken = min(count, run * each)
            placed.append((first, each, taken))
            count -= taken
            full, rest = divmod(taken, each)
            used = full + bool(rest)
            for room, start, many in (
                (space - each * length, first, full),
                (space - rest * length, first + full, used - full),
                (space, first + used, run - used),
            ):
                if room and many:
                    if room not in open_rows:
                        insort(spaces, room)
                    open_rows.setdefault(room, []).append((start, many))
    firsts, eaches, takens = np.array(placed, np.int64).reshape(-1, 3).T
    assigned = np.empty(len(lengths), np.int64)
    assigned[order] = firsts.repeat(takens) + counting(takens) // eaches.repeat(takens)
    return assigned


def _groups(view: View) -> Iterator[np.ndarray]:
    """The starts and the lengths of GROUP documents at a time, across shards."""
    held, room = [], GROUP
    for documents in map(np.array, view.documents_by_shard()):
        while documents.size:
            held.append(documents[:, :room])
            documents, room = documents[:, room:], room - held[-1].shape[1]
            if not room:
                yield np.hstack(held)
                held, room = [], GROUP
    if held:
        yield np.hstack(held)


def packed_groups(view: View, capacity: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each group: how many pieces each row has, and the start and length of each piece."""
    for firsts, sizes in _groups(view):
        # A document gives whole rows, each with the next id as its last label, and then a rest that is packed.
        whole = (sizes - 1) // capacity
        rest_starts, rest_lengths = firsts + whole * capacity, sizes - whole * capacity
        rows = best_fit(rest_lengths, capacity)
        order = rows.argsort(kind="stable")
        starts = np.concatenate([firsts.repeat(whole) + counting(whole) * capacity, rest_starts[order]])
        lengths = np.concatenate([np.full(whole.sum(), capacity + 1), rest_lengths[order]])
        yield np.concatenate([np.ones(whole.sum(), np.int64), np.bincount(rows)]), np.column_stack([starts, lengths])


class MemoryIndex:
    """The packing of a source that is small enough for each process to pack on its own."""

    def __init__(self, view: View, capacity: int) -> None:
        groups = [(np.zeros(0, np.int64), np.zeros((0, 2), np.int64)), *packed_groups(view, capacity)]
        self._counts, self._pieces = map(np.concatenate, zip(*groups))
        self._firsts, self.count = self._counts.cumsum() - self._counts, len(self._counts)

    def pieces_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = self._counts[rows]
        return counts, self._pieces.take(self._firsts[rows].repeat(counts) + counting(counts), axis=0)
