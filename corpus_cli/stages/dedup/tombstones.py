"""Tombstones: one CSV table in source order, which the manifest hashes whole and shard by shard."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.manifest import JudgedShard, Restored
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import StoredWriter
from corpus_cli.stages.dedup.judge_kernels import (
    CONTAMINATED,
    DUPLICATE,
    KEPT,
    MILLION,
    OTHER,
    OTHER_RECORD,
    SIMILARITY,
    STATE,
)
from corpus_cli.stages.dedup.verdicts import Evidence, read_verdicts


class Tombstone(NamedTuple):
    document: str
    reason: str
    keeper: str
    similarity: str
    item: str


def read_tombstones(path: Path) -> Iterator[Tombstone]:
    with path.open(encoding="ascii") as table:
        next(table)
        for line in table:
            yield Tombstone(*line.rstrip("\n").split(","))


def _rows(
    names: list[str], index: int, evidence: Evidence, verdicts_path: Path, spared: list[int], totals: np.ndarray
) -> Iterator[bytes]:
    """One shard's rows, whose states are added to `totals`. No value needs quoting: a name holds no comma or quote."""
    name, starts = names[index], evidence.corpus.start_array
    for skip, documents, verdicts in read_verdicts(evidence.corpus, verdicts_path, index):
        verdicts[np.isin(documents["record"], spared), STATE] = KEPT
        totals += np.bincount(verdicts[:, STATE], minlength=3)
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
        yield "".join(rows).encode()


def write_tombstones(
    table: StoredWriter, shards: list[Shard], evidence: Evidence, verdicts_path: Path, restored: list[Restored]
) -> list[JudgedShard]:
    names, judged = [shard.raw.name for shard in shards], []
    table.write(",".join(Tombstone._fields).encode() + b"\n")
    for index, (shard, signed) in enumerate(zip(shards, evidence.corpus.shards)):
        totals, spared = np.zeros(3, np.int64), [entry.record for entry in restored if entry.shard == shard.raw.name]
        place = table.write_slice(_rows(names, index, evidence, verdicts_path, spared, totals))
        removed = int(totals[DUPLICATE]), int(totals[CONTAMINATED])
        filtered = signed.counts.documents - int(totals.sum())
        judged.append(JudgedShard(shard.raw.name, shard.raw.source, signed.counts, *removed, place, filtered))
    return judged
