"""Gopher's measures of repeated word n-grams, for n from 2 to 10, and the count of stop words.

Each n-gram is named by the index of the first one that equals it. Two (n + 1)-grams are equal if the n-grams at their
first and second words are, so a pair of names is the key for the next n. And an (n + 1)-gram can repeat only where
both of those repeat, so each round looks at fewer places: all nine cost about as much as two would over every word.
"""

import numpy as np

from corpus_cli.stages.filter.rules.text_kernels import MULTIPLIER, clear_slots, find_slot, mix
from corpus_cli.stages.kernels import I64, U32, U64, helper, kernel, unsigned

TOP_SIZES, REPEAT_SIZES = range(2, 5), range(5, 11)
NGRAM_COUNTS = (*(f"top_{n}_gram" for n in TOP_SIZES), *(f"dup_{n}_gram" for n in REPEAT_SIZES))
FIELDS, MAX_TOP = len(NGRAM_COUNTS), TOP_SIZES[-1]


@helper
def chars_of(lengths: U32, first: int, n: int) -> int:
    chars = 0
    for word in range(first, first + n):
        chars += lengths[unsigned(word)]
    return chars


@kernel
def count_ngrams(
    hashes: U64, lengths: U32, sizes: I64, salt: int, slots: U32, keys: U64, scratch: U32, counts: I64
) -> None:
    """Fill a row of NGRAM_COUNTS, in characters, for each document of `sizes[document]` words."""
    most = len(keys)
    places, names = scratch[:most], scratch[most : 2 * most]
    times, seen = scratch[2 * most : 3 * most], scratch[3 * most :]
    first = 0
    for document in range(len(sizes)):
        words = sizes[document]
        size = max(words - 1, 0)
        for j in range(size):
            places[unsigned(j)] = j
            keys[unsigned(j)] = mix(hashes[unsigned(first + j)] * MULTIPLIER, hashes[unsigned(first + j + 1)])
        for n in range(2, min(words, FIELDS + 1) + 1):
            shift = clear_slots(slots, 4 * size)
            for j in range(size):
                slot = find_slot(slots, shift, salt, keys, keys[unsigned(j)])
                name = slots[slot] - 1 if slots[slot] else j
                slots[slot] = name + 1
                names[unsigned(j)], times[unsigned(j)], seen[unsigned(j)] = name, 0, 0
                times[unsigned(name)] += 1

            chars = 0
            if n <= MAX_TOP:  # The commonest, and of those the earliest, with a space between its words.
                top, place = 1, 0
                for j in range(size):
                    if times[unsigned(j)] > top:
                        top, place = np.int64(times[j]), np.int64(places[j])
                chars = top * (chars_of(lengths, first + place, n) + n - 1)
            else:  # A repeat is counted and jumped over, and what starts inside it is not remembered.
                resume = 0
                for j in range(size):
                    place, name = np.int64(places[unsigned(j)]), np.int64(names[unsigned(j)])
                    if place >= resume:
                        if seen[unsigned(name)]:
                            chars += chars_of(lengths, first + place, n)
                            resume = place + n
                        seen[unsigned(name)] = 1
            counts[document * FIELDS + n - 2] = chars

            kept = 0
            for j in range(size - 1):
                here, there = unsigned(j), unsigned(j + 1)
                left, right = names[here], names[there]
                repeats = (places[there] == places[here] + 1) & (times[left] > 1) & (times[right] > 1)
                places[unsigned(kept)] = places[here]
                keys[unsigned(kept)] = mix(np.uint64(left) << np.uint64(32), np.uint64(right))  # It loses nothing.
                kept += repeats
            size = kept
        first += words


@kernel
def count_stop_words(hashes: U64, sizes: I64, salt: int, slots: U32, stop_words: U64, seen: I64, counts: I64) -> None:
    """Count how many different stop words each document has. `seen` starts as zeros."""
    shift = clear_slots(slots, len(slots))
    for j in range(len(stop_words)):
        slots[find_slot(slots, shift, salt, stop_words, stop_words[j])] = j + 1
    first = 0
    for document in range(len(sizes)):
        different = 0
        for word in range(first, first + sizes[document]):
            held = slots[find_slot(slots, shift, salt, stop_words, hashes[unsigned(word)])]
            if held and seen[held - 1] != document + 1:
                seen[held - 1] = document + 1
                different += 1
                if different == len(stop_words):
                    break
        counts[document] = different
        first += sizes[document]
