"""Kept records as JSON Lines, one zstd file for each shard."""

from pathlib import Path

import msgspec
import zstandard

from corpus_cli.core.files import atomic_file
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, ticker


def _write(task: tuple[Shard, Path]) -> Path:
    shard, path = task
    shard.check()
    encoder, compressor = msgspec.json.Encoder(enc_hook=str), zstandard.ZstdCompressor(write_checksum=True)
    with atomic_file(path) as file, compressor.stream_writer(file, closefd=False) as stream:
        for batch in shard.documents(whole=True):
            stream.write(encoder.encode_lines(batch.fields or []))
    return path


def export_jsonl(shards: list[Shard], paths: list[Path], executor: Executor, progress: Progress) -> list[Path]:
    tick = ticker(progress, "export", sum(shard.raw.raw_bytes for shard in shards))
    return executor.map(_write, list(zip(shards, paths)), tick)
