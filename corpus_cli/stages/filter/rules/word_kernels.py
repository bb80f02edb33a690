"""Count each document's words and sentences, and hash its words.

Most words are ASCII letters followed by a space, and those are found eight bytes at a time. Any other run between
white space is decoded and split by `split_kernels`. A sentence starts at the first word of a line, and at the first
word after a sentence ender that is not punctuation.
"""

import numpy as np

from corpus_cli.stages.filter.rules.characters import CONTENT, ENDER, LETTER, LINE_BREAK, NOT_PUNCTUATION, SPACE
from corpus_cli.stages.filter.rules.split_kernels import COMMA, DOT, WHOLE_TABLE, is_listed, mark_words
from corpus_cli.stages.filter.rules.text_kernels import EACH_BYTE, HIGH_BITS, LF, decode, first_marked, hash_span
from corpus_cli.stages.kernels import I64, U8, U32, U64, helper, kernel, load8, unsigned

MAX_RUN = 4096  # Characters. A longer run without white space is split as if it had a space after so many.
WORD_COUNTS = ("words", "content_words", "content_chars", "alpha_words", "sentences", "hashed_words")
FIELDS = len(WORD_COUNTS)
BLANK = ord(" ")
LINE_START, ENDED, INSIDE = range(3)  # Of a sentence.


@helper
def leading_letters(eight: U64) -> int:
    """How many of eight bytes are ASCII letters before the first that is not."""
    small = eight & ~HIGH_BITS | EACH_BYTE * np.uint64(0x20)
    from_a, beyond_z = small + EACH_BYTE * np.uint64(0x80 - 0x61), small + EACH_BYTE * np.uint64(0x80 - 0x7B)
    return first_marked((eight | ~from_a | beyond_z) & HIGH_BITS)


@helper
def ends_plainly(text: U8, start: int, end: int) -> bool:
    """Whether these letters are a word, because the line ends there or one comma or full stop ends the run."""
    mark, after = text[unsigned(end)], text[unsigned(end + 1)]
    if mark == LF or (after != BLANK and after != LF):
        return mark == LF
    small = text[unsigned(end - 1)] & 0x20 != 0
    return mark == COMMA or (mark == DOT and small and not is_listed(WHOLE_TABLE, text, start, end + 1))


@kernel
def count_words(
    text: U8, ends: I64, classes: U32, max_hashed: int, hashes: U64, lengths: U32, scratch: I64, counts: I64
) -> None:
    """Fill a row of WORD_COUNTS for each document. Its first `max_hashed` words are added to `hashes` and `lengths`."""
    places, points = scratch[: MAX_RUN + 1], scratch[MAX_RUN + 1 : 2 * MAX_RUN + 2]
    kinds, starts = scratch[2 * MAX_RUN + 2 : 3 * MAX_RUN + 3], scratch[3 * MAX_RUN + 3 :]
    i = hashed = 0
    for document in range(len(ends)):
        end, first_hashed = ends[document], hashed
        words = content_words = content_chars = alpha_words = sentences = 0
        state = LINE_START
        while i < end:
            length = letters = leading_letters(load8(text, i))
            while letters == 8 and length < 32:
                letters = leading_letters(load8(text, i + length))
                length += letters
            spaced = text[unsigned(i + length)] == BLANK
            if length and i + length + 1 < end and (spaced or ends_plainly(text, i, i + length)):
                if words < max_hashed:
                    hashes[unsigned(hashed)] = hash_span(text, i, i + length)
                    lengths[unsigned(hashed)] = length
                    hashed += 1
                words += 1
                content_words += 1
                content_chars += length
                alpha_words += 1
                sentences += state != INSIDE
                state = INSIDE
                i += length + spaced
                continue

            size, kind, after = 0, 0, i
            while i < end and size < MAX_RUN:
                point, after = decode(text, i)
                kind = classes[unsigned(point)]
                if kind & SPACE:
                    break
                k = unsigned(size)
                places[k], points[k], kinds[k], starts[k] = i, point, kind, 0
                size += 1
                i = after
            places[size], starts[size] = i, 1
            if size > 1:
                mark_words(text, places, points, kinds, size, starts)
            low = held = 0
            for high in range(1, size + 1):
                held |= kinds[unsigned(high - 1)]
                if not starts[unsigned(high)]:
                    continue
                if words < max_hashed:
                    hashes[unsigned(hashed)] = hash_span(text, places[low], places[high])
                    lengths[unsigned(hashed)] = high - low
                    hashed += 1
                words += 1
                content_words += held & CONTENT != 0
                content_chars += high - low if held & CONTENT else 0
                alpha_words += held & LETTER != 0
                if state == LINE_START or (state == ENDED and held & NOT_PUNCTUATION):
                    sentences += 1
                    state = INSIDE
                if high - low == 1 and held & ENDER:
                    state = ENDED
                low, held = high, 0
            if kind & LINE_BREAK:
                state = LINE_START
            i = after
        i = end
        row = words, content_words, content_chars, alpha_words, sentences, hashed - first_hashed
        for field in range(FIELDS):
            counts[document * FIELDS + field] = row[field]
