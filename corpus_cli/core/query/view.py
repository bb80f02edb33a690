"""The columns that a query sees: the stored measures and fields of any shard under one schema, and the text."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpus_cli.core.cuts import bytes_cut, check_cuts
from corpus_cli.core.query.column_types import TEXT, conformed, merged
from corpus_cli.core.query.columns import GIVEN, OWN_NAME, field_names
from corpus_cli.core.shards import Shard

BATCH_ROWS = 1 << 16
# What a column holds: "measure:NAME" or "field:NAME". Its name does not tell, since a function may add `score` in
# one shard, while in the next `score` is the records' own.
_HOLDS = b"holds"


def _columns(stored: pa.Schema) -> dict[str, pa.Field]:
    """A file's columns, by what they hold."""
    count, columns = int(stored.metadata[b"measures"]), list(stored)
    own = {(field.metadata or {}).get(OWN_NAME, field.name.encode()).decode(): field for field in columns[count:]}
    return {f"measure:{field.name}": field for field in columns[:count]} | {f"field:{n}": f for n, f in own.items()}


def unified(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A column that a shard lacks is null there. One whose types disagree is text."""
    distinct = {schema.serialize().to_pybytes(): schema for schema in schemas}.values()
    types = merged({holds: field.type for holds, field in _columns(schema).items()} for schema in distinct)
    names = {holds: holds.removeprefix("measure:") for holds in types if holds.startswith("measure:")}
    own = field_names([holds.removeprefix("field:") for holds in types if holds not in names], names.values())
    names |= {f"field:{field}": name for field, name in own.items()}
    types |= {h: TEXT for h, name in names.items() if name in ("url", "domain", "language") and types[h] == pa.null()}
    fields = [pa.field(name, types[holds], metadata={_HOLDS: holds}) for holds, name in names.items()]
    texts = [name for schema in distinct if (name := schema.metadata[b"text_field"].decode()) not in names.values()]
    return pa.schema([*fields, *dict.fromkeys([*GIVEN, *texts], TEXT).items()])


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


def _stored_names(schema: pa.Schema, stored: pa.Schema) -> dict[str, str]:
    """What a file calls those of these columns that it has."""
    columns = {holds.encode(): field.name for holds, field in _columns(stored).items()}
    holds = {field.name: (field.metadata or {}).get(_HOLDS) for field in schema}
    names = {name: columns.get(what) if what else name for name, what in holds.items()}
    return {name: its for name, its in names.items() if its is not None and its in stored.names}


def _texts(shard: Shard) -> Iterator[list[str]]:
    shard.check(whole=False)
    return (batch.texts for batch in shard.unjudged().documents())


def tables(shard: Shard, schema: pa.Schema) -> Iterator[pa.Table]:
    """`record` and these columns, for every document of a measured shard, removed or not, in order.

    The caller has checked the file of measures. The text is read only if the schema has it.
    """
    assert shard.measures
    check_cuts(shard.root, shard.cuts)
    with pq.ParquetFile(shard.root / shard.measures.path, pre_buffer=False) as file:
        names = _stored_names(schema, file.schema_arrow)
        given = {"subset": shard.raw.subset, "shard": shard.raw.name}
        batches = (pa.Table.from_batches([batch]) for batch in _stored_batches(file, ["record", *names.values()]))
        text_names = {"text", shard.read.text_field}.intersection(schema.names).difference(names)
        for stored, texts in _beside(batches, _texts(shard) if text_names else None):
            table = {"record": stored["record"]}
            for field in schema:
                if field.name in names:
                    table[field.name] = conformed(stored[names[field.name]].combine_chunks(), field.type)
                elif field.name in text_names:
                    table[field.name] = pa.array(texts, pa.large_string())
                else:
                    table[field.name] = pa.repeat(pa.scalar(given.get(field.name), field.type), len(stored))
            yield pa.table(_after_cuts(shard, table) if shard.cuts else table)


def _after_cuts(shard: Shard, table: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """The measures were stored before dedup cut any line."""
    lost = bytes_cut(shard.root, shard.cuts, table["record"].to_numpy())
    for name, change in (("bytes", np.subtract), ("edited", np.logical_or)):
        if name in table:
            table[name] = pa.array(change(table[name].to_numpy(zero_copy_only=False), lost), table[name].type)
    return table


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
