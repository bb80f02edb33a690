"""What a run will read, and what a step holds."""

from bisect import bisect_left
from typing import Any

import numpy as np

from loader.order.sequence import Order
from loader.stored.prepared import PreparedSource


def plan(order: Order, steps: int, context_length: int) -> dict[str, dict[str, Any]]:
    size, mixture = order.batch_size, order.mixture

    def step_of(name: str, rows: int | None) -> int | None:
        """The step that takes the last of a source's first `rows` rows."""
        found = (
            bisect_left(range(steps), rows, key=lambda step: mixture.taken((step + 1) * size)[name]) if rows else steps
        )
        return found if found < steps else None

    answer = {}
    for name, source in order.sources.items():
        rows, passes = mixture.taken(steps * size)[name], None
        tokens, per_pass = rows * context_length, None
        if isinstance(source, PreparedSource):
            tokens, passes, per_pass = rows * source.tokens // source.rows, rows / source.rows, source.rows
        cap = order.plans[-1].epochs.get(name)
        answer[name] = {"rows": rows, "tokens": tokens, "passes": passes, "runs_out_at": step_of(name, per_pass)}
        answer[name]["capped_at"] = step_of(name, per_pass and cap and per_pass * cap)
        if mixture.end is not None and steps == order.steps and per_pass:  # The run ends inside the next step.
            for key, limit in (("runs_out_at", per_pass), ("capped_at", per_pass * (cap or 0))):
                if rows < limit <= mixture.taken(mixture.end)[name]:
                    answer[name][key] = steps
    return answer


def provenance(order: Order, step: int, context_length: int) -> list[dict[str, Any]]:
    rows = np.arange(step * order.batch_size, (step + 1) * order.batch_size)
    names = {int(place): name for name, places, _ in order.locate(rows) for place in places}
    found = []
    for row, spans in enumerate(order.read(rows, with_spans=True).spans or []):
        start = 0
        for shard, record, length in spans:
            if start < context_length:
                place = {"row": row, "start": start, "tokens": min(length, context_length - start)}
                document = {"url": shard.source, "record": record, "document": f"{shard.name}:{record}"}
                found.append(place | {"source": names[row]} | document)
            start += length
    return found
