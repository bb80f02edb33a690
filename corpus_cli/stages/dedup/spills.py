"""Dedup's scratch files, which are whole or absent, and checked as they are read.

A spill is its data, then a CRC-32 of each block of it, then the data's length. So any range can be read and checked
by itself. What a kernel reads in small records is sealed instead: a record's last word is a checksum of the others.
"""

import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import DTypeLike

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_path
from corpus_cli.stages.dedup.text_kernels import MULTIPLIER
from corpus_cli.stages.kernels import U64, helper, kernel

BLOCK = 1 << 16
VERSION = 1


def damaged(path: Path) -> CorpusError:
    return CorpusError(
        f"{path} is damaged: it does not hold what dedup wrote there. "
        "Nothing is lost: run the same command again, and if this comes back, check the disk"
    )


def _seed(name: str, block: int) -> int:
    """With this start, a sound block in the wrong place or the wrong file fails its check."""
    return crc32(os.fsencode(f"{VERSION} {name} {block}"))


class SpillWriter:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, self._size, self._checksums = file, name, 0, array("I")

    def write(self, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        self._file.write(data)
        while data:
            block, used = divmod(self._size, BLOCK)
            if not used:
                self._checksums.append(_seed(self._name, block))
            part, data = data[: BLOCK - used], data[BLOCK - used :]
            self._checksums[block] = crc32(part, self._checksums[block])
            self._size += len(part)

    def finish(self) -> None:
        self._file.write(self._checksums.tobytes() + (~self._size).to_bytes(8, "little", signed=True))


@contextmanager
def write_spill(path: Path) -> Iterator[SpillWriter]:
    # Not durable: no spill outlives its command, and waiting for the disk would cost more than the matching.
    with atomic_path(path, durable=False) as scratch, scratch.open("wb") as file:
        yield (writer := SpillWriter(file, path.name))
        writer.finish()


def read_spill(path: Path, dtype: DTypeLike, start: int = 0, count: int | None = None) -> np.ndarray:
    """`count` values from the one at `start`, or all that follow it."""
    if not path.exists():
        raise damaged(path)
    with path.open("rb") as file:
        stored, width = file.seek(0, os.SEEK_END), np.dtype(dtype).itemsize
        # The length is stored inverted, so that a file of zeros does not pass for an empty one.
        size = ~int.from_bytes(os.pread(file.fileno(), 8, max(stored - 8, 0)), "little", signed=True)
        begin, end = start * width, size if count is None else (start + count) * width
        if stored != size + 4 * -(-size // BLOCK) + 8 or not 0 <= begin <= end <= size:
            raise damaged(path)
        blocks = range(begin // BLOCK, -(-end // BLOCK))
        data = np.empty(min(blocks.stop * BLOCK, size) - blocks.start * BLOCK, np.uint8)
        file.seek(blocks.start * BLOCK)
        file.readinto(data.data)
        found = array("I", (crc32(data[i * BLOCK :][:BLOCK], _seed(path.name, n)) for i, n in enumerate(blocks)))
        if found.tobytes() != os.pread(file.fileno(), 4 * len(blocks), size + 4 * blocks.start):
            raise damaged(path)
    return data[begin % BLOCK :][: end - begin].view(dtype)


def write_groups(path: Path, sizes: np.ndarray, values: np.ndarray) -> None:
    """Groups of uint64 behind a table of where each starts."""
    with write_spill(path) as spill:
        spill.write(np.append(0, sizes.cumsum()) + sizes.size + 1)
        spill.write(values)


def read_groups(path: Path, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Groups `first` to `stop` of a file, and their sizes."""
    starts = read_spill(path, np.int64, first, stop - first + 1)
    return read_spill(path, np.uint64, int(starts[0]), int(starts[-1] - starts[0])), np.diff(starts)


@helper
def checksum(record: Any, seed: int) -> U64:
    """Of all but the last word. Each has its own odd weight, so a change to one word changes even the lower half."""
    total = (np.uint64(seed) + np.uint64(1)) * MULTIPLIER
    for i in range(len(record) - 1):
        word = np.uint64(record[i])
        total += (word ^ word >> np.uint64(29)) * (np.uint64(2 * i + 1) * MULTIPLIER)
    return total


@kernel
def seal(record: U64) -> None:
    record[-1] = checksum(record, len(record))
