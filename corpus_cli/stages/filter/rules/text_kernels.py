"""What the other kernels share: UTF-8, lines, hashes and a hash table.

`text` is valid UTF-8 followed by PADDING spare bytes, so eight bytes can be loaded from any place in it. `classes` is
`character_classes()`. A span runs from `start` up to `end`, and both lie between characters.
"""

import numpy as np

from corpus_cli.stages.filter.rules.characters import LINE_BREAK, SPACE
from corpus_cli.stages.kernels import U8, U32, U64, helper, load8, unsigned

PADDING = 24
LF = 10
EACH_BYTE = np.uint64(0x0101010101010101)
HIGH_BITS = np.uint64(0x8080808080808080)
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
THREE_DOTS, ELLIPSIS, BULLET = (np.uint64(int.from_bytes(mark.encode(), "little")) for mark in ("...", "…", "•"))


@helper
def decode(text: U8, i: int) -> tuple[int, int]:
    """The code point at `i`, and the place of the next."""
    point = np.int64(text[unsigned(i)])
    if point < 0x80:
        return point, i + 1
    size = 2 + (point >= 0xE0) + (point >= 0xF0)
    point &= 0x7F >> size
    for j in range(i + 1, i + size):
        point = point << 6 | text[unsigned(j)] & 0x3F
    return min(point, 0x10FFFF), i + size


@helper
def previous(text: U8, start: int, i: int) -> int:
    """The place of the character before `i`."""
    i -= 1
    while i > start and text[unsigned(i)] & 0xC0 == 0x80:
        i -= 1
    return i


@helper
def trim(text: U8, classes: U32, start: int, end: int) -> tuple[int, int]:
    """The span without white space at either end."""
    while start < end:
        point, after = decode(text, start)
        if not classes[unsigned(point)] & SPACE:
            break
        start = after
    while start < end:
        last = previous(text, start, end)
        if not classes[unsigned(decode(text, last)[0])] & SPACE:
            break
        end = last
    return start, end


@helper
def mark_equal(eight: U64, byte: int) -> U64:
    """Marks, which are high bits, on those of eight bytes that equal `byte`."""
    others = eight ^ EACH_BYTE * np.uint64(byte)
    return ~((others & ~HIGH_BITS) + ~HIGH_BITS | others) & HIGH_BITS


@helper
def count_marked(marks: U64) -> int:
    return np.int64((marks >> np.uint64(7)) * EACH_BYTE >> np.uint64(56))


@helper
def first_marked(marks: U64) -> int:
    """Which of eight bytes is the first with a mark, or 8."""
    return count_marked((marks - np.uint64(1)) & ~marks & HIGH_BITS)


@helper
def count_bytes(text: U8, start: int, end: int, mask: int, byte: int) -> int:
    """How many bytes equal `byte` in the bits of `mask`."""
    count, masks = 0, EACH_BYTE * np.uint64(mask)
    while end - start > 8:
        count += count_marked(mark_equal(load8(text, start) & masks, byte))
        start += 8
    return count + count_marked(mark_equal(load8(text, start) & masks, byte) & LOW_BYTES[unsigned(end - start)])


@helper
def count_chars(text: U8, start: int, end: int) -> int:
    return end - start - count_bytes(text, start, end, 0xC0, 0x80)


@helper
def line_end(text: U8, classes: U32, i: int, end: int) -> tuple[int, int]:
    """Where the line at `i` ends, as for `str.splitlines`, and where the next one starts."""
    while i < end:
        eight = load8(text, i)
        not_plain = (eight | eight - EACH_BYTE * np.uint64(0x20)) & HIGH_BITS  # Controls, and all beyond ASCII.
        if not not_plain:
            i += 8
            continue
        i += first_marked(not_plain)
        if i < end:
            point, after = decode(text, i)
            if classes[unsigned(point)] & LINE_BREAK:
                return i, after + (point == 13 and after < end and text[after] == LF)
            i = after
    return end, end


@helper
def three_bytes(text: U8, i: int) -> U64:
    return load8(text, i) & np.uint64(0xFFFFFF)


@helper
def mix(state: U64, value: U64) -> U64:
    state = (state ^ value) * MULTIPLIER
    return state ^ state >> np.uint64(29)


@helper
def hash_span(text: U8, start: int, end: int) -> U64:
    state = np.uint64(end - start) * MULTIPLIER
    while end - start > 8:
        state = mix(state, load8(text, start))
        start += 8
    return mix(state, load8(text, start) & LOW_BYTES[unsigned(end - start)])


@helper
def clear_slots(slots: U32, wanted: int) -> U64:
    """Empty as much of a hash table as gives `wanted` slots, or all of it. Returns the shift that `find_slot` takes."""
    bits = 4
    while 1 << bits < wanted and 2 << bits <= len(slots):
        bits += 1
    for slot in range(1 << bits):
        slots[unsigned(slot)] = 0
    return np.uint64(64 - bits)


@helper
def find_slot(slots: U32, shift: U64, salt: int, keys: U64, key: U64) -> U64:
    """The slot that holds `key`, as one more than its index in `keys`, or else the empty slot where it belongs.

    `salt` is odd and random, so no text can be written to crowd the slots. It has no effect on what is found.
    """
    slot = key * np.uint64(salt) >> shift
    while slots[slot] and keys[unsigned(slots[slot] - 1)] != key:
        slot = slot + np.uint64(1) & ~np.uint64(0) >> shift
    return slot
