"""From signatures to buckets.

A band's key has 40 bits. The first 8 choose one of the band's cells. The other 32 lie above the document's number in
one uint64, so that a plain sort of a cell brings each bucket together in source order.
"""

import numpy as np

from corpus_cli.stages.dedup.text_kernels import MULTIPLIER, mix
from corpus_cli.stages.kernels import HALF, I64, LOW, U32, U64, helper, kernel

CELLS = 256  # In each band.
LAST = 0xFFFFFFFF  # In place of the next member's number, for a bucket's last.


@kernel
def band_keys(signatures: U32, documents: int, size: int, bands: int, keys: U64, stride: int, at: int) -> int:
    """Fill `keys[lane, at + document]`. Lane 0 spans the whole signature, so equal ones always meet."""
    rows = size // bands
    for document in range(documents):
        whole = np.uint64(0)
        for band in range(bands):
            key, first = np.uint64(0), document * size + band * rows
            for i in range(first, first + rows):
                key = (key + np.uint64(signatures[i])) * MULTIPLIER
            key = mix(key)
            keys[(band + 1) * stride + at + document] = key
            whole = whole * np.uint64(5) + key
        keys[at + document] = mix(whole)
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
    """Link each member of a shared bucket to the next, grouped by run. Without `write`, only count.

    A link holds its place in the run's table of documents by bands, above the next member's number.
    """
    start = 0
    for cell in range(cells):
        band, end = (first_cell + cell) // CELLS, ends[cell]
        while start < end:
            stop = start + 1
            while stop < end and entries[stop] >> HALF == entries[start] >> HALF:
                stop += 1
            if stop - start > 1:
                for i in range(start, stop):
                    document = np.int64(entries[i] & LOW)
                    run = document >> shift
                    if write:
                        place = np.uint64((document - (run << shift)) * lanes + band)
                        links[cursors[run]] = place << HALF | (entries[i + 1] & LOW if i + 1 < stop else LOW)
                    cursors[run] += 1
            start = stop
    return 0


@kernel
def spread_links(links: U64, count: int, table: U32) -> int:
    for i in range(count):
        table[links[i] >> HALF] = links[i] & LOW
    return 0


@helper
def _root(roots: U32, document: int) -> int:
    while roots[document] != document:
        roots[document] = roots[roots[document]]
        document = np.int64(roots[document])
    return document


@kernel
def join_buckets(following: U32, lanes: int, first: int, roots: U32) -> int:
    """Union-find over one run's table of next members. A document always points at an earlier one, or at itself."""
    for row in range(len(following) // lanes):
        last = 0
        for other in following[row * lanes : (row + 1) * lanes]:
            if other != 0 and other != LAST and other != last:
                left, right, last = _root(roots, first + row), _root(roots, np.int64(other)), other
                roots[max(left, right)] = min(left, right)
    return 0


@kernel
def flatten_roots(roots: U32) -> int:
    for document in range(len(roots)):
        roots[document] = roots[roots[document]]
    return 0
