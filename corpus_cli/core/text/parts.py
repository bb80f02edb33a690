"""Cut a large shard into parts that can be read apart: whole lines of JSONL, or row groups of Parquet."""

import hashlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from msgspec import Struct

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK, fingerprint
from corpus_cli.core.folders import members
from corpus_cli.core.text import json_lines, json_values
from corpus_cli.core.text.compression import decompressed
from corpus_cli.core.text.documents import records_of
from corpus_cli.core.text.records import Records, Request

VERSION = 1  # In the key of every part.
MIN_TEXT_PER_FOOTER = 64  # Each part of a Parquet file parses the whole footer, so a huge footer makes larger parts.


class Part(Struct, frozen=True):
    """The records from `first` up to `stop`. Its `key` depends on the bytes that the cutter really read."""

    key: str
    first: int
    stop: int
    size: int  # Its share of the shard's decompressed bytes.
    raw_bytes: int  # Its share of the file, for the progress bar.
    start: int = 0  # Where its lines begin in a plain file.
    groups: tuple[int, ...] = ()  # Its row groups.
    edits: tuple[int, int] = (0, 0)  # The bytes of the file of edited texts that it needs.
    copy: Any = None  # The lines of a compressed file: in a BytesIO, or at a Path.

    def records(self, path: Path, request: Request) -> Iterator[Records]:
        if isinstance(self.copy, io.BytesIO):
            self.copy.seek(0)
            yield from json_lines.read_lines(self.copy, request, self.first, self.size)
            return
        with (self.copy or path).open("rb") as file:
            if self.groups:
                from corpus_cli.core.text.parquet import Parquet

                yield from Parquet(file, request).records(self.groups)
            else:
                file.seek(self.start)
                yield from json_lines.read_lines(file, request, self.first, self.size)


class _Hashed:
    """A file that is hashed as it is read. It can only be read on, or again from its start."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest, self.tell = file, hashlib.sha256(), file.tell

    def seek(self, position: int) -> None:
        assert position == 0
        self._file.seek(0)
        self.digest = hashlib.sha256()

    def read(self, size: int) -> bytes:
        self.digest.update(data := self._file.read(size))
        return data

    def readline(self, size: int) -> bytes:
        self.digest.update(data := self._file.readline(size))
        return data


class Cutter:
    """One pass over a shard, which also hashes it. A part's `copy` lasts only until the next part is taken."""

    def __init__(self, file: BinaryIO, request: Request, part_bytes: int) -> None:
        self._file, self._hashed, self._request, self._part_bytes = file, _Hashed(file), request, part_bytes

    @property
    def sha256(self) -> str:
        """Of the bytes read so far: all of them, once the last part has been taken."""
        return self._hashed.digest.hexdigest()

    def parts(self) -> Iterator[Part] | None:
        """None if the shard's format cannot be cut."""
        file, request = self._file, self._request
        if request.origin and request.origin.shares_limit:
            return None  # A pack, or one of a folder's documents.
        kind = members.kind_of(file, request, records_of)
        head, stream = decompressed(file, request.name)
        if kind == "parquet" and stream is file:
            return self._row_groups()
        if kind != "jsonl" or (b"\n" not in head.strip() and json_values.wrapping(stream, head, request, True)):
            return None
        return self._lines()

    def _lines(self) -> Iterator[Part]:
        """Parts end where the reader's batches do, so a task sees the same batches as in one pass."""
        file, request = cast(BinaryIO, self._hashed), self._request
        stream, step = decompressed(file, request.name)[1], min(CHUNK, self._part_bytes)
        copy = None if stream is file else io.BytesIO()
        first = stop = 1
        start = size = position = 0

        def part() -> Part:
            if copy:
                copy.truncate(size)  # The buffer is reused, and may hold the end of a longer part.
            key = fingerprint(VERSION, self.sha256, start, size)
            return Part(key, first, stop, size, file.tell() - position, 0 if copy else start, copy=copy)

        try:
            while chunk := stream.read(step):
                lines = int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
                rest = b""
                if not chunk.endswith(b"\n"):
                    begun = chunk[chunk.rfind(b"\n") + 1 :]
                    rest = json_lines.rest_of_line(stream, begun, request, stop + lines)[len(begun) :]
                    lines += 1
                if copy:
                    copy.seek(size)
                    copy.writelines((chunk, rest))
                stop, size = stop + lines, size + len(chunk) + len(rest)
                if size >= self._part_bytes:
                    yield part()
                    first, start, size, position = stop, start + size, 0, file.tell()
        except CorpusError:
            if size:
                yield part()  # A fault in these lines comes first.
            raise
        if size:
            yield part()

    def _row_groups(self) -> Iterator[Part] | None:
        from corpus_cli.core.text.parquet import Parquet

        parquet = Parquet(self._file, self._request)
        least = max(self._part_bytes, MIN_TEXT_PER_FOOTER * parquet.metadata.serialized_size)
        sizes, runs, size = parquet.text_bytes(), list[list[int]](), sys.maxsize
        for group, text_bytes in enumerate(sizes):
            if size >= least:
                runs.append([])
                size = 0
            runs[-1].append(group)
            size += text_bytes
        if len(runs) < 2:
            return None
        self._hashed.seek(0)
        while self._hashed.read(CHUNK):  # Before any part, as they all depend on the footer.
            pass
        parts, first, total = [], 1, sum(sizes)
        for run in runs:
            stop = first + sum(parquet.metadata.row_group(group).num_rows for group in run)
            key, size = fingerprint(VERSION, self.sha256, run), sum(sizes[group] for group in run)
            parts.append(Part(key, first, stop, size, self._file.tell() * size // total, groups=tuple(run)))
            first = stop
        return iter(parts)
