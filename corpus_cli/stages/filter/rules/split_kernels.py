"""Where a run of characters without white space splits into words.

Prefixes come off its start and suffixes off its end, one at a time, until what is left is a known word such as "e.g."
or has neither. Unless that is an address, it is then split around each infix. docs/rules.md lists all three kinds.
The run is given decoded: `points[k]` is a code point, `kinds[k]` its classes, and `places[k]` its place in the text.
"""

import string

import numpy as np

from corpus_cli.stages.filter.rules.characters import (
    APOSTROPHE,
    BEFORE_STOP,
    DASH,
    DIGIT,
    IN_HOST,
    INFIX,
    JOINER,
    LETTER,
    LOWER,
    OPERATOR,
    PATH_START,
    PREFIX,
    QUOTE,
    SUFFIX,
    SYMBOL,
    UNIT_SIGN,
    UPPER,
)
from corpus_cli.stages.filter.rules.text_kernels import LOW_BYTES, MULTIPLIER
from corpus_cli.stages.kernels import I64, U8, U64, helper, load8, unsigned

_ABBREVIATIONS = (
    "Mr Mrs Ms Dr Prof Jr St Mt Gen Gov Rep Rev Sen Inc Ltd Co Corp Bros vs e.g E.g i.e I.e a.m p.m Ph.D D.C "
    "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
)
_OTHER_WORDS = "and/or w/o C++ 's ’s '' :) :-) :( :-( ;) ;-) :D :P <3"
WHOLE_WORDS = (*(f"{word}." for word in (*_ABBREVIATIONS.split(), *string.ascii_lowercase)), *_OTHER_WORDS.split())
_UNITS = "nm mm cm m km in ft yd ha mg g kg t oz lb mph kb mb gb tb KB MB GB TB K M G T am pm"
UNITS = tuple(_UNITS.split())
CLITICS = ("s", "S", "d", "m", "re", "ve", "ll")  # After an apostrophe. "n't" takes the letter before it too.
DOT, COMMA, COLON, SLASH, PLUS, HYPHEN, AT, ELLIPSIS, N, T = map(ord, ".,:/+-@…nt")
TABLE_BITS = 10


def _table(words: tuple[str, ...]) -> U64:
    """A hash set of words of up to eight bytes, each packed into a number."""
    table = np.zeros((1 << TABLE_BITS) + len(words), np.uint64)
    for word in words:
        key = int.from_bytes(word.encode(), "little")
        slot = key * int(MULTIPLIER) % 2**64 >> 64 - TABLE_BITS
        while table[slot]:
            slot += 1
        table[slot] = key
    return table


WHOLE_TABLE, UNIT_TABLE, CLITIC_TABLE = _table(WHOLE_WORDS), _table(UNITS), _table(CLITICS)


@helper
def is_listed(table: U64, text: U8, start: int, end: int) -> bool:
    if end - start > 8 or not text[unsigned(end - 1)]:
        return False
    key = load8(text, start) & LOW_BYTES[unsigned(end - start)]
    slot = key * MULTIPLIER >> np.uint64(64 - TABLE_BITS)
    while table[slot] and table[slot] != key:
        slot += np.uint64(1)
    return table[slot] != 0


@helper
def dots_at(points: I64, k: int, stop: int, step: int) -> int:
    count = 0
    while k != stop and points[k] == DOT:
        count += 1
        k += step
    return count


@helper
def prefix_length(points: I64, kinds: I64, low: int, high: int) -> int:
    if points[low] == DOT:
        dots = dots_at(points, low, high, 1)
        return dots if dots > 1 else 0
    if points[low] == PLUS:
        return 0 if low + 1 < high and kinds[low + 1] & DIGIT else 1
    return 1 if kinds[low] & PREFIX else 0


