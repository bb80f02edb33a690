"""Kept records as Parquet, one file for each shard, all with one schema so that they load as one data set."""

import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_file
from corpus_cli.core.settings import MIB
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.core.text.records import Fields

ROW_GROUP_BYTES = 64 * MIB
MAX_COLUMNS = 1000
MAX_LEAVES = 256  # In one column. An object with more keys is used as a map, and is written as JSON.
Types = dict[str, pa.DataType | None]  # None for a field that no one type fits. It is written as JSON text.


def _leaves(kind: pa.DataType, depth: int = 0) -> float:
    if depth > 16 or (pa.types.is_struct(kind) and not kind.num_fields):  # Parquet cannot hold these.
        return float("inf")
    return sum(_leaves(kind.field(i).type, depth + 1) for i in range(kind.num_fields)) or 1


def _unify(left: pa.DataType | None, right: pa.DataType | None) -> pa.DataType | None:
    if left is None or right is None:
        return None
    try:
        schemas = [pa.schema([("value", left)]), pa.schema([("value", right)])]
        kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return None
    return kind if _leaves(kind) <= MAX_LEAVES else None


def _merge(parts: Iterable[Types]) -> Types:
    merged: Types = {}
    for part in parts:
        merged |= {name: _unify(merged.get(name, pa.null()), kind) for name, kind in part.items()}
    return merged


def _booleans(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_booleans, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool)


def _types(records: Sequence[Fields]) -> Types:
    types: Types = dict.fromkeys(name for record in records for name in record)
    if len(types) > MAX_COLUMNS:
        raise CorpusError(f"the records have over {MAX_COLUMNS} different fields; use --format jsonl")
    for name in types:
        try:
            column = pa.array(values := [record.get(name) for record in records])
            # pyarrow takes a boolean that follows a float for 1.0 or 0.0.
            is_changed = "double" in str(column.type) and _booleans(values) != _booleans(column.to_pylist())
            types[name] = None if is_changed else column.type
        except (pa.ArrowException, OverflowError, TypeError):
            types[name] = None
    return types


def _survey(shard: Shard) -> Types:
    shard.check()
    return _merge(_types(batch.fields or []) for batch in shard.documents(whole=True))


def _column(shard: Shard, name: str, kind: pa.DataType | None, values: list[Any]) -> pa.Array:
    if kind is None:
        texts = [None if value is None else msgspec.json.encode(value, enc_hook=str) for value in values]
        return pa.array(texts, pa.string())
    try:
        return pa.array(values, kind)
    except pa.ArrowException as error:
        raise CorpusError(
            f"{shard.raw.source}: field {name!r} fits no one type ({error}); use --format jsonl"
        ) from None


def _row_groups(shard: Shard, types: Types, schema: pa.Schema) -> Iterator[pa.Table]:
    group: list[pa.RecordBatch] = []
    for batch in shard.documents(whole=True):
        if records := batch.fields:
            columns = [_column(shard, name, kind, [r.get(name) for r in records]) for name, kind in types.items()]
            group.append(pa.record_batch(columns, schema))
        if sum(part.nbytes for part in group) >= ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group = []
    if group:
        yield pa.Table.from_batches(group)


def _drain(buffer: io.BytesIO, file: BinaryIO) -> None:
    file.write(buffer.getvalue())
    buffer.seek(0)
    buffer.truncate()


def _write(types: Types, task: tuple[Shard, Path]) -> Path | None:
    shard, path = task
    schema = pa.schema({name: pa.string() if kind is None else kind for name, kind in types.items()})
    # pyarrow aborts the process if a write fails while it cuts pages, so it writes each row group to memory.
    buffer, rows = io.BytesIO(), 0
    with atomic_file(path) as file:
        # Pages end where the content says, so a small change leaves most bytes of the file as they were.
        with pq.ParquetWriter(
            buffer, schema, compression="zstd", use_content_defined_chunking=True, write_page_index=True
        ) as writer:
            for group in _row_groups(shard, types, schema):
                writer.write_table(group)
                rows += len(group)
                del group  # Or it would be held while the next is read.
                _drain(buffer, file)
        _drain(buffer, file)
    if not rows:
        path.unlink()  # `datasets` fails on a file with no rows.
    return path if rows else None


def export_parquet(shards: list[Shard], paths: list[Path], executor: Executor, progress: Progress) -> list[Path]:
    total = sum(shard.raw.raw_bytes for shard in shards)
    types = _merge(executor.map(_survey, shards, ticker(progress, "schema", total)))
    if not types:
        return []
    if mixed := [name for name, kind in types.items() if kind is None]:
        progress(f"These fields fit no one Parquet type, and are written as JSON text: {', '.join(mixed)}.")
    written = executor.map(partial(_write, types), list(zip(shards, paths)), ticker(progress, "export", total))
    return list(filter(None, written))
