"""From UTF-8 bytes to words, shingles and MinHash signatures. Each has a plain twin in the tests.

Documents lie end to end in one array, and `ends[d]` is where document d stops.
"""

import numpy as np

from corpus_cli.stages.kernels import I64, U8, U32, U64, helper, kernel, load8, unsigned

UNSPACED = 1 << 31  # Set in the table of word characters for one that is a word by itself.
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
HIGH_BITS = np.uint64(0x8080808080808080)
BLOCK = 4096  # Shingles at a time, so that they stay in the first-level cache.
LONG = 128  # From this many shingles on, it pays to vectorise over them and not over the permutations.


@helper
def mix(value: U64) -> U64:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@helper
def _mix32(value: U32) -> U32:
    """MurmurHash3's finalizer, which datasketch applies before its permutations."""
    value = np.uint32(np.uint32(value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    value = np.uint32(np.uint32(value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(value ^ (value >> np.uint32(16)))


@helper
def code_point(text: U8, i: int) -> tuple[int, int]:
    """The character that begins at i, and where the next one does."""
    byte = np.int64(text[unsigned(i)])
    if byte < 0x80:
        return byte, i + 1
    second = text[unsigned(i + 1)] & 63
    if byte < 0xE0:
        return (byte & 31) << 6 | second, i + 2
    third = text[unsigned(i + 2)] & 63
    if byte < 0xF0:
        return (byte & 15) << 12 | second << 6 | third, i + 3
    return (byte & 7) << 18 | second << 12 | third << 6 | text[unsigned(i + 3)] & 63, i + 4


@helper
def _last_word(text: U8, start: int, end: int, word: U64, inside: U64, count: int, first: int, words: U64) -> int:
    """Close a document whose words began at `first`. One with no word gets one, of all its bytes."""
    if not inside and count == first:
        for j in range(start, end):
            word = mix(word + np.uint64(text[j]) + MULTIPLIER)
    if inside or count == first:
        words[unsigned(count)] = word
        return count + 1
    return count


@helper
def _ascii(byte: int, word: U64, inside: U64, count: int, scratch: U64, words: U64) -> tuple[U64, U64, I64]:
    """One more character, with no branch on the end of a word: the processor could not predict it."""
    letter = scratch[128 + byte]
    words[unsigned(count)] = word
    return (word * np.uint64(5) + scratch[byte]) & letter, letter, count - np.int64(inside & ~letter)


@helper
def _ascii_run(
    text: U8, i: int, end: int, word: U64, inside: U64, count: int, scratch: U64, words: U64
) -> tuple[int, U64, U64, I64]:
    """Up to the end or the next byte that is not ASCII, in loops so small that all they need stays in registers."""
    while i + 16 <= end and not (load8(text, i) | load8(text, i + 8)) & HIGH_BITS:
        for j in range(16):
            word, inside, count = _ascii(text[unsigned(i + j)], word, inside, count, scratch, words)
        i += 16
    while i < end and text[unsigned(i)] < 0x80:
        word, inside, count = _ascii(text[unsigned(i)], word, inside, count, scratch, words)
        i += 1
    return i, word, inside, count


@kernel
def hash_words(text: U8, ends: I64, documents: int, table: U32, scratch: U64, words: U64, word_ends: I64) -> int:
    """A word's hash is a polynomial in its mixed characters."""
    zero, five = np.uint64(0), np.uint64(5)
    for byte in range(128):
        scratch[byte] = mix(np.uint64(table[byte]))
        scratch[128 + byte] = ~zero if table[byte] else zero
    i = count = 0
    for document in range(documents):
        start, first, end, word, inside = i, count, ends[document], zero, zero
        while i < end:
            if text[unsigned(i)] < 0x80:
                i, word, inside, count = _ascii_run(text, i, end, word, inside, count, scratch, words)
                continue
            point, i = code_point(text, i)
            entry = table[unsigned(point)]
            if 0 < entry < UNSPACED:
                word, inside = word * five + mix(np.uint64(entry)), ~zero
                continue
            words[unsigned(count)] = word
            count += np.int64(inside & np.uint64(1))
            word = inside = zero
            if entry:
                words[unsigned(count)] = mix(np.uint64(entry))
                count += 1
        word_ends[document] = count = _last_word(text, start, end, word, inside, count, first, words)
    return count


@kernel
def hash_symbols(text: U8, ends: I64, documents: int, table: U32, scratch: U64, words: U64, word_ends: I64) -> int:
    """As `hash_words`, for a table in which some of ASCII are words by themselves. That costs a store a character."""
    zero = np.uint64(0)
    for byte in range(128):
        scratch[byte] = mix(np.uint64(table[byte]))
    i = count = 0
    for document in range(documents):
        start, first, end, word, inside = i, count, ends[document], zero, zero
        while i < end:
            point, i = code_point(text, i)
            entry = np.int64(table[unsigned(point)])
            value = scratch[unsigned(point)] if point < 128 else mix(np.uint64(entry))
            is_alone = entry >> 31
            letter = np.uint64(is_alone - np.int64(entry > 0))  # All ones or none.
            words[unsigned(count)] = word
            count -= np.int64(inside & ~letter)
            words[unsigned(count)] = value
            count += is_alone
            word, inside = (word * np.uint64(5) + value) & letter, letter
        word_ends[document] = count = _last_word(text, start, end, word, inside, count, first, words)
    return count


@kernel
def hash_shingles(words: U64, ends: I64, documents: int, width: int) -> int:
    """In place, each run of `width` words becomes one rolling hash. A shorter document becomes one shingle."""
    power = np.uint64(1)
    for _ in range(width - 1):
        power *= MULTIPLIER
    start = count = 0
    for document in range(documents):
        end, rolling = ends[document], np.uint64(0)
        filled = min(start + width, end) - 1
        for i in range(start, filled):
            rolling = (rolling + words[unsigned(i)]) * MULTIPLIER
        for i in range(filled, end):
            rolling += words[unsigned(i)]
            oldest = words[unsigned(start + i - filled)]
            words[unsigned(count)] = mix(rolling)
            count += 1
            rolling = (rolling - oldest * power) * MULTIPLIER
        start, ends[document] = end, count
    return count


@helper
def _lower_by_many(hashes: U32, a: U32, b: U32, signature: U32) -> None:
    """Two permutations to a pass over the hashes, all in uint32, so that the inner loop vectorises."""
    for p in range(0, len(signature), 2):
        q = min(p + 1, len(signature) - 1)
        m, c, low, n, d, next_low = a[p], b[p], signature[p], a[q], b[q], signature[q]
        for i in range(len(hashes)):
            low, next_low = min(low, np.uint32(m * hashes[i] + c)), min(next_low, np.uint32(n * hashes[i] + d))
        signature[p], signature[q] = low, next_low


@helper
def _lower_by_few(hashes: U32, a: U32, b: U32, signature: U32) -> None:
    """Eight hashes to a pass over the permutations."""
    for i in range(0, len(hashes), 8):
        h0, h1, h2, h3 = hashes[i], hashes[i + 1], hashes[i + 2], hashes[i + 3]
        h4, h5, h6, h7 = hashes[i + 4], hashes[i + 5], hashes[i + 6], hashes[i + 7]
        for p in range(len(signature)):
            m, c = a[p], b[p]
            low = min(np.uint32(m * h0 + c), np.uint32(m * h1 + c), np.uint32(m * h2 + c))
            low = min(low, np.uint32(m * h3 + c), np.uint32(m * h4 + c), np.uint32(m * h5 + c))
            signature[p] = min(signature[p], low, np.uint32(m * h6 + c), np.uint32(m * h7 + c))


@kernel
def min_hash(shingles: U64, ends: I64, documents: int, a: U32, b: U32, size: int, block: U32, signatures: U32) -> int:
    """datasketch's affine32 signature of the shingles' upper halves.

    A lone shingle gives both halves, or a million short documents would hold a hundred pairs that agree by chance.
    """
    start = 0
    for document in range(documents):
        end, signature = ends[document], signatures[document * size : (document + 1) * size]
        signature[:] = 0xFFFFFFFF
        for first in range(start, end, BLOCK):
            count = min(BLOCK, end - first)
            for i in range(count):
                block[i] = _mix32(np.uint32(shingles[unsigned(first + i)] >> np.uint64(32)))
            filler = _mix32(np.uint32(shingles[start])) if end - start == 1 else block[0]
            for i in range(count, count + 8):
                block[i] = filler
            many = count // 32 * 32 if count >= LONG else 0  # Whole rounds of the unrolled loop.
            if many:
                _lower_by_many(block[:many], a, b, signature)
            _lower_by_few(block[many : (count + 7) // 8 * 8], a, b, signature)
        start = end
    return 0


@kernel
def first_shared(shingles: U64, ends: I64, documents: int, known: U64, starts: I64, shift: int, found: I64) -> int:
    """For each document, the place in sorted `known` of its first shingle there, or -1. `starts` indexes top bits."""
    start = 0
    for document in range(documents):
        found[document] = -1
        for i in range(start, ends[document]):
            top = np.int64(shingles[i] >> np.uint64(shift))
            for place in range(starts[top], starts[top + 1]):
                if known[place] == shingles[i]:
                    found[document] = place
            if found[document] >= 0:
                break
        start = ends[document]
    return 0
