"""What a run will read, and what a step holds."""

from bisect import bisect_left
from typing import Any

import numpy as np

from loader.order.sequence import Order
from loader.stored.prepared import PreparedSource


def _tokens_before(order: Order, step: int) -> dict[str, int]:
    """How far each source has been read, in tokens, padding included."""
    span = order.schedule.span
    spans, rest = divmod(order.schedule.tokens_before(step), span)
    finished = order.mixture.taken(spans)
    begun = order.mixture.taken(spans + 1) if rest else finished
    return {name: count * span + (begun[name] - count) * rest for name, count in finished.items()}


def plan(order: Order, steps: int) -> dict[str, dict[str, Any]]:
    span, mixture = order.schedule.span, order.mixture

    def step_of(name: str, spans: int | None) -> int | None:
        """The step that takes the last token of a source's first spans."""
        if not spans:
            return None
        found = bisect_left(range(steps), spans * span, key=lambda step: _tokens_before(order, step + 1)[name])
        # A source may also run out inside the step that the run cannot complete.
        ends_there = steps == order.steps and spans <= mixture.taken(mixture.end or 0)[name]
        return found if found < steps or ends_there else None

    read, rows = _tokens_before(order, 0), dict.fromkeys(order.sources, 0)
    for stage, stop in order.schedule.until(steps):
        before, read = read, _tokens_before(order, stop)
        rows = {name: count - (before[name] - read[name]) // stage.context_length for name, count in rows.items()}
    answer = {}
    for name, source in order.sources.items():
        tokens, passes, per_pass = read[name], None, None
        if isinstance(source, PreparedSource):
            per_pass = source.rows
            tokens, passes = read[name] * source.tokens // (per_pass * span), read[name] / (per_pass * span)
        cap = order.plans[-1].epochs.get(name)
        answer[name] = {"rows": rows[name], "tokens": tokens, "passes": passes, "runs_out_at": step_of(name, per_pass)}
        answer[name]["capped_at"] = step_of(name, per_pass and cap and per_pass * cap)
    return answer


def provenance(order: Order, step: int) -> list[dict[str, Any]]:
    stage = order.schedule.at(step)
    length, per_span = stage.context_length, order.schedule.span // stage.context_length
    rows = range(stage.row_at(step), stage.row_at(step + 1))
    spans = np.arange(rows[0] // per_span, rows[-1] // per_span + 1)
    names = {int(place): name for name, places, _ in order.locate(spans) for place in places}
    stretches = order.read(spans, with_spans=True).spans_by_row()
    found = []
    for number, row in enumerate(rows):
        index, first = row // per_span - int(spans[0]), row % per_span * length
        stop, position = first + length, 0
        first += stage.served * (row == stage.first_row)
        for stretch in stretches[index]:
            start, position = max(position, first), position + stretch.length
            if (tokens := min(position, stop) - start) > 0:
                place = {"row": number, "start": start - first, "tokens": tokens, "source": names[index]}
                document = f"{stretch.shard.name}:{stretch.record}"
                found.append(place | {"url": stretch.shard.source, "record": stretch.record, "document": document})
                found[-1] |= {"excluded": True} if stretch.is_excluded else {}
    return found
