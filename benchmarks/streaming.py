"""Training straight from a loopback Hub: one cold pass over the text, in batches of 8 x 2048."""

import io
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks import floors
from benchmarks.measure import Data, figure, module
from tests.servers.hub import Hub

ROWS, LENGTH = 8, 2048


def _parquet(shard: str) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    texts = [text for batch in floors.texts([shard]) for text in batch]
    pq.write_table(pa.table({"text": texts}), file, row_group_size=1000)  # As FineWeb has them.
    return file.getvalue()


@contextmanager
def served(data: Data) -> Iterator[Hub]:
    with Hub() as hub:
        hub.publish("bench/jsonl", {shard.name: shard.read_bytes() for shard in data.shards})
        hub.publish("bench/parquet", {f"{n}.parquet": _parquet(str(shard)) for n, shard in enumerate(data.shards)})
        yield hub


def one_pass(
    data: Data, hub: Hub, name: str, pace: float = 0, engine: str = "tokenizers", env: dict[str, str] | None = None
) -> dict[str, float]:
    arguments = f"hf://bench/{name}/train", data.tokenizer, data.scratch(), engine, pace
    return module("streaming", *arguments, env={"HF_ENDPOINT": hub.url} | (env or {})).output


def streaming(data: Data) -> None:
    """The rate counts the wait for the first batch too, as blocks come in bursts."""
    with served(data) as hub:
        for name in ("jsonl", "parquet"):
            hub.delay, stream = 0, partial(one_pass, data, hub, name)
            top = max((stream() for _ in range(3)), key=lambda found: found["tokens_per_second"])
            figure(f"{name}: top speed", top["tokens_per_second"] / 1e6, "M tokens/s")
            figure("  first batch", top["first_batch_seconds"], "s")
            hub.delay = 0.05
            paced = stream(top["tokens_per_second"] / 2)
            figure("  waiting, at half that speed with 50 ms on each request", 100 * paced["waiting"], "%", most=2)


def crowded(data: Data) -> None:
    """256 processes start together on one cold cache, each as a rank of one job."""
    from tests.crowd import crowd

    one, many, same_batches = crowd(256)
    if not same_batches:
        raise SystemExit("the crowd's batches are not those of one process")
    figure("API calls", many.api_calls, most=one.api_calls)
    figure("fetches", many.fetches, most=one.fetches)
    figure("blocks that were fetched twice", many.duplicate_fetches, most=0)
    figure("processes that failed", many.failures, most=0)


def _consume(source: str, tokenizer: str, cache: str, engine: str, pace: str) -> None:
    # Imports are not counted, for us or for the peers.
    import h5py  # noqa: F401
    import huggingface_hub.utils  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    import loader.streamed.source  # noqa: F401
    from loader import Source, TokenLoader

    began, first, tokens, busy = time.perf_counter(), 0.0, 0, 0.0
    options: dict[str, Any] = {"tokenizer": tokenizer, "cache_dir": cache, "engine": engine}
    batches = TokenLoader(Source(source, on_exhausted="stop"), LENGTH, ROWS, **options)
    for _ in batches:
        now = time.perf_counter()
        first, tokens = first or now, tokens + ROWS * LENGTH
        if float(pace):  # A training step that sleeps. What it oversleeps is taken off later ones.
            time.sleep(max(0, tokens / float(pace) - busy))
            busy += time.perf_counter() - now
    ended = time.perf_counter()
    found = {"tokens_per_second": tokens / (ended - began), "first_batch_seconds": first - began}
    print(json.dumps(found | {"waiting": batches.stats()["wait_seconds"] / (ended - first)}))


if __name__ == "__main__":
    _consume(*sys.argv[1:])
