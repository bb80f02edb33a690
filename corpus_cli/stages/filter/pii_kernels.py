"""One pass over UTF-8 bytes that finds what has the shape of an address. `pii.py` judges those few candidates."""

import numpy as np

from corpus_cli.stages.kernels import I64, U8, helper, kernel, unsigned

EMAIL, IPV4, IPV6 = 0, 1, 2
_AT, _DOT = b"@."
_LOCAL, _DOMAIN, _DIGIT, _HEX, _HEX_OR_MARK, _ANCHOR = 1, 2, 4, 8, 16, 32
_DIGITS = b"0123456789"
_LETTERS_AND_DIGITS = bytes(range(65, 91)) + bytes(range(97, 123)) + _DIGITS


def _classes() -> np.ndarray:
    classes = np.zeros(256, np.uint8)
    for bit, members in (
        (_LOCAL, _LETTERS_AND_DIGITS + b"._%+-"),
        (_DOMAIN, _LETTERS_AND_DIGITS + b".-"),
        (_DIGIT, _DIGITS),
        (_HEX, _DIGITS + b"abcdefABCDEF"),
        (_HEX_OR_MARK, _DIGITS + b"abcdefABCDEF:."),
        (_ANCHOR, b"@.:"),
    ):
        classes[list(members)] |= bit
    return classes


_CLASSES = _classes()


@helper
def _is_accented(text: U8, i: int) -> bool:
    """Whether a Latin letter of two bytes begins here. Other scripts may touch an address with no space between."""
    return 0xC3 <= text[i] <= 0xC5 and not (text[i] == 0xC3 and (text[i + 1] == 0x97 or text[i + 1] == 0xB7))


@helper
def _run_end(text: U8, i: int, end: int, kind: int) -> int:
    while i < end and _CLASSES[text[i]] & kind:
        i += 1
    return i


@helper
def _run_start(text: U8, i: int, start: int, kind: int) -> int:
    while i > start and _CLASSES[text[i - 1]] & kind:
        i -= 1
    return i


@kernel
def find_candidates(text: U8, ends: I64, found: I64) -> int:
    """Write four numbers for each candidate: its document, start, end and kind. It returns how many there are.

    Those that do not fit in `found` are only counted. The time is linear, since no byte lies in two runs of one kind.
    """
    count = 0
    for document in range(len(ends)):
        start, end = ends[document - 1] if document else 0, ends[document]
        numbers_end = groups_end = start
        for i in range(start + 1, end - 1):
            byte = text[unsigned(i)]
            if not _CLASSES[byte] & _ANCHOR:
                continue
            if byte == _AT:
                first, last = _run_start(text, i, start, _LOCAL), _run_end(text, i + 1, end, _DOMAIN)
                while first - 2 >= start and _is_accented(text, first - 2):
                    first = _run_start(text, first - 2, start, _LOCAL)
                while last + 2 <= end and _is_accented(text, last):
                    last = _run_end(text, last + 2, end, _DOMAIN)
                kind, wanted = EMAIL, first < i and last > i + 1
            elif not _CLASSES[text[i - 1]] & _HEX:
                continue
            elif byte == _DOT:
                if i < numbers_end or not _CLASSES[text[i - 1]] & _DIGIT:
                    continue
                first, last, parts = _run_start(text, i, start, _DIGIT), i, 1
                while last + 1 < end and text[last] == _DOT and _CLASSES[text[last + 1]] & _DIGIT:
                    last, parts = _run_end(text, last + 1, end, _DIGIT), parts + 1
                kind, wanted, numbers_end = IPV4, parts == 4, last
            else:
                # Every public IPv6 address begins with a group of four whose first is 2, and a second group.
                first = _run_start(text, i, start, _HEX)
                if i < groups_end or i - first != 4 or text[first] != 0x32 or not _CLASSES[text[i + 1]] & _HEX:
                    continue
                last = _run_end(text, i, end, _HEX_OR_MARK)
                kind, wanted, groups_end = IPV6, True, last
            if wanted:
                if 4 * count + 4 <= len(found):
                    found[4 * count], found[4 * count + 1] = document, first
                    found[4 * count + 2], found[4 * count + 3] = last, kind
                count += 1
    return count
