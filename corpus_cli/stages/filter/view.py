"""The columns that a query sees: the stored measures and fields of any shard under one schema, and the text."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from corpus_cli.core.shards import Shard
from corpus_cli.stages.arrow_types import merge_types
from corpus_cli.stages.filter.columns import GIVEN, as_text

BATCH_ROWS = 1 << 16


def unified(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A column that a shard lacks is null there. One whose types disagree is text."""
    distinct = {schema.serialize().to_pybytes(): schema for schema in schemas}.values()
    types = merge_types(dict(zip(schema.names, schema.types)) for schema in distinct)
    fields = {name: pa.string() if kind is None else kind for name, kind in types.items()}
    fields |= {name: pa.string() for name in ("url", "domain", "language") if fields.get(name) == pa.null()}
    text_fields = [name for schema in distinct if (name := schema.metadata[b"text_field"].decode()) not in fields]
    return pa.schema(fields | dict.fromkeys([*GIVEN, *text_fields], pa.string()))


def stored_schema(paths: Iterable[Path]) -> pa.Schema:
    return unified(map(pq.read_schema, paths))


def with_columns(schema: pa.Schema, types: dict[str, pa.DataType]) -> pa.Schema:
    """The same with these columns, in place of any that have their names."""
    return pa.schema([*(field for field in schema if field.name.lower() not in types), *types.items()])


def measure_schema(paths: Iterable[Path]) -> pa.Schema:
    """The measures alone: no `record`, and none of the records' fields."""
    schemas = list(map(pq.read_schema, paths))
    own = [pa.schema(list(schema)[1 : int(schema.metadata[b"measures"])], schema.metadata) for schema in schemas]
    names = {name for schema in own for name in schema.names}
    return pa.schema([field for field in unified(own) if field.name in names])


def _conformed(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == kind:
        return column
    return as_text(column.to_pylist()) if kind == pa.string() else column.cast(kind, safe=False)


def _texts(shard: Shard) -> Iterator[list[str]]:
    shard.check(whole=False)
    return (batch.texts for batch in shard.unjudged().documents())


def tables(shard: Shard, schema: pa.Schema) -> Iterator[pa.Table]:
    """`record` and these columns, for every document of a measured shard, removed or not, in order.

    The caller has checked the file of measures. The text is read only if the schema has it.
    """
    assert shard.measures
    with pq.ParquetFile(shard.root / shard.measures.path, pre_buffer=False) as file:
        names = [name for name in dict.fromkeys(["record", *schema.names]) if name in file.schema_arrow.names]
        given = {"subset": shard.raw.subset, "shard": shard.raw.name}
        batches = (pa.Table.from_batches([batch]) for batch in _stored_batches(file, names))
        text_names = {"text", shard.read.text_field}.intersection(schema.names).difference(names)
        for stored, texts in _beside(batches, _texts(shard) if text_names else None):
            table = {"record": stored["record"]}
            for field in schema:
                if field.name in names:
                    table[field.name] = _conformed(stored[field.name].combine_chunks(), field.type)
                elif field.name in text_names:
                    table[field.name] = pa.array(texts, pa.large_string())
                else:
                    table[field.name] = pa.repeat(pa.scalar(given.get(field.name), field.type), len(stored))
            yield pa.table(table)


def _stored_batches(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    """A row group at a time, which bounds memory. By leaves, as pyarrow would take a dot in a name for a path."""
    leaves = [index for index, path in enumerate(file.reader.column_paths) if path[0] in names]
    for group in range(file.num_row_groups):
        yield from file.reader.iter_batches(BATCH_ROWS, [group], leaves, use_threads=False)


def _beside(stored: Iterator[pa.Table], texts: Iterator[list[str]] | None) -> Iterator[tuple[pa.Table, list[str]]]:
    """The rows with their texts, cut where a batch of either ends."""
    waiting: list[str] = []
    for table in stored:
        while texts and len(table):
            waiting = waiting or next(texts)
            count = min(len(table), len(waiting))
            yield table.slice(0, count), waiting[:count]
            table, waiting = table.slice(count), waiting[count:]
        if not texts:
            yield table, []
