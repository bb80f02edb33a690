"""Both loaders on token shards that are not in the page cache, against a bare loop of hinted reads."""

import gc
import json
import os
import resource
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import made_up
from benchmarks.loaders import LENGTH, ROWS, epochs
from benchmarks.measure import Data, figure, module
from corpus_cli.core import checksums
from loader import TokenLoader

SHARDS, TOKENS = 38, 5 * 10**7  # In each: 3.8 GB in all.
# A whole number of each loader's look-aheads, so that neither is charged for rows that it does not get to serve.
BATCHES = {"bare": 1500, "make_dataloader": 1536, "TokenLoader": 1365, "TokenLoader, verify=True": 1365}
HINTED_ROWS, ROUNDS = 3200, 3


def _drop(root: Path) -> None:
    for path in root.glob("tokens/*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def _bare(root: Path) -> Iterator[np.ndarray]:
    """POSIX_FADV_RANDOM, WILLNEED for some thousand random rows, then a pread for each."""
    files, size = made_up.manifest_of(root).files("train"), 2 * (LENGTH + 1)
    descriptors = [os.open(root / file.path, os.O_RDONLY) for file in files]
    for descriptor in descriptors:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    rng, each = np.random.default_rng(0), (TOKENS - 1) // LENGTH
    while True:
        shards, rows = np.divmod(rng.integers(0, each * len(files), HINTED_ROWS), each)
        places = [(descriptors[s], 4096 + 2 * LENGTH * row) for s, row in zip(shards.tolist(), rows.tolist())]
        for descriptor, place in places:
            os.posix_fadvise(descriptor, place, size, os.POSIX_FADV_WILLNEED)
        for first in range(0, HINTED_ROWS, ROWS):
            data = b"".join([os.pread(descriptor, size, place) for descriptor, place in places[first : first + ROWS]])
            yield np.frombuffer(data, "<u2").astype(np.int64)


def with_checksums(root: Path) -> Path:
    """The shards of a made-up workspace are all alike, so one's checksums serve them all."""
    manifest = made_up.manifest_of(root)
    first, *others = manifest.files("train")
    checksums.ensure(root, first, manifest.vocabulary)
    for file in others:
        shutil.copyfile(checksums.path_of(root, first), checksums.path_of(root, file))
    return root


def cold(data: Data) -> None:
    """Batches of 32 x 2048 from 3.8 GB of shards, dropped from the page cache before each run. Wall time."""
    [root] = made_up.workspaces(data, SHARDS, TOKENS, copy=shutil.copyfile)
    found = module("cold", with_checksums(root)).output
    if not found["bare"][1]:
        raise SystemExit(f"{root} cannot be dropped from memory; put the build folder on a disk")
    for name, (rate, read) in found.items():
        figure("a bare loop of hinted reads" if name == "bare" else name, rate, "M tokens/s")
        has_target = name in ("make_dataloader", "TokenLoader")
        if name != "bare":
            figure("  of the bare loop", 100 * rate / found["bare"][0], "%", least=60 if has_target else None)
        figure("  bytes read, for each that is served", read, "times", most=3 if has_target else None)
    shutil.rmtree(root)


def cold_peers(data: Data) -> None:
    """As `cold`, beside a per-item Dataset and litdata on the same ids."""
    from benchmarks.compare import peer
    from benchmarks.loaders import token_arrays

    [root] = made_up.workspaces(data, SHARDS, TOKENS, copy=shutil.copyfile)
    found = module("cold", with_checksums(root)).output
    ours = {name: found[name][0] for name in ("make_dataloader", "TokenLoader")}
    for name, rate in ours.items():
        figure(name, rate, "M tokens/s")
    with (ids := root / "ids.bin").open("wb") as file:
        for tokens in token_arrays(root):
            tokens.tofile(file)
    arguments = "--ids", ids, "--seconds", 15, "--cold", BATCHES["TokenLoader"]
    for environment, name in ((None, "memmap"), ("litdata", "litdata")):
        rate = peer(data, environment, f"load_{name}", *arguments).output["tokens_per_second"] / 1e6
        figure(name, rate, "M tokens/s")
        figure("  our slower loader against it", min(ours.values()) / rate, "times", least=1)
    shutil.rmtree(root)


def _measure(root: Path) -> None:
    feeds = {
        "bare": lambda: _bare(root),
        "make_dataloader": lambda: epochs(root),
        "TokenLoader": lambda: iter(TokenLoader(root, LENGTH, ROWS)),
        "TokenLoader, verify=True": lambda: iter(TokenLoader(root, LENGTH, ROWS, verify=True)),
    }
    found = dict.fromkeys(feeds, (0.0, 0.0))
    for name in [*feeds] * ROUNDS:
        feed, tokens = feeds[name](), BATCHES[name] * ROWS * LENGTH
        gc.collect()  # The kernel drops no page that an earlier loader still has mapped.
        _drop(root)
        before, started = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
        deque(islice(feed, BATCHES[name]), maxlen=1)
        seconds, blocks = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before
        found[name] = max(found[name], (tokens / 1e6 / seconds, blocks * 512 / (2 * tokens)))
    print(json.dumps(found))


if __name__ == "__main__":
    _measure(Path(sys.argv[1]))
