"""Which source each row of the global sequence comes from. It is part of the stored format.

1. The weights become whole shares of a block of rows, by largest remainder.
2. Within a block, row k of a source is due at time (k + 1/2 - owed) / share, and rows are served as they fall due. So
   any run of rows follows the weights closely, and any row is located by arithmetic.
3. A change of weights starts a new block. In order version 2, `owed` is what the unfinished blocks before have left a
   source short of its weight, in rows. In version 1 it is 0, so frequent changes starve a small source.

A row here is a whole span, however the schedule then cuts it.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, inf

import numpy as np

from corpus_cli.core.errors import UsageError
from loader.state import Plan

BLOCK = 60_000  # Rows. Weights with four decimals, and thirds, divide it exactly.
MAX_ROWS = 2**63 - 1  # Rows are numbered in int64.


def apportion(weights: dict[str, float], names: list[str]) -> list[int]:
    """Each name's rows in a block. It works in integers, so that no rounding of floats decides a row."""
    ratios = [float(weights.get(name, 0)).as_integer_ratio() for name in names]
    scale = max(denominator for _, denominator in ratios)  # Each is a power of two.
    exact = [numerator * (scale // denominator) for numerator, denominator in ratios]
    total = sum(exact)
    shares, rests = [part * BLOCK // total for part in exact], [part * BLOCK % total for part in exact]
    for index in sorted(range(len(names)), key=lambda i: -rests[i])[: BLOCK - sum(shares)]:
        shares[index] += 1
    if starved := [name for name, share in zip(names, shares) if weights.get(name) and not share]:
        raise UsageError(f"the weight of {starved[0]!r} is under 1 row in {BLOCK:,}; raise it, or make it 0")
    return shares


@dataclass(eq=False)
class _Segment:
    """Rows from `start` on that repeat one block. Each array has an entry for each source."""

    start: int
    shares: np.ndarray  # In lowest terms, so a block may be shorter than BLOCK.
    taken: np.ndarray  # The rows that each source gave before `start`.
    owed: np.ndarray  # In rows / BLOCK.
    carries: bool  # Whether `owed` is served here, or only kept for later.

    def __post_init__(self) -> None:
        self.period = int(self.shares.sum())
        self._offsets = 0.5 - self.owed * self.carries / BLOCK
        self._divisors = np.maximum(self.shares, 1)

    def due(self, numbers: np.ndarray, sources: np.ndarray | slice = slice(None)) -> np.ndarray:
        return (numbers + self._offsets[sources]) / self._divisors[sources]

    def _due_before(self, time: float | np.ndarray) -> np.ndarray:
        counts = np.ceil(time * self.shares - self._offsets).astype(np.int64)
        counts += self.due(counts) < time  # The product may round the other way than the quotient.
        counts -= self.due(counts - 1) >= time
        return np.minimum(np.maximum(counts, 0), self.shares)

    def counts(self, rows: int) -> np.ndarray:
        """What each source gives of a block's first rows: a close guess, then one row at a time. It sorts nothing."""
        if not rows:
            return np.zeros_like(self.shares)
        counts = self._due_before(rows / self.period)
        excess = int(counts.sum()) - rows
        for _ in range(-excess):
            counts[np.where(counts < self.shares, self.due(counts), inf).argmin()] += 1
        for _ in range(excess):  # Of rows that are due together, the last source's comes last.
            counts[-1 - np.where(counts > 0, self.due(counts - 1), -inf)[::-1].argmax()] -= 1
        return counts

    def taken_at(self, row: int) -> np.ndarray:
        blocks, rest = divmod(row - self.start, self.period)
        return self.taken + blocks * self.shares + self.counts(rest)

    def rows_of(self, source: int, numbers: np.ndarray) -> np.ndarray:
        """Where a source's rows with these numbers are served."""
        blocks, rest = np.divmod(numbers - self.taken[source], self.shares[source])
        rest, repeats = np.unique(rest, return_inverse=True)
        times = self.due(rest[:, None], slice(source, source + 1))
        counts = self._due_before(times)
        ties = (self.due(counts) == times) & (counts < self.shares)
        return self.start + blocks * self.period + (counts.sum(axis=1) + ties[:, :source].sum(axis=1))[repeats]

    def followed_by(self, row: int, shares: np.ndarray, version: int, carries: bool) -> "_Segment":
        blocks, rest = divmod(row - self.start, self.period)
        counts = self.counts(rest)
        owed = self.owed + rest * self.shares * (BLOCK // self.period) - counts * BLOCK
        return _Segment(row, shares, self.taken + blocks * self.shares + counts, owed * (version > 1), carries)


@lru_cache(maxsize=8)
def _interleave(segment: _Segment, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For a block's first rows: each one's source, and how many of that source come before it."""
    counts = segment.counts(rows)
    sources = np.arange(len(counts)).repeat(counts)
    before = np.arange(rows) - (counts.cumsum() - counts)[sources]
    order = np.argsort(segment.due(before, sources), kind="stable")
    return sources[order], before[order]


def _phases(plans: list[Plan], first_row: Callable[[int], int]) -> Iterator[tuple[Plan, dict[str, float], int, int]]:
    """Each set of weights that comes into force, with the rows at which it starts and stops."""
    for plan, plan_end in zip(plans, [plan.step for plan in plans[1:]] + [MAX_ROWS]):
        for (step, weights), end in zip(plan.phases, [step for step, _ in plan.phases[1:]] + [MAX_ROWS]):
            start, stop = first_row(max(step, plan.step)), min(first_row(min(end, plan_end)), MAX_ROWS)
            if start < stop:
                yield plan, weights, start, stop


class Mixture:
    """`first_row(step)` is the row from which weights that begin at that step hold.

    `rows_in(name, epochs)` is the rows in that many passes, or None while a streamed source's end is unseen.
    """

    def __init__(
        self, plans: list[Plan], first_row: Callable[[int], int], rows_in: Callable[[str, int], int | None]
    ) -> None:
        self.names = sorted({name for plan in plans for _, weights in plan.phases for name in weights})
        self.end: int | None = None  # The first row that cannot be served.
        self._segments: list[_Segment] = []
        self._starts: list[int] = []
        spent: set[tuple[int, str]] = set()
        first_weights, has_changed = None, False
        for plan, weights, row, stop in _phases(plans, first_row):
            # Until the weights first change, a cap starts its block afresh, so that the two versions agree.
            first_weights = first_weights or weights
            has_changed = has_changed or weights != first_weights
            while self.end is None:
                active = {name: weight for name, weight in weights.items() if weight and (plan.step, name) not in spent}
                if not active:
                    self.end = row
                    return
                segment = self._continue(row, apportion(active, self.names), plan.order_version, has_changed)
                caps = {name: rows_in(name, epochs) for name, epochs in plan.epochs.items() if name in active}
                if not (passing := self._passing(segment, caps, row, stop)):
                    break
                row, name = min(passing)
                spent.add((plan.step, name))
                if name in plan.stops:
                    self.end = row

    def _passing(self, segment: _Segment, caps: dict[str, int | None], start: int, stop: int) -> list[tuple[int, str]]:
        """Each source's first row past its cap. Earlier rows ignore the cap, as a stream's length is learnt late."""
        if not caps:
            return []
        return [
            (int(segment.rows_of(index, np.array([max(cap, before)]))[0]), name)
            for index, (name, before, after) in enumerate(
                zip(self.names, segment.taken_at(start).tolist(), segment.taken_at(stop).tolist())
            )
            if (cap := caps.get(name)) and after > max(cap, before)
        ]

    def _continue(self, row: int, per_block: list[int], version: int, carries: bool) -> _Segment:
        shares = np.array(per_block) // gcd(*per_block)
        if not self._segments:
            self._segments.append(_Segment(row, shares, np.zeros_like(shares), np.zeros_like(shares), carries))
            self._starts.append(row)
        elif self._segments[-1].shares.tolist() != shares.tolist():
            self._segments.append(self._segments[-1].followed_by(row, shares, version, carries))
            self._starts.append(row)
        return self._segments[-1]

    def taken(self, row: int) -> dict[str, int]:
        """How many of the rows before this one each source gave."""
        return dict(zip(self.names, self._segments[bisect_right(self._starts, row) - 1].taken_at(row).tolist()))

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ascending rows: each one's source, and its number among that source's rows."""
        sources, numbers, start = np.empty_like(rows), np.empty_like(rows), 0
        while start < len(rows):
            index = bisect_right(self._starts, int(rows[start]))
            segment, end = self._segments[index - 1], self._starts[index] if index < len(self._starts) else MAX_ROWS
            stop = int(rows.searchsorted(end))
            order, before = _interleave(segment, min(segment.period, end - segment.start))
            blocks = (rows[start:stop] - segment.start) // segment.period  # np.divmod takes ten times as long.
            rest = rows[start:stop] - segment.start - blocks * segment.period
            sources[start:stop] = chosen = order[rest]
            numbers[start:stop] = segment.taken[chosen] + blocks * segment.shares[chosen] + before[rest]
            start = stop
        return sources, numbers

    def rows_of(self, name: str, numbers: np.ndarray) -> np.ndarray:
        """The inverse of `locate`, for rows that the source does give."""
        source, rows = self.names.index(name), np.empty_like(numbers)
        owners = np.array([segment.taken[source] for segment in self._segments]).searchsorted(numbers, "right") - 1
        order = owners.argsort(kind="stable")
        used, firsts = np.unique(owners[order], return_index=True)
        for index, places in zip(used.tolist(), np.split(order, firsts[1:])):
            rows[places] = self._segments[index].rows_of(source, numbers[places])
        return rows
