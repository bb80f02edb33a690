"""Files of batches of Python values, such as texts with their fields: pickled as `spooling` does, in a zstd stream."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zstandard

from corpus_cli.core.query.spooling import dumped, loaded
from corpus_cli.core.tables import StoredWriter
from corpus_cli.core.tasks import advance


@contextmanager
def batch_writer(file: StoredWriter, version: int) -> Iterator[Callable[[Any], None]]:
    stream = zstandard.ZstdCompressor(level=1).compressobj()

    def write(batch: Any) -> None:
        file.write(stream.compress(dumped(batch)))

    write({"version": version})
    yield write
    file.write(stream.flush())


def read_batches(path: Path, progress: int = 0) -> Iterator[Any]:
    """The caller has checked the file's hash. Reading all of it advances the task by `progress`."""
    scale, reported = progress / path.stat().st_size, 0
    with path.open("rb") as file:
        batches = loaded(io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file)))
        next(batches)
        for batch in batches:
            yield batch
            advance((position := round(file.tell() * scale)) - reported)
            reported = position
