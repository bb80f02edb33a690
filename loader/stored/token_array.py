"""Token files as one array of ids.

A file is mapped on first use and stays mapped. Once the process has spent its budget of maps, further files are read
with `pread`. Nothing is evicted: rows come in random order, so no set of maps would serve them better than another.
"""

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.manifest import TokenFile, Vocabulary
from corpus_cli.core.token_files import INDEX
from loader.stored import maps


class ShardFile:
    """One token file. A slice of it reads those bytes, as a slice of its map would, and leaves nothing open."""

    __slots__ = ("file", "name", "path", "source")

    def __init__(self, folder: Path, file: TokenFile, name: str, source: str) -> None:
        self.path, self.file, self.name, self.source = f"{folder}/{file.path}", file, name, source

    def fault(self, problem: str) -> CorpusError:
        return CorpusError(f"{self.path} {problem}", "run `corpus tokenize` to mend it")

    def _unreadable(self, error: OSError) -> CorpusError:
        if isinstance(error, FileNotFoundError):
            return self.fault("is missing")
        return CorpusError(f"{self.path} cannot be read ({error.strerror})", "check its disk, and this user's limits")

    def _check(self, size: int) -> None:
        if size != self.file.layout.file_bytes:
            raise self.fault(f"has {size:,} bytes, not {self.file.layout.file_bytes:,}")

    def check_size(self) -> None:
        try:
            self._check(os.stat(self.path).st_size)
        except OSError as error:
            raise self._unreadable(error) from None

    def map(self) -> "memoryview | ShardFile":
        """Its bytes, or the file itself where the system refuses a map."""
        try:
            view = maps.map_file(self.path)
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.ENODEV):
                return self
            raise self._unreadable(error) from None
        self._check(len(view))
        return view

    def __getitem__(self, part: slice) -> bytes:
        size = part.stop - part.start
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, size, part.start)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(error) from None
        if len(data) < size:
            raise self.fault("is cut short")
        return data


class Span(NamedTuple):
    """A stretch of ids from one document."""

    shard: ShardFile
    record: int
    length: int


class Pieces(NamedTuple):
    """Stretches of ids that each lie within one shard. `owners` says which range each belongs to."""

    owners: np.ndarray
    shards: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def counting(counts: np.ndarray) -> np.ndarray:
    """range(count) for each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


class TokenArray:
    def __init__(self, shards: Sequence[ShardFile], vocabulary: Vocabulary) -> None:
        self.shards, self.vocabulary = [shard for shard in shards if shard.file.token_count], vocabulary
        self.dtype = np.dtype(vocabulary.dtype)
        self.starts = np.cumsum([0, *(shard.file.token_count for shard in self.shards)])
        self.tokens = int(self.starts[-1])
        self.documents = sum(shard.file.document_count for shard in self.shards)
        self._id_offsets = np.array([shard.file.layout.tokens for shard in self.shards], np.int64)
        self._buffers = np.fromiter(self.shards, object, len(self.shards))  # A map takes the place of its file.
        self._unused = np.ones(len(self.shards), bool)

    @property
    def identity(self) -> str:
        return fingerprint([(shard.file.sha256, shard.file.index_sha256) for shard in self.shards])

    def cut(self, starts: np.ndarray, stops: np.ndarray) -> Pieces:
        """Cut ranges of the array at the shards' borders."""
        owners, shards = np.arange(len(starts)), np.searchsorted(self.starts, starts, "right") - 1
        if len(crossing := np.flatnonzero(stops > self.starts[shards + 1])):
            counts = np.ones_like(shards)
            counts[crossing] = np.searchsorted(self.starts, stops[crossing], "left") - shards[crossing]
            owners, shards = np.repeat(owners, counts), np.repeat(shards, counts) + counting(counts)
            starts, stops = np.maximum(starts[owners], self.starts[shards]), stops[owners]
            stops = np.minimum(stops, self.starts[shards + 1])
        return Pieces(owners, shards, starts - self.starts[shards], stops - self.starts[shards])

    def locate(self, pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
        """The buffer that holds each piece, and the byte at which it starts there."""
        for index in pieces.shards[self._unused[pieces.shards]].tolist():
            if not maps.has_room():
                break
            if self._unused[index]:
                self._buffers[index], self._unused[index] = self.shards[index].map(), False
        return self._buffers[pieces.shards], self._id_offsets[pieces.shards] + self.dtype.itemsize * pieces.starts

    def spans(self, index: int, start: int, stop: int) -> list[Span]:
        """The documents in one piece, by the stored offsets. An EOS id may stand inside a document too."""
        shard, width = self.shards[index], INDEX.itemsize
        # A search touches few pages of the offsets, so even past the budget they are mapped for this one call.
        data = shard.map() if self._unused[index] else self._buffers[index]
        layout, documents = shard.file.layout, shard.file.document_count
        offsets = np.frombuffer(data[layout.offsets : layout.offsets + width * (documents + 1)], INDEX)
        first, last = offsets.searchsorted((start, stop - 1), "right").tolist()
        records = np.frombuffer(data[layout.records + width * (first - 1) : layout.records + width * last], INDEX)
        borders = [start, *offsets[first:last].tolist(), stop]
        return [Span(shard, record, borders[i + 1] - borders[i]) for i, record in enumerate(records.tolist())]
