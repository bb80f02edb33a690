"""The loaders against the gather limit, and on a manifest of a trillion tokens."""

import json
import resource
import sys
import time
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import made_up
from benchmarks.measure import Data, figure, module
from loader import SlidingWindowDataset, Source, TokenLoader, make_dataloader

ROWS, LENGTH, ROUNDS, BATCHES = 32, 2048, 10, 3072


def token_arrays(workspace: Path) -> list[np.ndarray]:
    files = made_up.manifest_of(workspace).files("train")
    return [np.asarray(np.memmap(workspace / f.path, "<u2", "r", f.layout.tokens, f.token_count)) for f in files]


def gather_limit(workspace: Path) -> Iterator[np.ndarray]:
    """One NumPy gather of random rows from the same files, widened once to int64."""
    tables = [np.lib.stride_tricks.sliding_window_view(ids, LENGTH + 1)[::LENGTH] for ids in token_arrays(workspace)]
    while True:
        draws = [np.random.permutation(len(table))[: len(table) // ROWS * ROWS].reshape(-1, ROWS) for table in tables]
        for turn in zip(*draws):
            for table, rows in zip(tables, turn):
                yield table[rows].astype(np.int64)


def epochs(workspace: Path, **options: Any) -> Iterator[Any]:
    dataset = SlidingWindowDataset(workspace, LENGTH, **options)
    return chain.from_iterable(make_dataloader(dataset, ROWS, epoch=epoch) for epoch in count())


def rates(*feeds: Iterator[Any], batches: int = BATCHES) -> list[float]:
    """Each feed's best million tokens in a second of CPU time. They take turns."""
    seconds = np.empty((ROUNDS, len(feeds)))
    for round_, index in np.ndindex(seconds.shape):
        started = time.process_time()
        deque(islice(feeds[index], batches), maxlen=1)
        seconds[round_, index] = time.process_time() - started
    return (batches * ROWS * LENGTH / 1e6 / seconds.min(axis=0)).tolist()


def loaders(data: Data) -> None:
    """Batches of 32 x 2048 from a warm page cache, on one core."""
    workspace = data.prepared
    three = {name: Source(workspace, weight) for name, weight in (("a", 0.5), ("b", 0.3), ("c", 0.2))}
    cases = [
        ("make_dataloader", epochs(workspace), 80),
        ("make_dataloader, contiguous=False", epochs(workspace, contiguous=False), 80),
        ("TokenLoader", iter(TokenLoader(workspace, LENGTH, ROWS)), 80),
        ("TokenLoader, contiguous=False", iter(TokenLoader(workspace, LENGTH, ROWS, contiguous=False)), 80),
        ("TokenLoader, three sources, best_fit", iter(TokenLoader(three, LENGTH, ROWS, packing="best_fit")), 30),
    ]
    limit, *found = rates(gather_limit(workspace), *(feed for _, feed, _ in cases))
    figure("the gather limit", limit, "M tokens/s")
    for (name, _, target), rate in zip(cases, found):
        figure(name, rate, "M tokens/s")
        figure("  of the limit", 100 * rate / limit, "%", least=target)


def trillion(data: Data) -> None:
    """A new process opens the loader and seeks to the last step of a pass. Imports are not counted."""
    found = module("loaders", *made_up.workspaces(data, 10_000, 10**8), "concat", data.scratch()).output
    figure("10^12 tokens in 10,000 shards: open and seek", found["seconds"], "s", most=1)
    figure("  memory that this adds", found["mib"], "MiB", most=100)
    figure("  then the first batch, of 512 rows", found["batch_seconds"], "s")
    arguments = *made_up.workspaces(data, 100, 10**8), "best_fit", data.scratch()
    for name in ("best_fit, 10^7 documents: the first opening, which packs", "  a later opening"):
        figure(name, module("loaders", *arguments).output["seconds"], "s")


def _open_and_seek(workspace: str, packing: str, cache: str) -> None:
    def resident() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before, started = resident(), time.perf_counter()
    batches = TokenLoader(workspace, LENGTH, 512, packing=packing, cache_dir=cache)
    batches.seek(10**12 // (512 * LENGTH) - 1)
    opened, mib = time.perf_counter(), resident() - before
    next(iter(batches))
    print(json.dumps({"seconds": opened - started, "mib": mib, "batch_seconds": time.perf_counter() - opened}))


if __name__ == "__main__":
    _open_and_seek(*sys.argv[1:])
