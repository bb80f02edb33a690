"""The file that holds a shard's edited texts.

It is zstd, and can be entered at any block. MAGIC has the first frame. Each block is then two frames: a skippable one
with its `Header`, and one that holds three arrays of uint64 (each document's record, `draw` and length in bytes) and
the texts in UTF-8, end to end.
"""

import hashlib
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import zstandard

from corpus_cli.core.files import read_range
from corpus_cli.core.manifest.filter import Edits
from corpus_cli.core.tables import StoredWriter, stored_file
from corpus_cli.core.text.records import Utf8

MAGIC = b"corpus edits 2\n"
_SKIPPABLE = 0x184D2A50
_FIRST_FRAME = struct.pack("<II", _SKIPPABLE, len(MAGIC)) + MAGIC
_HEADER = struct.Struct("<II5Q")


class Header(NamedTuple):
    documents: int
    text_bytes: int
    first: int  # Its first record, and its last.
    last: int
    frame_bytes: int


class Block(NamedTuple):
    records: np.ndarray
    draws: np.ndarray
    texts: Utf8


def draws_of(texts: Sequence[Any]) -> np.ndarray:
    """A uniform number for each UTF-8 text. That of a document as it came decides its side of the validation split."""
    return np.frombuffer(b"".join([hashlib.sha256(text).digest()[:8] for text in texts]), ">u8").astype("<u8")


class EditsWriter:
    def __init__(self, file: StoredWriter, is_complete: bool) -> None:
        self._file, self.is_complete = file, is_complete
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._index, self._texts = hashlib.sha256(), hashlib.sha256()
        file.write(_FIRST_FRAME)
        self.documents = 0

    def _count(self, block: Block) -> np.ndarray:
        """Add the block to the content's hash, and return its three arrays."""
        text, ends = block.texts
        index = np.array([part.astype("<u8") for part in (block.records, block.draws, np.diff(ends, prepend=0))])
        self._index.update(index.T.tobytes())
        self._texts.update(text.data)
        self.documents += len(ends)
        return index

    def add(self, block: Block) -> None:
        text, records, stream = block.texts.text, block.records, self._compressor.compressobj()
        frame = [stream.compress(self._count(block).tobytes()), stream.compress(text.data), stream.flush()]
        header = Header(len(records), len(text), int(records[0]), int(records[-1]), sum(map(len, frame)))
        for data in (_HEADER.pack(_SKIPPABLE, _HEADER.size - 8, *header), *frame):
            self._file.write(data)

    def append(self, path: Path) -> None:
        """Append the blocks of another such file, without compressing them again."""
        with path.open("rb") as file:
            for block in read_blocks(file):
                self._count(block)
            for chunk in read_range(file, len(_FIRST_FRAME), sys.maxsize):
                self._file.write(chunk)

    def finish(self) -> Edits:
        content = hashlib.sha256(self._index.digest() + self._texts.digest()).hexdigest()
        return Edits(self._file.stored, content, self.is_complete)


@contextmanager
def edits_writer(root: Path, path: Path, is_complete: bool) -> Iterator[EditsWriter]:
    with stored_file(root, path) as file:
        yield EditsWriter(file, is_complete)


def read_headers(file: BinaryIO, start: int = 0, stop: int = sys.maxsize) -> Iterator[tuple[Header, int, int]]:
    """Each block's header, and the bytes at which the block starts and stops. The file then stands at its frame."""
    start = start or len(_FIRST_FRAME)
    while start < stop and file.seek(start) and (data := file.read(_HEADER.size)):
        header = Header(*_HEADER.unpack(data)[2:])
        yield header, start, (start := start + _HEADER.size + header.frame_bytes)


def read_blocks(file: BinaryIO, start: int = 0, stop: int = sys.maxsize) -> Iterator[Block]:
    """The blocks within these bytes. The caller has checked the file's hash."""
    decompressor = zstandard.ZstdDecompressor()
    for header, *_ in read_headers(file, start, stop):
        index, text = np.empty((3, header.documents), "<i8"), np.empty(header.text_bytes, np.uint8)
        stream = decompressor.stream_reader(file.read(header.frame_bytes))
        for array in (index, text):
            stream.readinto(array.reshape(-1).view(np.uint8).data)
        yield Block(index[0], index[1].view("<u8"), Utf8(text, index[2].cumsum()))
