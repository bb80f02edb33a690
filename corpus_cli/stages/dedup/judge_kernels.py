"""From buckets to verdicts, one document at a time in source order.

A bucket is a chain: its first member, then the members that were kept. Each document on a chain has a row, in a
direct-mapped cache that spills to a file. Whatever reads or writes the disk returns a negative fault if that fails.
"""

from typing import Any

import numpy as np

from corpus_cli.stages.dedup.spills import checksum
from corpus_cli.stages.kernels import I64, U8, U32, U64, helper, kernel, read_at, unsigned, write_at

LONGEST_CHAIN = 16  # It keeps a huge bucket's cost linear.
SEEN = 1024  # Pairs that are remembered, so that one is not compared again in each band that it shares.
MILLION = 1_000_000
KEPT, DUPLICATE, CONTAMINATED, REPEATED = 0, 1, 2, 3  # The last is given afterwards, by --passages.
# A verdict is its state, the nearest earlier keeper's number and record, and their similarity in millionths.
STATE, OTHER, OTHER_RECORD, SIMILARITY, VERDICT = 0, 1, 2, 3, 4
# A row is a verdict, these, the next keeper's number plus one in each lane, the signature, and a checksum.
RECORD, SET_LOW, SET_HIGH, SET_SIZE, NEXT = 4, 5, 6, 7, 8
UNWRITTEN, DAMAGED_ROW, DAMAGED_SET = -1, -2, -3  # The faults.


@helper
def _row(rows: Any, number: int, read: bool, write: bool) -> int:
    """Where a document's row lies in the cache."""
    cache, tags, dirty, slots, width, store = rows
    slot, size = number & (slots - 1), 4 * width
    if tags[slot] != number + 1:
        row = cache[slot * width : (slot + 1) * width]
        if dirty[slot]:
            evicted = np.int64(tags[slot]) - 1
            row[-1] = checksum(row, evicted)
            if not write_at(store, row, evicted * size):
                return UNWRITTEN
        if read and not (read_at(store, row, number * size) and row[-1] == np.uint32(checksum(row, number))):
            return DAMAGED_ROW
        tags[slot], dirty[slot] = number + 1, 0
    if write:
        dirty[slot] = 1
    return slot * width


@helper
def _copy(source: U32, start: int, target: U32, at: int, count: int) -> None:
    for i in range(count):
        target[unsigned(at + i)] = source[unsigned(start + i)]


@helper
def _estimate(left: U32, left_start: int, right: U32, right_start: int, size: int) -> int:
    """The share of two signatures that agrees, in millionths, times `size`. Dividing would double its cost."""
    matches = np.int32(0)  # Narrow, so that the loop vectorises.
    for p in range(size):
        matches = np.int32(matches + np.int32(left[unsigned(left_start + p)] == right[unsigned(right_start + p)]))
    return MILLION * matches


@helper
def _read_set(sets: int, record: U64, start: int) -> bool:
    return len(record) > 0 and read_at(sets, record, 8 * start) and record[-1] == checksum(record, len(record))


@helper
def _jaccard(sets: int, buffer: U64, start: int, size: int, cache: U32, row: int) -> int:
    """The true similarity of a sorted set of shingles and a row's, in millionths. Each size counts its seal."""
    other_start = np.int64(cache[row + SET_HIGH]) << 32 | np.int64(cache[row + SET_LOW])
    own, other = buffer[:size], buffer[size : size + np.int64(cache[row + SET_SIZE])]
    if not (_read_set(sets, own, start) and _read_set(sets, other, other_start)):
        return DAMAGED_SET
    i = j = shared = 0
    while i < len(own) - 1 and j < len(other) - 1:
        left, right = own[unsigned(i)], other[unsigned(j)]
        shared += left == right
        i += left <= right
        j += right <= left
    return MILLION * shared // (len(own) + len(other) - 2 - shared)


