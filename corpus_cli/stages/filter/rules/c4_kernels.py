"""C4's edit: each line is trimmed, copied without its citations, and taken back if a line rule cuts it.

All phrases are sought in the one pass that copies, by shift-and: each letter of each phrase has a bit, which is set
while the text so far ends in the phrase up to that letter. The phrases fill two 64-bit states.
"""

import numpy as np

from corpus_cli.stages.filter.rules.characters import DECIMAL, SPACE
from corpus_cli.stages.filter.rules.table import LINE_RULES
from corpus_cli.stages.filter.rules.text_kernels import LF, THREE_DOTS, decode, line_end, three_bytes, trim
from corpus_cli.stages.kernels import I64, U8, U32, U64, helper, kernel, load8, unsigned

EDIT_COUNTS = (*(f"cut_{name}" for name in LINE_RULES), "lorem_ipsum_lines", "curly_bracket_lines", "changed", "end")
FIELDS = len(EDIT_COUNTS)
LONG_WORD, CITATION, NO_TERMINAL, FEW_WORDS, JAVASCRIPT, POLICY, LOREM_IPSUM, CURLY, CHANGED, END = range(FIELDS)
KEPT = -1
OPEN, CLOSE = map(ord, "[]")
TERMINALS = tuple(map(ord, ".?!\"'"))
EDIT, CITATION_, NEEDED = (np.uint64(int.from_bytes(part, "little")) for part in (b"edit]", b"citation", b" needed]"))


def _automaton(*phrases: str) -> tuple[U64, np.uint64, list[np.uint64]]:
    """The bits that each byte may set, those that start a phrase, and the last bit of each phrase."""
    masks, starts, lasts, bit = np.zeros(256, np.uint64), 0, [], 0
    for phrase in phrases:
        starts |= 1 << bit
        for letter in phrase:
            masks[[ord(letter), ord(letter.upper())]] |= np.uint64(1 << bit)
            bit += 1
        lasts.append(np.uint64(1 << bit - 1))
    return masks, np.uint64(starts), lasts


MASKS, STARTS, (HAS_LOREM, HAS_JAVASCRIPT, HAS_CURLY, *_policies) = _automaton(
    "lorem ipsum", "javascript", "{", "terms of use", "privacy policy", "cookie policy"
)
COOKIE_MASKS, COOKIE_STARTS, _cookies = _automaton("uses cookies", "use of cookies", "use cookies")
HAS_POLICY, HAS_COOKIES = np.bitwise_or.reduce(_policies), np.bitwise_or.reduce(_cookies)


@helper
def citation_end(text: U8, classes: U32, start: int, end: int) -> int:
    """Where the citation ends that the bracket at `start` opens, or `start` if it opens none."""
    i = start + 1
    if i + 5 <= end and load8(text, i) & np.uint64(2**40 - 1) == EDIT:
        return i + 5
    if i + 16 <= end and load8(text, i) == CITATION_ and load8(text, i + 8) == NEEDED:
        return i + 16
    while i < end:
        point, i = decode(text, i)
        if not classes[point] & DECIMAL:
            return i if point == CLOSE else start
    return start


@helper
def scan_words(text: U8, classes: U32, i: int, end: int, min_words: int, max_length: int) -> tuple[bool, bool]:
    """Whether a line has too few runs between white space, and whether one is too long."""
    words = length = 0
    while i < end and (words < min_words or length + end - i > max_length > 0):
        point, i = decode(text, i)
        length = 0 if classes[unsigned(point)] & SPACE else length + 1
        words += length == 1
        if length > max_length > 0:
            return False, True
    return words < min_words, False


@helper
def note_cut(cuts: I64, noted: int, start: int, end: int, rule: int) -> int:
    if 3 * noted < len(cuts):
        cuts[3 * noted], cuts[3 * noted + 1], cuts[3 * noted + 2] = start, end, rule
    return noted + 1


@kernel
def edit_lines(text: U8, ends: I64, classes: U32, settings: I64, edited: U8, cuts: I64, counts: I64) -> None:
    """Write the edited texts, and add to a row of EDIT_COUNTS for each. `settings` are in the order of LINE_RULES.

    `cuts` takes the start, end and rule of as many cuts as it has room for. A blank line is not counted as a cut.
    """
    start = out = noted = 0
    for document in range(len(ends)):
        after, end, row, first_out = start, ends[document], document * FIELDS, out
        while after < end:
            i = after
            stop, after = line_end(text, classes, i, end)
            low, high = trim(text, classes, i, stop)
            few_words, long_word = scan_words(text, classes, low, high, settings[FEW_WORDS], settings[LONG_WORD])
            i, line_out, line_noted = low, out, noted
            state = found = cookie_state = cookies_found = np.uint64(0)
            while i < high:
                byte = text[unsigned(i)]
                if byte == OPEN and settings[CITATION]:
                    stop = citation_end(text, classes, i, high)
                    if stop > i:
                        noted = note_cut(cuts, noted, i, stop, CITATION)
                        i = stop
                        continue
                state = (state + state | STARTS) & MASKS[byte]
                cookie_state = (cookie_state + cookie_state | COOKIE_STARTS) & COOKIE_MASKS[byte]
                found |= state
                cookies_found |= cookie_state
                edited[unsigned(out)] = byte
                out += 1
                i += 1

            terminal = out > line_out and edited[out - 1] in TERMINALS
            if out - line_out >= 3 and three_bytes(edited, out - 3) == THREE_DOTS:
                terminal = False
            rule = KEPT
            if long_word:
                rule = LONG_WORD
            elif settings[NO_TERMINAL] and not terminal:
                rule = NO_TERMINAL
            elif few_words:
                rule = FEW_WORDS
            else:
                counts[row + LOREM_IPSUM] += found & HAS_LOREM != 0
                if settings[JAVASCRIPT] and found & HAS_JAVASCRIPT:
                    rule = JAVASCRIPT
                else:
                    counts[row + CURLY] += found & HAS_CURLY != 0
                    if settings[POLICY] and found & HAS_POLICY | cookies_found & HAS_COOKIES:
                        rule = POLICY
            if rule == KEPT:
                counts[row + CITATION] += noted - line_noted
                edited[out] = LF
                out += 1
            else:
                out, noted = line_out, line_noted
                if low < high:
                    counts[row + rule] += 1
                    noted = note_cut(cuts, noted, low, high, rule)

        low, high = trim(edited, classes, first_out, out)
        out = first_out + high - low
        if low > first_out:
            for j in range(high - low):
                edited[first_out + j] = edited[low + j]
        changed = high - low != end - start
        if not changed:
            for j in range(end - start):
                changed |= edited[unsigned(first_out + j)] != text[unsigned(start + j)]
        counts[row + CHANGED], counts[row + END] = changed, out
        start = end
