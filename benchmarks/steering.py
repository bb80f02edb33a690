"""Finding a document's steps, and the cost of cutting spans into rows."""

import time
from typing import Any

from benchmarks import made_up
from benchmarks.loaders import LENGTH, ROWS, rates
from benchmarks.measure import Data, figure
from loader import Source, TokenLoader

STEPS = 10**6
SIZES: dict[str, Any] = {
    "context_length": {0: 2048, 900_000: 8192},
    "global_batch_size": {0: 256, 1000: 512, 900_000: 128},
    "max_context_length": 8192,
}


def steering(data: Data) -> None:
    """steps_of over a million steps of a million tokens, and batches of 32 x 2048 that are cut from spans of 8192."""
    [small], [medium], [large] = (made_up.workspaces(data, shards, 10**8) for shards in (1, 100, 10_000))
    mixed = {"a": Source(medium, 0.7), "b": Source(small, 0.3)}
    phases = {step: {"b": 0.3 + step / STEPS} for step in range(0, STEPS, 1000)}
    cases: list[tuple[str, Any, dict[str, Any]]] = [
        ("10^12 tokens, one pass", {"a": large}, {}),
        ("10^8 tokens, 10,000 passes", {"a": small}, {}),
        ("10^10 tokens, best_fit, with schedules", {"a": medium}, SIZES | {"packing": "best_fit"}),
        ("two sources, schedules and 1,000 phases", mixed, SIZES | {"phases": phases}),
    ]
    for name, sources, options in cases:
        loader = TokenLoader(sources, cache_dir=data.scratch(), **options)
        started = time.process_time()
        steps = loader.steps_of("0:1", STEPS, source=max(sources))
        figure(f"steps_of, {name}", time.process_time() - started, "s", most=1)
        if not steps or "0:1" not in {stretch["document"] for stretch in loader.provenance(steps[-1])}:
            raise SystemExit("steps_of and provenance disagree")
    plain, cut = rates(
        *(iter(TokenLoader(small, LENGTH, ROWS, max_context_length=n)) for n in (None, 8192)), batches=1024
    )
    figure("TokenLoader", plain, "M tokens/s")
    figure("  with rows cut from spans", cut, "M tokens/s")
