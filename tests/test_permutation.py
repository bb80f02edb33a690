"""The one shuffle."""

import numpy as np
import pytest
from scipy.stats import chisquare

from loader.permutation import key_of, permute, shuffled


def test_it_is_a_bijection_of_every_size():
    borders = [base + change for base in (1024, 100**2, 65_536, 317**2) for change in (-1, 0, 1)]
    for size in [*range(400), *borders]:
        assert np.array_equal(np.sort(shuffled(size, "key", size)), np.arange(size)), size


@pytest.mark.parametrize("size", [2**32 + 1, 10**12, 2**62])
def test_a_huge_range_is_spread_evenly_with_no_collision(size):
    for start in (0, size - 20_000):
        values = permute(np.arange(start, start + 20_000), size, key_of(size))
        assert len(np.unique(values)) == 20_000 and values.min() >= 0 and values.max() < size
        assert chisquare(np.histogram(values, 50, (0, size))[0]).pvalue > 1e-4


def test_an_index_goes_to_the_same_place_whatever_is_asked_with_it():
    rng = np.random.default_rng(0)
    indices, epochs = rng.integers(1000, size=300), rng.integers(3, size=300)
    keys = np.array([key_of(epoch) for epoch in range(3)], np.uint64)
    whole = np.array([shuffled(1000, epoch) for epoch in range(3)])
    assert np.array_equal(permute(indices, 1000, keys[epochs]), whole[epochs, indices])


@pytest.mark.parametrize("size", [10_000, 65_536, 100_003])
def test_neighbours_and_passes_are_uncorrelated(size):
    order, limit = shuffled(size, 0), 4.5 / size**0.5  # In standard deviations of a true shuffle.
    pairs = [(order[:-lag], order[lag:]) for lag in (1, 2, 3, 32, int(size**0.5), int(size**0.5) + 1)]
    for left, right in [*pairs, (order, np.arange(size)), (order, shuffled(size, 1))]:
        assert abs(np.corrcoef(left, right)[0, 1]) < limit
        assert chisquare(np.histogram2d(left, right, 16)[0].ravel()).pvalue > 1e-4
    assert np.count_nonzero(np.abs(np.diff(order)) == 1) < 12  # A true shuffle leaves 2 pairs side by side.


@pytest.mark.parametrize("size", [2, 3, 5, 17])
def test_small_ranges_put_any_pair_first_equally_often(size):
    keys = np.array([key_of(seed) for seed in range(5000)], np.uint64)
    first, second = (permute(np.full(len(keys), index), size, keys) for index in (0, 1))
    counts = np.bincount(first * size + second, minlength=size**2).reshape(size, size)
    assert chisquare(counts[~np.eye(size, dtype=bool)]).pvalue > 1e-4


def test_the_permutation_is_part_of_the_stored_format():
    assert shuffled(10, 42, "web", 0).tolist() == [0, 8, 4, 3, 6, 7, 9, 5, 2, 1]
    assert permute(np.arange(3), 10**12, key_of(0)).tolist() == [429960434736, 770849264689, 339858754748]
