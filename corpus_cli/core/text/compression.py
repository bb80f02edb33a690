"""Compressed streams, known by their magic bytes. One that is cut short or damaged is an error.

The libraries' own readers stop without a word after a cut zstd frame, or at a damaged second xz or bz2 stream.
"""

import bz2
import io
import lzma
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import zstandard
from isal import igzip_lib

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK

HEAD_BYTES = 1 << 16
MAX_LAYERS = 3
_FAULTS: Any = (zstandard.ZstdError, igzip_lib.IsalError, lzma.LZMAError, OSError)


class _Zstd:
    """One frame, with the interface of the other decompressors."""

    SLICE = 2048  # The output cannot be capped, and zeros expand 32,000-fold.

    def __init__(self) -> None:
        self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
        self._input = memoryview(b"")
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        rest, frame, parts = memoryview(data) if data else self._input, self._frame, []
        while rest and max_length > 0 and not frame.eof:
            parts.append(frame.decompress(rest[: self.SLICE]))
            rest, max_length = rest[self.SLICE :], max_length - len(parts[-1])
        self._input, self.needs_input, self.eof = rest, not rest, frame.eof
        if frame.eof:
            self.unused_data = frame.unused_data + rest
        return b"".join(parts)


def _gzip() -> Any:
    return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)


_CODECS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _Zstd),
    "gzip": (rb"\x1f\x8b", _gzip),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMADecompressor),
    "bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor),
}
COMPRESSED = re.compile(b"|".join(magic for magic, _ in _CODECS.values()))


def _inflate(stream: BinaryIO, codec: str, name: str) -> Iterator[bytes]:
    data = b""
    while data or (data := stream.read(HEAD_BYTES)):
        if not (data := data.lstrip(b"\0")):  # Padding between members is allowed.
            continue
        decoder = _CODECS[codec][1]()
        while True:
            try:
                output = decoder.decompress(data, CHUNK)
            except _FAULTS as error:
                if "Dictionary mismatch" in str(error):  # As the Internet Archive's .warc.zst files are.
                    fix = "unpack it first, with `zstd -d -D DICTIONARY`"
                    raise CorpusError("it is compressed with a zstd dictionary", fix, file=name) from None
                raise CorpusError(
                    f"it is damaged, not valid {codec} ({error})", "get a sound copy", file=name
                ) from None
            yield output
            if decoder.eof:
                break
            hungry = decoder.needs_input
            data = stream.read(HEAD_BYTES) if hungry else b""
            if hungry and not data and not output:
                raise CorpusError(f"it is truncated, as its {codec} stream has no end", "get a whole copy", file=name)
        data = decoder.unused_data


def ungzip(stream: BinaryIO, name: str) -> Iterator[bytes]:
    return _inflate(stream, "gzip", name)


class _Chunks(io.RawIOBase):
    """An iterator of chunks as a stream."""

    def __init__(self, first: bytes, chunks: Iterator[bytes]) -> None:
        self._rest, self._chunks, self._position = memoryview(first), chunks, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._rest = memoryview(chunk)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self._position += count
        return count


def decompressed(file: BinaryIO, name: str) -> tuple[bytes, BinaryIO]:
    """The first bytes of the content, and the content from its start. A server may have compressed it once more."""
    file.seek(0)
    head, stream = file.read(HEAD_BYTES), file
    file.seek(0)
    for _ in range(MAX_LAYERS + 1):
        codec = next((codec for codec, (magic, _) in _CODECS.items() if re.match(magic, head)), None)
        if codec is None:
            return head, stream
        chunks, head = _inflate(stream, codec, name), b""
        while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
            head += chunk
        stream, head = io.BufferedReader(_Chunks(head, chunks), HEAD_BYTES), head[:HEAD_BYTES]
    raise CorpusError(f"it is compressed more than {MAX_LAYERS} times over", "unpack it first", file=name)
