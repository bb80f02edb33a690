"""Many processes that start together on one cold cache, beside one process alone."""

import os
import tempfile
import time
import warnings
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loader import Source
from tests.servers.hub import Hub
from tests.streams import FORK, parquet, stream, take
from tests.support import jsonl, prose


class Outcome(NamedTuple):
    api_calls: int
    fetches: int  # Of a file or a range of one.
    duplicate_fetches: int
    failures: int
    seconds: float


class Comparison(NamedTuple):
    one: Outcome
    many: Outcome
    same_batches: bool


def _rank(endpoint, folder, gate, options):
    os.environ.update(HF_ENDPOINT=endpoint, HF_TOKEN_PATH=str(folder / "no-token"), HF_TOKEN="", HF_HUB_OFFLINE="0")
    warnings.simplefilter("ignore")
    gate.wait(600)
    batches = take(stream(Source("hf://datasets/org/text/data", on_exhausted="stop"), folder / "cache", **options))
    np.save(folder / f"{options['rank']}.npy", batches)


def _run(hub, folder, ranks, options):
    folder.mkdir()
    hub.seen.clear()
    gate = FORK.Barrier(ranks + 1)
    children = [
        FORK.Process(target=_rank, args=[hub.url, folder, gate, options | {"rank": rank, "world_size": ranks}])
        for rank in range(ranks)
    ]
    for child in children:
        child.start()
    gate.wait(600)
    started = time.monotonic()
    for child in children:
        child.join(max(0, started + 600 - time.monotonic()))
        child.kill()
    seconds, failures = time.monotonic() - started, sum(child.exitcode != 0 for child in children)
    fetches = [(seen.path, seen.range) for seen in hub.requests("cdn")]
    batches = None if failures else np.concatenate([np.load(folder / f"{rank}.npy") for rank in range(ranks)], axis=1)
    return Outcome(len(hub.requests("api")), len(fetches), len(fetches) - len(set(fetches)), failures, seconds), batches


def crowd(processes, files=8, delay=0.0, **options):
    """Each process is one rank of a pass over JSONL and Parquet files. `delay` is added to each request."""
    for module in ("loader.streamed.source", "corpus_cli.core.text.parquet", "h5py", "huggingface_hub.utils"):
        import_module(module)  # Once, rather than in every child.
    options = {"global_batch_size": processes, "block_size": 20_000, "shuffle_window": 4} | options
    forms = [("jsonl", jsonl), ("parquet", lambda texts: parquet(texts, 20))]
    shards = {f"data/train-{i:03}.{forms[i % 2][0]}": forms[i % 2][1](prose(i, 60)) for i in range(files)}
    with Hub() as hub, tempfile.TemporaryDirectory() as folder:
        hub.publish("org/text", shards)
        hub.delay = delay
        one, expected = _run(hub, Path(folder, "one"), 1, options)
        many, batches = _run(hub, Path(folder, "many"), processes, options)
    return Comparison(one, many, expected is not None and expected.size > 0 and np.array_equal(expected, batches))
