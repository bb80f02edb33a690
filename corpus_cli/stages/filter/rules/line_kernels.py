"""Counts of lines, paragraphs and marks.

The rules cut a text in four ways. Gopher's quality rules take lines as `str.splitlines` does (`count_marks`). The other
three cut at runs of line feeds, and look for pieces that repeat by their 64-bit hashes (`count_pieces`).
"""

from corpus_cli.stages.filter.rules.characters import ENDER
from corpus_cli.stages.filter.rules.text_kernels import (
    BULLET,
    ELLIPSIS,
    LF,
    THREE_DOTS,
    clear_slots,
    count_bytes,
    count_chars,
    decode,
    find_slot,
    first_marked,
    hash_span,
    line_end,
    mark_equal,
    previous,
    three_bytes,
    trim,
)
from corpus_cli.stages.kernels import I64, U8, U32, U64, helper, kernel, load8, unsigned

MARK_COUNTS = ("chars", "hashes", "ellipses", "lines", "bullet_lines", "ellipsis_lines")
# The last three are counted for FILLED_LINES alone.
PIECE_COUNTS = ("pieces", "repeats", "repeated_chars", "line_feeds", "chars", "ended", "short")
MARK_FIELDS, PIECE_FIELDS = len(MARK_COUNTS), len(PIECE_COUNTS)
# Ways to cut: the trimmed text at two or more line feeds; at one or more; the same, leaving out blank pieces.
PARAGRAPHS, LINES, FILLED_LINES = range(3)
MAX_SHORT_LINE = 30
HASH, DOT, HYPHEN = map(ord, "#.-")


@helper
def count_ellipses(text: U8, start: int, end: int) -> int:
    count = 0
    while start < end - 2:
        eight, next_eight = load8(text, start), load8(text, start + 1)
        if not mark_equal(eight, DOT) & mark_equal(next_eight, DOT) | mark_equal(eight, 0xE2):
            start += 8
        elif three_bytes(text, start) in (THREE_DOTS, ELLIPSIS):
            count += 1
            start += 3
        else:
            start += 1
    return count


@kernel
def count_marks(text: U8, ends: I64, classes: U32, counts: I64) -> None:
    """Fill a row of MARK_COUNTS for each document."""
    start = 0
    for document in range(len(ends)):
        i, end = start, ends[document]
        lines = bullet_lines = ellipsis_lines = 0
        while i < end:
            stop, after = line_end(text, classes, i, end)
            low, high = trim(text, classes, i, stop)
            lines += 1
            bullet_lines += low < high and (text[low] == HYPHEN or three_bytes(text, low) == BULLET)
            ellipsis_lines += high - low >= 3 and three_bytes(text, high - 3) in (THREE_DOTS, ELLIPSIS)
            i = after
        chars, hashes = count_chars(text, start, end), count_bytes(text, start, end, 0xFF, HASH)
        row = chars, hashes, count_ellipses(text, start, end), lines, bullet_lines, ellipsis_lines
        for field in range(MARK_FIELDS):
            counts[document * MARK_FIELDS + field] = row[field]
        start = end


@helper
def piece_end(text: U8, i: int, end: int, double: bool) -> int:
    """The place of the next line feed, or of the next two in a row, or `end`."""
    while i < end:
        feeds = mark_equal(load8(text, i), LF)
        if not feeds:
            i += 8
            continue
        i += first_marked(feeds)
        if not double or (i + 1 < end and text[i + 1] == LF):
            break
        i += 1
    return min(i, end)


@kernel
def count_pieces(text: U8, ends: I64, classes: U32, way: int, salt: int, slots: U32, keys: U64, counts: I64) -> None:
    """Fill a row of PIECE_COUNTS for each document. Only its first `len(keys)` different pieces are remembered."""
    start = 0
    for document in range(len(ends)):
        i, end = trim(text, classes, start, ends[document]) if way == PARAGRAPHS else (start, ends[document])
        line_feeds = count_bytes(text, i, end, 0xFF, LF)
        shift = clear_slots(slots, 2 * line_feeds + 2)
        pieces = repeats = repeated_chars = remembered = all_chars = ended = short = 0
        while True:
            stop = piece_end(text, i, end, way == PARAGRAPHS)
            counted = True
            if way == FILLED_LINES:
                chars = count_chars(text, i, stop)
                all_chars += chars
                low, high = trim(text, classes, i, stop)
                counted = low < high
                short += counted and chars <= MAX_SHORT_LINE
                ended += counted and classes[decode(text, previous(text, i, stop))[0]] & ENDER != 0
            if counted:
                pieces += 1
                key = hash_span(text, i, stop)
                slot = find_slot(slots, shift, salt, keys, key)
                if slots[slot]:
                    repeats += 1
                    repeated_chars += count_chars(text, i, stop)
                elif remembered < len(keys):
                    keys[remembered] = key
                    remembered += 1
                    slots[slot] = remembered
            if stop == end:
                break
            i = stop
            while i < end and text[unsigned(i)] == LF:
                i += 1
        row = pieces, repeats, repeated_chars, line_feeds, all_chars, ended, short
        for field in range(PIECE_FIELDS):
            counts[document * PIECE_FIELDS + field] = row[field]
        start = ends[document]
