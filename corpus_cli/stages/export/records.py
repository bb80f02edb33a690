"""A shard's kept records, with their measures as fields on request."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from corpus_cli.core.errors import some
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Progress
from corpus_cli.core.text.records import Fields
from corpus_cli.stages.looking.selection import Selection, stored

if TYPE_CHECKING:
    import pyarrow as pa

RENAMED = "measure_"  # In front of a measure whose name a field has.
ROWS_AT_A_TIME = 4096


def measure_schema(shards: list[Shard], progress: Progress) -> "pa.Schema":
    """The measures of these shards. Each has the `name` that it gets in every record as its metadata."""
    import pyarrow as pa

    from corpus_cli.core.query import view
    from corpus_cli.core.query.columns import SHADOWED

    measures, columns = stored(shards, view.measure_schema), stored(shards, view.stored_schema).names
    taken = {name.lower().removeprefix(SHADOWED) for name in columns if name not in measures.names}
    names = {}
    for measure in measures.names:
        names[measure] = measure
        while names[measure].lower() in taken:
            names[measure] = RENAMED + names[measure]
    if renamed := [name for measure, name in names.items() if name != measure]:
        progress(f"The records have fields with the names of measures, so those measures are {some(renamed, 20)}.")
    return pa.schema([field.with_metadata({**field.metadata, b"name": names[field.name]}) for field in measures])


def _measures(shard: Shard, schema: "pa.Schema") -> Iterator[Fields]:
    names = [field.metadata[b"name"].decode() for field in schema]
    for table in Selection(False, None, schema).tables(shard):
        for batch in table.select(schema.names).rename_columns(names).to_batches(ROWS_AT_A_TIME):
            yield from batch.to_pylist()


def _joined(record: Fields, measures: Fields) -> Fields:
    """A field is never overwritten. One that has a measure's name and value, as `url` has, stands for both."""
    joined = dict(record)
    for name, value in measures.items():
        while joined.get(name) is not None and joined[name] != value:
            name = RENAMED + name
        if joined.get(name) is None:
            joined[name] = value
    return joined


def records_of(shard: Shard, measures: "pa.Schema | None") -> Iterator[Sequence[Fields]]:
    """In batches. The caller has checked the shard."""
    batches = (batch.fields or [] for batch in shard.documents(whole=True))
    if measures is None:
        return batches
    rows = _measures(shard, measures)
    return ([_joined(record, next(rows)) for record in records] for records in batches)
