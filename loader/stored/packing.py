"""Best-fit packing: documents stay whole where they fit, longer ones are split, and no token is dropped."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator

import numpy as np

from corpus_cli.core.token_files import INDEX
from loader.stored.token_array import ShardFile, TokenArray, counting

GROUP = 1 << 17  # Documents that are packed together. It is part of the order.


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each length, by best fit decreasing. It places all pieces of one length at once."""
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


def _offsets(shard: ShardFile) -> np.ndarray:
    """They are checked against their hash, as an index made from damaged ones would outlive the shard's repair."""
    data, layout, size = shard.map(), shard.file.layout, INDEX.itemsize * shard.file.document_count
    offsets = data[layout.offsets : layout.offsets + size + INDEX.itemsize]
    digest = hashlib.sha256(offsets)
    digest.update(data[layout.records : layout.records + size])
    if digest.hexdigest() != shard.file.index_sha256:
        raise shard.fault("is damaged: its document offsets do not match their hash")
    return np.frombuffer(offsets, INDEX)


def _groups(array: TokenArray) -> Iterator[np.ndarray]:
    """The borders of GROUP documents at a time, across shards."""
    held, room = [np.zeros(1, np.int64)], GROUP
    for start, shard in zip(array.starts, array.shards):
        ends = _offsets(shard)[1:]
        while len(ends):
            held.append(start + ends[:room])
            ends, room = ends[room:], room - len(held[-1])
            if not room:
                yield np.concatenate(held)
                held, room = [held[-1][-1:]], GROUP
    if room < GROUP:
        yield np.concatenate(held)


def packed_groups(array: TokenArray, capacity: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each group: how many pieces each row has, and the start and length of each piece."""
    for borders in _groups(array):
        # A document gives whole rows, each with the next id as its last label, and then a rest that is packed.
        whole = (np.diff(borders) - 1) // capacity
        rest_starts = borders[:-1] + whole * capacity
        rest_lengths = borders[1:] - rest_starts
        rows = best_fit(rest_lengths, capacity)
        order = rows.argsort(kind="stable")
        starts = np.concatenate([borders[:-1].repeat(whole) + counting(whole) * capacity, rest_starts[order]])
        lengths = np.concatenate([np.full(whole.sum(), capacity + 1), rest_lengths[order]])
        yield np.concatenate([np.ones(whole.sum(), np.int64), np.bincount(rows)]), np.column_stack([starts, lengths])


class MemoryIndex:
    """The packing of an array that is small enough for each process to pack on its own."""

    def __init__(self, array: TokenArray, capacity: int) -> None:
        groups = [(np.zeros(0, np.int64), np.zeros((0, 2), np.int64)), *packed_groups(array, capacity)]
        self._counts, self._pieces = map(np.concatenate, zip(*groups))
        self._firsts, self.count = self._counts.cumsum() - self._counts, len(self._counts)

    def pieces_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = self._counts[rows]
        return counts, self._pieces.take(self._firsts[rows].repeat(counts) + counting(counts), axis=0)
