"""Find documents by their text or their columns, or draw a sample."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from corpus_cli.core.errors import Flag
from corpus_cli.core.settings import MIB, require
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import SERIAL, Executor, Progress, advance, advancing, silent, ticker
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.looking.matching import Pattern, excerpt, search, texts_of
from corpus_cli.stages.looking.selection import (
    Selection,
    all_records,
    among,
    joined,
    removals,
    require_removed_text,
    select,
    shards_of,
    signing_of,
)

if TYPE_CHECKING:
    from corpus_cli.stages.dedup.signatures import Signing

# Shards are searched in waves, so that the first names come soon, a reader can stop early, and only one wave's hits
# are held, at 8 bytes each. The waves grow, since workers idle at the end of each.
FIRST_WAVE, MAX_WAVE = 8 * MIB, 1024 * MIB  # Raw bytes for each worker.
Hits = list[tuple[Shard, np.ndarray]]


class Found(NamedTuple):
    document: str
    excerpt: str = ""
    reason: str | None = None  # Why it was removed. It comes with the excerpt.


@dataclass(frozen=True)
class _Question:
    patterns: list[Pattern]
    removed: bool
    selection: Selection | None
    signing: "Signing | None"
    seed: int
    sample: int | None
    limit: int | None

    def _candidates(self, shard: Shard) -> np.ndarray | None:
        """The records that qualify but for their text. None stands for all that are kept."""
        if self.selection:
            return joined([table["record"].to_numpy() for table in self.selection.tables(shard)])
        if self.patterns and not self.removed:
            return None
        gone = np.fromiter(shard.gone(), np.int64)
        return gone if self.removed else np.setdiff1d(all_records(shard, self.signing), gone, assume_unique=True)

    def _matches(self, shard: Shard, candidates: np.ndarray | None) -> np.ndarray:
        parts, count = [], 0
        for records in search(shard.unjudged() if self.removed else shard, self.patterns):
            if candidates is not None:
                records = records[among(records, candidates)]
            parts.append(records)
            count += len(records)
            if self.limit and not self.sample and count >= self.limit:
                break
        return joined(parts)

    def __call__(self, shard: Shard) -> np.ndarray:
        with advancing(silent):  # It may or may not read the shard, which must count once.
            records = self._candidates(shard)
        if records is None or (self.patterns and len(records)):
            records = self._matches(shard, records)
        else:
            advance(shard.raw.raw_bytes)
        return self.drawn([(shard, records)])[0][1] if self.sample else records[: self.limit]

    def _draws(self, shard: Shard, records: np.ndarray) -> np.ndarray:
        """SplitMix64, from a start that the seed and the shard's name give."""
        start = np.frombuffer(hashlib.sha256(f"{self.seed} {shard.raw.name}".encode()).digest(), "<u8")[0]
        values = records.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
        return values ^ values >> np.uint64(31)

    def drawn(self, hits: Hits) -> Hits:
        """The sample: the documents with the lowest draws. A draw depends on no other document, so parts merge."""
        draws = [self._draws(shard, records) for shard, records in hits]
        if not self.sample or sum(map(len, draws)) <= self.sample:
            return hits
        highest = np.partition(np.concatenate(draws), self.sample - 1)[self.sample - 1]
        return [(shard, records[its <= highest]) for (shard, records), its in zip(hits, draws)]


def _waves(shards: list[Shard], workers: int) -> Iterator[list[Shard]]:
    wave, size, room = [], 0, FIRST_WAVE
    for shard in shards:
        wave.append(shard)
        size += shard.raw.raw_bytes
        if size >= room * workers and len(wave) % workers == 0:
            yield wave
            wave, size, room = [], 0, min(4 * room, MAX_WAVE)
    yield wave


def _hits(question: _Question, shards: list[Shard], executor: Executor, progress: Progress) -> Iterator[Hits]:
    tick, held = ticker(progress, "search", sum(shard.raw.raw_bytes for shard in shards)), Hits()
    for wave in _waves(shards, executor.workers):
        hits = [(shard, records) for shard, records in zip(wave, executor.map(question, wave, tick)) if len(records)]
        if question.sample:
            held = [(shard, records) for shard, records in question.drawn(held + hits) if len(records)]
        else:
            yield hits
    yield held


def _described(patterns: list[Pattern], removed: bool, hits: tuple[Shard, np.ndarray]) -> list[Found]:
    shard, records = hits[0], set(hits[1].tolist())
    reasons = {each.record: each.reason for each in removals(shard) if each.record in records} if removed else {}
    return [
        Found(f"{shard.raw.name}:{record}", excerpt(text, patterns), reasons.get(record))
        for record, text in texts_of(shard, records)
    ]


def _found(question: _Question, waves: Iterator[Hits], excerpts: bool, executor: Executor) -> Iterator[Found]:
    left = question.limit
    for hits in waves:
        for index, (shard, records) in enumerate(hits):
            hits[index] = shard, records[:left]
            left = left and max(0, left - len(records))
        hits = [(shard, records) for shard, records in hits if len(records)]
        if excerpts:
            for described in executor.map(partial(_described, question.patterns, question.removed), hits):
                yield from described
        else:
            yield from (Found(f"{shard.raw.name}:{record}") for shard, records in hits for record in records.data)
        if left == 0:
            return


def find(
    workspace: Workspace,
    executor: Executor = SERIAL,
    progress: Progress = silent,
    *,
    text: str | None = None,
    regex: str | None = None,
    where: str | None = None,
    ignore_case: bool = False,
    removed: bool = False,
    subset: str | None = None,
    sample: int | None = None,
    seed: int = 0,
    limit: int | None = None,
    excerpts: bool = False,
) -> Iterator[Found]:
    """The kept documents that meet every condition given, in corpus order. Shards are searched as you iterate.

    Args:
        workspace: The stages before `tokenize` must be current.
        executor: Runs the tasks, such as `Processes()`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        text: A phrase that the text holds, after any edits.
        regex: A regular expression, in RE2's syntax, that matches somewhere in the text.
        where: A DuckDB condition on the fields and measures, as the filter takes.
        ignore_case: For `text` and `regex`.
        removed: Search the removed documents instead. `where` then has the column `reason`.
        subset: Search only this subset.
        sample: Give this many of the matches, drawn uniformly.
        seed: Chooses the sample.
        limit: Stop after this many.
        excerpts: Read each match for its `excerpt` and `reason`.

    Returns:
        For each, its name as `document`, with an `excerpt` and a `reason` if those were asked for.
    """
    for name, count in (("sample", sample), ("limit", limit)):
        require(count is None or count > 0, (Flag(name), " must be at least 1"))
    given = ((text, False), (regex, True))
    patterns = [Pattern(typed, is_regex, ignore_case) for typed, is_regex in given if typed is not None]
    for pattern in patterns:
        pattern.check()
    require(bool(patterns) or not ignore_case, (Flag("ignore_case"), " goes with --text or --regex; in SQL, use ILIKE"))
    chain = workspace.chain()
    shards, selection = shards_of(chain, subset), None
    if removed and patterns:
        require_removed_text(shards)
    if where is not None:
        from corpus_cli.core.query.sql import parse

        shards, selection = select(workspace, shards, removed, {"where": parse(where, "where")}, executor, progress)
    signing = None if patterns or selection else signing_of(chain)
    question = _Question(patterns, removed, selection, signing, seed, sample, limit)
    return _found(question, _hits(question, shards, executor, progress), excerpts, executor)
