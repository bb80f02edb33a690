"""What the report shows. It judges the corpus again at each threshold, so no count is a guess."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.manifest import DedupManifest, DownloadManifest, RawShard
from corpus_cli.core.shards import current_shards
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.audit import Place, read_texts
from corpus_cli.stages.dedup import gather_evidence
from corpus_cli.stages.dedup.contamination import require_same_sets
from corpus_cli.stages.dedup.judge_kernels import DUPLICATE, KEPT, MILLION, OTHER, SIMILARITY, STATE
from corpus_cli.stages.dedup.signatures import PIECE, Corpus
from corpus_cli.stages.dedup.verdicts import judge, read_verdicts

THRESHOLDS = (0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
SIMILARITY_BINS = 32
CLUSTERS, PAIRS = 10, 4
MAX_HELD = 1 << 20  # Bytes. A longer text is read when it is shown, so that two dozen are never held at once.


class Pair(NamedTuple):
    similarity: float
    document: Place
    keeper: Place


class Loss(NamedTuple):
    """What goes as duplicates."""

    documents: int
    share_of_text: float


@dataclass
class Findings:
    """Each histogram has a row for kept documents and one for removed ones."""

    lengths: np.ndarray = field(default_factory=lambda: np.zeros((2, 33), np.int64))  # By powers of two, in bytes.
    similarities: np.ndarray = field(default_factory=lambda: np.zeros((2, SIMILARITY_BINS), np.int64))
    duplicates_at: dict[float, Loss] = field(default_factory=dict)
    clusters: list[tuple[int, Place]] = field(default_factory=list)
    barely_removed: list[Pair] = field(default_factory=list)
    barely_kept: list[Pair] = field(default_factory=list)
    long: set[Place] = field(default_factory=set)
    text: Callable[[Place], str] = field(init=False)


def _verdicts(corpus: Corpus, dedup: DedupManifest, path: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Every piece's shard, documents and verdicts, with restored documents shown as kept and alone."""
    for index, shard in enumerate(dedup.shards):
        spared = [entry.record for entry in dedup.restored if entry.shard == shard.name]
        for _, documents, verdicts in read_verdicts(corpus, path, index):
            verdicts[np.isin(documents["record"], spared)] = 0
            yield index, documents, verdicts


def _loss(corpus: Corpus, dedup: DedupManifest, path: Path) -> Loss:
    count = lost = total = 0
    for _, documents, verdicts in _verdicts(corpus, dedup, path):
        sizes = documents["bytes"][verdicts[:, STATE] == DUPLICATE]
        count, lost, total = count + len(sizes), lost + int(sizes.sum()), total + int(documents["bytes"].sum())
    return Loss(count, lost / max(1, total))


def _largest_clusters(corpus: Corpus, dedup: DedupManifest, path: Path) -> list[tuple[int, int]]:
    """How many documents each displaced, and its keeper. It counts for as many keepers at a time as memory holds."""
    largest: list[tuple[int, int]] = []
    step = dedup.settings.memory // 4
    for first in range(0, corpus.starts[-1], step):
        displaced = np.zeros(min(step, corpus.starts[-1] - first), np.uint32)
        for _, _, verdicts in _verdicts(corpus, dedup, path):
            keepers = verdicts[verdicts[:, STATE] == DUPLICATE, OTHER].astype(np.int64) - first
            np.add.at(displaced, keepers[(keepers >= 0) & (keepers < step)], 1)
        for start in range(0, len(displaced), PIECE):
            piece = displaced[start : start + PIECE].astype(np.int64)
            best = np.argsort(-piece, kind="stable")[:CLUSTERS].tolist()
            largest = sorted(largest + [(-int(piece[i]), first + start + i) for i in best if piece[i]])[:CLUSTERS]
    return [(-size, number) for size, number in largest]


def _describe(findings: Findings, corpus: Corpus, download: DownloadManifest, dedup: DedupManifest, path: Path) -> None:
    starts = np.array(corpus.starts)

    def shard_of(number: int) -> int:
        return int(np.searchsorted(starts, number, "right")) - 1

    def place(index: int, document: np.void) -> Place:
        found = Place(download.shards[index], int(document["record"]))
        if document["bytes"] > MAX_HELD:
            findings.long.add(found)
        return found

    def keeper(number: int) -> Place:
        return place(shard_of(number), corpus.documents(shard_of(number), number, 1)[0])

    for index, documents, verdicts in _verdicts(corpus, dedup, path):
        state, similarity = verdicts[:, STATE], verdicts[:, SIMILARITY].astype(np.int64)
        removed = (state != KEPT).astype(int)
        np.add.at(findings.lengths, (removed, np.log2(documents["bytes"]).astype(int)), 1)
        bins = np.minimum(similarity * SIMILARITY_BINS // MILLION, SIMILARITY_BINS - 1)
        np.add.at(findings.similarities, (removed[similarity > 0], bins[similarity > 0]), 1)
        for pairs, wanted, sign in ((findings.barely_removed, DUPLICATE, 1), (findings.barely_kept, KEPT, -1)):
            rows = np.flatnonzero((state == wanted) & (similarity > 0))
            for row in rows[np.argsort(sign * similarity[rows], kind="stable")[:PAIRS]]:
                places = place(index, documents[row]), keeper(int(verdicts[row, OTHER]))
                pairs.append(Pair(similarity[row] / MILLION, *places))
            pairs.sort(key=lambda pair: pair.similarity, reverse=sign < 0)
            del pairs[PAIRS:]
    findings.clusters = [(size, keeper(number)) for size, number in _largest_clusters(corpus, dedup, path)]


def collect_findings(
    workspace: Workspace, download: DownloadManifest, dedup: DedupManifest, executor: Executor, progress: Progress
) -> Findings:
    findings, settings = Findings(), dedup.settings
    require_same_sets(dedup)
    shards = current_shards(workspace.chain(), DedupManifest)
    with gather_evidence(workspace, shards, settings, executor, progress) as (evidence, _):
        thresholds, corpus = sorted({*THRESHOLDS, settings.threshold}), evidence.corpus
        tick = ticker(progress, "judge", len(thresholds) * evidence.buckets.documents, "verdicts")
        for threshold in thresholds:  # One at a time, as each may take the whole memory budget.
            [path] = executor.map(partial(judge, evidence, settings.memory), [threshold], tick)
            findings.duplicates_at[threshold] = _loss(corpus, dedup, path)
            if threshold == settings.threshold:
                _describe(findings, corpus, download, dedup, path)
            path.unlink()

    wanted = defaultdict(set)
    pairs = findings.barely_removed + findings.barely_kept
    for place in [place for _, place in findings.clusters] + [place for pair in pairs for place in pair[1:]]:
        if place not in findings.long:
            wanted[place.shard].add(place.record)

    def read(shard: RawShard, records: set[int]) -> dict[Place, str]:
        texts, _ = read_texts(shards[download.shards.index(shard)], records)
        return {Place(shard, record): text for record, text in texts.items()}

    held = {place: text for shard, records in wanted.items() for place, text in read(shard, records).items()}
    findings.text = lambda place: (held if place in held else read(place.shard, {place.record}))[place]
    return findings
