"""What the peers' scripts share: arguments, reading, timing and the result line.

Each script runs in its peer's own environment, so importing this needs only the standard library.
"""

import argparse
import io
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

# No peer reports usage or looks for updates. Some read these at import, so each script imports this module first.
os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", LITDATA_DISABLE_VERSION_CHECK="1"
)

SHINGLE_WIDTH = 5
THRESHOLD = 0.8
PERMUTATIONS = 128
SEQUENCE_LENGTH = 2048
ON_THE_FLY_BATCH = 8
PRETOKENIZED_BATCH = 32
EOS = "<|endoftext|>"

ARGUMENTS: dict[str, dict[str, Any]] = {
    "--work": {"type": Path, "required": True, "help": "a folder for this script's own files"},
    "--kept": {"type": Path, "required": True, "help": "where to write the kept ids, one a line"},
    "--tokenizer": {"type": Path, "required": True, "help": "GPT-2's tokenizer.json"},
    "--ids": {"type": Path, "required": True, "help": "a flat file of uint16 token ids"},
    "--seconds": {"type": float, "required": True, "help": "how long to draw batches after the first"},
    "--cold": {"type": int, "help": "drop the files from the page cache, and time this many batches from the first"},
    "shards": {"type": Path, "nargs": "+", "help": '.jsonl.zst or .jsonl files with "id" and "text"'},
}


def parser(description: str | None, *names: str) -> argparse.ArgumentParser:
    """A parser for --work and the named ARGUMENTS."""
    result = argparse.ArgumentParser(description=description)
    for name in ("--work", *names):
        result.add_argument(name, **ARGUMENTS[name])
    return result


def scratch(work: Path) -> tempfile.TemporaryDirectory[str]:
    """A new folder under `work`, so that no run reuses another's caches or "done" markers."""
    work.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=work.resolve())


def shingled(shards: list[Path]) -> Iterator[tuple[str, list[bytes]]]:
    """Each document's id and word shingles, for the libraries that leave reading and shingling to their user."""
    import orjson
    import zstandard

    for shard in shards:
        with zstandard.open(shard) if shard.suffix == ".zst" else shard.open("rb") as stream:
            for line in io.BufferedReader(stream):
                record = orjson.loads(line)
                # Splitting at white space is what both libraries' examples do, and the fastest way in Python.
                words = record["text"].lower().encode().split() or [b""]
                windows = zip(*(words[start:] for start in range(min(SHINGLE_WIDTH, len(words)))), strict=False)
                yield str(record["id"]), list(map(b" ".join, windows))


def write_ids(path: Path, ids: Iterable[str]) -> None:
    path.write_text("".join(f"{name}\n" for name in ids), encoding="utf-8")


def time_batches(build: Callable[[], Iterable[Any]], rows: int, seconds: float) -> dict[str, float]:
    """Time the endless stream of (rows, SEQUENCE_LENGTH) batches that `build` makes."""
    began = time.perf_counter()
    batches = iter(build())
    shape = tuple(next(batches).shape)
    first = now = time.perf_counter()
    if shape != (rows, SEQUENCE_LENGTH):
        raise SystemExit(f"expected batches of {(rows, SEQUENCE_LENGTH)}, not {shape}")
    tokens = 0
    while now - first < seconds:
        tokens += len(next(batches)) * SEQUENCE_LENGTH
        now = time.perf_counter()
    return {"tokens_per_second": round(tokens / (now - first)), "first_batch_seconds": round(first - began, 3)}


def drop_from_memory(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def time_cold(batches: Iterable[Any], paths: Iterable[Path], count: int, seconds: float) -> dict[str, float]:
    """Time up to `count` batches from files that are not in the page cache. The wait for the first is not counted."""
    drop_from_memory(paths)
    next(batches := iter(batches))
    began, tokens = time.perf_counter(), 0
    for batch in islice(batches, count):
        tokens += len(batch) * SEQUENCE_LENGTH
        if time.perf_counter() - began > seconds:
            break
    return {"tokens_per_second": round(tokens / (time.perf_counter() - began))}


def report(packages: list[str], settings: str, **figures: float) -> None:
    versions = {package: version(package) for package in packages}
    print(json.dumps({"versions": versions, "settings": settings, **figures}), flush=True)
