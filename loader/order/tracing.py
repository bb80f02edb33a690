"""The steps that hold a document, by running the order backwards.

1. The source's table says which of its spans hold the document.
2. For each pass, the inverse of that pass's shuffle gives those spans' numbers in the source.
3. The inverse of the mixture gives their places in the one sequence, and the schedule their steps.

So the cost grows with the passes, and not with the steps. A streamed source has no table of a whole pass. Its windows
are known only once they are tokenized, so it is searched in those that this loader has been through.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from corpus_cli.core.errors import UsageError
from corpus_cli.core.settings import require
from loader.order.sequence import Order
from loader.selecting.names import locate
from loader.stored.prepared import PreparedSource
from loader.stored.tables import Holders, RowTable
from loader.stored.token_array import Records

if TYPE_CHECKING:
    from loader.streamed.source import StreamedSource

MAX_VISITS = 50_000_000  # The spans that hold a document, times the passes. That many take about a minute.
VISITS_AT_A_TIME = 1 << 16


def _holders(table: RowTable, records: Records) -> Holders:
    starts, stops, _ = table.view.array.places_of(records)
    found = [table.rows_of(start, stop) for start, stop in zip(starts.tolist(), stops.tolist())]
    return Holders(*np.hstack([np.zeros((3, 0), np.int64), *found]))


def _in_passes(source: PreparedSource, records: Records, wanted: range) -> Iterator[Holders]:
    """The holders, with their numbers in the source in place of their rows in its table."""
    rows, firsts, counts = _holders(source.table, records)
    epochs = range(wanted.start // source.rows, -(-wanted.stop // source.rows) if len(rows) else 0)
    problem = f"those steps pass over {source.name!r} {len(epochs):,} times, which is too many to list"
    require(len(epochs) * len(rows) <= MAX_VISITS, f"{problem}; ask for fewer steps")
    size = max(1, VISITS_AT_A_TIME // max(1, len(rows)))
    for first in range(0, len(epochs), size):
        part = epochs[first : first + size]
        yield Holders(source.numbers_of(rows, part), np.tile(firsts, len(part)), np.tile(counts, len(part)))


def _in_windows(source: "StreamedSource", records: Records, wanted: range) -> Iterator[Holders]:
    for first_row, table, order in source.revisit(wanted):
        rows, firsts, counts = _holders(table, records)
        yield Holders(first_row + order.argsort()[rows], firsts, counts)


def _read_in(order: Order, name: str, steps: range) -> range:
    """The numbers of the source's spans that these steps read, wholly or in part."""
    finished = order.schedule.tokens_before(steps.start) // order.schedule.span
    return range(order.given(finished)[name], order.taken(steps.stop)[name])


def _check_known(order: Order, name: str, steps: range, is_searched: bool) -> None:
    """Refuse steps about which a streamed source leaves a doubt."""
    source, wanted = order.streamed[name], _read_in(order, name, steps)
    cap = order.plans[-1].epochs.get(name)
    seen = source.seen_rows if is_searched else range(source.seen_rows.stop)
    may_end = cap and cap not in (source.state.ends or {})  # Its end would move the other sources' rows.
    if not wanted or not (is_searched or may_end) or (seen.start <= wanted.start and wanted.stop <= seen.stop):
        return
    every = range(min(steps.stop + 1, order.schedule.max_steps))
    first = bisect_left(every, seen.start, key=lambda step: _read_in(order, name, range(step, step)).start)
    stop = bisect_right(every, seen.stop, key=lambda step: order.taken(step)[name]) - 1
    fix = f"ask within steps=range({first}, {stop}), or" if first < stop else "ask after those steps are served, or"
    raise UsageError(
        f"{name!r} is streamed, so steps are known only once this loader has been through them",
        f"{fix} prepare the source with `corpus tokenize` for a run that can be searched anywhere",
    )


def steps_of(order: Order, document: str, source: str | None, asked: int | range | None) -> list[int]:
    first, stop = (asked.start, asked.stop) if isinstance(asked, range) else (0, asked)
    is_plain = not isinstance(asked, range) or (asked.step == 1 and first >= 0)
    require(is_plain, f"steps must be a number, or a range as in range(1000, 2000), not {asked!r}")
    steps = range(first, order.end(stop, "steps_of(document, steps=100_000)"))
    holding, span = locate(document, order.sources, source), order.schedule.span
    if not steps:
        return []
    for name in order.streamed:
        _check_known(order, name, steps, name in holding)
    found = [np.zeros(0, np.int64)]
    for name, records in holding.items():
        opened, wanted = order.sources[name], _read_in(order, name, steps)
        if isinstance(opened, PreparedSource):
            parts = _in_passes(opened, records, wanted)
        else:
            parts = _in_windows(opened, records, wanted)
        for numbers, firsts, counts in parts:
            # A span's last id is only a label. As in provenance, it counts for the span that has it as an input.
            kept = (numbers >= wanted.start) & (numbers < wanted.stop) & (firsts < span)
            spans, stops = order.spans_of(name, numbers[kept]), np.minimum(firsts + counts, span)
            found.append(order.schedule.steps_holding(spans, firsts[kept], stops[kept], steps.stop))
    every = np.unique(np.concatenate(found))
    return every[every >= steps.start].tolist()
