"""One file's documents from a cursor on, taken a block at a time.

Plain JSONL goes straight to a cursor's line, and Parquet to its row group. Compressed JSONL is decompressed up to the
line, and any other format is read again from its start. Nothing before the cursor is tokenized.
"""

import codecs
import dataclasses
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, BinaryIO, cast

import numpy as np
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.files import CHUNK
from corpus_cli.core.folders import members
from corpus_cli.core.net.ranges import RangeReader
from corpus_cli.core.tasks import advance
from corpus_cli.core.text import json_lines, json_values
from corpus_cli.core.text.compression import decompressed
from corpus_cli.core.text.documents import Batch, Reader, records_of
from corpus_cli.core.text.records import Bad, Request
from loader.state import Cursor
from loader.streamed.blocks import Block

MIN_RECORDS = 10_000  # Before a file's end, its bad records are a share of at least so many.


class _Lines:
    """A stream that knows its offset and the number of its line."""

    def __init__(self, stream: BinaryIO, offset: int, line: int) -> None:
        self._stream, self.offset, self.line = stream, offset, line

    def _counted(self, data: bytes) -> bytes:
        self.offset += len(data)
        self.line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # Faster than bytes.count.
        return data

    def read(self, size: int) -> bytes:
        return self._counted(self._stream.read(size))

    def readline(self, size: int) -> bytes:
        return self._counted(self._stream.readline(size))


class _Resuming(Reader):
    """A reader that starts midway cannot judge the share of bad records, and leaves that to `Reading`."""

    place = 0, 1  # Of JSONL: the offset and the line from which the newest batch was read.
    can_seek = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.skipped: deque[tuple[int, Bad | None]] = deque()  # The records that are no documents, and their faults.

    def _admit(self, number: int, text: object) -> bool:
        bad = self._bad
        if not (is_document := super()._admit(number, text)):
            self.skipped.append((number, cast(Bad, text) if self._bad > bad else None))
        return is_document

    def from_row_groups(self, file: Any, part: Block, cursor: Cursor) -> Iterator[Batch]:
        from corpus_cli.core.text.parquet import Parquet

        parquet = Parquet(file, self._request, part.metadata)
        stops = list(accumulate(part.metadata.row_group(i).num_rows for i in range(part.metadata.num_row_groups)))
        groups = [group for group in part.row_groups or () if stops[group] > cursor.record]
        if isinstance(file, RangeReader):
            file.expect(parquet.single_reads(groups))
        self._is_part, self.can_seek = bool(cursor.record), True
        return self.read_row_groups(parquet, groups)

    def from_file(self, file: BinaryIO, cursor: Cursor) -> Iterator[Batch]:
        return self._advised(self._sift(self._records_from(file, cursor)), file)

    def _records_from(self, file: BinaryIO, cursor: Cursor) -> Iterator[Any]:
        request = self._request
        is_lines = members.kind_of(file, request, records_of) == "jsonl" and not request.settings.extract_html
        head, stream = decompressed(file, request.name)
        if is_lines and b"\n" not in head.strip():
            is_lines = not json_values.wrapping(stream, head, request, by_lines=True)
            stream = decompressed(file, request.name)[1]
        if not is_lines:
            yield from self._records(file)
            return
        self._unit, self._is_part, self.can_seek = "line", bool(cursor.offset), stream is file
        if self.can_seek:
            file.seek(cursor.offset)
        while (behind := cursor.offset - stream.tell()) and stream.read(min(behind, CHUNK)):
            advance(0)
        lines = _Lines(stream, cursor.offset, cursor.line)
        self.place = lines.offset, lines.line
        for records in json_lines.read_lines(cast(BinaryIO, lines), request, cursor.line):
            yield records
            self.place = lines.offset, lines.line


def _bytes_in(text: str) -> int:
    """Unlike `encode`, this leaves the UTF-8 with the string, where the tokenizer finds it."""
    return len(text) if text.isascii() else codecs.readbuffer_encode(text)[1]


class Reading:
    """`cursor` follows the documents that are taken. It is the same wherever the reading began."""

    def __init__(self, file: BinaryIO, part: Block, request: Request, cursor: Cursor) -> None:
        self._file, self._request, self.cursor = file, request, cursor
        # A web page before the cursor is not extracted again.
        request = dataclasses.replace(request, spared=lambda number, _: "-" if number <= cursor.record else None)
        self._reader = reader = _Resuming(request)
        self._skipped = reader.skipped  # Those that the cursor has yet to pass.
        is_file = part.row_groups is None
        self._batches = reader.from_file(file, cursor) if is_file else reader.from_row_groups(file, part, cursor)
        self._batch: Batch | None = None  # What is read and not yet taken.
        self._last_bad = ""
        self.has_ended = False

    def is_shortcut_to(self, cursor: Cursor) -> bool:
        """Whether it gets there sooner than a new reading would."""
        return not self._reader.can_seek and self.cursor.file == cursor.file and self.cursor.record < cursor.record

    def _peek(self) -> Batch | None:
        """The documents after the cursor, as far as they have been read."""
        while True:
            batch = self._batch or next(self._batches, None)
            while self._skipped and self._skipped[0][0] <= self.cursor.record:
                self._skipped.popleft()
            if not batch:
                return None
            if taken := bisect_right(batch.numbers, self.cursor.record):
                batch = batch.take(range(taken, len(batch.numbers)))
            self._batch = batch if batch.numbers else None
            if self._batch:
                return batch
            advance(0)

    def _pass(self, documents: int, record: int, text: int) -> None:
        cursor = self.cursor
        records, bad = cursor.records + documents, cursor.bad
        while self._skipped and self._skipped[0][0] <= record:
            number, fault = self._skipped.popleft()
            records += 1
            if fault is not None:
                bad, self._last_bad = bad + 1, f"record {number}: {fault.reason}"
        self.cursor = replace(cursor, record=record, text=cursor.text + text, records=records, bad=bad)

    def until(self, border: int) -> Iterator[Batch]:
        """Documents, up to the one with which the strand's text reaches `border`."""
        while (batch := self._peek()) and (missing := border - self.cursor.text) > 0:
            ends = list(accumulate(map(_bytes_in, batch.texts)))
            count = min(len(ends), bisect_left(ends, missing) + 1)
            self._pass(count, batch.numbers[count - 1], ends[count - 1])
            if count == len(ends):
                self._batch = None
            yield batch.take(range(count)) if self._batch else batch
        self.has_ended = not batch
        if batch or self._skipped:  # A reading that begins at this cursor may not see the records before the batch.
            self._pass(0, batch.numbers[0] - 1 if batch else self._skipped[-1][0], 0)
        self.cursor = replace(self.cursor, offset=self._reader.place[0], line=self._reader.place[1])

    def check_bad(self, is_early: bool) -> None:
        """A few bad records early in a file say little about the whole of it."""
        request, bad, records = self._request, self.cursor.bad, self.cursor.records
        if not bad or (request.origin and request.origin.shares_limit) or (is_early and not self.has_ended):
            return
        allowed = request.settings.max_bad_fraction
        if bad / (records if self.has_ended else max(records, MIN_RECORDS)) > allowed:
            count = f"{bad:,} of {'' if self.has_ended else 'the first '}{records:,} records are bad"
            raise CorpusError(
                f"{count}, more than {allowed * 100:g}%{'; ' * bool(self._last_bad)}{self._last_bad}",
                ("mend the file, or have such records skipped with ", Flag("max_bad_fraction")),
                file=request.name,
            )

    def close(self) -> None:
        cast(Any, self._batches).close()
        self._file.close()
