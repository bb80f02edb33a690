"""The one shuffle: a keyed bijection of range(size), with no array of that size. It is part of the stored format."""

from math import isqrt

import numpy as np

from corpus_cli.core.files import fingerprint

ROUNDS = 8
_U = np.uint64


def key_of(*parts: object) -> int:
    return int(fingerprint(*parts)[:16], 16)


def _round(digits: np.ndarray, keys: np.ndarray, number: int, base: int) -> np.ndarray:
    """A hash of each digit, in range(base)."""
    mixed = digits + keys
    mixed += _U((number + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed ^= mixed >> _U(30)
    mixed *= _U(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> _U(27)
    mixed *= _U(0x94D049BB133111EB)
    mixed >>= _U(32)
    mixed *= _U(base)
    mixed >>= _U(32)
    return mixed


def _feistel(values: np.ndarray, keys: np.ndarray, high: int, low: int) -> np.ndarray:
    """A bijection of range(high * low). Each round adds a hash of one digit to the other."""
    left = values // _U(low)
    right = values - left * _U(low)
    for number in range(ROUNDS):
        mixed = _round(right, keys, number, high)
        mixed += left
        left, right, high, low = right, np.minimum(mixed, mixed - _U(high)), low, high
    return left * _U(low) + right


def _feistel_backwards(values: np.ndarray, keys: np.ndarray, high: int, low: int) -> np.ndarray:
    """Its inverse: the rounds in reverse, each taking its hash away again."""
    left, right = np.divmod(values, _U(low))
    for number in reversed(range(ROUNDS)):
        unmixed = right - _round(left, keys, number, low)
        left, right, high, low = np.minimum(unmixed, unmixed + _U(low)), left, low, high
    return left * _U(low) + right


def permute(indices: np.ndarray, size: int, key: int | np.ndarray, *, inverse: bool = False) -> np.ndarray:
    """Where the permutation of range(size), or its inverse, sends each index. `key` is one key, or one for each."""
    keys, network = np.atleast_1d(np.asarray(key, _U)), _feistel_backwards if inverse else _feistel
    # Two digits that span barely more than `size`, so that few values walk the cycle a second time.
    high = max(4, isqrt(max(size, 1) - 1) + 1)
    low = max(4, -(-size // high))
    values = network(np.asarray(indices).astype(_U), keys, high, low)
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = network(values[outside], keys if len(keys) == 1 else keys[outside], high, low)
        outside = outside[values[outside] >= size]
    return values.view(np.int64)


def shuffled(size: int, *key_parts: object) -> np.ndarray:
    return permute(np.arange(size), size, key_of(*key_parts))
