"""Parquet: the text column alone, a few pages at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.settings import MIB
from corpus_cli.core.text.records import EVERY_FIELD, Fields, Records, Request, Text, every_string, utf8

MOST_ROWS = 1024
BUFFER = 8 * MIB


@contextmanager
def _sound(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise CorpusError(f"{name} is truncated or damaged Parquet ({reason}); get a sound copy") from None


class Parquet:
    def __init__(self, file: Any, request: Request, metadata: pq.FileMetaData | None = None) -> None:
        self._request, field = request, request.settings.text_field
        with _sound(request.name):
            self._file = pq.ParquetFile(
                file, metadata=metadata, pre_buffer=False, buffer_size=BUFFER, page_checksum_verification=True
            )
        self.metadata = self._file.metadata
        columns = [self.metadata.schema.column(index) for index in range(self.metadata.num_columns)]
        paths = [column.path for column in columns]
        self._columns = range(len(paths)) if field == EVERY_FIELD else [i for i, p in enumerate(paths) if p == field]
        if not self._columns:
            missing = request.no_field(paths)
            raise CorpusError(f"{request.name} has {missing.reason}: {missing.advice}")
        column = columns[self._columns[0]]
        is_text = column.physical_type == "BYTE_ARRAY" or str(column.logical_type) == "Null"
        if field != EVERY_FIELD and (not is_text or column.max_repetition_level):
            raise CorpusError(
                f"{request.name}: column {field!r} does not hold strings; choose another with --text-field"
            )

    def text_bytes(self) -> list[int]:
        """The size of the text column in each row group, before compression."""
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return [sum(group.column(i).total_uncompressed_size for i in self._columns) for group in groups]

    def single_reads(self, groups: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Where the text of these row groups starts and stops in the file, for those that take one read."""
        for group in map(self.metadata.row_group, groups):
            chunk = group.column(self._columns[0])
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            if group.num_rows and chunk.total_compressed_size <= BUFFER:
                yield start, start + chunk.total_compressed_size

    def records(self, groups: Sequence[int] | None = None) -> Iterator[Records]:
        request, field, first = self._request, self._request.settings.text_field, 1
        wanted = None if groups is None else set(groups)
        for group, size in enumerate(self.text_bytes()):
            rows = self.metadata.row_group(group).num_rows
            if rows and (wanted is None or group in wanted):
                request.check_size(size / rows - 1024, f"row {first}")  # The mean, less what encoding adds.
                number, step = first, max(1, min(MOST_ROWS, CHUNK * rows // max(size, 1)))
                with _sound(request.name):
                    columns = None if request.whole or field == EVERY_FIELD else [field]
                    for batch in self._file.iter_batches(step, [group], columns, use_threads=False):
                        yield self._decode(batch, range(number, number + len(batch)))
                        number += len(batch)
                if number != first + rows:
                    raise CorpusError(f"{request.name} is damaged: rows from {number} on are missing; get a sound copy")
            first += rows

    def _rows(self, batch: pa.RecordBatch) -> list[Fields]:
        """Python has no type for nanoseconds, so such a time becomes text."""
        columns = [c.cast(pa.string()) if getattr(c.type, "unit", None) == "ns" else c for c in batch.columns]
        try:
            return pa.record_batch(columns, names=batch.schema.names).to_pylist()
        except (ValueError, OverflowError) as error:
            raise CorpusError(f"{self._request.name} has a value that Python cannot hold: {error}") from None

    def _decode(self, batch: pa.RecordBatch, numbers: range) -> Records:
        request, field = self._request, self._request.settings.text_field
        if field == EVERY_FIELD:
            rows = self._rows(batch)
            return Records(numbers, list(map(every_string, rows)), rows if request.whole else None)
        top, *inner = [field] if field in batch.schema.names else field.split(".")
        column = batch.column(top)
        for key in inner:
            column = column.flatten()[column.type.get_field_index(key)]
        if column.nbytes > request.settings.max_record_size:
            for number, value in zip(numbers, column.cast(pa.large_binary())):
                request.check_size(value.as_buffer().size if value.is_valid else 0, f"row {number}")
        texts: list[Text]
        try:
            texts = column.to_pylist()
        except UnicodeDecodeError:
            texts = column.cast(pa.large_binary()).to_pylist()
        if binary := any(isinstance(text, bytes) for text in texts):
            texts = [utf8(text) if isinstance(text, bytes) else text for text in texts]
        if not request.whole:
            return Records(numbers, texts)
        if binary and not inner:
            mended = pa.array([text or None for text in texts], pa.large_string())
            batch = batch.set_column(batch.schema.get_field_index(top), top, mended)
        return Records(numbers, texts, self._rows(batch))
