"""For --passages: from UTF-8 to the hashes of long lines, and from groups of equal lines to cuts."""

import numpy as np

from corpus_cli.core.cuts import APPLIED, REMOVED
from corpus_cli.stages.dedup.json_kernels import equal_bytes, first_marked
from corpus_cli.stages.dedup.text_kernels import HIGH_BITS, code_point
from corpus_cli.stages.kernels import HALF, I64, U8, U32, U64, helper, kernel, load8, unsigned

MAX_LOSS = 80  # Percent of a document's bytes.
NEVER_CUT = 0xFFFFFFFF  # In place of the bytes that a document may lose.
C1, C2 = np.uint64(0x87C37B91114253D5), np.uint64(0x4CF5AD432745937F)  # MurmurHash3's.
# The columns of a line that is to be judged. The first three also name a holder.
SHARD, RECORD, START, LENGTH, MAY_LOSE, GROUP, COLUMNS = 0, 1, 2, 3, 4, 5, 6
HOLDER = 4  # A holder's uint32: those three, and a spare that makes it two uint64.


@helper
def _rotated(value: U64, bits: int) -> U64:
    return value << np.uint64(bits) | value >> np.uint64(64 - bits)


@helper
def _finished(value: U64) -> U64:
    value = (value ^ value >> np.uint64(33)) * np.uint64(0xFF51AFD7ED558CCD)
    value = (value ^ value >> np.uint64(33)) * np.uint64(0xC4CEB9FE1A85EC53)
    return value ^ value >> np.uint64(33)


@helper
def _up_to_eight(text: U8, start: int, stop: int) -> U64:
    """As `load8`, with zeros from `stop` on."""
    if stop - start >= 8:
        return load8(text, start)
    if stop <= start:
        return np.uint64(0)
    if stop >= 8:
        return load8(text, stop - 8) >> np.uint64(8 * (start + 8 - stop))
    eight = np.uint64(0)
    for i in range(start, stop):
        eight |= np.uint64(text[i]) << np.uint64(8 * (i - start))
    return eight


@helper
def _murmur(text: U8, start: int, stop: int) -> tuple[U64, U64]:
    """MurmurHash3_x64_128, with the seed 0."""
    first, second, five, i = np.uint64(0), np.uint64(0), np.uint64(5), start
    while i + 16 <= stop:
        first ^= _rotated(load8(text, i) * C1, 31) * C2
        first = (_rotated(first, 27) + second) * five + np.uint64(0x52DCE729)
        second ^= _rotated(load8(text, i + 8) * C2, 33) * C1
        second = (_rotated(second, 31) + first) * five + np.uint64(0x38495AB5)
        i += 16
    first ^= _rotated(_up_to_eight(text, i, stop) * C1, 31) * C2 ^ np.uint64(stop - start)
    second ^= _rotated(_up_to_eight(text, i + 8, stop) * C2, 33) * C1 ^ np.uint64(stop - start)
    first, second = _finished(first + second), _finished(first + second + second)
    return first + second, first + second + second


@helper
def _line_end(text: U8, i: int, end: int) -> int:
    while i + 8 <= end:
        marks = equal_bytes(load8(text, i), 0x0A) & HIGH_BITS
        if marks:
            return i + first_marked(marks)
        i += 8
    while i < end and text[unsigned(i)] != 0x0A:
        i += 1
    return i


@helper
def _is_blank(byte: int) -> bool:
    return byte == 0x20 or byte == 0x09 or byte == 0x0D


@helper
def _has_words(text: U8, i: int, stop: int, table: U32, width: int) -> bool:
    """Whether there are `width` of them. It has no branch on the end of a word: the processor could not predict it."""
    count = inside = 0
    while i < stop and count < width:
        point, i = code_point(text, i)
        entry = np.int64(table[unsigned(point)])
        is_word, is_alone = np.int64(entry > 0), entry >> 31
        count += is_word & (is_alone | ~inside)
        inside = is_word ^ is_alone
    return count >= width


@kernel
def hash_lines(text: U8, ends: I64, records: U32, table: U32, width: int, rows: U64) -> int:
    """Fill rows of `lines.LINE` for each line of `width` words or more, and count them."""
    count = begin = 0
    for document in range(len(ends)):
        end, first, start = ends[document], count, begin
        long_bytes, has_short = 0, False
        while start < end:
            stop = _line_end(text, start, end)
            left, right = start, stop
            while left < right and _is_blank(text[unsigned(left)]):
                left += 1
            while left < right and _is_blank(text[unsigned(right - 1)]):
                right -= 1
            if right - left >= width and _has_words(text, left, right, table, width):
                rows[4 * count] = np.uint64(records[document]) | np.uint64(start - begin) << HALF
                rows[4 * count + 1] = stop - start
                rows[4 * count + 2], rows[4 * count + 3] = _murmur(text, left, right)
                count, long_bytes = count + 1, long_bytes + stop - start + 1
            else:
                has_short |= left < right
            start = stop + 1
        may_lose = (end - begin) * MAX_LOSS // 100
        if not has_short:  # Blank lines alone are no document.
            may_lose = min(may_lose, long_bytes - 1)
        for row in range(first, count):
            rows[4 * row + 1] |= np.uint64(may_lose) << HALF
        begin = end
    return count


@kernel
def judge_lines(lines: U32, count: int, holders: U32, cuts: U32, shards: U32) -> int:
    """Fill rows of `CUT`, with the shard of each, and count them. A group whose holder has record 0 has none yet."""
    found = first = 0
    while first < count:
        shard, record = lines[first * COLUMNS + SHARD], lines[first * COLUMNS + RECORD]
        stop, lost, before = first, 0, found
        while stop < count and lines[stop * COLUMNS + RECORD] == record and lines[stop * COLUMNS + SHARD] == shard:
            line = stop * COLUMNS
            holder = np.int64(lines[line + GROUP]) * HOLDER
            if holders[holder + RECORD] and lines[line + MAY_LOSE] != NEVER_CUT:
                for i in range(3):
                    cuts[7 * found + i], cuts[7 * found + 3 + i] = lines[line + RECORD + i], holders[holder + i]
                shards[found] = shard
                found, lost = found + 1, lost + lines[line + LENGTH] + 1
            stop += 1
        is_kept = lost <= lines[first * COLUMNS + MAY_LOSE]
        for cut in range(before, found):
            cuts[7 * cut + 6] = APPLIED if is_kept else REMOVED
        for line in range(first * COLUMNS, stop * COLUMNS, COLUMNS):
            holder = np.int64(lines[line + GROUP]) * HOLDER
            if is_kept and not holders[holder + RECORD]:
                for i in range(3):
                    holders[holder + i] = lines[line + i]
        first = stop
    return found