@helper
def _consider(verdicts: U32, verdict: int, keeper: int, record: int, similarity: int, threshold: int) -> None:
    """A verdict names the nearest keeper, and the earliest of equals."""
    nearest = verdicts[verdict + SIMILARITY]
    if similarity > nearest or (similarity == nearest and keeper < verdicts[verdict + OTHER]):
        verdicts[verdict + STATE] = DUPLICATE if similarity >= threshold else KEPT
        verdicts[verdict + OTHER], verdicts[verdict + OTHER_RECORD] = keeper, record
        verdicts[verdict + SIMILARITY] = similarity


@helper
def _join_chains(rows: Any, tails: I64, lanes: int, number: int) -> int:
    """Put a keeper behind each lane's tail, where the chain has room."""
    cache = rows[0]
    for lane in range(lanes):
        if tails[lane] >= 0:
            row = _row(rows, tails[lane], True, True)
            if row < 0:
                return row
            cache[row + NEXT + lane] = number + 1
    return 0


@kernel
def judge_documents(
    first: int,
    documents: int,
    signatures: U32,
    size: int,
    heads: U32,
    lanes: int,
    records: U32,
    threshold: int,
    verdicts: U32,
    cache: U32,
    tags: U32,
    dirty: U8,
    slots: int,
    store: int,
    sets: int,
    spans: I64,
    buffer: U64,
    seen: I64,
    tails: I64,
) -> int:
    """Remove each document that an earlier kept one resembles. The file `sets` is -1 without --exact."""
    rows, exact = (cache, tags, dirty, slots, NEXT + lanes + size + 1, store), sets >= 0
    for d in range(documents):
        number, verdict = first + d, d * VERDICT
        settled, on_a_chain, has_tails = verdicts[verdict + STATE] == CONTAMINATED, False, False

        for lane in range(lanes):
            other, length, tails[lane] = np.int64(heads[d * lanes + lane]) - 1, 0, -1
            on_a_chain |= other == number
            while 0 <= other < number and not settled:
                row = _row(rows, other, True, False)
                if row < 0:
                    return row
                if cache[row + STATE] == KEPT and seen[other & (SEEN - 1)] != number << 32 | other:
                    seen[other & (SEEN - 1)] = number << 32 | other
                    similarity = _estimate(signatures, d * size, cache, row + NEXT + lanes, size)
                    matters = similarity >= size * min(threshold, np.int64(verdicts[verdict + SIMILARITY]))
                    similarity = similarity // size if matters else 0
                    if exact and similarity >= threshold:
                        similarity = _jaccard(sets, buffer, spans[2 * d], spans[2 * d + 1], cache, row)
                        if similarity < 0:
                            return similarity
                    _consider(verdicts, verdict, other, cache[row + RECORD], similarity, threshold)
                    settled = similarity == MILLION
                elif lane == 0 and not exact and cache[row + STATE] == DUPLICATE:
                    # Lane 0 is the whole signature. A copy of a removed document goes to the same keeper.
                    settled = _estimate(signatures, d * size, cache, row + NEXT + lanes, size) == MILLION * size
                    if settled:
                        _copy(cache, row, verdicts, verdict, VERDICT)
                following, length = np.int64(cache[row + NEXT + lane]) - 1, length + 1
                if following < 0 and length < LONGEST_CHAIN:
                    tails[lane], has_tails = other, True
                other = following

        if has_tails and verdicts[verdict + STATE] == KEPT:
            on_a_chain = True
            fault = _join_chains(rows, tails, lanes, number)
            if fault:
                return fault
        if on_a_chain:
            row = _row(rows, number, False, True)
            if row < 0:
                return row
            _copy(verdicts, verdict, cache, row, VERDICT)
            cache[row + RECORD] = records[d]
            if exact:
                cache[row + SET_LOW], cache[row + SET_HIGH] = spans[2 * d] & 0xFFFFFFFF, spans[2 * d] >> 32
                cache[row + SET_SIZE] = spans[2 * d + 1]
            for lane in range(lanes):
                cache[row + NEXT + lane] = 0
            _copy(signatures, d * size, cache, row + NEXT + lanes, size)
    return 0
