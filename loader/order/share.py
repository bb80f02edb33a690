"""Which steps a run takes, and which rows of each are this rank's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from corpus_cli.core.settings import require
from loader.arguments import whole_number
from loader.order.schedule import Interval, Schedule, Scheduled, changes_of, size_at


class Shape(NamedTuple):
    """The sizes of one step."""

    context_length: int
    global_batch_size: int
    micro_batch_size: int
    accumulation_steps: int


def _merged(skip: Any) -> list[range]:
    usage = "skip must list ranges of steps with the stop left out, as in [(1000, 1010)]"
    if hasattr(skip, "tolist"):  # An array or a tensor.
        skip = skip.tolist()
    skip = [skip] if isinstance(skip, range) and skip else skip
    require(isinstance(skip := skip or (), Iterable), usage)
    pairs = [(entry.start, entry.stop) if isinstance(entry, range) and entry.step == 1 else entry for entry in skip]
    is_pairs = all(isinstance(pair, Sequence) and not isinstance(pair, range) and len(pair) == 2 for pair in pairs)
    require(is_pairs, usage)
    merged: list[range] = []
    for start, stop in sorted([whole_number("a step in skip", step, 0) for step in pair] for pair in pairs):
        require(start < stop, usage)
        if merged and start <= merged[-1].stop:
            start, stop = merged[-1].start, max(stop, merged.pop().stop)
        merged.append(range(start, stop))
    return merged


@dataclass(frozen=True)
class Share:
    rank: int
    ranks: int
    micro_batch_sizes: dict[int, int]  # From each step on. 0 stands for the rank's whole share.
    end: int | None
    skipped: list[range]  # Sorted, and apart.

    @staticmethod
    def of(
        rank: int, ranks: int, micro: Scheduled | None, steps: int | None, skip: Iterable[tuple[int, int] | range]
    ) -> "Share":
        sizes = {0: 0} if micro is None else changes_of("micro_batch_size", micro)
        return Share(rank, ranks, sizes, None if steps is None else whole_number("steps", steps, 0), _merged(skip))

    def changes(self, schedule: Schedule) -> list[int]:
        """The steps at which batches may take another shape, from 0 on."""
        return sorted({*self.micro_batch_sizes, *(interval.step for interval in schedule.intervals)})

    def shape(self, schedule: Schedule, step: int) -> Shape:
        _, size, length, *_ = schedule.at(step)
        where = f" at step {step:,}" if step or len(schedule.intervals) > 1 else ""
        require(size % self.ranks == 0, f"world_size {self.ranks} must divide global_batch_size {size}{where}")
        rows = size // self.ranks
        micro = size_at(self.micro_batch_sizes, step) or rows
        require(
            rows % micro == 0, f"micro_batch_size {micro} must divide a rank's {rows} rows of global_batch_size{where}"
        )
        return Shape(length, size, micro, rows // micro)

    def largest_batch(self, schedule: Schedule, first: int = 0) -> int:
        """In tokens, from a step on. It refuses sizes that the ranks cannot share out."""
        shapes = [self.shape(schedule, step) for step in (first, *self.changes(schedule)) if step >= first]
        return max(shape.micro_batch_size * shape.context_length for shape in shapes)

    def steps_from(self, step: int, most: int, data_end: int | None) -> range:
        """The next consecutive steps that the run takes, up to `most`. The range is empty at the end of the run."""
        step = next((gap.stop for gap in self.skipped if step in gap), step)
        stops = [step + most, self.end, data_end, *(gap.start for gap in self.skipped if gap.start > step)]
        return range(step, min(stop for stop in stops if stop is not None))

    def count(self, schedule: Schedule, data_end: int | None) -> int | None:
        """The batches in the whole run. Steps before a remix may have a size that these ranks do not divide."""
        end = min((end for end in (self.end, data_end) if end is not None), default=None)
        if end is None:
            return None
        total = 0
        for start, stop in pairwise([*(step for step in self.changes(schedule) if step < end), end]):
            steps = stop - start - sum(max(0, min(gap.stop, stop) - max(gap.start, start)) for gap in self.skipped)
            micro = size_at(self.micro_batch_sizes, start)
            total += steps * (-(-schedule.at(start).batch_size // (self.ranks * micro)) if micro else 1)
        return total

    def rows(self, interval: Interval, steps: range) -> np.ndarray:
        size = interval.batch_size // self.ranks
        firsts = interval.row_at(steps.start) + self.rank * size + np.arange(len(steps)) * interval.batch_size
        return (firsts[:, None] + np.arange(size)).ravel()
