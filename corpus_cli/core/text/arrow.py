"""Arrow's stream and file formats. `datasets` saves streams."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from corpus_cli.core.text.columns import companions, read_batches, sound, text_column
from corpus_cli.core.text.records import Records, Request

FILE_MARK = b"ARROW1"
END_MARK = b"\xff\xff\xff\xff\0\0\0\0"


def _parts(file: BinaryIO, request: Request) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """The one table of a file, or each of the streams that were joined."""
    size = file.seek(0, 2)
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.read(len(FILE_MARK)) == FILE_MARK:
        reader = pa.ipc.open_file(file, options=options)
        yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        return
    file.seek(max(0, size - len(END_MARK)))
    if file.read() != END_MARK:  # pyarrow takes a cut between two batches for the end.
        raise request.truncated("its Arrow stream")
    file.seek(0)
    while file.tell() < size:
        reader = pa.ipc.open_stream(file, options=options)
        yield reader.schema, iter(reader)


def _checked(batches: Iterator[pa.RecordBatch], columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        batch.validate(full=True)  # Offsets come from the file, and a wrong one would lead outside its buffer.
        yield batch.select(columns) if columns else batch


def read_arrow(file: BinaryIO, request: Request) -> Iterator[Records]:
    """`file` must be able to seek."""
    first = 1
    with sound(request, "Arrow"):
        for schema, batches in _parts(file, request):
            path = text_column(schema, request)
            checked = _checked(batches, None if request.whole else [*path[:1], *companions(schema, path)])
            for records in read_batches(checked, path, request, first):
                first += len(records.numbers)
                yield records
