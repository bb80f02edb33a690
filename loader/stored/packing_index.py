"""The packing of a large source, kept in the cache so that one process makes it for all.

`pieces` holds a start and a length for each piece. `rows` holds, for each row, the number of its first piece and a
checksum of its pieces, and ends with the count of pieces and a checksum of the counts. A row is checked each time that
it is read, so opening reads 16 bytes however large the index is.
"""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_file, locked
from corpus_cli.core.scratch import clear_leftovers
from corpus_cli.core.token_files import INDEX
from loader.options import cache_errors
from loader.permutation import key_of
from loader.stored.maps import map_file
from loader.stored.packing import packed_groups
from loader.stored.token_array import counting
from loader.stored.view import View

VERSION = 2


class _Damaged(Exception):
    pass


def _mix(values: np.ndarray) -> np.ndarray:
    """A bijection of int64 that spreads each bit."""
    mixed = values.view(np.uint64) * np.uint64(0xBF58476D1CE4E5B9)
    return ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)).view(np.int64)


class CachedIndex:
    def __init__(self, view: View, capacity: int, cache: Path) -> None:
        self._view, self._capacity, self._cache = view, capacity, cache
        self._key = key_of(VERSION, view.identity, capacity) >> 1
        self._folder = cache / "packing" / f"{self._key:016x}"
        with cache_errors(cache):
            try:
                self._open()  # With no lock, so that a read-only cache serves the indexes that it has.
            except _Damaged:
                self._rebuild(np.arange(0))
        self.count = len(self._rows) - 1

    def pieces_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with suppress(_Damaged):
            return self._read(rows)
        warnings.warn(f"the packing index in {self._folder} is damaged, and is made again", stacklevel=1)
        with cache_errors(self._cache):
            return self._rebuild(rows)

    def _checksums(self, rows: np.ndarray, counts: np.ndarray, pieces: np.ndarray) -> np.ndarray:
        hashes = _mix(_mix(pieces[:, 0] ^ self._key) + pieces[:, 1] + (counting(counts) << 32))
        return np.add.reduceat(hashes, counts.cumsum() - counts) + _mix(rows)

    def _ending(self, rows: int, pieces: int) -> list[int]:
        return [pieces, key_of(self._key, rows, pieces) >> 1]

    def _open(self) -> None:
        try:
            rows, pieces = (
                np.frombuffer(map_file(self._folder / name), INDEX).reshape(-1, 2) for name in ("rows", "pieces")
            )
        except (FileNotFoundError, ValueError):
            raise _Damaged from None
        if rows[-1:].tolist() != [self._ending(len(rows) - 1, len(pieces))]:
            raise _Damaged
        self._rows, self._pieces = rows, pieces

    def _read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts, checksums = self._rows.take(rows, axis=0).T
        stops = self._rows[rows + 1, 0]
        counts = stops - firsts
        if not ((firsts >= 0) & (firsts < stops) & (stops <= len(self._pieces)) & (counts <= self._capacity)).all():
            raise _Damaged
        pieces = self._pieces.take(firsts.repeat(counts) + counting(counts), axis=0)
        if (self._checksums(rows, counts, pieces) != checksums).any():
            raise _Damaged
        return counts, pieces

    def _rebuild(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write the index unless another process just has, and read these rows from it."""
        with locked(self._folder / "lock"):
            with suppress(_Damaged):
                self._open()
                return self._read(rows)
            self._write()
            with suppress(_Damaged):
                self._open()
                return self._read(rows)
        raise CorpusError(f"{self._folder} does not read back as it was written", "check that disk")

    def _write(self) -> None:
        clear_leftovers(self._folder)
        rows = total = 0
        with atomic_file(self._folder / "rows") as row_file, atomic_file(self._folder / "pieces") as piece_file:
            for counts, pieces in packed_groups(self._view, self._capacity):
                checksums = self._checksums(rows + np.arange(len(counts)), counts, pieces)
                row_file.write(np.column_stack([total + counts.cumsum() - counts, checksums]).astype(INDEX).data)
                piece_file.write(pieces.astype(INDEX).data)
                rows, total = rows + len(counts), total + len(pieces)
            row_file.write(np.array(self._ending(rows, total), INDEX).data)
