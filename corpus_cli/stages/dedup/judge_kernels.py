"""From buckets to verdicts, one block of documents at a time in source order.

A bucket's chain is its first member, then the members that were kept. Once a document has its verdict, it joins each
chain that has room, and is compared with the later members of those buckets. Those in its own block are in memory. For
the others, its row is sent on to the next block that holds one, so nothing is ever looked up on disk.
"""

from typing import Any

import numpy as np

from corpus_cli.stages.dedup.lsh_kernels import LAST
from corpus_cli.stages.dedup.spills import checksum
from corpus_cli.stages.kernels import U32, U64, helper, kernel, read_at, unsigned

LONGEST_CHAIN = 16  # It keeps a huge bucket's cost linear.
MILLION = 1_000_000
KEPT, DUPLICATE, CONTAMINATED, REPEATED = 0, 1, 2, 3  # The last is given afterwards, by --passages.
# A verdict is its state, the nearest earlier keeper's number and record, and their similarity in millionths.
STATE, OTHER, OTHER_RECORD, SIMILARITY, VERDICT = 0, 1, 2, 3, 4
# A row is a verdict, these, the number of the bucket's next member in each lane, and the signature.
NUMBER, RECORD, SET_LOW, SET_HIGH, SET_SIZE, NEXT = 4, 5, 6, 7, 8, 9
# A block lists each bucket's members by their rows, and then a footer: how many of them have no verdict yet and how
# long the chain is so far, and the bucket's next member after the block. A bucket is known by where its footer lies.
COUNTS, AFTER, FOOTER = 0, 1, 2
CHAIN_BITS = 5  # The two counts share a word, and the chain's length is its lowest bits.
MAX_BLOCK = (1 << 32 - CHAIN_BITS) - 1  # Rows.
SKETCH = 4  # Words of 64 bits, for two bits of each of 128 values.
SETTLED = 0xFFFFFFFF  # In `seen`, for a document whose verdict nothing can change.


@helper
def _sketch(signature: U32, sketch: U64) -> None:
    """Where two sketches differ, so do the signatures. That rules out most pairs for a sixteenth of the reading."""
    sketch[:] = 0
    for first in range(0, len(signature), 64):
        low, high, values = np.uint64(0), np.uint64(0), signature[first : first + 64]
        for i in range(len(values)):
            bits = np.uint64(np.uint32(values[i] * np.uint32(0x9E3779B1)) >> np.uint32(30))
            low |= (bits & np.uint64(1)) << np.uint64(i)
            high |= (bits >> np.uint64(1)) << np.uint64(i)
        sketch[first >> 5 & 2] ^= low
        sketch[first >> 5 & 2 | 1] ^= high


