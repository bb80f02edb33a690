"""Find C4's phrases in a line, whatever the case of their ASCII letters.

Each phrase has ten bytes or more. So wherever it stands, seven of its bytes start at a multiple of four from the start
of the line. Only those places are looked up, in a table of hashes, and the phrases are compared after a hit alone.
"""

import numpy as np

from corpus_cli.stages.filter.rules.text_kernels import EACH_BYTE, MULTIPLIER
from corpus_cli.stages.kernels import U8, helper, load8, unsigned

HAS_LOREM_IPSUM, HAS_JAVASCRIPT, HAS_POLICY = 1, 2, 4
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
PHRASES = {"lorem ipsum": HAS_LOREM_IPSUM, "javascript": HAS_JAVASCRIPT, **dict.fromkeys(_POLICIES, HAS_POLICY)}
STRIDE, TABLE_BITS = 4, 14

SPELLINGS = np.array([list(phrase.encode().ljust(16)) for phrase in PHRASES], np.uint8)
LENGTHS, FLAGS = np.array([len(phrase) for phrase in PHRASES]), np.array(list(PHRASES.values()))
_SAMPLES = [int.from_bytes(phrase.encode()[i : i + 7], "little") for phrase in PHRASES for i in range(STRIDE)]
SAMPLED = np.zeros(1 << TABLE_BITS, np.uint8)
SAMPLED[[(sample << 8) * int(MULTIPLIER) % 2**64 >> 64 - TABLE_BITS for sample in _SAMPLES]] = 1


@helper
def phrases_at(text: U8, start: int, end: int) -> int:
    found = 0
    for phrase in range(len(LENGTHS)):
        j = 0
        while j < LENGTHS[phrase] and start + j < end:
            byte = text[start + j]
            if byte + 32 * (65 <= byte <= 90) != SPELLINGS[phrase, j]:
                break
            j += 1
        found |= FLAGS[phrase] if j == LENGTHS[phrase] else 0
    return found


@helper
def find_phrases(text: U8, start: int, end: int) -> int:
    """The HAS_ flags of the phrases in a span."""
    found = 0
    for i in range(start, end - 6, STRIDE):
        sample = (load8(text, i) | EACH_BYTE * np.uint64(0x20)) << np.uint64(8)
        if SAMPLED[sample * MULTIPLIER >> unsigned(64 - TABLE_BITS)]:
            for first in range(max(start, i - STRIDE + 1), i + 1):
                found |= phrases_at(text, first, end)
    return found
