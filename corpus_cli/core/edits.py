"""The file that holds a shard's edited texts.

It is zstd. After MAGIC come blocks: two uint64, for the number of documents and the bytes of their text; three arrays
of uint64, for each document's record, `draw` and length in bytes; and the texts in UTF-8, end to end.
"""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import zstandard

from corpus_cli.core.manifest.filter import Edits
from corpus_cli.core.tables import StoredWriter, stored_file
from corpus_cli.core.text.records import Utf8

MAGIC = b"corpus edits 1\n"


class Block(NamedTuple):
    records: np.ndarray
    draws: np.ndarray
    texts: Utf8


def draws_of(texts: Sequence[Any]) -> np.ndarray:
    """A uniform number for each UTF-8 text. That of a document as it came decides its side of the validation split."""
    return np.frombuffer(b"".join([hashlib.sha256(text).digest()[:8] for text in texts]), ">u8").astype("<u8")


class EditsWriter:
    def __init__(self, file: StoredWriter, is_complete: bool) -> None:
        self._file, self._is_complete = file, is_complete
        self._compressor = zstandard.ZstdCompressor(level=1).compressobj()
        self._index, self._texts = hashlib.sha256(), hashlib.sha256()
        self._write(MAGIC)
        self.documents = 0

    def _write(self, data: Any) -> None:
        self._file.write(self._compressor.compress(data))

    def add(self, block: Block) -> None:
        text, ends = block.texts
        index = np.array([part.astype("<u8") for part in (block.records, block.draws, np.diff(ends, prepend=0))])
        for part in (np.array([len(ends), len(text)], "<u8"), index, text):
            self._write(part.reshape(-1).view(np.uint8).data)
        self._index.update(index.T.tobytes())
        self._texts.update(text.data)
        self.documents += len(ends)

    def finish(self) -> Edits:
        self._file.write(self._compressor.flush())
        content = hashlib.sha256(self._index.digest() + self._texts.digest()).hexdigest()
        return Edits(self._file.stored, content, self._is_complete)


@contextmanager
def edits_writer(root: Path, path: Path, is_complete: bool) -> Iterator[EditsWriter]:
    with stored_file(root, path) as file:
        yield EditsWriter(file, is_complete)


def read_blocks(file: BinaryIO) -> Iterator[Block]:
    """The caller has checked the file's hash."""
    stream = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False))

    def read(count: int, dtype: str) -> np.ndarray:
        array = np.empty(count, dtype)
        return array[: stream.readinto(array.view(np.uint8).data) // array.itemsize]

    stream.read(len(MAGIC))
    while len(sizes := read(2, "<i8")):
        records, draws, lengths = read(3 * sizes[0], "<i8").reshape(3, -1)
        yield Block(records, draws.view("<u8"), Utf8(read(sizes[1], "u1"), lengths.cumsum()))
