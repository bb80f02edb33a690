"""What a run will read, and what a step holds."""

from bisect import bisect_left
from typing import Any

import numpy as np

from corpus_cli.core.settings import require
from loader.decoding import Decoder
from loader.order.sequence import Order, ValidationOrder
from loader.stored.prepared import PreparedSource


def _tokens_before(order: Order, step: int) -> dict[str, int]:
    """How far each source has been read, in tokens, padding included."""
    span = order.schedule.span
    spans, rest = divmod(order.schedule.tokens_before(step), span)
    finished = order.mixture.taken(spans)
    begun = order.mixture.taken(spans + 1) if rest else finished
    return {name: count * span + (begun[name] - count) * rest for name, count in finished.items()}


def plan(order: Order, until: int | None) -> dict[str, dict[str, Any]]:
    require(not isinstance(order, ValidationOrder), "the validation split has no plan: it is read once")
    steps, span, mixture = order.end(until, "plan(steps)"), order.schedule.span, order.mixture

    def step_of(name: str, spans: int | None) -> int | None:
        """The step that takes the last token of a source's first spans."""
        if not spans:
            return None
        found = bisect_left(range(steps), spans * span, key=lambda step: _tokens_before(order, step + 1)[name])
        # A source may also run out inside the step that the run cannot complete.
        ends_there = steps == order.steps and spans <= mixture.taken(mixture.end or 0)[name]
        return found if found < steps or ends_there else None

    read, rows = _tokens_before(order, 0), dict.fromkeys(order.sources, 0)
    for interval, stop in order.schedule.until(steps):
        before, read = read, _tokens_before(order, stop)
        for name in rows:
            rows[name] += -(-(read[name] - before[name]) // interval.context_length)  # A padded first row counts too.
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


def provenance(order: Order, step: int, decoder: Decoder | None) -> list[dict[str, Any]]:
    """With a decoder, each stretch also has its `offset` and its `text`."""
    step = order.checked_step(step, 1)
    order.source_states(step + 1)  # It refuses a step that a streamed source has not seen.
    interval = order.schedule.at(step)
    length, per_span = interval.context_length, order.schedule.span // interval.context_length
    rows = range(interval.row_at(step), interval.row_at(step + 1))
    spans = np.arange(rows[0] // per_span, rows[-1] // per_span + 1)
    names = {int(place): name for name, places, _ in order.locate(spans) for place in places}
    read = order.read(spans, with_stretches=True)
    stretches = read.stretches_by_row()
    ids = [np.frombuffer(data, decoder.dtype) for _, data in read.gather(1)] if decoder else []
    found = []
    for number, row in enumerate(rows):
        index, first = row // per_span - int(spans[0]), row % per_span * length
        first, stop, position = first + interval.served * (row == interval.first_row), first + length, 0
        for shard, record, size, offset, is_excluded in stretches[index]:
            start, end = max(position, first), min(position + size, stop)
            offset, position = offset + start - position, position + size
            if start >= end:
                continue
            stretch = {"row": number, "start": start - first, "tokens": end - start, "source": names[index]}
            stretch |= {"url": shard.source, "record": record, "document": f"{shard.name}:{record}"}
            if decoder:
                text = "" if is_excluded else decoder.document_text(ids[index][start:end], offset, end == position)
                stretch |= {"offset": offset, "text": text}
            found.append(stretch | {"excluded": True} if is_excluded else stretch)
    return found