@helper
def _count_bits(word: U64) -> int:
    """LLVM makes one instruction of it."""
    word -= word >> np.uint64(1) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + (word >> np.uint64(2) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64(word * np.uint64(0x0101010101010101) >> np.uint64(56))


@helper
def _least_differences(own: Any, sketches: U64, at: int) -> int:
    first = (own[0] ^ sketches[unsigned(at)]) | (own[1] ^ sketches[unsigned(at + 1)])
    second = (own[2] ^ sketches[unsigned(at + 2)]) | (own[3] ^ sketches[unsigned(at + 3)])
    return _count_bits(first) + _count_bits(second)


@helper
def _estimate(left: U32, right: U32) -> int:
    """The share of two signatures that agrees, in millionths."""
    matches = np.int32(0)  # Narrow, so that the loop vectorises.
    for p in range(len(left)):
        matches = np.int32(matches + np.int32(left[p] == right[p]))
    return MILLION * matches // len(left)


@helper
def _read_set(sets: int, record: U64, row: U32) -> bool:
    start = np.int64(row[SET_HIGH]) << 32 | np.int64(row[SET_LOW])
    return len(record) > 0 and read_at(sets, record, 8 * start) and record[-1] == checksum(record, len(record))


@helper
def _jaccard(sets: int, buffer: U64, row: U32, other_row: U32) -> int:
    """The true similarity of two rows' sorted sets of shingles in millionths, or -1. Each size counts its seal."""
    size = np.int64(row[SET_SIZE])
    own, other = buffer[:size], buffer[size : size + np.int64(other_row[SET_SIZE])]
    if not (_read_set(sets, own, row) and _read_set(sets, other, other_row)):
        return -1
    i = j = shared = 0
    while i < len(own) - 1 and j < len(other) - 1:
        left, right = own[unsigned(i)], other[unsigned(j)]
        shared += left == right
        i += left <= right
        j += right <= left
    return MILLION * shared // (len(own) + len(other) - 2 - shared)


@helper
def _compare(earlier: U32, later: U32, lanes: int, threshold: int, sets: int, buffer: U64) -> int:
    """Their similarity, or -1 if a set is damaged. A verdict names the nearest keeper, and the earliest of equals."""
    similarity = _estimate(earlier[NEXT + lanes :], later[NEXT + lanes :])
    if earlier[STATE] == DUPLICATE:
        if similarity == MILLION:  # A copy of a removed document goes to the same keeper.
            for field in range(VERDICT):
                later[field] = earlier[field]
        return similarity
    if sets >= 0 and similarity >= threshold:
        similarity = _jaccard(sets, buffer, later, earlier)
    if similarity > later[SIMILARITY] or (similarity == later[SIMILARITY] and earlier[NUMBER] < later[OTHER]):
        later[STATE], later[SIMILARITY] = DUPLICATE if similarity >= threshold else KEPT, similarity
        later[OTHER], later[OTHER_RECORD] = earlier[NUMBER], earlier[RECORD]
    return similarity


@kernel
def index_block(
    rows: U32, lanes: int, size: int, first: int, places: U32, buckets: U32, members: U32, sketches: U64, seen: U32
) -> int:
    """Fill in each document's row (`places`, from number `first`), and each row's bucket in each lane, or 0."""
    count, width, stop, used = len(seen), NEXT + lanes + size, first + len(places), 0
    for place in range(count):
        row = rows[place * width : (place + 1) * width]
        places[row[NUMBER] - first] = place
        for lane in range(lanes):
            buckets[unsigned(lane * count + place)] = row[unsigned(NEXT + lane)]
        _sketch(row[NEXT + lanes :], sketches[place * SKETCH : (place + 1) * SKETCH])
    for lane in range(lanes):  # One at a time, so that what is read at random stays in the processor's caches.
        own, following = buckets[lane * count : (lane + 1) * count], seen
        for place in range(count):
            following[place], own[place] = own[place], 0
        for place in range(count):
            if following[place] and not own[place]:
                start, member = used, place
                while True:
                    members[unsigned(used)], number = member, following[unsigned(member)]
                    used += 1
                    if number >= stop:
                        break
                    member = np.int64(places[unsigned(number - first)])
                for i in range(start, used):
                    own[members[unsigned(i)]] = used
                members[used + COUNTS], members[used + AFTER] = used - start << CHAIN_BITS, number
                used += FOOTER
    for place in range(count):
        seen[place] = SETTLED if rows[place * width + STATE] == CONTAMINATED else 0
    return 0


@helper
def _find_buckets(row: U32, lanes: int, first: int, places: U32, buckets: U32, count: int, found: U32) -> None:
    """A visitor's bucket in each lane, or 0. Loops so plain let the processor wait for all lanes' memory at once."""
    for lane in range(lanes):
        at = unsigned(np.int64(row[unsigned(NEXT + lane)]) - first)
        found[lane] = places[min(at, unsigned(len(places) - 1))]
    for lane in range(lanes):
        number = np.int64(row[unsigned(NEXT + lane)])
        is_here = np.int64((number > 0) & (number < first + len(places)))
        found[lane] = buckets[unsigned(lane * count + found[lane] * is_here)] * is_here


@kernel
def compare_rows(
    rows: U32,
    lanes: int,
    size: int,
    first: int,
    places: U32,
    buckets: U32,
    members: U32,
    sketches: U64,
    seen: U32,
    threshold: int,
    nearest: int,
    sets: int,
    buffer: U64,
    work: U32,
    earlier_rows: U32,
    due: U32,
) -> int:
    """Compare `earlier_rows` with the block's. First come the visitors, which were sent to it, and then its own.

    Its own must come in order. `work` has room for two numbers a lane.
    `due` gets the next document after the block that each must meet, or LAST. Only with `nearest` does a kept document
    learn of its nearest keeper. The file `sets` is -1 without --exact; it returns -1 if that file is damaged.
    """
    count, width, found, counts = len(seen), NEXT + lanes + size, work[:lanes], work[lanes:]
    most = size if nearest else size * (MILLION - threshold) // MILLION  # Values in which a pair may differ.
    for i in range(len(due)):
        row = earlier_rows[i * width : (i + 1) * width]
        is_own, is_kept, mark, soonest = row[NUMBER] >= first, row[STATE] == KEPT, row[NUMBER] + 1, LAST
        if is_own:
            own = np.int64(places[row[NUMBER] - first])
            for lane in range(lanes):
                found[lane] = buckets[unsigned(lane * count + own)]
        else:
            own = count  # The spare sketch is a visitor's.
            _find_buckets(row, lanes, first, places, buckets, count, found)
        for lane in range(lanes):
            counts[lane] = members[unsigned(found[lane] + COUNTS)]
        at = own * SKETCH
        if not is_own:
            _sketch(row[NEXT + lanes :], sketches[at : at + SKETCH])
        sketch = sketches[at], sketches[at + 1], sketches[at + 2], sketches[at + 3]
        for lane in range(lanes):
            bucket = np.int64(found[lane])
            if bucket == 0:
                number = np.int64(row[unsigned(NEXT + lane)])
                soonest = min(soonest, number if number else LAST)
                continue
            waiting, chain = np.int64(counts[lane] >> CHAIN_BITS) - is_own, counts[lane] & (1 << CHAIN_BITS) - 1
            joins = not is_own or chain < (LONGEST_CHAIN if is_kept else 1)
            members[unsigned(bucket + COUNTS)] = waiting << CHAIN_BITS | chain + joins
            row[unsigned(NEXT + lane)] = after = members[unsigned(bucket + AFTER)] if joins else LAST
            soonest = min(soonest, np.int64(after))
            is_copied = lane == 0 and sets < 0 and row[STATE] == DUPLICATE  # Lane 0 is the whole signature.
            for j in range(bucket - waiting if joins and (is_kept or is_copied) else bucket, bucket):
                place = np.int64(members[unsigned(j)])
                differences = _least_differences(sketch, sketches, place * SKETCH)
                if differences > most or seen[place] == mark or seen[place] == SETTLED:
                    continue
                later = rows[place * width : (place + 1) * width]
                if nearest and MILLION * (size - differences) < size * min(threshold, np.int64(later[SIMILARITY])):
                    continue
                similarity = _compare(row, later, lanes, threshold, sets, buffer)
                if similarity < 0:
                    return -1
                seen[place] = SETTLED if similarity == MILLION else mark
        due[i] = soonest
    return 0
