"""Token files on a server or a store, of which only the blocks under each row are fetched."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from corpus_cli.core import checksums
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import locked, write_bytes
from corpus_cli.core.manifest import TokenFile, Vocabulary
from corpus_cli.core.net.ranges import Changed
from corpus_cli.core.net.refusals import Missing
from corpus_cli.core.net.urls import public
from corpus_cli.core.pushed.places import Place
from corpus_cli.core.settings import KIB
from loader.remote.fetcher import Fetcher, result
from loader.stored.checked import Blocks, CheckedArray, CheckedFile, Found, Search
from loader.stored.token_array import Column, Pieces, ShardFile

MAX_TRIES = 3  # For bytes that do not match their checksum. They may have been damaged on the way.
MAX_JOINED = 256 * KIB  # Pieces that follow one another, as a validation split's do, share a request up to this size.
INDEXES_AHEAD = 16  # Shards.
COLUMNS: tuple[Column, ...] = ("offsets", "records", "mask")


@dataclass(frozen=True)
class _Index:
    """All that follows a token file's ids. It is sliced by places in the file."""

    data: bytes
    start: int

    def __getitem__(self, part: slice) -> bytes:
        return self.data[part.start - self.start : part.stop - self.start]


class RemoteFile(CheckedFile):
    """`root` is its workspace's folder in the cache."""

    __slots__ = ("_fetcher", "_place", "index")

    def __init__(
        self,
        root: Path,
        file: TokenFile,
        name: str,
        source: str,
        vocabulary: Vocabulary,
        place: Place,
        fetcher: Fetcher,
    ) -> None:
        super().__init__(root, file, name, source, vocabulary)
        self._place, self._fetcher = place, fetcher
        self.index: _Index | None = None  # While a pass over the shards is at this one.

    def fault(self, problem: str, suffix: str = "") -> CorpusError:
        url = public(self._place.url_of(self.file.path + suffix))
        return CorpusError(f"{url} {problem}", "push the workspace that this run began with again to mend it")

    def check_size(self) -> None:
        """That would take a request for each shard. Every read checks it."""

    def _fetch(self, suffix: str, size: int, start: int, stop: int) -> bytes:
        url = self._place.url_of(self.file.path + suffix)
        try:
            return self._fetcher.read(url, size, start, stop)
        except Changed:
            raise self.fault(f"has changed: it no longer has {size:,} bytes", suffix) from None
        except Missing:
            raise self.fault("is missing", suffix) from None
        except CorpusError as error:
            raise error.about(public(url)) from None

    def _read(self, start: int, stop: int) -> bytes:
        return self._fetch("", self.file.layout.file_bytes, start, stop)

    def _read_checksums(self, start: int, stop: int) -> bytes:
        return self._fetch(checksums.SUFFIX, checksums.size_of(self.file), start, stop)

    def _after_mismatch(self, tries: int, start: int, stop: int) -> None:
        if tries >= MAX_TRIES:
            raise self.fault(f"has changed or is damaged: its bytes {start:,} to {stop:,} do not match their checksum")

    def read_index(self) -> _Index:
        layout = self.file.layout
        return _Index(self[layout.offsets : layout.file_bytes], layout.offsets)

    def _sound_index(self, path: Path) -> _Index | None:
        with suppress(OSError, ValueError):
            index, digest = _Index(path.read_bytes(), self.file.layout.offsets), hashlib.sha256()
            for name in COLUMNS if self.file.mask else COLUMNS[:2]:
                digest.update(ShardFile.column(self, name, index).data)  # type: ignore[arg-type]
            return index if digest.hexdigest() == self.file.index_sha256 else None
        return None

    def kept_index(self) -> _Index:
        """Every rank needs it, so one fetches it into the cache and the others wait."""
        path = Path(f"{self.path}.index")
        if index := self._sound_index(path):
            return index
        with ExitStack() as stack:
            with suppress(OSError):  # The cache may be read-only.
                stack.enter_context(locked(path.with_suffix(".lock")))
            if not (index := self._sound_index(path)):
                index = self.read_index()
                with suppress(OSError):
                    write_bytes(path, index.data)
            return index

    def column(self, name: Column, data: Any = None) -> np.ndarray:
        return super().column(name, self.index or self.kept_index())  # type: ignore[arg-type]

    def records_at(self, documents: np.ndarray) -> Iterable[int]:
        return map(result, [self._fetcher.submit(self.record_of, document) for document in documents.tolist()])


class _Coming:
    """Bytes of a file that are on their way. A slice waits for them."""

    future: "Future[Blocks]"

    def __init__(self, file: CheckedFile, start: int, stop: int) -> None:
        self.file, self.start, self.stop = file, start, stop

    def extend(self, file: CheckedFile, start: int, stop: int) -> bool:
        is_near = file is self.file and self.start <= start <= self.stop + checksums.BLOCK
        if is_joined := is_near and stop - self.start <= MAX_JOINED:
            self.stop = max(self.stop, stop)
        return is_joined

    def __getitem__(self, part: slice) -> bytes:
        return result(self.future).cut(part.start, part.stop)


class RemoteArray(CheckedArray):
    fetcher: Fetcher

    def __init__(self, shards: list[ShardFile], vocabulary: Vocabulary, place: Place, fetcher: Fetcher) -> None:
        super().__init__(shards, vocabulary)
        self._place, self.fetcher = place, fetcher
        self._located: dict[tuple[CheckedFile, int, int], _Coming] = {}  # By the last call of `locate`.

    def other_file(self, folder: Path, file: TokenFile, name: str, source: str) -> ShardFile:
        return RemoteFile(folder, file, name, source, self.vocabulary, self._place, self.fetcher)

    def _request(self, ranges: list[tuple[CheckedFile, int, int]]) -> list[_Coming]:
        coming: list[_Coming] = []
        for piece in ranges:
            coming.append(coming[-1] if coming and coming[-1].extend(*piece) else _Coming(*piece))
        for one in dict.fromkeys(coming):
            one.future = self.fetcher.submit(one.file.blocks, one.start, one.stop)
        return coming

    def locate(self, pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
        """It returns at once, with every piece asked for, so the first batch is made while the later ones arrive."""
        ranges = list(self.byte_ranges(pieces))
        coming = self._request(ranges)
        self._located = dict(zip(ranges, coming))
        return np.fromiter(coming, object, len(coming)), np.array([start for _, start, _ in ranges], np.int64)

    def _search_each(self, pieces: Pieces, search: Search) -> list[Found]:
        ranges, located = list(self.byte_ranges(pieces)), self._located
        # Another thread, which traces a step, may have located other pieces since.
        coming = [located[piece] for piece in ranges] if located.keys() >= set(ranges) else self._request(ranges)
        found = {
            one: self.fetcher.submit(lambda one: search(one.file, result(one.future)), one)
            for one in dict.fromkeys(coming)
        }
        return [result(found[one]) for one in coming]

    def with_indexes(self, numbers: Iterable[int] | None = None) -> Iterator[ShardFile]:
        """A pass over all of them makes something that is cached in their place."""
        read = RemoteFile.read_index if numbers is None else RemoteFile.kept_index
        files = self._buffers.tolist() if numbers is None else [self._buffers[number] for number in numbers]
        requests = (self.fetcher.submit(read, file) for file in files)
        coming = deque(islice(requests, INDEXES_AHEAD))
        for file in files:
            file.index = result(coming.popleft())
            coming.extend(islice(requests, 1))
            try:
                yield file
            finally:
                file.index = None
