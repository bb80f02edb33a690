"""From records that need not agree to Parquet: one Arrow type for each field, and one writer."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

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


def merge_types(parts: Iterable[Types]) -> Types:
    merged: Types = {}
    for part in parts:
        merged |= {name: _unify(merged.get(name, pa.null()), kind) for name, kind in part.items()}
    return merged


def _booleans(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_booleans, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool)


def type_of(values: list[Any]) -> pa.DataType | None:
    try:
        column = pa.array(values)
        # pyarrow takes a boolean that follows a float for 1.0 or 0.0.
        is_changed = "double" in str(column.type) and _booleans(values) != _booleans(column.to_pylist())
    except (pa.ArrowException, OverflowError, TypeError):
        return None
    return None if is_changed else column.type


def json_texts(values: list[Any]) -> pa.Array:
    """The column of a field that no one type fits."""
    texts = [None if value is None else msgspec.json.encode(value, enc_hook=str) for value in values]
    return pa.array(texts, pa.string())


def write_parquet(
    write: Callable[[bytes], object],
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    group_bytes: int,
    **options: Any,
) -> int:
    """Write row groups of about `group_bytes`, and return the number of rows.

    pyarrow aborts the process if it closes a file after a failed write, so it writes each row group to memory.
    """
    buffer, rows, size = io.BytesIO(), 0, 0
    group: list[pa.RecordBatch] = []

    def drain() -> None:
        write(buffer.getvalue())
        buffer.seek(0)
        buffer.truncate()

    with pq.ParquetWriter(buffer, schema, compression="zstd", **options) as writer:
        for batch in batches:
            group.append(batch)
            rows, size = rows + len(batch), size + batch.nbytes
            if size >= group_bytes:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
                drain()
        if group:
            writer.write_table(pa.Table.from_batches(group))
    drain()
    return rows
