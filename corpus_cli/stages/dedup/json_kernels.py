"""From JSON strings to their UTF-8 bytes, with no Python string between. Its plain twin is the ordinary reader."""

import numpy as np

from corpus_cli.stages.dedup.text_kernels import HIGH_BITS
from corpus_cli.stages.kernels import I64, U8, U64, helper, kernel, load8, store8, unsigned

SLACK = 16  # Bytes past the end of each buffer that the kernel may touch.
ONES = np.uint64(0x0101010101010101)


@helper
def equal_bytes(eight: U64, byte: int) -> U64:
    """High bits that are set from the first of the eight bytes that is `byte`."""
    difference = eight ^ (ONES * np.uint64(byte))
    return (difference - ONES) & ~difference


@helper
def _marks(eight: U64) -> U64:
    """High bits that are set from the first quote, backslash or byte that is not ASCII."""
    return (eight | equal_bytes(eight, 0x22) | equal_bytes(eight, 0x5C)) & HIGH_BITS


@helper
def first_marked(marks: U64) -> int:
    """Which of eight bytes is the first whose high bit is set. That bit alone shifts 0, 1, ... 7 into the top byte."""
    lowest = marks & (~marks + np.uint64(1))
    return np.int64((lowest >> np.uint64(7)) * np.uint64(0x0001020304050607) >> np.uint64(56))


@helper
def _hex(source: U8, i: int) -> int:
    value = 0
    for j in range(i, i + 4):
        value = value << 4 | (source[j] & 15) + 9 * (source[j] >> 6)
    return value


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


@kernel
def unquote(source: U8, strings: int, escapes: U8, text: U8, ends: I64) -> int:
    """Decode JSON values that lie end to end, and whose syntax has been checked. It returns the bytes written.

    It returns -1 at any doubt: a value that is no string, bad UTF-8, half a surrogate pair, or what may be blank.
    """
    i = size = 0
    for string in range(strings):
        if source[i] != 0x22:
            return -1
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
            if source[unsigned(i)] == 0x22:
                break
            if source[unsigned(i)] != 0x5C:
                while source[unsigned(i)] >= 0x80:
                    length = _sequence(source, i)
                    if not length:
                        return -1
                    store8(text, size, load8(source, i))
                    i, size = i + length, size + length
            elif source[unsigned(i + 1)] != 0x75:
                text[unsigned(size)] = escapes[source[unsigned(i + 1)]]
                i, size = i + 2, size + 1
            else:
                point, i = _hex(source, i + 2), i + 6
                if point >> 11 == 0x1B:
                    if (
                        point >= 0xDC00
                        or source[i] != 0x5C
                        or source[i + 1] != 0x75
                        or _hex(source, i + 2) >> 10 != 0x37
                    ):
                        return -1
                    point, i = 0x10000 + ((point & 0x3FF) << 10 | _hex(source, i + 2) & 0x3FF), i + 6
                more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
                text[size] = (0xF0E0C000 >> 8 * more & 0xFF) | point >> 6 * more
                for j in range(1, 4):  # A fixed count, or LLVM spends its registers on vectorising this.
                    text[size + j] = 0x80 | point >> 6 * max(more - j, 0) & 63
                size += more + 1
        i, ends[string] = i + 1, size
        # White space is at most 0x20, or begins with one of these bytes.
        while start < size and (text[start] <= 0x20 or 0x80 <= text[start] <= 0xC2 or 0xE1 <= text[start] <= 0xE3):
            start += 1
        if start == size:
            return -1
    return size
