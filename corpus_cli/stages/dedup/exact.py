"""For --exact: the true shingle sets of the documents that share a bucket with another."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from corpus_cli.core.settings import DedupSettings
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.stages.dedup.buckets import Buckets
from corpus_cli.stages.dedup.shingles import shingles_of, words_of
from corpus_cli.stages.dedup.signatures import Corpus
from corpus_cli.stages.dedup.spills import SpillWriter, read_spill, seal, write_spill
from corpus_cli.stages.kernels import preload

PIECE = 1 << 17  # Values that are copied at a time.


@dataclass(frozen=True)
class ShingleSets:
    """Sorted and sealed sets end to end in one spill, and in another each document's start and size."""

    sets: Path
    spans: Path
    largest: int


def _add_sets(sets: SpillWriter, texts: list[str], shares: np.ndarray, settings: DedupSettings) -> np.ndarray:
    """Write the sets of the texts that share a bucket, and return each text's size in the spill."""
    sizes, wanted = np.zeros(len(texts), np.int64), np.flatnonzero(shares)
    words = words_of([texts[i].encode() for i in wanted], settings.keep_symbols)
    for i, distinct in zip(wanted, shingles_of(words, settings.shingle_width).sets()):
        seal(record := np.append(distinct, np.uint64(0)))
        sets.write(record)
        sizes[i] = len(record)
    return sizes


def _write_sets(folder: Path, settings: DedupSettings, task: tuple[int, Shard]) -> None:
    start, shard = task
    shard.check(whole=False)
    with write_spill(folder / f"sets-{start}") as sets, write_spill(folder / f"sizes-{start}") as sizes:
        for batch in shard.documents():
            shares = read_spill(folder / "shares", bool, start, len(batch.texts))
            sizes.write(_add_sets(sets, batch.texts, shares, settings))
            start += len(shares)


def _pieces(path: Path, count: int) -> Iterator[np.ndarray]:
    return (read_spill(path, np.int64, start, min(PIECE, count - start)) for start in range(0, count, PIECE))


def collect_sets(
    corpus: Corpus,
    shards: list[Shard],
    buckets: Buckets,
    settings: DedupSettings,
    executor: Executor,
    progress: Progress,
) -> ShingleSets:
    folder = buckets.folder
    with write_spill(folder / "shares") as shares:
        for run in buckets.runs:
            shares.write(buckets.following(run).max(axis=1) > 0)
    preload(seal)
    tasks = [(start, shard) for start, stop, shard in zip(corpus.starts, corpus.starts[1:], shards) if start < stop]
    tick = ticker(progress, "confirm", sum(shard.raw.raw_bytes for _, shard in tasks))
    executor.map(partial(_write_sets, folder, settings), tasks, tick)

    total = largest = 0
    with write_spill(folder / "sets") as sets, write_spill(folder / "spans") as spans:
        for start, stop in filter(lambda ends: ends[0] < ends[1], pairwise(corpus.starts)):
            before = total
            for sizes in _pieces(folder / f"sizes-{start}", stop - start):
                spans.write(np.column_stack([total + sizes.cumsum() - sizes, sizes]))
                total, largest = total + int(sizes.sum()), max(largest, int(sizes.max()))
            for values in _pieces(folder / f"sets-{start}", total - before):
                sets.write(values)
            (folder / f"sets-{start}").unlink()
    return ShingleSets(folder / "sets", folder / "spans", largest)
