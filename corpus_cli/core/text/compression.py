"""Compressed streams, known by their magic bytes. One that is cut short or damaged is an error.

The libraries' own readers stop without a word after a cut zstd frame, or at a damaged second xz or bz2 stream.
"""

import bz2
import io
import lzma
import re
from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO

import zstandard
from isal import igzip_lib

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK

HEAD_BYTES = 1 << 16
MAX_LAYERS = 3
_ZSTD_FRAME, _SKIPPABLE_FRAME = b"\x28\xb5\x2f\xfd", rb"[\x50-\x5f]\x2a\x4d\x18"
_MAGIC = {
    "zstd": re.escape(_ZSTD_FRAME) + b"|" + _SKIPPABLE_FRAME,
    "gzip": rb"\x1f\x8b",
    "xz": rb"\xfd7zXZ\x00",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
COMPRESSED = re.compile(b"|".join(_MAGIC.values()))
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    "xz": lzma.LZMADecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_FAULTS: tuple[Any, ...] = igzip_lib.IsalError, lzma.LZMAError, OSError  # isal's stubs say it is no class.


def _damaged(codec: str, name: str, reason: object) -> CorpusError:
    return CorpusError(f"it is damaged, not valid {codec} ({reason})", "get a sound copy", file=name)


def _truncated(codec: str, name: str) -> CorpusError:
    return CorpusError(f"it is truncated, as its {codec} stream has no end", "get a whole copy", file=name)


def _inflate(stream: BinaryIO, codec: str, name: str) -> Iterator[bytes]:
    data = b""
    while data or (data := stream.read(HEAD_BYTES)):
        if not (data := data.lstrip(b"\0")):  # Padding between members is allowed.
            continue
        decoder = _DECOMPRESSORS[codec]()
        while True:
            try:
                output = decoder.decompress(data, CHUNK)
            except _FAULTS as error:
                raise _damaged(codec, name, error) from None
            yield output
            if decoder.eof:
                break
            hungry = decoder.needs_input
            data = stream.read(HEAD_BYTES) if hungry else b""
            if hungry and not data and not output:
                raise _truncated(codec, name)
        data = decoder.unused_data


def ungzip(stream: BinaryIO, name: str) -> Iterator[bytes]:
    return _inflate(stream, "gzip", name)


class _Chunks(io.RawIOBase):
    """An iterator of chunks as a stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._rest, self._chunks, self._position = memoryview(b""), chunks, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer):
            if not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    break
                self._rest = memoryview(chunk)
            count = min(len(buffer) - filled, len(self._rest))
            buffer[filled : filled + count], self._rest = self._rest[:count], self._rest[count:]
            filled += count
        self._position += filled
        return filled


def _whole_frames(stream: BinaryIO, name: str) -> Iterator[bytes]:
    """A zstd stream's bytes, less any padding. It follows the frames and blocks of RFC 8878 to see that each ends."""
    source = io.BufferedReader(_Chunks(iter(partial(stream.read, HEAD_BYTES), b"")))

    def passed(count: int) -> Generator[bytes, None, int]:
        """So many bytes go to the decoder, which may refuse them. It returns a field's value, from the last four."""
        data = b""
        while count:
            if not (data := source.read(min(count, CHUNK))):
                raise _truncated("zstd", name)
            count -= len(data)
            yield data
        return int.from_bytes(data[-4:], "little")

    while ahead := source.peek():
        if padding := len(ahead) - len(ahead.lstrip(b"\0")):
            source.read(padding)
            continue
        magic = (yield from passed(4)).to_bytes(4, "little")
        if re.match(_SKIPPABLE_FRAME, magic):
            yield from passed((yield from passed(4)))
            continue
        flags = yield from passed(1)
        yield from passed(zstandard.frame_header_size(magic + bytes([flags])) - 5)
        is_last = False
        while not is_last:
            header = yield from passed(3)
            is_last, is_one_byte_repeated = bool(header & 1), header >> 1 & 3 == 1
            yield from passed(1 if is_one_byte_repeated else header >> 3)
        yield from passed(4 if flags & 4 else 0)  # The checksum.


class _Zstd(io.RawIOBase):
    """It decompresses straight into the caller's buffer, which takes a fifth less time than making chunks."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        frames, self._name = _whole_frames(stream, name), name
        source: Any = SimpleNamespace(read=lambda _: next(frames, b""))
        self._reader = zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(source, read_across_frames=True)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._reader.tell()

    def readinto(self, buffer: Any) -> int:
        try:
            return self._reader.readinto(buffer)
        except zstandard.ZstdError as error:
            if "Dictionary mismatch" in str(error):  # As the Internet Archive's .warc.zst files are.
                fix = "unpack it first, with `zstd -d -D DICTIONARY`"
                raise CorpusError("it is compressed with a zstd dictionary", fix, file=self._name) from None
            raise _damaged("zstd", self._name, error) from None


def decompressed(file: BinaryIO, name: str) -> tuple[bytes, BinaryIO]:
    """The first bytes of the content, and the content from its start. A server may have compressed it once more."""
    file.seek(0)
    head, stream = file.read(HEAD_BYTES), file
    file.seek(0)
    for _ in range(MAX_LAYERS + 1):
        codec = next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)
        if codec is None:
            return head, stream
        content = _Zstd(stream, name) if codec == "zstd" else _Chunks(_inflate(stream, codec, name))
        stream = buffered = io.BufferedReader(content, HEAD_BYTES)
        head = buffered.peek()  # Both fill the buffer that they are given.
    raise CorpusError(f"it is compressed more than {MAX_LAYERS} times over", "unpack it first", file=name)
