"""A large remote file that is read while it arrives, with no copy on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import SeekableReader, write_bytes
from corpus_cli.core.net.ranges import RangeReader, check_pin, open_range
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import retry
from corpus_cli.core.settings import MIB, Network

PIECE = 4 * MIB  # One request. A run's first batch waits for one.


def serves_ranges(file: SourceFile, network: Network) -> bool:
    """A server that ignores ranges would send the file from its start for every piece."""

    def attempt() -> bool:
        with open_range(file, network, 1, 2) as reply:
            check_pin(file, reply)
            return reply.start == 1 and not reply.gzipped

    try:
        return retry(attempt, network)
    except CorpusError as error:
        raise error.about(file.source) from None


class RemoteFile(SeekableReader):
    """While it is read in order, a few pieces are fetched ahead. Read so from its start, its hash is checked too.

    A wrong hash is written to `verdict`, as a reader that starts further on would not find it again.
    """

    def __init__(self, file: SourceFile, network: Network, received: Callable[[int], None], verdict: Path) -> None:
        super().__init__(file.size or 0)
        self._file, self._network, self._received, self._verdict = file, network, received, verdict
        self._ranges, self._is_ahead = RangeReader(file, network, received), False
        self._head, self._piece, self._start = b"", b"", 0  # Finding the format goes back to the head many times.
        self._digest, self._hashed = hashlib.sha256(), 0
        if verdict.exists():
            raise self._wrong_hash(verdict.read_text())

    def _wrong_hash(self, found: str) -> CorpusError:
        return CorpusError(
            f"its sha256 is {found}, not {self._file.sha256}, and its earlier blocks may have been served",
            f"check the file and its hash, delete {self._verdict.parent}, and resume from before this file",
            file=self._file.source,
        )

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        start = self._position - self._position % PIECE
        if not start and self._head:
            piece = self._head
        else:
            piece = self._piece if self._piece and start == self._start else self._fetch(start)
        data = memoryview(piece)[self._position - start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int) -> bytes:
        follows = bool(self._piece) and start == self._start + PIECE
        if follows and not self._is_ahead:
            self._ranges.expect((at, min(at + PIECE, self._size)) for at in range(start, self._size, PIECE))
        elif self._is_ahead and not follows:
            self._ranges.close()
            self._ranges = RangeReader(self._file, self._network, self._received)
        self._ranges.seek(start)
        self._piece, self._start, self._is_ahead = self._ranges.read(PIECE), start, follows
        self._head = self._head if start else self._piece
        if self._file.sha256 and start == self._hashed:
            self._digest.update(self._piece)
            self._hashed += len(self._piece)
            if self._hashed == self._size and (found := self._digest.hexdigest()) != self._file.sha256:
                write_bytes(self._verdict, found.encode())
                raise self._wrong_hash(found)
        return self._piece

    def close(self) -> None:
        self._ranges.close()
        super().close()
