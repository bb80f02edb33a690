"""The one shuffle: a keyed bijection of range(size), with no array of that size. It is part of the stored format."""

from math import isqrt

import numpy as np

from corpus_cli.core.files import fingerprint

ROUNDS = 8
_U = np.uint64


def key_of(*parts: object) -> int:
    return int(fingerprint(*parts)[:16], 16)


def _feistel(values: np.ndarray, keys: np.ndarray, high: int, low: int) -> np.ndarray:
    """A bijection of range(high * low). Each round adds a hash of one digit to the other."""
    left = values // _U(low)
    right = values - left * _U(low)
    for number in range(ROUNDS):
        mixed = right + keys
        mixed += _U((number + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed ^= mixed >> _U(30)
        mixed *= _U(0xBF58476D1CE4E5B9)
        mixed ^= mixed >> _U(27)
        mixed *= _U(0x94D049BB133111EB)
        mixed >>= _U(32)
        mixed *= _U(high)
        mixed >>= _U(32)
        mixed += left
        left, right, high, low = right, np.minimum(mixed, mixed - _U(high)), low, high
    return left * _U(low) + right


def permute(indices: np.ndarray, size: int, key: int | np.ndarray) -> np.ndarray:
    """Where the permutation of range(size) sends each index. `key` is one key, or one for each index."""
    keys = np.atleast_1d(np.asarray(key, _U))
    # Two digits that span barely more than `size`, so that few values walk the cycle a second time.
    high = max(4, isqrt(max(size, 1) - 1) + 1)
    low = max(4, -(-size // high))
    values = _feistel(np.asarray(indices).astype(_U), keys, high, low)
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = _feistel(values[outside], keys if len(keys) == 1 else keys[outside], high, low)
        outside = outside[values[outside] >= size]
    return values.view(np.int64)


def shuffled(size: int, *key_parts: object) -> np.ndarray:
    return permute(np.arange(size), size, key_of(*key_parts))
