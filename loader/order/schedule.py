"""How the one sequence of spans is cut into rows and steps. It is part of the stored format.

Sources, the shuffle and the mixture deal in spans of `max_context_length` tokens, and know nothing of steps. Laid end
to end, the spans make one line of tokens. Each step takes the next `batch_size` rows of that line, and a row of
`context_length` tokens starts at a multiple of that length, so no row crosses from one span into the next.

A new context length may find the line at a place that is no multiple of it. Its first row then holds only the tokens up
to the next multiple, and is padded. So a change repeats and skips nothing, and costs less than one row.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from corpus_cli.core.settings import require
from loader.arguments import MAX_SIZE, by_steps, whole_number
from loader.order.mixture import MAX_ROWS
from loader.state import Sizes
from loader.stored.token_array import counting

Scheduled = int | Mapping[int, int] | Mapping[str, int]  # One size, or sizes from steps on.


def changes_of(name: str, given: Scheduled) -> dict[int, int]:
    """A size from each step on, in the order of the steps."""
    require(not isinstance(given, list | tuple), f"{name} must be a number, or a dict as in {{0: 256, 1000: 512}}")
    if not isinstance(given, Mapping):
        return {0: whole_number(name, given, 1, MAX_SIZE)}
    sizes = by_steps(name, given)
    changes = {step: whole_number(f"{name} at step {step}", size, 1, MAX_SIZE) for step, size in sizes.items()}
    require(0 in changes, f"{name} needs a size at step 0, as in {{0: 256, 1000: 512}}")
    # A formula may give a size for every step. Only the changes are kept.
    return dict(next(run) for _, run in groupby(sorted(changes.items()), key=lambda change: change[1]))


def size_at(changes: Mapping[int, int], step: int) -> int:
    steps = list(changes)
    return changes[steps[bisect_right(steps, step) - 1]]


class Interval(NamedTuple):
    """The steps from `step` on that have one shape. Rows are numbered as if the whole line had this length of row."""

    step: int
    batch_size: int
    context_length: int
    first_row: int
    served: int  # Tokens of the first row that earlier steps have taken.

    def row_at(self, step: int) -> int:
        return self.first_row + (step - self.step) * self.batch_size

    def tokens_before(self, step: int) -> int:
        return self.row_at(step) * self.context_length + self.served * (step == self.step)


class Schedule:
    def __init__(self, sizes: Sizes) -> None:
        self.span = sizes.max_context_length
        self.intervals: list[Interval] = []
        for step, batch_size, length in sizes.changes:
            last = self.intervals[-1] if self.intervals else None
            if not last or (last.batch_size, last.context_length) != (batch_size, length):
                start = last.tokens_before(step) if last else 0
                self.intervals.append(Interval(step, batch_size, length, *divmod(start, length)))
        self.sizes = Sizes(self.span, [interval[:3] for interval in self.intervals])
        self._steps = [interval.step for interval in self.intervals]
        self.max_steps = MAX_ROWS
        for interval, stop in self.until(MAX_ROWS):
            if interval.row_at(stop) > MAX_ROWS:
                self.max_steps = interval.step + max(0, MAX_ROWS - interval.first_row) // interval.batch_size
                break

    @staticmethod
    def of(context_length: Scheduled, batch_size: Scheduled, max_context_length: int | None) -> "Schedule":
        lengths, sizes = changes_of("context_length", context_length), changes_of("global_batch_size", batch_size)
        span = max(lengths.values())
        if max_context_length is None:
            fix = f"give max_context_length={span}, or the longest that this run may ever use"
            require(span == min(lengths.values()), f"a context_length that changes needs a limit; {fix}")
        else:
            span = whole_number("max_context_length", max_context_length, 1, MAX_SIZE)
        for length in lengths.values():
            require(span % length == 0, f"context_length {length} must divide max_context_length {span}")
        steps = sorted(lengths | sizes)
        return Schedule(Sizes(span, [(step, size_at(sizes, step), size_at(lengths, step)) for step in steps]))

    def at(self, step: int) -> Interval:
        return self.intervals[bisect_right(self._steps, step) - 1]

    def until(self, end: int) -> Iterator[tuple[Interval, int]]:
        """The intervals that have steps before `end`, each with the step that it stops before."""
        for interval, stop in zip(self.intervals, [*self._steps[1:], end]):
            if interval.step < end:
                yield interval, min(stop, end)

    def changes_from(self, step: int) -> list[tuple[int, int, int]]:
        """The sizes at `step`, and every change after it."""
        return [(step, *self.at(step)[1:3]), *self.sizes.changes[bisect_right(self._steps, step) :]]

    def followed_by(self, other: "Schedule", step: int) -> "Schedule":
        past = [change for change in self.sizes.changes if change[0] < step]
        return Schedule(Sizes(self.span, past + other.changes_from(step)))

    def tokens_before(self, step: int) -> int:
        return self.at(step).tokens_before(step)

    def spans_before(self, step: int) -> int:
        """The spans that earlier steps have begun."""
        return -(-self.tokens_before(step) // self.span)

    def steps_in(self, spans: int) -> int:
        """The whole steps that the first spans fill."""
        tokens = spans * self.span
        begun = bisect_right(self.intervals, tokens, key=lambda interval: interval.tokens_before(interval.step))
        interval = self.intervals[begun - 1]
        return interval.step + (tokens // interval.context_length - interval.first_row) // interval.batch_size

    def steps_holding(self, spans: np.ndarray, starts: np.ndarray, stops: np.ndarray, end: int) -> np.ndarray:
        """The steps before `end` that take any of the tokens `starts[i]:stops[i]` of span `spans[i]`, sorted."""
        found = [np.zeros(0, np.int64)]
        for interval, stop in self.until(end):
            first_span, first_token = divmod(interval.tokens_before(interval.step), self.span)
            here = (spans >= first_span) & (spans < self.spans_before(stop))
            here &= (spans > first_span) | (stops > first_token)
            rows = spans[here] * (self.span // interval.context_length) - interval.first_row
            firsts = np.maximum(rows + starts[here] // interval.context_length, 0) // interval.batch_size
            lasts = (rows + (stops[here] - 1) // interval.context_length) // interval.batch_size
            counts = (np.minimum(lasts + 1, stop - interval.step) - firsts).clip(0)
            found.append(interval.step + firsts.repeat(counts) + counting(counts))
        return np.unique(np.concatenate(found))
