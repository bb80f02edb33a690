"""Tombstones: one CSV table in source order, which the manifest hashes whole and shard by shard."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core import overrides
from corpus_cli.core.manifest import JudgedShard, Restored
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import StoredWriter
from corpus_cli.stages.dedup.cut_table import write_cuts
from corpus_cli.stages.dedup.groups import Evidence
from corpus_cli.stages.dedup.judge_kernels import (
    CONTAMINATED,
    DUPLICATE,
    KEPT,
    MILLION,
    OTHER,
    OTHER_RECORD,
    REPEATED,
    SIMILARITY,
    STATE,
)
from corpus_cli.stages.dedup.passages import FoundCuts
from corpus_cli.stages.dedup.verdicts import read_verdicts


class Tombstone(NamedTuple):
    document: str
    reason: str
    keeper: str
    similarity: str
    item: str


REPEATED_PASSAGES = "repeated_passages"
HEADER = ",".join(Tombstone._fields).encode() + b"\n"
Spared = dict[str, str]  # For each restored document, the row that it would have, or "" if it would be kept anyway.


def read_tombstones(path: Path) -> Iterator[Tombstone]:
    with path.open(encoding="ascii") as table:
        next(table)
        for line in table:
            yield Tombstone(*line.rstrip("\n").split(","))


def _rows(
    names: list[str],
    index: int,
    evidence: Evidence,
    verdicts_path: Path,
    repeated: np.ndarray,
    restored: list[int],
    totals: np.ndarray,
    spared: Spared,
) -> Iterator[bytes]:
    """One shard's rows, whose states are added to `totals`. No value needs quoting: a name holds no comma or quote."""
    name, starts = names[index], evidence.corpus.start_array
    for skip, documents, verdicts in read_verdicts(evidence.corpus, verdicts_path, index):
        if len(repeated):
            verdicts[np.isin(documents["record"], repeated), STATE] = REPEATED
        is_restored = np.isin(documents["record"], restored)
        totals += np.bincount(np.where(is_restored, KEPT, verdicts[:, STATE]), minlength=len(totals))
        gone = np.flatnonzero(verdicts[:, STATE])
        records, verdicts = documents["record"][gone].tolist(), verdicts[gone]
        keepers = (np.searchsorted(starts, verdicts[:, OTHER], "right") - 1).tolist()
        values, places = np.unique(verdicts[:, SIMILARITY], return_inverse=True)
        shown = [f"{value / MILLION:.6f}" for value in values.tolist()]
        rows = [
            f"{name}:{record},duplicate,{names[keeper]}:{keeper_record},{shown[place]},\n"
            for record, keeper, keeper_record, place in zip(
                records, keepers, verdicts[:, OTHER_RECORD].tolist(), places.tolist()
            )
        ]
        if screening := evidence.screening:
            hits = screening.read(index, skip, len(documents))[gone]
            for i in np.flatnonzero(hits):
                rows[i] = f"{name}:{records[i]},contaminated,,,{screening.item(int(hits[i]))}\n"
        for i in np.flatnonzero(verdicts[:, STATE] == REPEATED):
            rows[i] = f"{name}:{records[i]},{REPEATED_PASSAGES},,,\n"
        for i in np.flatnonzero(is_restored[gone]):
            spared[f"{name}:{records[i]}"], rows[i] = rows[i].rstrip("\n"), ""
        yield "".join(rows).encode()


def write_tombstones(
    table: StoredWriter,
    cut_table: StoredWriter | None,
    shards: list[Shard],
    evidence: Evidence,
    verdicts_path: Path,
    found: FoundCuts | None,
    restored: list[Restored],
) -> tuple[list[JudgedShard], Spared]:
    """With --passages, the cuts that were `found` go to their own table."""
    names, judged = [shard.raw.name for shard in shards], []
    spared = {f"{entry.shard}:{entry.record}": "" for entry in restored}
    records = {group.shard: group.records for group in overrides.grouped(restored)}
    table.write(HEADER)
    for index, (shard, signed) in enumerate(zip(shards, evidence.corpus.shards)):
        totals, own = np.zeros(REPEATED + 1, np.int64), records.get(shard.raw.name, [])
        repeated = found.removed(index) if found else np.empty(0, np.uint32)
        place = table.write_slice(_rows(names, index, evidence, verdicts_path, repeated, own, totals, spared))
        removed = int(totals[DUPLICATE]), int(totals[CONTAMINATED])
        filtered = signed.counts.documents - int(totals.sum())
        passages = int(totals[REPEATED]), write_cuts(cut_table, found.of(index), own) if cut_table and found else None
        judged.append(JudgedShard(names[index], shard.raw.source, signed.counts, *removed, place, filtered, *passages))
    return judged, spared
