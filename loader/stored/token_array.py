"""Token files as one array of ids.

A file is mapped on first use and stays mapped. Once the process has spent its budget of maps, further files are read
with `pread`. Nothing is evicted: rows come in random order, so no set of maps would serve them better than another.
"""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.manifest import TokenFile, Vocabulary
from corpus_cli.core.token_files import INDEX, mask_range
from loader.stored import hints, maps

Column = Literal["offsets", "records", "mask"]


class ShardFile:
    """One token file. A slice of it reads those bytes, as a slice of its map would, and leaves nothing open."""

    __slots__ = ("file", "name", "path", "source")

    def __init__(self, folder: Path, file: TokenFile, name: str, source: str) -> None:
        self.path, self.file, self.name, self.source = f"{folder}/{file.path}", file, name, source

    def fault(self, problem: str) -> CorpusError:
        fix = "run `corpus tokenize` to mend it, or if it was pulled, `corpus pull`"
        return CorpusError(f"{self.path} {problem}", fix)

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

    def column(self, name: Column, data: "memoryview | ShardFile | None" = None) -> np.ndarray:
        """One of the arrays that follow the ids, whole. `data` is the file's map, if the caller holds one."""
        if name == "mask":
            place = mask_range(self.file)
        else:
            start = getattr(self.file.layout, name)
            place = slice(start, start + INDEX.itemsize * (self.file.document_count + (name == "offsets")))
        return np.frombuffer((self.map() if data is None else data)[place], INDEX)

    def records_at(self, documents: np.ndarray) -> Iterable[int]:
        """A remote file asks for them now, and waits for them when they are looped over."""
        return self.column("records")[documents].tolist()

    def checked_offsets(self) -> np.ndarray:
        """For an index: one made from damaged offsets or records would outlive the shard's repair."""
        data = self.map()
        offsets = self.column("offsets", data)
        digest = hashlib.sha256(offsets.data)
        digest.update(self.column("records", data).data)
        digest.update(self.column("mask", data).data if self.file.mask else b"")
        if digest.hexdigest() != self.file.index_sha256:
            raise self.fault("is damaged: its document offsets do not match their hash")
        return offsets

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


class Pieces(NamedTuple):
    """Stretches of ids that each lie within one shard. `owners` says which range each belongs to."""

    owners: np.ndarray
    shards: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class Ranges(NamedTuple):
    """Ranges of ids that were found for some pieces, in the pieces' order."""

    owners: np.ndarray  # The piece that each was found for.
    numbers: np.ndarray  # Its place among the ranges that were searched.
    starts: np.ndarray
    stops: np.ndarray


class Records(dict[str, np.ndarray]):
    """Documents: the distinct, ascending records of each shard, by its name."""

    def add(self, shard: str, records: np.ndarray) -> None:
        if len(records):
            records = np.sort(np.append(self.get(shard, records[:0]), records))
            self[shard] = records[np.diff(records, prepend=-1) > 0]


def counting(counts: np.ndarray) -> np.ndarray:
    """range(count) for each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def overlaps(pieces: Pieces, ranges_of: Callable[[int], tuple[np.ndarray, np.ndarray]]) -> Ranges:
    """The ranges that overlap each piece, whole. `ranges_of` gives the starts and the stops of all those of a shard.

    Each shard is searched once, for all its pieces in ascending order.
    """
    order = ((pieces.shards << 40) + pieces.starts).argsort()
    shards, starts, stops = pieces.shards[order], pieces.starts[order], pieces.stops[order]
    groups = [*np.flatnonzero(np.diff(shards, prepend=-1)).tolist(), len(order)]
    firsts, ends, distinct = np.empty_like(order), np.empty_like(order), shards[groups[:-1]].tolist()
    for shard, (a, b) in zip(distinct, pairwise(groups)):
        lows, highs = ranges_of(shard)
        firsts[a:b], ends[a:b] = highs.searchsorted(starts[a:b], "right"), lows.searchsorted(stops[a:b])
    counts = ends - firsts
    numbers = firsts.repeat(counts) + counting(counts)
    found = Ranges(order.repeat(counts), numbers, np.empty_like(numbers), np.empty_like(numbers))
    for shard, (a, b) in zip(distinct, pairwise(np.append(0, counts.cumsum())[groups].tolist())):
        lows, highs = ranges_of(shard)
        found.starts[a:b], found.stops[a:b] = lows[numbers[a:b]], highs[numbers[a:b]]
    by_piece = np.empty_like(order)
    by_piece[order] = np.arange(len(order))
    back = (counts.cumsum() - counts)[by_piece].repeat(counts[by_piece]) + counting(counts[by_piece])
    return Ranges(*(column[back] for column in found))


class TokenArray:
    fetcher: Any = None  # That of a remote array.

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
                self._buffers[index], self._unused[index] = maps.for_random_reads(self.shards[index].map()), False
        buffers, width = self._buffers[pieces.shards], self.dtype.itemsize
        starts = self._id_offsets[pieces.shards] + width * pieces.starts
        sizes = width * (pieces.stops - pieces.starts)
        if hints.are_cold(buffers, starts + sizes // 2):  # A row's ends share their pages with other rows.
            hints.will_need(self.shards, pieces.shards, starts, starts + sizes)
        return buffers, starts

    def with_indexes(self, numbers: Iterable[int] | None = None) -> Iterator[ShardFile]:
        """These shards or all, for a caller that reads each one's columns in turn. A remote array fetches ahead."""
        return iter(self.shards) if numbers is None else map(self.shards.__getitem__, numbers)

    def other_file(self, folder: Path, file: TokenFile, name: str, source: str) -> ShardFile:
        """One of its workspace that it does not serve."""
        return ShardFile(folder, file, name, source)

    def _column(self, index: int, name: Column) -> np.ndarray:
        """A search touches few of its pages, so even past the budget the shard is mapped for this one call."""
        return self.shards[index].column(name, None if self._unused[index] else self._buffers[index])

    def documents_in(self, pieces: Pieces) -> Ranges:
        """By the stored offsets, as an EOS id may stand inside a document too."""
        return overlaps(pieces, lambda shard: ((offsets := self._column(shard, "offsets"))[:-1], offsets[1:]))

    def mask_in(self, pieces: Pieces) -> Ranges:
        """The ranges of ids that are not trained."""
        return overlaps(pieces, lambda shard: ((mask := self._column(shard, "mask"))[::2], mask[1::2]))

    def places_of(self, wanted: Records) -> tuple[np.ndarray, np.ndarray, Records]:
        """Where these documents start and stop, in order, and which of them it holds."""
        places, found = [np.zeros((2, 0), np.int64)], Records()
        named = [index for index, shard in enumerate(self.shards) if shard.name in wanted]
        for shard, index in zip(self.with_indexes(named), named):
            held, records = self._column(index, "records"), wanted[shard.name]
            records = records[records.searchsorted(held[0]) : records.searchsorted(held[-1], "right")]
            numbers = held.searchsorted(records)
            if len(numbers := numbers[held[numbers] == records]):
                places.append(self.starts[index] + self._column(index, "offsets")[numbers + np.array([[0], [1]])])
                found.add(shard.name, held[numbers])
        starts, stops = np.hstack(places)
        return starts, stops, found
