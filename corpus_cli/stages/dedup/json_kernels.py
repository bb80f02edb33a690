"""From JSON strings to their UTF-8 bytes, with no Python string between. Its plain twin is the ordinary reader."""

import numpy as np

from corpus_cli.stages.dedup.text_kernels import HIGH_BITS
from corpus_cli.stages.kernels import I64, U8, U64, helper, kernel, load8, store8, unsigned

SLACK = 16  # Bytes past the end of each buffer that a kernel may touch. In the source they are 0, which ends any scan.
DIGITS, NO_DIGIT = 256, 0xFF  # Where the table of escapes goes on with hexadecimal digits, and its mark for none.
QUOTE, BACKSLASH, NEWLINE = b'"\\\n'
ONES = np.uint64(0x0101010101010101)


@helper
def equal_bytes(eight: U64, byte: int) -> U64:
    """High bits that are set from the first of the eight bytes that is `byte`."""
    difference = eight ^ (ONES * np.uint64(byte))
    return (difference - ONES) & ~difference


@helper
def _marks(eight: U64) -> U64:
    """High bits that are set from the first quote, backslash, control character or byte that is not ASCII."""
    return (
        eight | eight - ONES * np.uint64(0x20) | equal_bytes(eight, QUOTE) | equal_bytes(eight, BACKSLASH)
    ) & HIGH_BITS


@helper
def first_marked(marks: U64) -> int:
    """Which of eight bytes is the first whose high bit is set. That bit alone shifts 0, 1, ... 7 into the top byte."""
    lowest = marks & (~marks + np.uint64(1))
    return np.int64((lowest >> np.uint64(7)) * np.uint64(0x0001020304050607) >> np.uint64(56))


@helper
def _hex(source: U8, i: int, table: U8) -> int:
    """Four digits' value, or -1."""
    value = seen = 0
    for j in range(4):
        digit = np.int64(table[unsigned(DIGITS + source[unsigned(i + j)])])
        value, seen = value << 4 | digit, seen | digit
    return -1 if seen == NO_DIGIT else value


@helper
def _sequence(source: U8, i: int) -> int:
    """The length of the UTF-8 sequence at i, or 0 if it is not valid."""
    lead, second = source[unsigned(i)], source[unsigned(i + 1)]
    if not 0xC2 <= lead <= 0xF4 or second >> 6 != 2:
        return 0
    if lead < 0xE0:
        return 2
    if source[unsigned(i + 2)] >> 6 != 2 or (lead == 0xE0 and second < 0xA0) or (lead == 0xED and second >= 0xA0):
        return 0
    if lead < 0xF0:
        return 3
    return (
        0
        if source[unsigned(i + 3)] >> 6 != 2 or (lead == 0xF0 and second < 0x90) or (lead == 0xF4 and second >= 0x90)
        else 4
    )


@helper
def _string(source: U8, i: int, table: U8, text: U8, size: int) -> tuple[int, int]:
    """Decode the string at i to `text[size]`, and return where each then stands. The size is -1 at any doubt."""
    if source[i] != QUOTE:
        return i, -1
    i, start = i + 1, size
    while True:
        marks = _marks(load8(source, i))
        store8(text, size, load8(source, i))
        while not marks:
            i, size = i + 8, size + 8
            eight = load8(source, i)
            store8(text, size, eight)
            marks = _marks(eight)
        plain = first_marked(marks)
        i, size = i + plain, size + plain
        if source[unsigned(i)] == BACKSLASH:
            escaped = table[source[unsigned(i + 1)]]
            if escaped:
                text[unsigned(size)] = escaped
                i, size = i + 2, size + 1
                continue
            point = _hex(source, i + 2, table)
            if source[unsigned(i + 1)] != 0x75 or point < 0:
                return i, -1
            i += 6
            if point >> 11 == 0x1B:
                low = _hex(source, i + 2, table)
                if point >= 0xDC00 or source[i] != BACKSLASH or source[i + 1] != 0x75 or low >> 10 != 0x37:
                    return i, -1
                point, i = 0x10000 + ((point & 0x3FF) << 10 | low & 0x3FF), i + 6
            more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
            text[unsigned(size)] = (0xF0E0C000 >> 8 * more & 0xFF) | point >> 6 * more
            for j in range(1, 4):  # A fixed count, or LLVM spends its registers on vectorising this.
                text[unsigned(size + j)] = 0x80 | point >> 6 * max(more - j, 0) & 63
            size += more + 1
        elif source[unsigned(i)] >= 0x80:
            while source[unsigned(i)] >= 0x80:
                length = _sequence(source, i)
                if not length:
                    return i, -1
                store8(text, size, load8(source, i))
                i, size = i + length, size + length
        else:
            break
    # White space is at most 0x20, or begins with one of these bytes.
    while start < size and (text[start] <= 0x20 or 0x80 <= text[start] <= 0xC2 or 0xE1 <= text[start] <= 0xE3):
        start += 1
    if start == size or source[i] != QUOTE:
        return i, -1
    return i + 1, size


@kernel
def unquote(source: U8, strings: int, table: U8, text: U8, ends: I64) -> int:
    """Decode JSON values that lie end to end. It returns the bytes written.

    It returns -1 at any doubt: a value that is no string, bad UTF-8, half a surrogate pair, or what may be blank.
    """
    i = size = 0
    for string in range(strings):
        i, size = _string(source, i, table, text, size)
        if size < 0:
            return -1
        ends[string] = size
    return size


@helper
def _copy_until(source: U8, i: int, byte: int, rest: U8, size: int) -> tuple[int, int]:
    """Up to that byte or the end of the line."""
    while True:
        eight = load8(source, i)
        store8(rest, size, eight)
        marks = (equal_bytes(eight, byte) | equal_bytes(eight, NEWLINE)) & HIGH_BITS
        if marks:
            return i + first_marked(marks), size + first_marked(marks)
        i, size = i + 8, size + 8


@kernel
def lift(source: U8, key: U8, table: U8, text: U8, ends: I64, rest: U8, sizes: I64) -> int:
    """From each line, decode the first string that follows `key`, and copy the rest with a byte 0xFF in that string.

    `sizes` gets the number of lines and the bytes in `rest`. It returns -1 at the doubts of `unquote`, for a line
    without the key, and if the last line has no end.
    """
    end, i, size, copied, lines = len(source) - SLACK, 0, 0, 0, 0
    if end == 0 or source[end - 1] != NEWLINE:
        return -1
    while i < end:
        matched = 0
        while matched < len(key):
            i, copied = _copy_until(source, i, QUOTE, rest, copied)
            if source[i] == NEWLINE:
                return -1
            i, copied, matched = i + 1, copied + 1, 1
            while matched < len(key) and source[unsigned(i)] == key[unsigned(matched)]:
                rest[unsigned(copied)] = source[unsigned(i)]
                i, copied, matched = i + 1, copied + 1, matched + 1
        i, size = _string(source, i + (source[i] == 0x20), table, text, size)
        if size < 0:
            return -1
        ends[lines], rest[copied], rest[copied + 1], rest[copied + 2] = size, QUOTE, 0xFF, QUOTE
        i, copied = _copy_until(source, i, NEWLINE, rest, copied + 3)
        i, copied, lines = i + 1, copied + 1, lines + 1
    sizes[0], sizes[1] = lines, copied
    return 0
