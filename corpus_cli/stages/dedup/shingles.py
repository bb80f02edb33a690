"""Words, shingles and signatures of a batch of documents."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from corpus_cli.core.text.records import Utf8
from corpus_cli.core.text.utf8 import joined
from corpus_cli.stages.dedup import json_kernels, text_kernels
from corpus_cli.stages.kernels import preload

STEP = 1 << 18  # Characters of a long text that `jaccard` hashes at a time.
PASSES = 8  # Over such a text, each for a share of its hashes: at 8 bytes a word, they can outweigh it fourfold.
# Controls, white space, soft hyphens, joiners and direction marks: no words, even with --keep-symbols.
_INVISIBLE = [(0, 0x20), (0x7F, 0xA0), (0xAD, 0xAD), (0x1680, 0x1680), (0x2000, 0x200F), (0x2028, 0x202F)]
_INVISIBLE += [(0x205F, 0x206F), (0x3000, 0x3000), (0xFEFF, 0xFEFF)]


def _distinct(values: np.ndarray) -> np.ndarray:
    """It sorts `values` in place. np.unique takes ten times as long."""
    values.sort()
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


class Hashes(NamedTuple):
    """The hashes of several documents, end to end."""

    values: np.ndarray
    ends: np.ndarray

    def split(self) -> list[np.ndarray]:
        return np.split(self.values, self.ends[:-1])

    def sets(self) -> Iterator[np.ndarray]:
        """Each document's distinct hashes, sorted."""
        return map(_distinct, self.split()[: len(self.ends)])


@cache
def word_table(keep_symbols: bool) -> np.ndarray:
    """For each code point: 0 if it is no part of a word, else its lower case, marked if it is a word by itself."""
    ranges = msgspec.json.decode(Path(__file__).with_name("word_table.json").read_bytes())
    table = np.zeros(0x110000, np.uint32)
    for kind, mark in (("spaced", 0), ("unspaced", text_kernels.UNSPACED)):
        for start, stop in ranges[kind]:
            table[start:stop] = np.arange(start + mark, stop + mark)
    upper, lower = np.array(ranges["lower"]).T
    table[upper] = lower
    if keep_symbols:
        symbols = np.flatnonzero(table == 0)
        table[symbols] = symbols + text_kernels.UNSPACED
        for first, last in _INVISIBLE:
            table[first : last + 1] = 0
    return table


@cache
def _permutations(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of datasketch's MinHash with its default seed. NumPy keeps RandomState's stream the same for good."""
    random = np.random.RandomState(1)
    multipliers = random.randint(0, 1 << 31, size, dtype=np.uint32) * np.uint32(2) + np.uint32(1)
    return multipliers, random.randint(0, 1 << 32, size, dtype=np.uint32)


def preload_signing(keep_symbols: bool) -> None:
    """Do once, before workers are forked, what each would do before its first batch."""
    hash_words = text_kernels.hash_symbols if keep_symbols else text_kernels.hash_words
    preload(json_kernels.unquote, json_kernels.lift, hash_words, text_kernels.hash_shingles, text_kernels.min_hash)
    word_table(keep_symbols)


def words_of(texts: list[bytes] | Utf8, keep_symbols: bool = False) -> Hashes:
    text, ends = texts if isinstance(texts, Utf8) else joined(texts)
    hash_words, least_bytes = (text_kernels.hash_symbols, 1) if keep_symbols else (text_kernels.hash_words, 2)
    words, word_ends = np.empty(len(text) // least_bytes + len(ends) + 2, np.uint64), np.empty_like(ends)
    count = hash_words(text, ends, len(ends), word_table(keep_symbols), np.empty(256, np.uint64), words, word_ends)
    return Hashes(words[:count], word_ends)


def shingles_of(words: Hashes, width: int) -> Hashes:
    """It overwrites `words`."""
    count = text_kernels.hash_shingles(words.values, words.ends, len(words.ends), width)
    return Hashes(words.values[:count], words.ends)


def signatures_of(shingles: Hashes, size: int) -> np.ndarray:
    signatures, block = np.empty((len(shingles.ends), size), np.uint32), np.empty(text_kernels.BLOCK + 8, np.uint32)
    text_kernels.min_hash(*shingles, len(signatures), *_permutations(size), size, block, signatures.ravel())
    return signatures


def _word_border(text: str, start: int) -> int:
    """The first place from `start` that lies inside no word."""
    for first in range(start, len(text), 1024):
        entries = word_table(False)[np.frombuffer(text[first : first + 1024].encode("utf-32-le"), "<u4")]
        if len(borders := np.flatnonzero((entries == 0) | (entries >= text_kernels.UNSPACED))):
            return first + int(borders[0])
    return len(text)


def _shingles_in_steps(text: str, width: int, keep_symbols: bool) -> Iterator[np.ndarray]:
    start, carried, is_short = 0, np.empty(0, np.uint64), True
    while start < len(text):
        stop = _word_border(text, start + STEP)
        # A part with no word would be hashed as one word, so each gets a last word that is then dropped.
        words = np.append(carried, words_of([text[start:stop].encode() + b" a"], keep_symbols).values[:-1])
        start, carried = stop, words[max(0, len(words) - width + 1) :].copy()
        if len(words) >= width:
            is_short = False
            yield shingles_of(Hashes(words, np.array([len(words)])), width).values
    if is_short:
        yield shingles_of(words_of([text.encode()], keep_symbols), width).values


def _share_of_set(text: str, width: int, keep_symbols: bool, share: int, shares: int) -> np.ndarray:
    steps = _shingles_in_steps(text, width, keep_symbols)
    parts = [_distinct(values[values & (shares - 1) == share]) for values in steps]
    return _distinct(np.concatenate(parts))


def jaccard(first: str, second: str, width: int, keep_symbols: bool = False) -> float:
    """The true similarity of two texts."""
    passes = PASSES if len(first) + len(second) > 4 * STEP else 1
    total = either = 0
    for share in range(passes):
        left, right = (_share_of_set(text, width, keep_symbols, share, passes) for text in (first, second))
        total += len(left) + len(right)
        either += len(_distinct(np.append(left, right)))
    return (total - either) / either
