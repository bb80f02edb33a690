"""The loader on the same tokens in few shards and in many."""

import json
import resource
import shutil
import sys
import time
from collections import deque
from itertools import islice

from benchmarks import made_up
from benchmarks.loaders import LENGTH, ROWS, rates
from benchmarks.measure import Data, figure, module
from loader import TokenLoader

TOKENS = 8 * 10**8
SHAPES = ((2_000, 1), (20_000, 1), (100_000, 1), (100_000, 100))  # Shards, and the sources that they lie in.


def many_shards(data: Data) -> None:
    """Batches of 32 x 2048 from 800 million tokens in a warm page cache, after one pass, with 256 descriptors."""
    few = 0.0
    for shards, sources in SHAPES:
        roots = made_up.workspaces(data, shards, TOKENS // shards, sources, shutil.copyfile)
        found = module("many_shards", *roots).output
        few = few or found["rate"]
        figure(f"{shards:,} shards in {sources} source{'s' * (sources > 1)}", found["rate"], "M tokens/s")
        if shards > SHAPES[0][0]:
            figure(f"  slower than {SHAPES[0][0]:,} shards", few / found["rate"], "times", most=3)
        figure("  the first pass, which maps them", found["first"], "M tokens/s")
        figure("  opening", found["seconds"], "s")
        for root in roots:
            shutil.rmtree(root)


def _serve(roots: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    started = time.process_time()
    batches = iter(TokenLoader({str(number): root for number, root in enumerate(roots)}, LENGTH, ROWS))
    opened = time.process_time()
    deque(islice(batches, TOKENS // (ROWS * LENGTH)), maxlen=1)
    first = TOKENS / 1e6 / (time.process_time() - opened)
    print(json.dumps({"seconds": opened - started, "first": first, "rate": rates(batches, batches=2048)[0]}))


if __name__ == "__main__":
    _serve(sys.argv[1:])
