"""Which source each row of the global sequence comes from. It is part of the stored format.

The weights become whole shares of a block by largest remainder, and a block spreads each share evenly. So any run of
rows follows the weights closely, and any row is located by arithmetic.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from math import gcd, inf
from typing import NamedTuple

import numpy as np

from corpus_cli.core.errors import UsageError
from loader.state import Plan

BLOCK = 60_000  # Rows. Weights with four decimals, and thirds, divide it exactly.


def apportion(weights: dict[str, float], names: list[str]) -> tuple[int, ...]:
    total = sum(map(Fraction, weights.values()))
    exact = [Fraction(weights.get(name, 0)) * BLOCK / total for name in names]
    shares = [int(share) for share in exact]
    for index in sorted(range(len(names)), key=lambda i: shares[i] - exact[i])[: BLOCK - sum(shares)]:
        shares[index] += 1
    if starved := [name for name, share in zip(names, shares) if weights.get(name) and not share]:
        raise UsageError(f"the weight of {starved[0]!r} is under 1 row in {BLOCK:,}; raise it, or make it 0")
    common = gcd(*shares)
    return tuple(share // common for share in shares)


@lru_cache(maxsize=8)
def _deal(shares: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """One block: each row's source, how many of that source come before it, and each source's rows."""
    sources = np.arange(len(shares)).repeat(shares)
    before = np.concatenate([np.arange(share) for share in shares])
    order = np.argsort((before + 0.5) / np.array(shares)[sources], kind="stable")
    return sources[order], before[order], np.split(order.argsort(), np.cumsum(shares)[:-1])


class _Segment(NamedTuple):
    """Rows from `start` on that are dealt with the same shares. `taken` is what each source gave before."""

    start: int
    taken: np.ndarray
    shares: tuple[int, ...]

    def taken_at(self, row: int) -> np.ndarray:
        blocks, rest = divmod(row - self.start, sum(self.shares))
        begun = [rows.searchsorted(rest) for rows in _deal(self.shares)[2]] if rest else 0
        return self.taken + blocks * np.array(self.shares) + begun

    def row_of(self, source: int, number: int) -> int:
        blocks, rest = divmod(number - int(self.taken[source]), self.shares[source])
        return self.start + blocks * sum(self.shares) + int(_deal(self.shares)[2][source][rest])


def _phases(plans: list[Plan]) -> Iterator[tuple[Plan, dict[str, float], int, float]]:
    for plan, plan_end in zip(plans, [plan.step for plan in plans[1:]] + [inf]):
        for (step, weights), end in zip(plan.phases, [step for step, _ in plan.phases[1:]] + [inf]):
            if max(step, plan.step) < min(end, plan_end):
                yield plan, weights, max(step, plan.step), min(end, plan_end)


class Mixture:
    """`rows_in(name, epochs)` is the rows in that many passes, or None while a streamed source's end is unseen."""

    def __init__(self, plans: list[Plan], batch_size: int, rows_in: Callable[[str, int], int | None]) -> None:
        self.names = sorted({name for plan in plans for _, weights in plan.phases for name in weights})
        self.end: int | None = None  # The first row that cannot be served.
        self._segments: list[_Segment] = []
        self._starts: list[int] = []
        spent: set[tuple[int, str]] = set()
        for plan, weights, first, last in _phases(plans):
            row = first * batch_size
            while self.end is None:
                active = {name: weight for name, weight in weights.items() if weight and (plan.step, name) not in spent}
                if not active:
                    self.end = row
                    return
                segment = self._continue(row, apportion(active, self.names))
                # A cap takes effect at the row that would pass it, so that it can be learnt that late.
                taken, passing = segment.taken_at(row), []
                for index, name in enumerate(self.names):
                    if name in active and name in plan.epochs and (rows := rows_in(name, plan.epochs[name])):
                        passing.append((segment.row_of(index, max(rows, int(taken[index]))), name))
                if not passing or min(passing)[0] >= last * batch_size:
                    break
                row, name = min(passing)
                spent.add((plan.step, name))
                if name in plan.stops:
                    self.end = row

    def _continue(self, row: int, shares: tuple[int, ...]) -> _Segment:
        if not self._segments or self._segments[-1].shares != shares:
            taken = self._segments[-1].taken_at(row) if self._segments else np.zeros(len(shares), np.int64)
            self._segments.append(_Segment(row, taken, shares))
            self._starts.append(row)
        return self._segments[-1]

    def taken(self, row: int) -> dict[str, int]:
        """How many of the rows before this one each source gave."""
        return dict(zip(self.names, self._segments[bisect_right(self._starts, row) - 1].taken_at(row).tolist()))

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ascending rows: each one's source, and its number among that source's rows."""
        sources, numbers = np.empty_like(rows), np.empty_like(rows)
        borders = [*rows.searchsorted(self._starts).tolist(), len(rows)]
        for segment, start, stop in zip(self._segments, borders, borders[1:]):
            if start < stop:
                dealt, before, _ = _deal(segment.shares)
                blocks = (rows[start:stop] - segment.start) // len(dealt)  # np.divmod takes ten times as long.
                rest = rows[start:stop] - segment.start - blocks * len(dealt)
                sources[start:stop] = chosen = dealt[rest]
                numbers[start:stop] = segment.taken[chosen] + blocks * np.array(segment.shares)[chosen] + before[rest]
        return sources, numbers
