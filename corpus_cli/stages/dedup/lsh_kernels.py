"""From signatures to buckets, and from buckets to verdicts.

A band's key has 40 bits. The first 8 choose one of the band's cells. The other 32 lie above the document's number in
one uint64, so that a plain sort of a cell brings each bucket together in source order.
"""

import numpy as np

from corpus_cli.stages.dedup.native import I64, U8, U32, U64, helper, kernel, pread, pwrite
from corpus_cli.stages.dedup.text_kernels import MULTIPLIER, mix

CELLS = 256  # In each band.
HALF, LOW = np.uint64(32), np.uint64(0xFFFFFFFF)
MOST_KEEPERS = 16  # That a document is compared with in one bucket. It keeps a huge bucket's cost linear.
KEPT, DUPLICATE, CONTAMINATED = 0, 1, 2
# A verdict is its state, the nearest earlier keeper's number and record, and their similarity in millionths.
STATE, OTHER, OTHER_RECORD, SIMILARITY, VERDICT = 0, 1, 2, 3, 4
# The judge's row for a document: its verdict, these, the next keeper in each band's bucket, and its signature.
RECORD, SET_LOW, SET_HIGH, SET_SIZE, NEXT = 4, 5, 6, 7, 8
MILLION = 1_000_000


@kernel
def band_keys(signatures: U32, documents: int, size: int, bands: int, keys: U64, stride: int, at: int) -> int:
    """Fill `keys[band, at + document]`. One more band spans the whole signature, so equal ones always meet."""
    rows = size // bands
    for document in range(documents):
        whole = np.uint64(0)
        for band in range(bands):
            key, first = np.uint64(0), document * size + band * rows
            for i in range(first, first + rows):
                key = (key + np.uint64(signatures[i])) * MULTIPLIER
            key = mix(key)
            keys[band * stride + at + document] = key
            whole = whole * np.uint64(5) + key
        keys[bands * stride + at + document] = mix(whole)
    return 0


@kernel
def fill_cells(keys: U64, documents: int, first: int, counts: I64, cursors: I64, entries: U64) -> int:
    """A counting sort of one band's keys into its cells."""
    for document in range(documents):
        counts[keys[document] >> np.uint64(56)] += 1
    total = 0
    for cell in range(CELLS):
        cursors[cell] = total
        total += counts[cell]
    for document in range(documents):
        cell = keys[document] >> np.uint64(56)
        entries[cursors[cell]] = (keys[document] >> np.uint64(24)) << HALF | np.uint64(first + document)
        cursors[cell] += 1
    return 0


@kernel
def append_cells(piece: U64, counts: I64, cells: int, cursors: I64, entries: U64) -> int:
    """Add one run's share of each cell behind what earlier runs gave."""
    taken = 0
    for cell in range(cells):
        at = cursors[cell]
        for i in range(counts[cell]):
            entries[at + i] = piece[taken + i]
        cursors[cell] += counts[cell]
        taken += counts[cell]
    return 0


@kernel
def link_buckets(
    entries: U64, ends: I64, cells: int, first_cell: int, lanes: int, shift: int, cursors: I64, links: U64, write: int
) -> int:
    """Link each member of a shared bucket to the bucket's first, grouped by run. Without `write`, only count.

    A link holds its place in the run's table of documents by bands, above the first member's number plus one.
    """
    start = 0
    for cell in range(cells):
        band, end = (first_cell + cell) // CELLS, ends[cell]
        while start < end:
            stop = start + 1
            while stop < end and entries[stop] >> HALF == entries[start] >> HALF:
                stop += 1
            if stop - start > 1:
                head = (entries[start] & LOW) + np.uint64(1)
                for i in range(start, stop):
                    document = np.int64(entries[i] & LOW)
                    run = document >> shift
                    if write:
                        links[cursors[run]] = np.uint64((document - (run << shift)) * lanes + band) << HALF | head
                    cursors[run] += 1
            start = stop
    return 0


@kernel
def spread_links(links: U64, count: int, table: U32) -> int:
    for i in range(count):
        table[links[i] >> HALF] = links[i] & LOW
    return 0


@helper
def _row(number: int, load: bool, cache: U32, tags: U32, dirty: U8, slots: int, width: int, store: int) -> int:
    """Where a document's row lies in the cache, which spills to the file `store`; -1 if the disk fails."""
    slot, size = number & (slots - 1), 4 * width
    if tags[slot] != number + 1:
        if dirty[slot] and pwrite(store, cache, slot * width, size, (np.int64(tags[slot]) - 1) * size) != size:
            return -1
        if load and pread(store, cache, slot * width, size, number * size) != size:
            return -1
        tags[slot], dirty[slot] = number + 1, 0
    return slot * width


