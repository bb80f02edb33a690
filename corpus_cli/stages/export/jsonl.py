"""Kept records as JSON Lines, one zstd file for each shard."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import zstandard

from corpus_cli.core.files import atomic_file
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.stages.export.records import records_of

if TYPE_CHECKING:
    import pyarrow as pa


def _write(measures: "pa.Schema | None", task: tuple[Shard, Path]) -> Path:
    shard, path = task
    shard.check()
    encoder, compressor = msgspec.json.Encoder(enc_hook=str), zstandard.ZstdCompressor(write_checksum=True)
    with atomic_file(path) as file, compressor.stream_writer(file, closefd=False) as stream:
        for records in records_of(shard, measures):
            stream.write(encoder.encode_lines(records))
    return path


def export_jsonl(
    shards: list[Shard], paths: list[Path], measures: "pa.Schema | None", executor: Executor, progress: Progress
) -> list[Path]:
    tick = ticker(progress, "export", sum(shard.raw.raw_bytes for shard in shards))
    return executor.map(partial(_write, measures), list(zip(shards, paths)), tick)
