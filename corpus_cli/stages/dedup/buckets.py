"""Find the documents that share a band key, on disk and within the memory budget.

Runs of documents spill their keys by cell. Ranges of cells are then sorted and matched, each as its own task. Every
band is partitioned by its own keys, so no match is lost, and the buckets do not depend on the budget.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import DedupSettings
from corpus_cli.core.tasks import Executor, Progress, advance, ticker
from corpus_cli.stages.dedup import lsh_kernels
from corpus_cli.stages.dedup.lsh_kernels import CELLS
from corpus_cli.stages.dedup.signatures import Corpus
from corpus_cli.stages.dedup.spills import read_groups, read_spill, write_groups
from corpus_cli.stages.kernels import preload

MAX_DOCUMENTS = 2**32 - 2
KEY_COST = 24  # Bytes of memory that a key needs while it is matched: itself, its link, and the piece being read.


@dataclass(frozen=True)
class Buckets:
    """Scratch files. Each holds groups of uint64 behind a table of where each group starts."""

    folder: Path
    documents: int
    lanes: int  # One for the whole signature, then the bands.
    shift: int  # A run has 2**shift documents.
    partitions: int = 0

    @property
    def runs(self) -> list[range]:
        step = 1 << self.shift
        return [range(start, min(start + step, self.documents)) for start in range(0, self.documents, step)]

    def following(self, run: range) -> np.ndarray:
        """For each document of the run and each band, the next member of its bucket, or LAST; 0 if it is alone."""
        table, index = np.zeros((len(run), self.lanes), np.uint32), run.start >> self.shift
        for partition in range(self.partitions):
            links, _ = read_groups(self.folder / f"links-{partition}", index, index + 1)
            lsh_kernels.spread_links(links, len(links), table.ravel())
        return table


def _spill(buckets: Buckets, task: tuple[range, Corpus]) -> None:
    run, corpus = task
    keys = np.empty((buckets.lanes, len(run)), np.uint64)
    for index, start, count in corpus.pieces(run.start, run.stop):
        signatures = corpus.signatures(index, start, count).ravel()
        lsh_kernels.band_keys(
            signatures, count, corpus.num_perm, buckets.lanes - 1, keys.ravel(), len(run), start - run.start
        )
    counts, entries = np.zeros((buckets.lanes, CELLS), np.int64), np.empty(len(run), np.uint64)
    for band in range(buckets.lanes):
        lsh_kernels.fill_cells(keys[band], len(run), run.start, counts[band], np.empty(CELLS, np.int64), entries)
        keys[band] = entries
    write_groups(buckets.folder / f"keys-{run.start}", counts, keys)
    advance(len(run) * buckets.lanes)


def _match(buckets: Buckets, task: tuple[int, int, np.ndarray]) -> None:
    partition, first, sizes = task
    ends, runs = sizes.cumsum(), buckets.runs
    entries, cursors = np.empty(ends[-1], np.uint64), ends - sizes
    for run in runs:
        piece, counts = read_groups(buckets.folder / f"keys-{run.start}", first, first + len(sizes))
        lsh_kernels.append_cells(piece, counts, len(sizes), cursors, entries)
    for start, stop in pairwise([0, *ends.tolist()]):
        entries[start:stop].sort()
    link = partial(lsh_kernels.link_buckets, entries, ends, len(sizes), first, buckets.lanes, buckets.shift)
    counts = np.zeros(len(runs), np.int64)
    link(counts, entries, 0)
    links = np.empty(counts.sum(), np.uint64)
    link(counts.cumsum() - counts, links, 1)
    write_groups(buckets.folder / f"links-{partition}", counts, links)
    advance(len(entries))


def find_buckets(corpus: Corpus, settings: DedupSettings, executor: Executor, progress: Progress) -> Buckets:
    documents, lanes, budget = corpus.starts[-1], settings.bands + 1, settings.memory // executor.workers
    if documents > MAX_DOCUMENTS:
        raise CorpusError(f"{documents:,} documents are more than one workspace can dedup; split the list")
    # Runs are large enough that a huge corpus has few files, and otherwise small enough for the processor's caches.
    largest = min(budget // (KEY_COST * lanes), max(1 << 16, documents >> 10), 1 << 22)
    buckets = Buckets(corpus.workspace.scratch, documents, lanes, max(largest, 256).bit_length() - 1)
    preload(lsh_kernels.band_keys, lsh_kernels.fill_cells, lsh_kernels.append_cells, lsh_kernels.link_buckets)
    tick = ticker(progress, "match", 2 * documents * lanes, "keys")
    executor.map(partial(_spill, buckets), [(run, corpus.part(run.start, run.stop)) for run in buckets.runs], tick)

    spills = [buckets.folder / f"keys-{run.start}" for run in buckets.runs]
    sizes = np.zeros(lanes * CELLS, np.int64)
    for path in spills:
        sizes += np.ediff1d(read_spill(path, np.int64, 0, len(sizes) + 1))
    share = max(1, min(budget // KEY_COST, -(-documents * lanes // executor.workers)))
    firsts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // share, prepend=-1)).tolist()
    tasks = [(i, first, sizes[first:stop]) for i, (first, stop) in enumerate(pairwise([*firsts, len(sizes)]))]
    executor.map(partial(_match, buckets), tasks, tick)
    for path in spills:
        path.unlink()
    return Buckets(buckets.folder, documents, lanes, buckets.shift, len(tasks))
