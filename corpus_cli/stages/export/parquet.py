"""Kept records as Parquet, one file for each shard, all with one schema so that they load as one data set."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_file
from corpus_cli.core.query.arrow_types import MAX_COLUMNS, Types, json_texts, merge_types, type_of, write_parquet
from corpus_cli.core.settings import MIB
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.core.text.records import Fields
from corpus_cli.stages.export.records import records_of

ROW_GROUP_BYTES = 64 * MIB


def _types(records: Sequence[Fields]) -> Types:
    types: Types = dict.fromkeys(name for record in records for name in record)
    if len(types) > MAX_COLUMNS:
        raise CorpusError(f"the records have over {MAX_COLUMNS} different fields; use --format jsonl")
    return {name: type_of([record.get(name) for record in records]) for name in types}


def _survey(measures: pa.Schema | None, shard: Shard) -> Types:
    shard.check()
    return merge_types(map(_types, records_of(shard, measures)))


def _column(shard: Shard, name: str, kind: pa.DataType | None, values: list[Any]) -> pa.Array:
    if kind is None:
        return json_texts(values)
    try:
        return pa.array(values, kind)
    except pa.ArrowException as error:
        raise CorpusError(
            f"{shard.raw.source}: field {name!r} fits no one type ({error}); use --format jsonl"
        ) from None


def _batches(shard: Shard, measures: pa.Schema | None, types: Types, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for records in records_of(shard, measures):
        yield pa.record_batch(
            [_column(shard, name, kind, [r.get(name) for r in records]) for name, kind in types.items()], schema
        )


def _write(measures: pa.Schema | None, types: Types, task: tuple[Shard, Path]) -> Path | None:
    shard, path = task
    schema = pa.schema({name: pa.string() if kind is None else kind for name, kind in types.items()})
    # Pages end where the content says, so a small change leaves most bytes of the file as they were.
    options = {"use_content_defined_chunking": True, "write_page_index": True}
    with atomic_file(path) as file:
        rows = write_parquet(file.write, schema, _batches(shard, measures, types, schema), ROW_GROUP_BYTES, **options)
    if not rows:
        path.unlink()  # `datasets` fails on a file with no rows.
    return path if rows else None


def export_parquet(
    shards: list[Shard], paths: list[Path], measures: pa.Schema | None, executor: Executor, progress: Progress
) -> list[Path]:
    total = sum(shard.raw.raw_bytes for shard in shards)
    types = merge_types(executor.map(partial(_survey, measures), shards, ticker(progress, "schema", total)))
    if not types:
        return []
    if mixed := [name for name, kind in types.items() if kind is None]:
        progress(f"These fields fit no one Parquet type, and are written as JSON text: {', '.join(mixed)}.")
    written = executor.map(
        partial(_write, measures, types), list(zip(shards, paths)), ticker(progress, "export", total)
    )
    return list(filter(None, written))
