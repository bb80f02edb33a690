"""The filter's steps alone: a block list of millions of entries, and telling languages apart with masking."""

import json
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import zstandard

from benchmarks.measure import Data, best, figure, module
from corpus_cli.core import block_lists
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text.records import Utf8
from corpus_cli.stages.filter import language, pii

MILLION, ASKED = 1_000_000, 200_000


def _entry(number: int) -> str:
    """Made-up domains, of which one in a hundred has a path."""
    domain = f"{number * 0x9E3779B97F4A7C15 % 2**56:x}.{('com', 'net', 'co.uk')[number % 3]}"
    return f"{domain}/{'page' * (number % 7 + 1)}" if number % 100 == 0 else domain


def _look_up(index: str) -> dict[str, float]:
    asked = [f"https://www.{_entry(number * 50)}/a/page.html" for number in range(ASKED)]
    started, block_list = time.process_time(), block_lists.BlockList(index)
    blocked = sum(np.count_nonzero(block_list.lines(asked[i : i + 200])) for i in range(0, ASKED, 200))
    return {"seconds": time.process_time() - started, "blocked": int(blocked)}


def block_list(data: Data) -> None:
    """Indexing a list as a whole process, and looking up URLs of which half are in the longer list."""
    folder = data.scratch()
    for entries in (MILLION // 2, 5 * MILLION):
        with (folder / "list").open("w") as file:
            file.writelines(_entry(number) + "\n" for number in range(entries))
        [indexing] = best(lambda: module("filter_steps", folder / "list", folder / "index"), rounds=2)
        figure(f"index {entries:,} entries", indexing.cpu, "CPU s")
        figure("  peak memory", indexing.mib, "MiB", most=1024)
    figure("  the index", (folder / "index").stat().st_size / 1e6, "MB")
    found = module("filter_steps", folder / "index").output
    if found["blocked"] != ASKED // 2:
        raise SystemExit(f"{found['blocked']} URLs were blocked, not {ASKED // 2}")
    figure("URLs looked up in a CPU-second", ASKED / found["seconds"])


def _batches(shard: Path) -> list[Utf8]:
    with (zstandard.open if shard.suffix == ".zst" else open)(shard, "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"].encode() for line in islice(lines, 20_000)]
    batches, step = [], max(1, CHUNK * len(texts) // sum(map(len, texts)))
    for batch in (texts[first : first + step] for first in range(0, len(texts), step)):
        batches.append(Utf8(np.frombuffer(bytearray().join(batch), np.uint8), np.cumsum(list(map(len, batch)))))
    return batches


def language_and_masking(data: Data) -> None:
    """The bundled language model and --mask-pii on the first shard, in memory. The best of 5 rounds counts."""
    batches, model = _batches(data.shards[0]), language.describe_language_model()
    steps = {"language": lambda batch: language.identify(model, batch), "masking": pii.mask}
    megabytes, seconds = sum(len(batch.text) for batch in batches) / 1e6, dict.fromkeys(steps, np.inf)
    for name, step in list(steps.items()) * 5:
        started = time.process_time()
        for batch in batches:
            step(batch)
        seconds[name] = min(seconds[name], time.process_time() - started)
    for name in steps:
        figure(name, megabytes / seconds[name], "MB/CPU s")
    figure("both", megabytes / sum(seconds.values()), "MB/CPU s", least=60)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        block_lists.index_block_list(sys.argv[1], Path(sys.argv[2]))
    else:
        print(json.dumps(_look_up(sys.argv[1])))
