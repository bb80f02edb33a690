"""The filter under --discard-raw: measure and judge one shard, store what it keeps, and let the rest go.

A shard is judged here by its own columns, before the others have arrived. That verdict only decides which texts stay.
The tombstones come from the filter's usual judging, and a shard that then lacks a text it needs is fetched again.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, locked
from corpus_cli.core.kept import absent_records, write_kept
from corpus_cli.core.manifest import Stored
from corpus_cli.core.query import view
from corpus_cli.core.receipts import cached, read_receipt, write_receipt
from corpus_cli.core.scratch import unique_name
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import intact, record_of
from corpus_cli.core.tasks import advance, advancing, silent
from corpus_cli.core.web import pages
from corpus_cli.stages.download.discarding import Fetch
from corpus_cli.stages.download.taking import CannotFetch
from corpus_cli.stages.filter.judging import Judge, Verdicts
from corpus_cli.stages.filter.measuring import Measure, MeasuredShard
from corpus_cli.stages.filter.steps import Judging


class Held(Struct, frozen=True):
    measured: MeasuredShard
    kept: Stored

    def applied(self, shard: Shard) -> Shard:
        return replace(shard, counts=self.measured.counts, measures=self.measured.measures, kept=self.kept)


class Judged(NamedTuple):
    measured: MeasuredShard
    verdicts: Verdicts
    kept: Stored | None = None  # If the shard was let go.
    unrestored: CorpusError | None = None  # Why it still lacks the text of a restored document.


def _may_go(shard: Shard, judge: Judge, verdicts: Verdicts, restored: Sequence[int]) -> np.ndarray:
    """The records whose text nothing needs. A condition on the text needs it to judge them again."""
    reads_text = not {"text", shard.read.text_field}.isdisjoint(judge.wanted().names)
    with (shard.root / verdicts.rows.path).open("rb") as rows:
        records = [record_of(row) for row in rows if not (reads_text and row.split(b",")[1] == b"where")]
    return np.setdiff1d(np.array(records, np.int64), np.array(restored, np.int64))


@dataclass(frozen=True)
class Condenser:
    measure: Measure
    judgings: dict[str, Judging]  # By subset.
    restored: dict[str, list[int]]  # By the name of the shard.

    def with_lists(self, shard: Shard) -> Shard:
        """The shard with the block lists that spare its pages from extraction."""
        lists = self.judgings[shard.raw.subset].block_lists if shard.raw.extractor else ()
        return replace(shard, block_lists=tuple(each.sha256 for each in lists))

    def receipt_path(self, shard: Shard) -> Path:
        key = fingerprint(self.measure.receipt_path(shard).stem, shard.raw.name)[:24]
        return shard.root / "filter" / "kept" / f"{key}.json"

    def condense(self, fetch: Fetch, shard: Shard) -> None:
        self.hold(fetch, self.with_lists(shard))

    def hold(self, fetch: Fetch, shard: Shard) -> tuple[Held, bool]:
        """What stands in for the shard, and whether it had to be made."""
        held = read_receipt(self.receipt_path(shard), Held)
        if held and intact(shard.root, held.kept, held.measured.measures, held.measured.skipped):
            self._let_go(shard, held)  # The last run may have been killed before it deleted the raw files.
            result = held, False
        else:
            result = self._make(fetch, shard, None), True
        advance(shard.raw.raw_bytes)
        return result

    def judge(self, fetch: Fetch, shard: Shard, held: Held, judge: Judge, scratch: Path) -> Judged:
        verdicts, restored = judge(held.applied(shard), scratch), self.restored.get(shard.raw.name, ())
        absent, may_go = absent_records(shard.root / held.kept.path), _may_go(shard, judge, verdicts, ())
        is_judged, lacking = np.isin(absent, may_go).all(), np.intersect1d(absent, restored).tolist()
        if is_judged and not lacking:
            return Judged(held.measured, verdicts, held.kept)
        with advancing(silent):
            try:
                held = self._make(fetch, shard, judge)
            except CannotFetch as error:
                if not is_judged:
                    raise
                # The filter must finish all the same: while it is unfinished, no restore can be undone.
                names = " ".join(shlex.quote(f"{shard.raw.name}:{record}") for record in lacking)
                fix = f"run `corpus filter` again once it can be had, or do without: `corpus restore --undo {names}`"
                return Judged(held.measured, verdicts, held.kept, CorpusError(error.problem, fix, file=error.file))
            return Judged(held.measured, judge(held.applied(shard), scratch), held.kept)

    def _absent(self, shard: Shard, judge: Judge | None) -> np.ndarray:
        assert shard.measures
        scratch = shard.root / "filter" / f".{unique_name()}.scratch"
        judging, schema = self.judgings[shard.raw.subset], view.stored_schema([shard.root / shard.measures.path])
        try:
            verdicts = (judge := judge or Judge(judging, schema))(shard, scratch)
        except CorpusError:  # The condition may name a field that only other shards have.
            verdicts = (judge := Judge(replace(judging, condition=None), schema))(shard, scratch)
        absent = _may_go(shard, judge, verdicts, self.restored.get(shard.raw.name, ()))
        scratch.unlink()
        return absent

    def _make(self, fetch: Fetch, shard: Shard, judge: Judge | None) -> Held:
        root, path, measures = shard.root, self.receipt_path(shard), self.measure.receipt_path(shard)
        with locked(_lock_path(shard)), advancing(silent):
            if not pages.intact_pages(shard):
                fetch(shard)
            shard.check()
            measured, _ = cached(
                measures,
                MeasuredShard,
                lambda: self.measure.make(shard, measures),
                lambda made: self.measure.is_intact(root, made),
            )
            whole = replace(shard, counts=measured.counts, edits=measured.edits, measures=measured.measures)
            held = Held(measured, write_kept(whole, path.with_suffix(".zst"), self._absent(whole, judge)))
            write_receipt(path, held)
        self._let_go(shard, held)
        return held

    def _let_go(self, shard: Shard, held: Held) -> None:
        edits, store = held.measured.edits, pages.receipt_path(shard)
        paths = [shard.root / shard.raw.path, store, store.with_suffix(".zst")]
        with locked(_lock_path(shard)):
            for path in paths + ([shard.root / edits.file.path] if edits else []):
                path.unlink(missing_ok=True)


def _lock_path(shard: Shard) -> Path:
    """Shards with the same bytes share files, so they take turns."""
    return shard.root / "filter" / "kept" / f"{shard.raw.sha256[:24]}.lock"
