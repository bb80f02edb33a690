"""Count documents, bytes and tokens for each value of an expression.

Each task sums its shard's batches into a scratch file. DuckDB then sums those files, and spills to the disk if there
are more values than fit in memory.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from msgspec import Struct

from corpus_cli.core.chain import CURRENT
from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.manifest import TokenFile, TokenizeManifest
from corpus_cli.core.query.sql import SANDBOX, Expression, evaluator, parse
from corpus_cli.core.settings import require
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import changed
from corpus_cli.core.tasks import SERIAL, Executor, Progress, advance, advancing, silent, ticker
from corpus_cli.core.token_files import INDEX
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.looking.selection import Selection, joined, select, shards_of

MAX_ROWS = 10_000  # Unless more are asked for.
MEMORY = "400MiB"
_SUMS = ("documents", "bytes", "tokens")
_SUMMED = ", ".join(f"sum({name})::BIGINT AS {name}" for name in _SUMS)


class Row(Struct, frozen=True):
    value: Any
    documents: int
    bytes: int
    tokens: int | None


class Stats(Struct, frozen=True):
    rows: list[Row]
    total: Row  # Of every value, also those past the limit.
    values: int


def _token_counts(root: Path, files: list[TokenFile]) -> tuple[np.ndarray, np.ndarray]:
    """The records of a shard's token files, in order, and the tokens of each."""
    records, counts = [], []
    for file in files:
        path, layout, count = root / file.path, file.layout, file.document_count
        if not path.exists():
            raise changed(path, "tokenize")
        offsets = np.fromfile(path, INDEX, count + 1, offset=layout.offsets)
        records.append(np.fromfile(path, INDEX, count, offset=layout.records))
        mask = np.fromfile(path, INDEX, 2 * file.mask.ranges, offset=layout.mask or 0).tobytes() if file.mask else b""
        if hashlib.sha256(offsets.tobytes() + records[-1].tobytes() + mask).hexdigest() != file.index_sha256:
            raise changed(path, "tokenize")
        counts.append(np.diff(offsets))
    order = joined(records).argsort()
    return joined(records)[order], joined(counts)[order]


def _summed(table: pa.Table) -> pa.Table:
    if pa.types.is_nested(table["value"].type):  # pyarrow cannot group by these.
        return table
    sums = table.group_by("value", use_threads=False).aggregate([(name, "sum") for name in _SUMS])
    return pa.table({"value": sums["value"]} | {name: sums[f"{name}_sum"] for name in _SUMS})


@dataclass(frozen=True)
class _Counting:
    selection: Selection
    by: Expression

    def _tables(self, shard: Shard, files: list[TokenFile]) -> Iterator[pa.Table]:
        records, counts = _token_counts(shard.root, files)
        names = self.by.columns(self.selection.schema).names
        with evaluator(self.by) as sql:
            for table in self.selection.tables(shard):
                ones = np.ones(len(table), np.int64)
                tokens = counts[records.searchsorted(table["record"].to_numpy())] if files else 0 * ones
                values = sql.values(table.select(names), len(table))
                yield _summed(pa.table({"value": values, "documents": ones, "bytes": table["bytes"], "tokens": tokens}))

    def __call__(self, task: tuple[Shard, list[TokenFile], Path]) -> Path | None:
        shard, files, path = task
        writer = None
        with ExitStack() as stack, advancing(silent):
            for table in self._tables(shard, files):
                writer = writer or stack.enter_context(pa.ipc.new_stream(str(path), table.schema))
                writer.write_table(table)
        advance(shard.raw.raw_bytes)
        return path if writer else None


def _batches(paths: list[Path]) -> Iterator[pa.RecordBatch]:
    for path in paths:
        with path.open("rb") as file:
            yield from pa.ipc.open_stream(file)


def _largest(paths: list[Path], folder: str, limit: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The first rows, and the sums of all with the number of `values`."""
    schema = next(_batches(paths)).schema
    with duckdb.connect(config=SANDBOX | {"memory_limit": MEMORY, "temp_directory": folder}) as connection:
        connection.register("parts", pa.RecordBatchReader.from_batches(schema, _batches(paths)))
        try:
            connection.sql("SET TimeZone = 'UTC'")
            connection.sql(f"CREATE TEMP TABLE sums AS SELECT value, {_SUMMED} FROM parts GROUP BY value")
            rows = connection.sql("FROM sums ORDER BY documents DESC, bytes DESC, value").limit(limit).to_arrow_table()
            totals = connection.sql(f"SELECT {_SUMMED}, count(*) AS values FROM sums").to_arrow_table()
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            problem = f"the values could not be counted ({str(error).splitlines()[0]})"
            raise CorpusError(problem, "count by a shorter value, or set TMPDIR to a disk with more room") from None
    return rows.to_pylist(), totals.to_pylist()[0]


def stats(
    workspace: Workspace,
    by: str = "subset",
    executor: Executor = SERIAL,
    progress: Progress = silent,
    *,
    where: str | None = None,
    removed: bool = False,
    subset: str | None = None,
    limit: int = MAX_ROWS,
) -> Stats:
    """Count the kept documents, their bytes of text and their tokens, for each value of an expression.

    Args:
        workspace: The stages before `tokenize` must be current. Unless that is too, `tokens` are None.
        by: A DuckDB expression of the fields and measures, such as `domain` or `bytes // 1000`.
        executor: Runs the tasks, such as `Processes()`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        where: Count only the documents that this condition accepts.
        removed: Count the removed documents instead. They have the column `reason`, and no tokens.
        subset: Count only this subset.
        limit: The most rows to give.

    Returns:
        The `rows` with the most documents first, the `total` of all values, and how many `values` there are.
    """
    require(0 < limit < 2**62, (Flag("limit"), " must be from 1 to 2**62"))
    expressions = {flag: parse(text, flag) for flag, text in (("by", by), ("where", where)) if text is not None}
    chain = workspace.chain()
    shards, selection = select(workspace, shards_of(chain, subset), removed, expressions, executor, progress)
    has_tokens = chain.states[TokenizeManifest] == CURRENT and not removed
    files = {entry.name: entry.files for entry in chain.held(TokenizeManifest).shards} if has_tokens else {}

    def row(sums: dict[str, Any]) -> Row:
        return Row(sums.get("value"), sums["documents"], sums["bytes"], sums["tokens"] if has_tokens else None)

    with tempfile.TemporaryDirectory(prefix="corpus-stats-") as folder:
        tasks = [(shard, files.get(shard.raw.name, []), Path(folder, str(i))) for i, shard in enumerate(shards)]
        tick = ticker(progress, "count", sum(shard.raw.raw_bytes for shard in shards))
        if not (paths := list(filter(None, executor.map(_Counting(selection, expressions["by"]), tasks, tick)))):
            return Stats([], row(dict.fromkeys(_SUMS, 0)), 0)
        rows, totals = _largest(paths, folder, limit)
    return Stats(list(map(row, rows)), row(totals), totals["values"])
