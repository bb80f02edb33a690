"""The rules in force, and each one's histogram. Its bins depend on the limit alone, so that shards' counts add up."""

import math
from dataclasses import dataclass

import numpy as np

from corpus_cli.core.filter_settings import FilterSettings
from corpus_cli.stages.filter.rules.table import Chosen, Rule, language_rule, text_rules

MAX_BINS = 50
_COUNT_BORDERS = {1, 2, 3, 4, 5, 7} | {step * 10**power for power in range(9) for step in (10, 15, 20, 30, 50, 70)}


def in_force(steps: FilterSettings) -> Chosen:
    """From a manifest's steps, so no model is loaded and no code of the user's is read."""
    rules, measuring = text_rules(steps)
    return Chosen((*filter(None, [language_rule(steps)]), *rules), measuring)


def round_step(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is no less."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)


def _even_borders(limit: float) -> set[float]:
    """Up to three times the limit, or to 1 for what looks like a share."""
    span = 1 if limit == 0 or 1 / 3 < limit <= 1 else min(max(3 * limit, 1e-6), 1e15)
    step = round_step(span / MAX_BINS)
    borders = (round(limit + index * step, 12) for index in range(-MAX_BINS, MAX_BINS) if index)
    return {border for border in borders if 0 < border < span}


@dataclass
class Spread:
    """The first bin starts at 0, and the last has no end. No bin holds values from both sides of the limit."""

    borders: list[float]  # Between the bins.
    limit_at: int  # How many bins lie below the limit.
    is_count: bool  # Counts have long tails, so their bins widen.
    counts: np.ndarray  # A row each for documents that pass the filter, that this rule removes, and that others do.

    @classmethod
    def empty(cls, rule: Rule, is_count: bool) -> "Spread":
        limit = rule.limit
        if is_count:
            limit = math.floor(limit) + 1 if rule.drops == ">" else math.ceil(limit)
        borders = sorted({float(limit), *(_COUNT_BORDERS if is_count else _even_borders(limit))})
        return cls(borders, borders.index(float(limit)) + 1, is_count, np.zeros((3, len(borders) + 1), np.int64))

    def add(self, rule: Rule, values: np.ndarray, rows: np.ndarray) -> None:
        bins = np.searchsorted(self.borders, values, "left" if rule.drops == ">" and not self.is_count else "right")
        self.counts += np.bincount(rows * self.counts.shape[1] + bins, minlength=self.counts.size).reshape(3, -1)
