"""For --exact: the true shingle sets of the documents that share a bucket with another."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from corpus_cli.core.manifest import DownloadManifest, RawShard
from corpus_cli.core.settings import ReadSettings
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.core.text.documents import Reader
from corpus_cli.core.text.records import Request
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.buckets import Buckets
from corpus_cli.stages.dedup.shingles import shingles_of, words_of
from corpus_cli.stages.dedup.signatures import PIECE, Corpus


@dataclass(frozen=True)
class ShingleSets:
    """Sorted sets end to end in one file, and in another each document's start and size."""

    sets: Path
    spans: Path
    largest: int


def _write_sets(workspace: Workspace, read: ReadSettings, width: int, task: tuple[int, RawShard]) -> None:
    start, shard = task
    with (
        (workspace.scratch / "shares").open("rb") as shares,
        (workspace.scratch / f"sets-{start}").open("wb") as sets,
        (workspace.scratch / f"sizes-{start}").open("wb") as sizes_file,
    ):
        shares.seek(start)
        for batch in Reader(Request(shard.source, read)).read(workspace.checked_shard(shard)):
            sizes = np.zeros(len(batch.texts), np.int64)
            wanted = np.flatnonzero(np.frombuffer(shares.read(len(sizes)), bool))
            shingles = shingles_of(words_of([batch.texts[i].encode() for i in wanted]), width)
            for i, distinct in zip(wanted, shingles.sets()):
                sets.write(distinct.data)
                sizes[i] = len(distinct)
            sizes_file.write(sizes.data)


def collect_sets(
    corpus: Corpus, download: DownloadManifest, buckets: Buckets, width: int, executor: Executor, progress: Progress
) -> ShingleSets:
    folder = buckets.folder
    with (folder / "shares").open("wb") as shares:
        shares.writelines(buckets.heads(run).any(axis=1).data for run in buckets.runs)
    tasks = [
        task for task, signed in zip(zip(corpus.starts, download.shards), corpus.shards) if signed.counts.documents
    ]
    tick = ticker(progress, "confirm", sum(shard.raw_bytes for _, shard in tasks))
    executor.map(partial(_write_sets, corpus.workspace, download.settings, width), tasks, tick)

    total = largest = 0
    with (folder / "sets").open("wb") as sets, (folder / "spans").open("wb") as spans:
        for start, _ in tasks:
            with (folder / f"sets-{start}").open("rb") as part, (folder / f"sizes-{start}").open("rb") as sizes_file:
                shutil.copyfileobj(part, sets)
                while len(sizes := np.frombuffer(sizes_file.read(8 * PIECE), np.int64)):
                    spans.write(np.column_stack([total + sizes.cumsum() - sizes, sizes]).data)
                    total, largest = total + int(sizes.sum()), max(largest, int(sizes.max()))
            (folder / f"sets-{start}").unlink()
    return ShingleSets(folder / "sets", folder / "spans", largest)