@helper
def suffix_length(text: U8, places: I64, points: I64, kinds: I64, low: int, high: int) -> int:
    last, size = high - 1, high - low
    if size < 2:
        return 0
    if kinds[last] & SUFFIX:
        return 1
    if points[last] == DOT:
        if points[last - 1] == DOT:
            return dots_at(points, last, low - 1, -1)
        return 1 if kinds[last - 1] & BEFORE_STOP or (size > 2 and kinds[last - 1] & kinds[last - 2] & UPPER) else 0
    if kinds[last] & UNIT_SIGN:
        return 1 if kinds[last - 1] & DIGIT else 0
    first = last  # Of the last one to three characters, if a digit or an apostrophe stands before them.
    while first > low + 1 and first > last - 2 and not kinds[first - 1] & (DIGIT | APOSTROPHE):
        first -= 1
    if kinds[first - 1] & DIGIT:
        return high - first if is_listed(UNIT_TABLE, text, places[first], places[high]) else 0
    if not kinds[first - 1] & APOSTROPHE:
        return 0
    if size > 3 and first == last and points[last] == T and points[last - 2] == N:
        return 3
    return high - first + 1 if is_listed(CLITIC_TABLE, text, places[first], places[high]) else 0


@helper
def infix_length(points: I64, kinds: I64, k: int, high: int) -> int:
    """For a `k` with a character on either side."""
    point, before, after = points[k], kinds[k - 1], kinds[k + 1]
    if point == DOT:
        if points[k + 1] == DOT:
            return dots_at(points, k, high, 1)
        return 1 if before & (LOWER | QUOTE) and after & (UPPER | QUOTE) else 0
    if kinds[k] & SYMBOL or point == ELLIPSIS:
        return 1
    if before & DIGIT and kinds[k] & OPERATOR and (after & DIGIT or points[k + 1] == HYPHEN):
        return 1
    if point == COMMA:
        return 1 if before & after & LETTER else 0
    if not before & (LETTER | DIGIT):
        return 0
    if kinds[k] & DASH:
        size = 1
        while size < 3 and k + size + 1 < high and point == HYPHEN and points[k + size] == HYPHEN:
            size += 1
        return size if kinds[k + size] & LETTER else 0
    return 1 if after & LETTER and kinds[k] & JOINER else 0


@helper
def is_address(points: I64, kinds: I64, low: int, high: int) -> bool:
    """Whether it is [scheme://][user@]host[:port][/path], with a host that ends like ".org"."""
    end = low
    while end < high and not kinds[end] & PATH_START:
        end += 1
        if end + 1 < high and points[end - 1] == COLON and points[end] == SLASH and points[end + 1] == SLASH:
            end += 2
            low = end
    k = end
    while k > low and kinds[k - 1] & DIGIT:
        k -= 1
    if low < k < end and points[k - 1] == COLON:
        end = k - 1
    k = end
    while k > low and kinds[k - 1] & LOWER:
        k -= 1
    if end - k < 2 or k - low < 2 or points[k - 1] != DOT or not kinds[k - 2] & (LETTER | DIGIT):
        return False
    while k > low and kinds[k - 1] & IN_HOST:
        k -= 1
    return k == low or points[k - 1] == AT


@helper
def mark_words(text: U8, places: I64, points: I64, kinds: I64, size: int, starts: I64) -> None:
    """Set `starts[k]` where a word starts inside the run."""
    low, high = 0, size
    while True:
        if high - low < 2 or is_listed(WHOLE_TABLE, text, places[low], places[high]):
            return
        length = prefix_length(points, kinds, low, high)
        if length:
            low += length
            starts[low] = 1
            continue
        length = suffix_length(text, places, points, kinds, low, high)
        if not length:
            break
        high -= length
        starts[high] = 1
    k, checked = low + 1, False
    while k < high - 1:
        length = infix_length(points, kinds, k, high) if kinds[unsigned(k)] & INFIX else 0
        if length:
            if not checked and is_address(points, kinds, low, high):
                return
            checked = True
            starts[k] = starts[k + length] = 1
        k += length or 1
