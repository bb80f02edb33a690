"""Training straight from a loopback Hub: one cold pass over the text, in batches of 8 x 2048."""

import io
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import zstandard

from benchmarks import floors
from benchmarks.measure import OLD_TOKENIZERS, Data, figure, module
from tests.servers.hub import Hub

ROWS, LENGTH = 8, 2048
MAX_FILE = 400 * 10**6  # The loopback Hub holds it in memory.
SLOW_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # gigatoken refuses it.


def _parquet(shard: str) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    texts = [text for batch in floors.texts([shard]) for text in batch]
    pq.write_table(pa.table({"text": texts}), file, row_group_size=1000)  # As FineWeb has them.
    return file.getvalue()


def _lengthened(shard: Path, lines: int) -> bytes:
    return shard.read_bytes() + (zstandard.compress if shard.suffix == ".zst" else bytes)(b"\n" * lines)


@contextmanager
def served(data: Data) -> Iterator[Hub]:
    with Hub() as hub:
        hub.publish("bench/jsonl", {shard.name: shard.read_bytes() for shard in data.shards})
        # Each copy ends in more blank lines, or it would have the first one's hash, and find its blocks in the cache.
        hub.publish(
            "bench/thrice", {f"{n}-{shard.name}": _lengthened(shard, n) for shard in data.shards for n in range(3)}
        )
        hub.publish("bench/parquet", {f"{n}.parquet": _parquet(str(shard)) for n, shard in enumerate(data.shards)})
        yield hub


def one_pass(
    data: Data, hub: Hub, name: str, pace: float = 0, engine: str = "auto", env: dict[str, str] | None = None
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


def first_batch(data: Data) -> None:
    """From making the loader to its first batch, beside transformers: tokenizers 0.23, and default arguments."""
    text = b"".join(
        zstandard.open(shard).read() if shard.suffix == ".zst" else shard.read_bytes() for shard in data.shards
    )
    text = text[: text.rfind(b"\n", 0, MAX_FILE) + 1]
    files = {
        "a JSONL file of 1 MB": ("a.jsonl", text[: text.rfind(b"\n", 0, 10**6) + 1]),
        f"a JSONL file of {len(text) // 10**6} MB": ("a.jsonl", text),
        "the same with zstd": ("a.jsonl.zst", zstandard.compress(text, 1)),
    }
    with Hub() as hub:
        for number, (shown, (name, content)) in enumerate(files.items()):
            hub.publish(f"bench/{number}", {name: content})
            for engine, tokenizer in (("gigatoken", data.tokenizer), ("only the slow engine", SLOW_TOKENIZER)):
                arguments = f"hf://bench/{number}/train", _on_disk(tokenizer), data.scratch(), "auto", 0, 1
                found = module("streaming", *arguments, env={"HF_ENDPOINT": hub.url} | OLD_TOKENIZERS).output
                figure(f"{shown}, {engine}", found["first_batch_seconds"], "s", most=3)
                figure("  of all threads, with the prefetch", found["first_batch_cpu"], "CPU s")


def _on_disk(tokenizer: Path | str) -> Path | str:
    from huggingface_hub import snapshot_download

    patterns = ["tokenizer*.json", "config.json"]
    return tokenizer if isinstance(tokenizer, Path) else snapshot_download(tokenizer, allow_patterns=patterns)


def limited_cache(data: Data) -> None:
    """One pass over many files, each a block of its own, through a cache that holds about half of them."""
    from loader import Source, TokenLoader

    texts = [text[:3000] for batch in floors.texts([str(data.shards[0])]) for text in batch if len(text) >= 3000]
    seconds = []
    for count in (500, 2000):
        folder = data.scratch()
        for number in range(count):
            (folder / f"{number:05}.jsonl").write_text(json.dumps({"text": texts[number % len(texts)]}) + "\n")
        options: dict[str, Any] = {"cache_dir": data.scratch(), "cache_limit": count * 6000, "block_size": 8000}
        began = time.process_time()
        batches = TokenLoader(Source(folder, on_exhausted="stop"), LENGTH, 1, tokenizer="bytes", **options)
        tokens = sum(LENGTH for _ in batches)
        seconds.append(time.process_time() - began)
        figure(f"{count:,} files", seconds[-1], "CPU s")
        figure("  tokens dropped", 100 * (tail := batches.stats()["tail_tokens"]) / (tail + tokens), "%", most=0.5)
    figure("four times the files", seconds[1] / seconds[0], "times", most=4.4)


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


def _consume(source: str, tokenizer: str, cache: str, engine: str, pace: str, steps: str = "") -> None:
    # Imports are not counted, for us or for the peers.
    import h5py  # noqa: F401
    import huggingface_hub.utils  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    import loader.streamed.source  # noqa: F401
    from loader import Source, TokenLoader

    began, first, tokens, busy = time.perf_counter(), 0.0, 0, 0.0
    options: dict[str, Any] = {"tokenizer": tokenizer, "cache_dir": cache, "engine": engine}
    options["steps"], cpu, first_cpu = int(steps) if steps else None, time.process_time(), 0.0
    batches = TokenLoader(Source(source, on_exhausted="stop"), LENGTH, ROWS, **options)
    for _ in batches:
        now = time.perf_counter()
        first, tokens = first or now, tokens + ROWS * LENGTH
        first_cpu = first_cpu or time.process_time() - cpu
        if float(pace):  # A training step that sleeps. What it oversleeps is taken off later ones.
            time.sleep(max(0, tokens / float(pace) - busy))
            busy += time.perf_counter() - now
    ended = time.perf_counter()
    found = {"tokens_per_second": tokens / (ended - began), "first_batch_seconds": first - began}
    found |= {"first_batch_cpu": first_cpu, "tokens": tokens}
    print(json.dumps(found | {"waiting": batches.stats()["wait_seconds"] / (ended - first)}))


if __name__ == "__main__":
    _consume(*sys.argv[1:])