@helper
def _jaccard(sets: int, buffer: U64, own_start: int, own_size: int, other_start: int, other_size: int) -> int:
    """The true similarity of two sorted sets of shingles, in millionths; -1 if the disk fails."""
    if pread(sets, buffer, 0, 8 * own_size, 8 * own_start) != 8 * own_size:
        return -1
    if pread(sets, buffer, own_size, 8 * other_size, 8 * other_start) != 8 * other_size:
        return -1
    i, j, shared = 0, own_size, 0
    while i < own_size and j < own_size + other_size:
        left, right = buffer[i], buffer[j]
        shared += left == right
        i += left <= right
        j += right <= left
    return MILLION * shared // (own_size + other_size - shared)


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
    recent: I64,
) -> int:
    """In source order, remove each document that an earlier kept one resembles. Returns -1 if the disk fails.

    A bucket is a chain: its first member, then the members that were kept. `sets` is -1 without --exact. `recent`
    has 1024 entries that save comparing one pair in each of its bands, then one for the end of each band's chain.
    """
    width = NEXT + lanes + size
    for d in range(documents):
        number, verdict, own = first + d, d * VERDICT, d * size
        needed, best, tails = False, -1, 0
        for lane in range(lanes):
            band = lane - 1 if lane else lanes - 1  # The whole signature comes first: a match there settles it.
            other, length = np.int64(heads[d * lanes + band]) - 1, 0
            needed |= other == number
            recent[1024 + band] = -1
            if other == number or verdicts[verdict + STATE] == CONTAMINATED or (best == size and sets < 0):
                continue
            while other >= 0:
                row = _row(other, True, cache, tags, dirty, slots, width, store)
                if row < 0:
                    return -1
                pair = number << 32 | other
                if recent[other & 1023] != pair and (cache[row + STATE] == KEPT or (lane == 0 and sets < 0)):
                    recent[other & 1023] = pair
                    matches = np.int32(0)
                    for p in range(size):
                        matches = np.int32(matches + np.int32(signatures[own + p] == cache[row + NEXT + lanes + p]))
                    similarity = MILLION * matches // size
                    if cache[row + STATE] == DUPLICATE and matches == size:
                        best = size  # A copy of a removed document goes to the same keeper.
                        for i in range(VERDICT):
                            verdicts[verdict + i] = cache[row + i]
                    elif cache[row + STATE] == KEPT and (
                        matches > best or (matches == best and other < verdicts[verdict + OTHER])
                    ):
                        if sets >= 0 and similarity >= threshold:
                            start = np.int64(cache[row + SET_HIGH]) << 32 | np.int64(cache[row + SET_LOW])
                            count = np.int64(cache[row + SET_SIZE])
                            similarity = _jaccard(sets, buffer, spans[2 * d], spans[2 * d + 1], start, count)
                            if similarity < 0:
                                return -1
                        if similarity >= threshold or verdicts[verdict + STATE] == KEPT:
                            best = np.int64(matches) if similarity >= threshold or sets < 0 else best
                            if similarity >= threshold or similarity >= verdicts[verdict + SIMILARITY]:
                                verdicts[verdict + STATE] = DUPLICATE if similarity >= threshold else KEPT
                                verdicts[verdict + OTHER] = other
                                verdicts[verdict + OTHER_RECORD] = cache[row + RECORD]
                                verdicts[verdict + SIMILARITY] = similarity
                length += 1
                following = np.int64(cache[row + NEXT + band]) - 1
                if following < 0 and length < MOST_KEEPERS:
                    recent[1024 + band] = other
                    tails += 1
                other = following
        if tails and verdicts[verdict + STATE] == KEPT:
            needed = True
            for band in range(lanes):
                if recent[1024 + band] >= 0:
                    row = _row(recent[1024 + band], True, cache, tags, dirty, slots, width, store)
                    if row < 0:
                        return -1
                    cache[row + NEXT + band] = number + 1
                    dirty[recent[1024 + band] & (slots - 1)] = 1
        if needed:
            row = _row(number, False, cache, tags, dirty, slots, width, store)
            if row < 0:
                return -1
            dirty[number & (slots - 1)] = 1
            for i in range(VERDICT):
                cache[row + i] = verdicts[verdict + i]
            cache[row + RECORD] = records[d]
            if sets >= 0:
                cache[row + SET_LOW], cache[row + SET_HIGH] = spans[2 * d] & 0xFFFFFFFF, spans[2 * d] >> 32
                cache[row + SET_SIZE] = spans[2 * d + 1]
            for band in range(lanes):
                cache[row + NEXT + band] = 0
            for p in range(size):
                cache[row + NEXT + lanes + p] = signatures[own + p]
    return 0
