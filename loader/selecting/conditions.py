"""Which of a token array's documents a condition accepts, by the columns and the SQL of `corpus find --where`."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import locked
from corpus_cli.core.query import view
from corpus_cli.core.query.measures import measure_plainly, plain_measures
from corpus_cli.core.query.sql import Evaluator, evaluator, parse
from corpus_cli.core.scratch import clear_leftovers
from corpus_cli.core.settings import MIB, format_size
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import changed
from loader.stored.workspaces import Prepared

SLOW_TO_MEASURE = 1024 * MIB  # Raw bytes.


def _has_text(shard: Shard) -> bool:
    return not shard.is_let_go if shard.discards_raw else (shard.root / shard.raw.path).exists()


def _measured(shards: list[Shard], folder: Path) -> list[Shard]:
    """Each shard with a checked file of measures: the filter's, one that `corpus stats` left, or one in `folder`."""
    for shard in shards:
        if shard.measures and not shard.measures.is_intact(shard.root):
            raise changed(shard.root / shard.measures.path, "filter")
    shards = [shard if shard.measures else plain_measures(shard, folder) for shard in shards]
    lacking = [shard for shard in shards if not shard.measures]
    if absent := next((shard for shard in lacking if not _has_text(shard)), None):
        raise CorpusError(
            f"where= needs the documents' columns, but none are stored for {absent.raw.name}, and its raw text is "
            "not here",
            "run `corpus stats` in the workspace that has the raw shards, which stores them, and then `corpus push` "
            "it again. For a copy that you made yourself, copy its folder filter/measures too",
        )
    if (size := sum(shard.raw.raw_bytes for shard in lacking)) > SLOW_TO_MEASURE:
        message = f"where= reads {format_size(size)} of raw shards for their fields, once, on one core"
        warnings.warn(f"{message}; `corpus stats --dir {shards[0].root}` would use them all", stacklevel=1)
    if not lacking:
        return shards
    with locked(folder / "lock"):  # Other conditions share these files.
        clear_leftovers(folder)
        found = (shard if shard.measures else plain_measures(shard, folder) for shard in shards)
        return [shard if shard.measures else measure_plainly(shard, folder) for shard in found]


def _judge(condition: Evaluator, shard: Shard, schema: pa.Schema, records: np.ndarray) -> np.ndarray:
    """The condition's verdict on each of these records. Others are left out first, as it might fail on them."""
    verdicts = [np.zeros(0, bool)]
    for table in view.tables(shard, schema):
        own = table["record"].to_numpy()
        table = table.filter(pa.array(records.searchsorted(own, "right") > records.searchsorted(own)))
        if len(table):
            verdicts.append(condition.accepts(table.select(schema.names), len(table)))
    return np.concatenate(verdicts)


def verdicts(where: str, data: Prepared, shards: list[Shard], folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each shard of the array: its documents' offsets, and whether each document is accepted."""
    expression = parse(where, "where")
    shards, counts = _measured(shards, folder), {shard.name: shard.counts for shard in data.manifest.shards}
    paths = [shard.root / shard.measures.path for shard in shards if shard.measures]
    schema, by_name = expression.columns(view.stored_schema(paths)), {shard.raw.name: shard for shard in shards}
    with evaluator(expression) as condition:
        for file in data.array.with_indexes():
            shard, offsets = by_name[file.name], file.checked_offsets()
            if not {"text", shard.read.text_field, "bytes", "edited"}.intersection(schema.names):
                shard = replace(shard, cuts=None)  # They change no other column, and need not be there.
            are_accepted = _judge(condition, shard, schema, file.column("records"))
            if shard.counts != counts[file.name] or len(are_accepted) != file.file.document_count:
                raise CorpusError(f"{file.name} has changed since it was tokenized", "run `corpus tokenize`")
            yield offsets, are_accepted
