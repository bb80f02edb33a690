"""What exclusions, selections and the marks of documents cost the loader."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import made_up
from benchmarks.loaders import LENGTH, ROWS, rates
from benchmarks.measure import Data, figure
from loader import Source, TokenLoader

SHARDS, TOKENS, NAMES = 100, 10**8, 10**6
MARKS = dict.fromkeys(("position_ids", "document_ids", "cu_seqlens", "mask_across_documents"), True)


def _opened(source: Any, cache: Path, **options: Any) -> tuple[Iterator[Any], float]:
    started = time.process_time()
    return iter(TokenLoader(source, LENGTH, ROWS, cache_dir=cache, **options)), time.process_time() - started


def _cost(name: str, plain: Iterator[Any], changed: Iterator[Any]) -> None:
    before, after = rates(plain, changed, batches=2048)
    figure(f"{name}: without", before, "M tokens/s")
    figure("  with", after, "M tokens/s")
    figure("  the cost", 100 * (1 - after / before), "%", most=20)


def exclusions(data: Data) -> None:
    """A million names, drawn from 10^7 documents of 1,000 tokens on average. Batches of 32 x 2048, on one core."""
    [workspace], cache, each = made_up.workspaces(data, SHARDS, TOKENS), data.scratch(), TOKENS // made_up.DOCUMENT
    drawn = np.random.default_rng(0).choice(SHARDS * each, NAMES, replace=False).tolist()
    (names := cache / "takedown.txt").write_text("".join(f"{n // each}:{n % each + 1}\n" for n in drawn))
    for packing in ("concat", "best_fit"):
        plain, _ = _opened(workspace, cache, packing=packing)
        changed, seconds = _opened(workspace, cache, packing=packing, exclude=names)
        rates(plain, changed, batches=1024)  # Until their pages are mapped, faults would hide the cost.
        _cost(packing, plain, changed)
        figure("  opening, with the list", seconds, "CPU s")


def selections(data: Data) -> None:
    """Half of the real text's documents, drawn by a hash so that runs are short. Batches of 32 x 2048, on one core."""
    workspace, cache = data.prepared, data.scratch()
    half = Source(workspace, where="md5_number(id::VARCHAR) % 2 = 0")
    figure("the first opening, which reads the raw shards for their fields", _opened(half, cache)[1], "CPU s")
    figure("a later opening", _opened(half, cache)[1], "CPU s")
    for packing in ("concat", "best_fit"):
        _cost(packing, *(_opened(source, cache, packing=packing)[0] for source in (workspace, half)))


def marks(data: Data) -> None:
    """Positions, document ids, cu_seqlens and masks across documents, on the real text."""
    three = {name: Source(data.prepared, weight) for name, weight in (("a", 0.5), ("b", 0.3), ("c", 0.2))}
    for name, source, packing in (("concat", data.prepared, "concat"), ("three sources, best_fit", three, "best_fit")):
        feeds = (_opened(source, data.scratch(), packing=packing, **options)[0] for options in ({}, MARKS))
        before, after = rates(*feeds, batches=2048)
        figure(f"{name}: plain", before, "M tokens/s")
        figure("  with the marks", after, "M tokens/s")
        figure("  slower by", before / after, "times", most=3)
