"""Any byte range of any remote file."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import partial
from threading import Event

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import SeekableReader
from corpus_cli.core.net import http, hub, stores
from corpus_cli.core.net.remote import Reply, SourceFile
from corpus_cli.core.net.retry import FEW_TRIES, Transient, retry
from corpus_cli.core.net.urls import STORES, scheme_of
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import advance, stopping

MAX_AHEAD = 4  # Ranges in flight before they are read.


class Changed(CorpusError):
    """A file is no longer the version that was listed. The way out depends on who keeps the listing."""


def open_range(
    file: SourceFile, network: Network, start: int = 0, stop: int | None = None, validator: str | None = None
) -> AbstractContextManager[Reply]:
    scheme = scheme_of(file.url)
    if scheme in STORES:
        return stores.open_range(file.url, start, stop)
    return http.open_range(hub.file_url(file.url) if scheme == "hf" else file.url, start, stop, validator, network)


def check_pin(file: SourceFile, reply: Reply) -> None:
    """Refuse a reply that is from another version of the file than the one that was listed."""
    other_size = None not in (file.size, reply.total) and file.size != reply.total and not reply.gzipped
    if other_size or (file.validator and not reply.past_end and file.validator != reply.validator):
        raise Changed("the file has changed on the server since it was listed")


def describe(file: SourceFile, network: Network) -> SourceFile:
    """The file with its size and validator. It asks for one byte, because signed URLs refuse HEAD."""

    def attempt() -> SourceFile:
        with open_range(file, network, 0, 1) as reply:
            return replace(file, size=reply.total, validator=None if reply.past_end else reply.validator)

    try:
        return file if file.size is not None else retry(attempt, network)
    except CorpusError as error:
        raise error.about(file.source) from None


def describe_all(files: Iterable[SourceFile], network: Network, threads: int) -> list[SourceFile]:
    """After an error or Ctrl-C, the other threads stop waiting for their servers."""
    stop = Event()

    def one(file: SourceFile) -> SourceFile:
        with stopping(stop):
            return describe(file, network)

    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(one, files))
        finally:
            stop.set()


class RangeReader(SeekableReader):
    """A remote file of known size that can seek. Each read fetches what it asks for and no more."""

    def __init__(self, file: SourceFile, network: Network, fetched: Callable[[int], None]) -> None:
        assert file.size is not None
        super().__init__(file.size)
        self._file, self._network, self._fetched = file, network, fetched
        self._expected: Iterator[tuple[int, int]] = iter(())
        self._coming: dict[tuple[int, int], Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(MAX_AHEAD, "corpus-ranges")
        self._closing = Event()

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(start + size, self._size)
        while len(self._coming) < MAX_AHEAD and (span := next(self._expected, None)):
            self._coming[span] = self._pool.submit(copy_context().run, partial(self._fetch_ahead, *span))
        coming = self._coming.pop((start, stop), None)
        while coming and not wait([coming], 0.1).done:
            advance(0)
        data = coming.result() if coming else self._fetch(start, stop)
        self._position += len(data)
        return data

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        """Fetch a few ahead of these reads, each a start and a stop, so that their round trips overlap."""
        self._expected = iter(spans)

    def close(self) -> None:
        self._closing.set()
        self._pool.shutdown(cancel_futures=True)
        super().close()

    def _fetch_ahead(self, start: int, stop: int) -> bytes:
        with stopping(self._closing):  # Or closing would wait out an outage.
            return self._fetch(start, stop)

    def _fetch(self, start: int, stop: int) -> bytes:
        data = bytearray()

        def attempt() -> None:
            with open_range(self._file, self._network, start + len(data), stop) as reply:
                check_pin(self._file, reply)
                if reply.gzipped:
                    raise CorpusError("the server compresses ranges", "prepare this source with `corpus download`")
                position = reply.start
                if position > start + len(data):
                    raise Transient("the server sent another range than the one asked for", tries=FEW_TRIES)
                for chunk in reply.chunks:
                    self._fetched(len(chunk))
                    data.extend(chunk[start + len(data) - position : stop - position])
                    position += len(chunk)
                    if position > stop:  # The server ignores ranges.
                        break
            if start + len(data) < stop:
                raise Transient("the server sent less than the range asked for", tries=FEW_TRIES)

        if start < stop:
            try:
                retry(attempt, self._network, data.__len__)
            except CorpusError as error:
                raise error.about(self._file.source) from None
        return bytes(data)
