"""Which documents a question is about: the kept or the removed ones, as far as a condition accepts them.

pyarrow and DuckDB are imported where they are used, since a search for a phrase needs neither.
"""

import heapq
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import DedupManifest, DownloadManifest
from corpus_cli.core.receipts import read_receipt
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tables import changed, record_of, rows_of
from corpus_cli.core.tasks import Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.filter.tombstones import read_tombstones

if TYPE_CHECKING:
    import pyarrow as pa

    from corpus_cli.core.query.sql import Expression
    from corpus_cli.stages.dedup.signatures import Signing

USER, BY_HAND = "user", "removed_by_hand"  # The stage and the reason of what `corpus remove` took out.


class Removal(NamedTuple):
    record: int
    stage: str
    reason: str
    value: str = ""  # What a step of the filter found.


def shards_of(chain: Chain, subset: str | None) -> list[Shard]:
    shards = current_shards(chain)
    chain.held(DownloadManifest).check_subset(subset)
    return [shard for shard in shards if subset in (None, shard.raw.subset)]


def require_removed_text(shards: list[Shard]) -> None:
    if any(shard.kept for shard in shards):
        raise CorpusError(
            "the text of the documents that the filter removed was let go by --discard-raw",
            "ask by their fields and measures, or fetch the shards again with `corpus download --keep-raw`",
        )


def check_measures(shard: Shard) -> None:
    if shard.measures and not shard.measures.is_intact(shard.root):
        raise changed(shard.root / shard.measures.path, "filter")


def _dedup_removals(shard: Shard) -> Iterator[Removal]:
    for table in (table for table in shard.tables if table.stage != "filter"):
        for row in rows_of(shard.root, table):
            yield Removal(record_of(row), table.stage, row.split(b",", 2)[1].decode())


def removals(shard: Shard) -> Iterator[Removal]:
    """Each record that is left out, in order, and why. As in the ledger, a stage's reason comes before a user's."""
    filtered = (Removal(row.record, "filter", row.reason, row.value) for row in read_tombstones(shard))
    restored = set(shard.restored)
    by_stages = (each for each in heapq.merge(filtered, _dedup_removals(shard)) if each.record not in restored)
    by_hand = (Removal(record, USER, BY_HAND) for record in shard.removed)
    merged = heapq.merge(by_stages, by_hand, key=attrgetter("record"))
    return (next(same) for _, same in groupby(merged, attrgetter("record")))


def signing_of(chain: Chain) -> "Signing | None":
    """The task of the last dedup, whose files list each shard's documents."""
    from corpus_cli.stages.dedup.signatures import Signing

    judged = chain.last(DedupManifest)
    return Signing.of(judged.settings) if judged else None


def all_records(shard: Shard, signing: "Signing | None") -> np.ndarray:
    """The record of every document, removed or not. The shard is read only if no stage has listed them."""
    if signing and not shard.kept:  # Of a discarded shard, only the kept documents were signed.
        from corpus_cli.stages.dedup.signatures import DOCUMENT, SignedShard

        path = signing.receipt_path(shard.uncut())
        signed = read_receipt(path, SignedShard, lambda receipt: receipt.counts == shard.counts)
        if signed and signed.documents.is_intact(shard.root):
            return np.fromfile(shard.root / signed.documents.path, DOCUMENT)["record"].astype(np.int64)
    if shard.measures:
        import pyarrow as pa

        from corpus_cli.core.query import view

        check_measures(shard)
        return joined([table["record"].to_numpy() for table in view.tables(shard, pa.schema([]))])
    shard.check(whole=False)
    return joined([np.array(batch.numbers, np.int64) for batch in shard.unjudged().documents()])


def joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *parts])


def among(records: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """np.isin, at a cost that does not grow with `ordered`."""
    return ordered.searchsorted(records, "right") > ordered.searchsorted(records)


@dataclass(frozen=True)
class Selection:
    removed: bool
    where: "Expression | None"
    schema: "pa.Schema"  # The columns that the question needs.

    def tables(self, shard: Shard) -> Iterator["pa.Table"]:
        """`record` and the schema's columns, for the chosen documents of a measured shard, in order."""
        import pyarrow as pa

        from corpus_cli.core.query import view
        from corpus_cli.core.query.sql import evaluator

        check_measures(shard)
        gone = removals(shard)
        following = next(gone, None)
        with evaluator(self.where) if self.where else nullcontext() as condition:
            for table in view.tables(shard, self.schema):
                records, reasons = table["record"].to_numpy(), {}
                while following and following.record <= records[-1]:
                    reasons[following.record] = following.reason
                    following = next(gone, None)
                table = table.filter(pa.array(np.isin(records, list(reasons)) == self.removed))
                if self.removed and "reason" in self.schema.names:
                    column = pa.array(map(reasons.get, table["record"].to_pylist()), pa.string())
                    table = table.drop_columns("reason").append_column("reason", column)
                if condition and self.where:
                    columns = table.select(self.where.columns(self.schema).names)
                    table = table.filter(pa.array(condition.accepts(columns, len(table))))
                if len(table):
                    yield table


def with_measures(workspace: Workspace, shards: list[Shard], executor: Executor, progress: Progress) -> list[Shard]:
    """The same shards, each with a file of measures. Those that no filter has read are measured once."""
    from corpus_cli.stages.filter.measured import measured
    from corpus_cli.stages.filter.measuring import Measure

    if all(shard.measures or Measure({}).receipt_path(shard.uncut()).exists() for shard in shards):
        return measured(shards, executor, silent)
    with workspace.studying():  # Without the lock, the next writer would take the scratch files for leftovers.
        progress("Storing each document's size and fields. Later commands reuse them.")
        return measured(shards, executor, progress)


def stored(shards: list[Shard], schema_of: Callable[[list[Path]], "pa.Schema"]) -> "pa.Schema":
    """A schema of these shards' files of measures. They are hashed only if it cannot be read."""
    try:
        return schema_of([shard.root / shard.measures.path for shard in shards if shard.measures])
    except (OSError, ValueError):
        for shard in shards:
            check_measures(shard)
        raise


def select(
    workspace: Workspace,
    shards: list[Shard],
    removed: bool,
    expressions: dict[str, "Expression"],
    executor: Executor,
    progress: Progress,
) -> tuple[list[Shard], Selection]:
    """The shards with their measures, and a selection that has `bytes` and the columns of these flags' expressions."""
    import pyarrow as pa

    from corpus_cli.core.query import view
    from corpus_cli.stages.filter.measuring import Measure
    from corpus_cli.stages.filter.running import check_columns

    given = {"reason": pa.string()} if removed else {}
    if not shards[0].measures:
        check_columns(list(expressions.values()), shards, Measure({}), given, "corpus stats")
    shards = with_measures(workspace, shards, executor, progress)
    schema = view.with_columns(stored(shards, view.stored_schema), given | {"bytes": pa.int64()})
    names = ["bytes", *(name for expression in expressions.values() for name in expression.columns(schema).names)]
    if removed and not {"text", *(shard.read.text_field for shard in shards)}.isdisjoint(names):
        require_removed_text(shards)
    needed = pa.schema([schema.field(name) for name in dict.fromkeys(names)])
    return shards, Selection(removed, expressions.get("where"), needed)
