"""Tombstones: one CSV table in source order, which the manifest hashes whole and shard by shard."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.manifest import DownloadManifest, JudgedShard, Restored, Slice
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
from corpus_cli.stages.tables import StoredWriter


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


def write_tombstones(
    table: StoredWriter, download: DownloadManifest, evidence: Evidence, verdicts_path: Path, restored: list[Restored]
) -> list[JudgedShard]:
    """No value needs quoting: the names of shards hold no comma or quote."""
    corpus, names, shards = evidence.corpus, [shard.name for shard in download.shards], []
    starts = np.array(corpus.starts)
    table.write(",".join(Tombstone._fields).encode() + b"\n")
    for index, shard in enumerate(download.shards):
        start, digest, totals = table.size, hashlib.sha256(), np.zeros(3, np.int64)
        spared = [entry.record for entry in restored if entry.shard == shard.name]
        for skip, documents, verdicts in read_verdicts(corpus, verdicts_path, index):
            verdicts[np.isin(documents["record"], spared), STATE] = KEPT
            totals += np.bincount(verdicts[:, STATE], minlength=3)
            gone = np.flatnonzero(verdicts[:, STATE])
            records, verdicts = documents["record"][gone].tolist(), verdicts[gone]
            keepers = (np.searchsorted(starts, verdicts[:, OTHER], "right") - 1).tolist()
            values, places = np.unique(verdicts[:, SIMILARITY], return_inverse=True)
            shown = [f"{value / MILLION:.6f}" for value in values.tolist()]
            rows = [
                f"{shard.name}:{record},duplicate,{names[keeper]}:{keeper_record},{shown[place]},\n"
                for record, keeper, keeper_record, place in zip(
                    records, keepers, verdicts[:, OTHER_RECORD].tolist(), places.tolist()
                )
            ]
            if screening := evidence.screening:
                hits = screening.read(index, skip, len(documents))[gone]
                for i in np.flatnonzero(hits):
                    rows[i] = f"{shard.name}:{records[i]},contaminated,,,{screening.item(int(hits[i]))}\n"
            table.write(data := "".join(rows).encode())
            digest.update(data)
        place = Slice(start, table.size - start, digest.hexdigest())
        counts = corpus.shards[index].counts
        shards.append(
            JudgedShard(shard.name, shard.source, counts, int(totals[DUPLICATE]), int(totals[CONTAMINATED]), place)
        )
    return shards
