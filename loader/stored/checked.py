"""Token files of which no byte is used before it has matched its checksum."""

import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core import checksums
from corpus_cli.core.checksums import BLOCK, DOCUMENTS, IDS_BEGUN, MASK_BORDERS, NO_DELIMITER
from corpus_cli.core.files import locked
from corpus_cli.core.manifest import TokenFile, Vocabulary
from corpus_cli.core.token_files import INDEX
from loader.options import Options, cache_errors
from loader.stored import maps
from loader.stored.token_array import Pieces, Ranges, ShardFile, TokenArray, counting

# Ranges of ids that follow one another in a file: the number of the first, and the starts and the stops.
Found = tuple[int, np.ndarray, np.ndarray]


class Blocks(NamedTuple):
    """Whole blocks of a file that have been checked, and the checksums' entries at their two ends."""

    data: bytes
    start: int  # In the file.
    first: tuple[int, ...]
    last: tuple[int, ...]

    def cut(self, start: int, stop: int) -> bytes:
        return self.data[start - self.start : stop - self.start]


class CheckedFile(ShardFile):
    """A slice of it is copied, checked and then given out, so the bytes cannot change in between."""

    __slots__ = ("_entry", "_key", "vocabulary")

    def __init__(self, folder: Path, file: TokenFile, name: str, source: str, vocabulary: Vocabulary) -> None:
        super().__init__(folder, file, name, source)
        self.vocabulary, self._key, self._entry = vocabulary, -1, _ENTRIES[checksums.entry_words(file)]

    def _read(self, start: int, stop: int) -> bytes:
        raise NotImplementedError

    def _read_checksums(self, start: int, stop: int) -> bytes | memoryview:
        raise NotImplementedError

    def _after_mismatch(self, tries: int, start: int, stop: int) -> None:
        """Raise, or do what may let another try succeed."""
        raise NotImplementedError

    def blocks(self, start: int, stop: int) -> Blocks:
        """Those that hold these bytes."""
        if self._key < 0:
            self._key = checksums.key_word(self.file)
        entry, first, last, tries = self._entry, start // BLOCK, -(-stop // BLOCK), 0
        start, stop = first * BLOCK, min(last * BLOCK, self.file.layout.file_bytes)
        place, reach = checksums.HEADER_BYTES + first * entry.size, (last - first) * entry.size
        while True:
            entries, data = self._read_checksums(place, place + reach + entry.size), self._read(start, stop)
            if len(entries) == reach + entry.size and len(data) == stop - start:
                before, after = entry.unpack_from(entries), entry.unpack_from(entries, reach)
                if checksums.matches(data, before, after, self._key):
                    return Blocks(data, start, before, after)
            self._after_mismatch(tries := tries + 1, start, stop)

    def __getitem__(self, part: slice) -> bytes:
        return self.blocks(part.start, part.stop).cut(part.start, part.stop) if part.start < part.stop else b""

    def map(self) -> ShardFile:
        return self

    def _integers(self, place: int, first: int, stop: int) -> np.ndarray:
        return np.frombuffer(self[place + INDEX.itemsize * first : place + INDEX.itemsize * stop], INDEX)

    def record_of(self, document: int) -> int:
        return int(self._integers(self.file.layout.records, document, document + 1)[0])

    def records_at(self, documents: np.ndarray) -> Iterable[int]:
        return map(self.record_of, documents.tolist())

    def documents_in(self, blocks: Blocks) -> Found:
        """The last one's stop may be given as the end of the blocks.

        Where each document ends with an EOS, and the blocks hold as many of those as documents end in them,
        the borders are known without the offsets, which would cost a remote reader two more requests.
        """
        file, dtype, first = self.file, np.dtype(self.vocabulary.dtype), blocks.first[DOCUMENTS]
        start = (blocks.start - file.layout.tokens) // dtype.itemsize
        ids = np.frombuffer(blocks.data, dtype, min(len(blocks.data) // dtype.itemsize, file.token_count - start))
        ends = np.flatnonzero(ids == self.vocabulary.eos_id)
        if blocks.first[IDS_BEGUN] == NO_DELIMITER or len(ends) != blocks.last[DOCUMENTS] - first:
            borders = self._integers(
                file.layout.offsets, first, min(blocks.last[DOCUMENTS] + 1, file.document_count) + 1
            )
        else:
            borders = start + np.concatenate([[-blocks.first[IDS_BEGUN]], ends + 1, [len(ids)]])
        return first, borders[:-1], borders[1:]

    def mask_in(self, blocks: Blocks) -> Found:
        first, stop = blocks.first[MASK_BORDERS] // 2, -(-blocks.last[MASK_BORDERS] // 2)
        borders = self._integers(self.file.layout.mask or 0, 2 * first, 2 * stop)
        return first, borders[::2], borders[1::2]


_ENTRIES = {words: struct.Struct(f"<{words}I") for words in (3, 4)}
Search = Callable[[CheckedFile, Blocks], Found]


class CheckedArray(TokenArray):
    """It reads of the offsets and the mask only what lies around each piece, as all that it reads must be checked."""

    def byte_ranges(self, pieces: Pieces) -> Iterable[tuple[CheckedFile, int, int]]:
        files, places = self._buffers[pieces.shards].tolist(), self._id_offsets[pieces.shards]
        return zip(files, *((places + self.dtype.itemsize * ids).tolist() for ids in (pieces.starts, pieces.stops)))

    def _search_each(self, pieces: Pieces, search: Search) -> list[Found]:
        return [search(file, file.blocks(start, stop)) for file, start, stop in self.byte_ranges(pieces)]

    def _overlapping(self, pieces: Pieces, search: Search) -> Ranges:
        firsts, starts, stops = zip(*self._search_each(pieces, search))
        counts = np.fromiter(map(len, starts), np.int64, len(starts))
        owners, numbers = np.arange(len(counts)).repeat(counts), np.repeat(firsts, counts) + counting(counts)
        found = Ranges(owners, numbers, np.concatenate(starts), np.concatenate(stops))
        overlap = (found.starts < pieces.stops[owners]) & (found.stops > pieces.starts[owners])
        return Ranges(*(column[overlap] for column in found))

    def documents_in(self, pieces: Pieces) -> Ranges:
        return self._overlapping(pieces, CheckedFile.documents_in)

    def mask_in(self, pieces: Pieces) -> Ranges:
        return self._overlapping(pieces, CheckedFile.mask_in)


class LocalFile(CheckedFile):
    """Checksums that are absent or damaged are made on first need, beside the file or else in the cache."""

    __slots__ = ("_data", "_options", "_root", "_sums", "_sums_path")

    def __init__(
        self, folder: Path, file: TokenFile, name: str, source: str, vocabulary: Vocabulary, options: Options
    ) -> None:
        super().__init__(folder, file, name, source, vocabulary)
        self._root, self._options, self._sums_path = folder, options, f"{self.path}{checksums.SUFFIX}"
        self._data: memoryview | ShardFile | None = None
        self._sums: memoryview | None = None

    def _read(self, start: int, stop: int) -> bytes:
        if self._data is None:
            self._data = maps.for_random_reads(ShardFile.map(self)) if maps.has_room() else self
        return ShardFile.__getitem__(self, slice(start, stop)) if self._data is self else bytes(self._data[start:stop])

    def _read_checksums(self, start: int, stop: int) -> bytes | memoryview:
        try:
            if self._sums is None and maps.has_room():
                self._sums = maps.map_file(self._sums_path)
            if self._sums is not None:
                return self._sums[start:stop]
            with open(self._sums_path, "rb", buffering=0) as stream:
                stream.seek(start)
                return stream.read(stop - start)
        except OSError:
            return b""

    def _find_checksums(self) -> Path:
        """One process makes them, and the others wait. Making them proves the file to be its manifest's."""
        cache = self._options.cache_folder
        beside = checksums.path_of(self._root, self.file)
        cached = cache / "checksums" / f"{checksums.header(self.file)[-16:].hex()}{checksums.SUFFIX}"

        def sound() -> Path | None:
            return next((path for path in (beside, cached) if checksums.is_intact(path, self.file)), None)

        if path := sound():
            return path
        with cache_errors(cache), locked(cached.with_suffix(".lock")):
            if path := sound():
                return path
            with suppress(OSError):  # The workspace may be read-only.
                checksums.write(self._root, self.file, self.vocabulary, beside)
                return beside
            checksums.write(self._root, self.file, self.vocabulary, cached)
            return cached

    def _after_mismatch(self, tries: int, start: int, stop: int) -> None:
        if tries > 1:
            raise self.fault(f"is damaged: its bytes {start:,} to {stop:,} do not match their checksum")
        try:
            self._sums_path, self._sums, self._data = str(self._find_checksums()), None, None
        except checksums.DamagedTokens:
            raise self.fault("is damaged: it does not match its manifest's hash") from None
