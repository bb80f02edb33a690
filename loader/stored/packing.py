"""Best-fit packing: documents stay whole where they fit, longer ones are split, and no token is dropped."""

import io
from bisect import bisect_left, insort
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from corpus_cli.core.files import SCRATCH_PATTERN, atomic_file, fingerprint, locked, recall, write_json
from corpus_cli.core.token_files import INDEX
from loader.stored.maps import map_file
from loader.stored.rows import PackedRows
from loader.stored.token_array import TokenArray, counting

VERSION = 1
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


def _groups(array: TokenArray) -> Iterator[np.ndarray]:
    """The borders of GROUP documents at a time, across shards."""
    held, room = [np.zeros(1, np.int64)], GROUP
    for start, shard in zip(array.starts, array.shards):
        done = 0
        while count := min(room, shard.file.document_count - done):
            place = shard.file.layout.offsets + INDEX.itemsize * (done + 1)
            held.append(start + np.fromfile(shard.folder / shard.file.path, INDEX, count, offset=place))
            done, room = done + count, room - count
            if not room:
                yield np.concatenate(held)
                held, room = [held[-1][-1:]], GROUP
    if room < GROUP:
        yield np.concatenate(held)


def _write_index(array: TokenArray, capacity: int, firsts: BinaryIO, pieces: BinaryIO) -> None:
    total = 0
    firsts.write(bytes(INDEX.itemsize))
    for borders in _groups(array):
        # A document gives whole rows, each with the next id as its last label, and then a rest that is packed.
        whole = (np.diff(borders) - 1) // capacity
        rest_starts = borders[:-1] + whole * capacity
        rest_lengths = borders[1:] - rest_starts
        rows = best_fit(rest_lengths, capacity)
        order = rows.argsort(kind="stable")
        starts = np.concatenate([borders[:-1].repeat(whole) + counting(whole) * capacity, rest_starts[order]])
        lengths = np.concatenate([np.full(whole.sum(), capacity + 1), rest_lengths[order]])
        counts = np.concatenate([np.ones(whole.sum(), np.int64), np.bincount(rows)])
        pieces.write(np.column_stack([starts, lengths]).astype(INDEX).data)
        firsts.write((total + counts.cumsum()).astype(INDEX).data)
        total += len(starts)


def _table(array: TokenArray, capacity: int, firsts: memoryview, pieces: memoryview) -> PackedRows:
    return PackedRows(array, capacity, np.frombuffer(firsts, INDEX), np.frombuffer(pieces, INDEX).reshape(-1, 2))


def pack(array: TokenArray, capacity: int) -> PackedRows:
    firsts, pieces = io.BytesIO(), io.BytesIO()
    _write_index(array, capacity, firsts, pieces)
    return _table(array, capacity, firsts.getbuffer(), pieces.getbuffer())


def pack_once(array: TokenArray, capacity: int, cache_dir: Path) -> PackedRows:
    """Packing reads every offset, so for more than one group a single process does it and keeps the index on disk."""
    if array.documents <= GROUP:
        return pack(array, capacity)
    folder = cache_dir / "packing" / fingerprint(VERSION, array.identity, capacity)[:32]
    paths, receipt = (folder / "firsts", folder / "pieces"), folder / "receipt.json"

    def stamps() -> list[tuple[int, int] | None]:
        return [(path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None for path in paths]

    with locked(folder / "lock"):
        if recall(receipt, list[tuple[int, int]]) != stamps():
            for leftover in folder.glob(SCRATCH_PATTERN):
                leftover.unlink()
            with atomic_file(paths[0]) as firsts, atomic_file(paths[1]) as pieces:
                _write_index(array, capacity, firsts, pieces)
            write_json(receipt, stamps())
        return _table(array, capacity, *map(map_file, paths))
