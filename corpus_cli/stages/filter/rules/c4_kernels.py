"""C4's edit: each line is trimmed, copied without its citations, and taken back if a line rule cuts it.

Beside the edited text it writes the difference from the original, as lines lost and lines gained. A line with
citations is lost, and gained without them. Words are counted line by line, so the edited text's counts follow from
the original's and from these two short texts, at a tenth of the cost of splitting it again.
"""

import numpy as np

from corpus_cli.stages.filter.rules.characters import DECIMAL, SPACE, TERMINAL
from corpus_cli.stages.filter.rules.phrase_kernels import HAS_JAVASCRIPT, HAS_LOREM_IPSUM, HAS_POLICY, find_phrases
from corpus_cli.stages.filter.rules.table import LINE_RULES
from corpus_cli.stages.filter.rules.text_kernels import LF, THREE_DOTS, count_bytes, decode, line_end, three_bytes, trim
from corpus_cli.stages.kernels import I64, U8, U32, helper, kernel, load8, store8, unsigned

_CUT_COUNTS = tuple(f"cut_{name}" for name in LINE_RULES)
EDIT_COUNTS = (*_CUT_COUNTS, "lorem_ipsum_lines", "curly_bracket_lines", "changed", "end", "lost_end", "gained_end")
FIELDS = len(EDIT_COUNTS)
LONG_WORD, CITATION, NO_TERMINAL, FEW_WORDS, JAVASCRIPT, POLICY = range(len(LINE_RULES))
LOREM_IPSUM, CURLY, CHANGED, END, LOST_END, GAINED_END = range(len(LINE_RULES), FIELDS)
KEPT = -1
OPEN, CLOSE, OPEN_CURLY = map(ord, "[]{")
# The rest of "[edit]" and "[citation needed]", eight bytes at a time.
EDIT, NEEDED_1, NEEDED_2 = (np.uint64(int.from_bytes(part, "little")) for part in (b"edit]", b"citation", b" needed]"))


@helper
def citation_end(text: U8, classes: U32, start: int, end: int) -> int:
    """Where the citation ends that the bracket at `start` opens, or `start` if it opens none."""
    i = start + 1
    if i + 5 <= end and load8(text, i) & np.uint64(2**40 - 1) == EDIT:
        return i + 5
    if i + 16 <= end and load8(text, i) == NEEDED_1 and load8(text, i + 8) == NEEDED_2:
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


@helper
def add_line(text: U8, start: int, end: int, lines: U8, out: int) -> int:
    """Copy a span and a line feed to `lines[out]`, and return the place after them."""
    for j in range(0, end - start, 8):
        store8(lines, out + j, load8(text, start + j))
    lines[out + end - start] = LF
    return out + end - start + 1


@helper
def judge_line(line: U8, classes: U32, start: int, end: int, few_words: bool, settings: I64) -> tuple[int, bool, bool]:
    """The rule that cuts a line without citations, and whether it got as far as counting for lorem ipsum and "{"."""
    terminal = start < end and classes[line[end - 1]] & TERMINAL != 0
    if settings[NO_TERMINAL] and (not terminal or (end - start >= 3 and three_bytes(line, end - 3) == THREE_DOTS)):
        return NO_TERMINAL, False, False
    if few_words:
        return FEW_WORDS, False, False
    found = find_phrases(line, start, end)
    lorem_ipsum = found & HAS_LOREM_IPSUM != 0
    if settings[JAVASCRIPT] and found & HAS_JAVASCRIPT:
        return JAVASCRIPT, lorem_ipsum, False
    curly = count_bytes(line, start, end, 0xFF, OPEN_CURLY) > 0
    return POLICY if settings[POLICY] and found & HAS_POLICY else KEPT, lorem_ipsum, curly


@kernel
def edit_lines(
    text: U8, ends: I64, classes: U32, settings: I64, edited: U8, lost: U8, gained: U8, cuts: I64, counts: I64
) -> None:
    """Write the edited texts, and add to a row of EDIT_COUNTS for each. `settings` are in the order of LINE_RULES.

    `cuts` takes the start, end and rule of as many cuts as it has room for. A blank line is not counted as a cut.
    """
    start = out = lost_out = gained_out = noted = 0
    for document in range(len(ends)):
        after, end, row, first_out = start, ends[document], document * FIELDS, out
        while after < end:
            i = after
            stop, after = line_end(text, classes, i, end)
            low, high = trim(text, classes, i, stop)
            line_out, line_noted = out, noted
            if settings[CITATION] and count_bytes(text, low, high, 0xFF, OPEN):
                i = low
                while i < high:
                    stop = citation_end(text, classes, i, high) if text[i] == OPEN else i
                    if stop > i:
                        noted = note_cut(cuts, noted, i, stop, CITATION)
                        i = stop
                    else:
                        edited[out] = text[i]
                        out, i = out + 1, i + 1
                out = add_line(text, high, high, edited, out)
            else:
                out = add_line(text, low, high, edited, out)

            few_words, long_word = scan_words(text, classes, low, high, settings[FEW_WORDS], settings[LONG_WORD])
            rule = LONG_WORD
            if not long_word:
                rule, lorem_ipsum, curly = judge_line(edited, classes, line_out, out - 1, few_words, settings)
                counts[row + LOREM_IPSUM] += lorem_ipsum
                counts[row + CURLY] += curly
            if rule != KEPT or noted > line_noted:
                lost_out = add_line(text, low, high, lost, lost_out)
            if rule != KEPT:
                out, noted = line_out, line_noted
                if low < high:
                    counts[row + rule] += 1
                    noted = note_cut(cuts, noted, low, high, rule)
            elif noted > line_noted:
                counts[row + CITATION] += noted - line_noted
                gained_out = add_line(edited, line_out, out - 1, gained, gained_out)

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
        counts[row + LOST_END], counts[row + GAINED_END] = lost_out, gained_out
        start = end
