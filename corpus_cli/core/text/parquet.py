"""Parquet: the text column alone, a few pages at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from corpus_cli.core.files import CHUNK
from corpus_cli.core.settings import MIB
from corpus_cli.core.text.columns import companions, is_conversation, read_batches, sound, text_column
from corpus_cli.core.text.records import MAX_RECORDS, Records, Request

MAX_STEP = 128  # Rows decoded at once, before their size is known. A step costs about 10 microseconds.
BUFFER = 8 * MIB


class Parquet:
    def __init__(self, file: Any, request: Request, metadata: pq.FileMetaData | None = None) -> None:
        self._request, field = request, request.settings.text_field
        with sound(request, "Parquet"):
            self._file = pq.ParquetFile(
                file, metadata=metadata, pre_buffer=False, buffer_size=BUFFER, page_checksum_verification=True
            )
            self._path = text_column(schema := self._file.schema_arrow, request)
        self._names = [field, *companions(schema, self._path)]
        self.metadata = self._file.metadata
        paths = [self.metadata.schema.column(index).path for index in range(self.metadata.num_columns)]
        self._columns = [index for index, path in enumerate(paths) if path == field or not self._path]
        if is_conversation(schema, self._path):
            self._columns = [index for index, path in enumerate(paths) if path.startswith(f"{field}.")]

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
        request, first = self._request, 1
        wanted = None if groups is None else set(groups)
        for group, size in enumerate(self.text_bytes()):
            rows = self.metadata.row_group(group).num_rows
            if rows and (wanted is None or group in wanted):
                request.check_size(size / rows - 1024, f"row {first}")  # The mean, less what encoding adds.
                number = first
                with sound(request, "Parquet"):
                    for records in read_batches(self._steps(group), self._path, request, first):
                        number += len(records.numbers)
                        yield records
                if number != first + rows:
                    raise request.damaged(f"rows from {number} on are missing")
            first += rows

    def _steps(self, group: int) -> Iterator[pa.RecordBatch]:
        """A few rows at a time, and fewer while they are large.

        The footer cannot size a step: it gives only a total, in which a dictionary's entry counts once.
        """
        request = self._request
        columns = self._names if self._path and not request.whole else None
        coded = None
        for batch in self._file.iter_batches(1, [group], columns, use_threads=False):
            yield batch
            if coded is None:
                coded = [index for index, kind in enumerate(batch.schema.types) if pa.types.is_dictionary(kind)]
            # A column that stays a dictionary brings a copy of all its entries with every step, so more rows share it.
            shared = sum(batch.column(index).dictionary.get_total_buffer_size() for index in coded)
            fitting = max(CHUNK, shared) * len(batch) // max(1, batch.get_total_buffer_size() - shared)
            most = MAX_RECORDS if shared > CHUNK else MAX_STEP
            self._file.reader.set_batch_size(max(1, min(fitting, 8 * len(batch), most)))
