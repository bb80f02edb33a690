"""Cutting ranges of ids at ascending borders, of which there may be hundreds of millions."""

import numpy as np

from loader.stored.token_array import Ranges

MAX_BUCKETS = 1 << 21


class Borders:
    """The first is 0, and the last lies at or past the end of any range.

    `searchsorted` would wait for memory at each of its twenty steps, and take a fifth of the time that a row takes in
    all. So a table gives the few borders in a position's bucket, and all positions bisect theirs together.
    """

    def __init__(self, places: np.ndarray) -> None:
        self._places, end = places, int(places[-1])
        self._shift = (end // min(MAX_BUCKETS, 2 * len(places))).bit_length()
        self._buckets = places.searchsorted(np.arange((end >> self._shift) + 2) << self._shift, "right") - 1

    def _last_at(self, positions: np.ndarray) -> np.ndarray:
        """The number of the last border at or before each position."""
        buckets = positions >> self._shift
        found, highs = self._buckets[buckets], self._buckets[buckets + 1]
        unsure = np.flatnonzero(found < highs)
        lows, highs, positions = found[unsure], highs[unsure], positions[unsure]
        while len(unsure):
            middles = (lows + highs + 1) >> 1
            are_before = self._places[middles] <= positions
            lows, highs = np.where(are_before, middles, lows), np.where(are_before, highs, middles - 1)
            found[unsure], left = lows, np.flatnonzero(lows < highs)
            unsure, lows, highs, positions = unsure[left], lows[left], highs[left], positions[left]
        return found

    def cut(self, starts: np.ndarray, stops: np.ndarray) -> Ranges:
        """The parts of these ranges. Each part's number is that of the border before it."""
        places, numbers = self._places, self._last_at(starts)
        if not len(crossing := np.flatnonzero(stops > places[numbers + 1])):
            return Ranges(np.arange(len(starts)), numbers, starts, stops)
        counts = np.ones_like(numbers)
        counts[crossing] += self._last_at(stops[crossing] - 1) - numbers[crossing]
        owners = np.arange(len(starts)).repeat(counts)
        numbers = (numbers - counts.cumsum() + counts)[owners] + np.arange(len(owners))
        starts, stops = np.maximum(starts[owners], places[numbers]), np.minimum(stops[owners], places[numbers + 1])
        return Ranges(owners, numbers, starts, stops)
