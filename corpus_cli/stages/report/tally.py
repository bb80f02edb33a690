"""Count what became of every document, from the stored measures and the tombstones. No text is read."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpus_cli.core.cuts import bytes_cut, check_cuts
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.query import view
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, advance, ticker
from corpus_cli.stages.filter.rules.table import Rule
from corpus_cli.stages.filter.tombstones import MAX_CELL
from corpus_cli.stages.looking import selection
from corpus_cli.stages.looking.names import Place
from corpus_cli.stages.report.examples import EXAMPLES, Example, Examples, from_few_shards, nearest
from corpus_cli.stages.report.limits import Spread, in_force

MAX_VALUES = 10_000  # Domains or languages that are tracked at a time.
SHARDS_AT_ONCE = 64  # Their tallies are held together. It is fixed, so that the page does not depend on the workers.
GROUPS = ("domain", "language")


class Fate(NamedTuple):
    stage: str
    reason: str


KEPT, BY_HAND = Fate("", "kept"), Fate(selection.USER, selection.BY_HAND)


@dataclass
class Commonest:
    """Documents by the value of a column. Rare values are forgotten, so a count may be short by up to `error`."""

    kept: Counter[str] = field(default_factory=Counter)
    removed: Counter[str] = field(default_factory=Counter)
    error: int = 0

    def add(self, other: "Commonest") -> None:
        self.kept.update(other.kept)
        self.removed.update(other.removed)
        self.error += other.error
        if len(values := self.kept.keys() | self.removed.keys()) > MAX_VALUES:
            rare = sorted((-self.kept[value] - self.removed[value], value) for value in values)[MAX_VALUES // 2 :]
            self.error -= rare[0][0]
            for _, value in rare:
                del self.kept[value], self.removed[value]


@dataclass
class Tally:
    """Of one shard or of many. Bytes are those that a document had when it met its fate."""

    counts: Counter[str] = field(default_factory=Counter)  # Shards, records, skipped ones, and what edits and cuts did.
    documents: Counter[Fate] = field(default_factory=Counter)
    bytes: Counter[Fate] = field(default_factory=Counter)
    cuts: Counter[str] = field(default_factory=Counter)  # By column, in documents that passed the filter.
    lengths: np.ndarray = field(default_factory=lambda: np.zeros((2, 64), np.int64))  # Kept, removed; by powers of 2.
    groups: dict[str, Commonest] = field(default_factory=lambda: {name: Commonest() for name in GROUPS})
    spreads: dict[Rule, Spread] = field(default_factory=dict)
    examples: list[Examples] = field(default_factory=list)  # Of each shard that may be quoted.

    def add(self, other: "Tally") -> None:
        for name in ("counts", "documents", "bytes", "cuts"):
            getattr(self, name).update(getattr(other, name))
        self.lengths += other.lengths
        for name, group in other.groups.items():
            self.groups[name].add(group)

    @property
    def places(self) -> list[Place]:
        return [example.place for side in nearest(self.examples).values() for example in side]


def _by_value(column: pa.ChunkedArray, chosen: np.ndarray) -> Counter[str]:
    found = pc.value_counts(pc.utf8_slice_codeunits(column.filter(chosen).drop_null(), 0, MAX_CELL))
    return Counter(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist())))


def _count(
    tally: Tally, table: pa.Table, fates: list[Fate], codes: np.ndarray, passes: np.ndarray, lost: np.ndarray
) -> None:
    """`lost` is the bytes that dedup cut from each document."""
    before, after = table["original_bytes"].to_numpy(), table["bytes"].to_numpy()
    sizes = np.bincount(codes, np.where(passes, after - lost, before), len(fates))
    tally.documents.update(dict(zip(fates, np.bincount(codes, minlength=len(fates)).tolist())))
    tally.bytes.update(dict(zip(fates, map(int, sizes))))
    tally.counts.update(edited=int(table["edited"].to_numpy()[passes].sum()), cut=int((before - after)[passes].sum()))
    tally.counts.update(with_passages=int((lost > 0).sum()), passages=int(lost.sum()))
    np.add.at(tally.lengths, ((codes > 0).astype(int), np.log2(before).astype(int)), 1)
    for name, group in tally.groups.items():
        group.add(Commonest(_by_value(table[name], codes == 0), _by_value(table[name], codes > 0)))


def _apply(
    tally: Tally, shard: Shard, rule: Rule, table: pa.Table, has_its_name: np.ndarray, passes: np.ndarray
) -> None:
    """Add to a rule's histogram and examples. A function may give a rule's name as its reason."""
    values, records, [examples] = table[rule.column].to_numpy(), table["record"].to_numpy(), tally.examples
    refuses = rule.refuses(values)
    if rule not in tally.spreads:
        tally.spreads[rule] = Spread.empty(rule, values.dtype.kind != "f")
    tally.spreads[rule].add(rule, values, np.select([passes, has_its_name & refuses], [0, 1], 2))
    for side, chosen in (("removed", has_its_name & refuses), ("passed", passes & ~refuses)):
        rows = np.flatnonzero(chosen)
        distances = np.abs(values[rows] - float(rule.limit))
        found = [
            Example(float(distances[i]), Place(shard.raw, int(records[rows[i]])), values[rows[i]].item())
            for i in np.argsort(distances, kind="stable")[:EXAMPLES]
        ]
        examples[rule.name, side] = nearest([examples, {(rule.name, side): found}])[rule.name, side]


def _tally(filters: Filters, shard: Shard) -> Tally:
    assert shard.measures and shard.counts
    selection.check_measures(shard)
    check_cuts(shard.root, shard.cuts)
    steps = filters.of(shard.raw.subset)
    rules, measuring = in_force(steps)
    cuts = [f"cut_{name}" for name, _ in measuring.line_rules] + ["emails", "ip_addresses"] * steps.mask_pii
    names = {"original_bytes", "bytes", "edited", *cuts, *(rule.column for rule in rules)}
    stored = view.stored_schema([shard.root / shard.measures.path])
    schema = pa.schema([column for column in stored if column.name in names] + [(name, pa.string()) for name in GROUPS])

    tally = Tally(Counter(shard.raw.ledger() | shard.counts.ledger()), examples=[{}])
    removals, [examples], have_limits = selection.removals(shard), tally.examples, {rule.name for rule in rules}
    following = next(removals, None)
    for table in view.tables(shard.uncut(), schema):
        records, fates, gone = table["record"].to_numpy(), {KEPT: 0}, {}
        last = int(records[-1])
        while following and following.record <= last:
            record, fate = following.record, Fate(following.stage, following.reason)
            gone[record] = fates.setdefault(fate, len(fates))
            if fate.stage == "filter" and fate.reason not in have_limits:
                first = examples.setdefault((fate.reason, "removed"), [])
                if len(first) < EXAMPLES:
                    first.append(Example(0, Place(shard.raw, record), following.value))
            following = next(removals, None)
        codes = np.zeros(len(table), np.int64)
        codes[np.searchsorted(records, list(gone))] = list(gone.values())
        passes = np.array([fate.stage != "filter" for fate in fates])[codes]
        _count(tally, table, list(fates), codes, passes, bytes_cut(shard.root, shard.cuts, records))
        tally.cuts.update({name: int(table[name].to_numpy()[passes].sum()) for name in cuts})
        for rule in rules:
            _apply(tally, shard, rule, table, codes == fates.get(Fate("filter", rule.name), -1), passes)
        advance(len(table))
    return tally


def tally_subsets(shards: list[Shard], filters: Filters, executor: Executor, progress: Progress) -> dict[str, Tally]:
    tallies = {shard.raw.subset: Tally() for shard in shards}
    tick = ticker(progress, "count", sum(shard.counts.documents for shard in shards if shard.counts), "documents")
    for start in range(0, len(shards), SHARDS_AT_ONCE):
        some = shards[start : start + SHARDS_AT_ONCE]
        for shard, its in zip(some, executor.map(partial(_tally, filters), some, tick)):
            (tally := tallies[shard.raw.subset]).add(its)
            tally.examples += its.examples
            for rule, spread in its.spreads.items():
                if tally.spreads.setdefault(rule, spread) is not spread:
                    tally.spreads[rule].counts += spread.counts
        for tally in tallies.values():
            tally.examples = from_few_shards(tally.examples)
    return tallies
