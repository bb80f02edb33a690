"""Split the documents that share buckets into groups that share none with each other, to be judged side by side.

The groups are the connected components of the buckets, hashed into a few dozen. A group is small enough to be judged in
one block, which sends no rows on, unless a single component is huge.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from corpus_cli.core.tasks import Executor, Progress, advance, silent, ticker
from corpus_cli.stages.dedup import lsh_kernels
from corpus_cli.stages.dedup.buckets import Buckets
from corpus_cli.stages.dedup.contamination import Screening
from corpus_cli.stages.dedup.exact import ShingleSets
from corpus_cli.stages.dedup.judge_kernels import CONTAMINATED, NEXT, NUMBER, RECORD, SET_HIGH, SET_LOW, SET_SIZE, STATE
from corpus_cli.stages.dedup.signatures import PIECE, Corpus
from corpus_cli.stages.dedup.spills import read_spill, write_spill

MIN_GROUP = 100_000  # Documents of the corpus for each group. Fewer are judged sooner than they are split.
MAX_GROUPS = 64  # Unless there are more workers. Each group's judge has a table over all documents' numbers.
MAX_UNSORTED = 4  # So few groups each read all the signatures sooner than the rows are sorted by group.
MAX_SHARE = 0.7  # With more of the documents in one component, the rest is not worth splitting off.
ROW_COST = 12  # Roughly, the bytes of memory that judging in one block takes for each value of a row.
ROOT_COST = 8  # Bytes of memory for each document: its root, and as much again for a run's links.


@dataclass(frozen=True)
class Group:
    """The documents whose roots hash to `label`, one of `labels`."""

    label: int
    labels: int
    counts: np.ndarray  # For each run, how many rows it has: at most, or with `starts` exactly.
    starts: np.ndarray | None = None  # Where they lie in the runs' spills, if the rows were sorted by group.


def _labels(buckets: Buckets, labels: int, run: range) -> np.ndarray:
    if labels == 1:
        return np.zeros(len(run), np.int64)
    roots = read_spill(buckets.folder / "roots", np.uint32, run.start, len(run))
    return (roots * np.uint32(0x9E3779B1)).astype(np.int64) * labels >> 32


@dataclass(frozen=True)
class Evidence:
    """All that the verdicts rest on, whatever the threshold."""

    corpus: Corpus
    buckets: Buckets
    screening: Screening | None
    sets: ShingleSets | None

    @property
    def width(self) -> int:
        return NEXT + self.buckets.lanes + self.corpus.num_perm

    def are_contaminated(self, index: int, start: int, count: int) -> np.ndarray:
        if not self.screening:
            return np.zeros(count, bool)
        return self.screening.read(index, start - self.corpus.starts[index], count) != 0

    def shared_rows(self, run: range, wanted: np.ndarray) -> Iterator[np.ndarray]:
        """In pieces, a row (see `judge_kernels`) for each `wanted` document of the run that shares a bucket."""
        corpus, table, lanes = self.corpus, self.buckets.following(run), self.buckets.lanes
        for index, start, count in corpus.pieces(run.start, run.stop):
            following = table[start - run.start :][:count]
            shared = np.flatnonzero(following.any(axis=1) & wanted[start - run.start :][:count])
            rows = np.empty((len(shared), self.width), np.uint32)
            rows[:, :NEXT] = 0
            rows[:, STATE] = CONTAMINATED * self.are_contaminated(index, start, count)[shared]
            rows[:, NUMBER], rows[:, RECORD] = start + shared, corpus.documents(index, start, count)["record"][shared]
            if self.sets:
                places, sizes = read_spill(self.sets.spans, np.int64, 2 * start, 2 * count).reshape(-1, 2)[shared].T
                rows[:, SET_LOW], rows[:, SET_HIGH], rows[:, SET_SIZE] = places & 0xFFFFFFFF, places >> 32, sizes
            rows[:, NEXT : NEXT + lanes] = following[shared]
            rows[:, NEXT + lanes :] = corpus.signatures(index, start, count)[shared]
            yield rows

    def rows(self, group: Group, run: range) -> Iterator[np.ndarray]:
        """The group's share of `shared_rows`."""
        if group.starts is None:
            yield from self.shared_rows(run, _labels(self.buckets, group.labels, run) == group.label)
            return
        index, path = run.start >> self.buckets.shift, self.buckets.folder / f"rows-{run.start}"
        stop = int(group.starts[index] + group.counts[index])
        for start in range(group.starts[index], stop, PIECE):
            values = read_spill(path, np.uint32, start * self.width, min(PIECE, stop - start) * self.width)
            yield values.reshape(-1, self.width)


def _find_roots(buckets: Buckets) -> float:
    """For each document, write the first that any path of buckets leads to. It returns the commonest one's share."""
    roots = np.arange(buckets.documents, dtype=np.uint32)
    for run in buckets.runs:
        lsh_kernels.join_buckets(buckets.following(run).ravel(), buckets.lanes, run.start, roots)
        advance(len(run))
    lsh_kernels.flatten_roots(roots)
    with write_spill(buckets.folder / "roots") as spill:
        spill.write(roots)
    sample = roots[:: 1 + len(roots) // 1000]
    return np.unique(sample, return_counts=True)[1].max() / len(sample)


def _sort_rows(evidence: Evidence, groups: int, run: range) -> np.ndarray:
    """Write the run's rows group by group, and return how many each has."""
    folder, labels = evidence.buckets.folder, _labels(evidence.buckets, groups, run)
    pieces = list(evidence.shared_rows(run, np.ones(len(run), bool)))
    owners = [labels[rows[:, NUMBER] - run.start] for rows in pieces]
    with write_spill(folder / f"rows-{run.start}") as spill:
        for group in range(groups):
            for rows, its in zip(pieces, owners):
                spill.write(rows[its == group])
    advance(len(run))
    return np.bincount(np.concatenate(owners), minlength=groups)


def find_groups(evidence: Evidence, memory: int, executor: Executor, progress: Progress = silent) -> list[Group]:
    """One group of everything, where splitting would gain nothing or cannot be done within the memory."""
    buckets, workers = evidence.buckets, executor.workers
    groups = min(max(MAX_GROUPS, workers), buckets.documents // MIN_GROUP)
    is_one_block = buckets.documents * evidence.width * ROW_COST <= memory
    can_split = groups > 1 and buckets.documents * ROOT_COST <= memory and (workers > 1 or not is_one_block)
    begin = partial(ticker, progress, total=buckets.documents, unit="documents")
    if not can_split or executor.map(_find_roots, [buckets], begin("link"))[0] > MAX_SHARE:
        return [Group(0, 1, np.array(list(map(len, buckets.runs)), np.int64))]
    if is_one_block:
        groups = min(groups, workers)
    elif groups > workers:
        groups -= groups % workers  # So that the workers end together.
    if groups <= MAX_UNSORTED:
        counts = np.array([np.bincount(_labels(buckets, groups, run), minlength=groups) for run in buckets.runs])
        return [Group(label, groups, its) for label, its in enumerate(counts.T)]
    counts = np.array(executor.map(partial(_sort_rows, evidence, groups), buckets.runs, begin("group")))
    starts = counts.cumsum(axis=1) - counts
    return [Group(label, groups, counts[:, label], starts[:, label]) for label in range(groups)]
