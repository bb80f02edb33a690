"""What the report shows of dedup. It judges the corpus again at each threshold, so no count is a guess."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.errors import some
from corpus_cli.core.manifest import DedupManifest, DownloadManifest
from corpus_cli.core.shards import current_shards
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import gather_evidence
from corpus_cli.stages.dedup.contamination import require_same_sets
from corpus_cli.stages.dedup.groups import find_groups
from corpus_cli.stages.dedup.judge_kernels import DUPLICATE, KEPT, MILLION, OTHER, SIMILARITY, STATE
from corpus_cli.stages.dedup.signatures import PIECE, Corpus, require_right_numbers
from corpus_cli.stages.dedup.verdicts import judge, read_verdicts
from corpus_cli.stages.looking.names import Place

THRESHOLDS = (0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
SIMILARITY_BINS = 32
CLUSTERS, PAIRS = 10, 4
MAX_HELD = 1 << 20  # Bytes. A longer text is read when it is shown, so that sixteen are never held at once.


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
    """The histogram has a row for kept documents and one for removed ones."""

    dedup: DedupManifest
    similarities: np.ndarray = field(default_factory=lambda: np.zeros((2, SIMILARITY_BINS), np.int64))
    duplicates_at: dict[float, Loss] = field(default_factory=dict)
    clusters: list[tuple[int, Place]] = field(default_factory=list)
    barely_removed: list[Pair] = field(default_factory=list)
    barely_kept: list[Pair] = field(default_factory=list)
    long: set[Place] = field(default_factory=set)

    @property
    def short(self) -> list[Place]:
        """The documents of the pairs that can be held together."""
        places = (place for pair in self.barely_removed + self.barely_kept for place in (pair.document, pair.keeper))
        return [place for place in places if place not in self.long]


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


def collect_findings(workspace: Workspace, executor: Executor, progress: Progress) -> Findings | None:
    """None if an evaluation set is not where dedup found it, as when a workspace was copied from another machine."""
    chain = workspace.chain()
    download, dedup = chain.held(DownloadManifest), chain.require(DedupManifest)
    findings, settings = Findings(dedup), dedup.settings
    if missing := [path for path in settings.decontaminate if not Path(path).exists()]:
        fix = "give its new place to `corpus dedup --decontaminate`"
        progress(f"The report lacks its part on duplicates, as there is no evaluation set at {some(missing)}; {fix}.")
        return None
    require_same_sets(dedup)
    shards = current_shards(chain, DedupManifest)
    require_right_numbers(dedup, shards)
    with gather_evidence(workspace, shards, settings, executor, progress) as (evidence, _):
        thresholds, corpus = sorted({*THRESHOLDS, settings.threshold}), evidence.corpus
        groups = find_groups(evidence, settings.memory, executor, progress)
        tick = ticker(progress, "judge", len(thresholds) * evidence.buckets.documents, "verdicts")
        for threshold in thresholds:  # One at a time, as each may take the whole memory budget.
            is_own = threshold == settings.threshold
            path = judge(evidence, groups, threshold, settings.memory, executor, tick, nearest=is_own)
            findings.duplicates_at[threshold] = _loss(corpus, dedup, path)
            if is_own:
                _describe(findings, corpus, download, dedup, path)
            path.unlink()
    return findings
