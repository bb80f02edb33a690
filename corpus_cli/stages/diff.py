"""Where two texts differ, word by word, at a cost that does not follow their size."""

import difflib
import re
from bisect import bisect_left
from typing import NamedTuple

MOST_CHARACTERS = 100_000  # Of two texts' differing middles; comparing them can cost their product.
MOST_PIECES = 5000
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\U00020000-\U0003ffff"
_LETTERS = re.compile(rf"[^\s{_UNSPACED}]{{0,40}}")
_PIECE = re.compile(rf"[^\s{_UNSPACED}]{{1,40}} ?|\S ?| ")
_SPACE = re.compile(r"\s{2,}|[^\S ]")


class Stretch(NamedTuple):
    same: bool
    old: str
    new: str


def _shared_start(old: str, new: str) -> int:
    """How many characters agree, less the part of a word that goes on to differ."""
    size = bisect_left(range(min(len(old), len(new))), True, key=lambda i: not new.startswith(old[: i + 1]))
    return size - _LETTERS.match(old[max(0, size - 40) : size][::-1]).end()  # type: ignore[union-attr]


def compare(old: str, new: str) -> list[Stretch]:
    """Both texts in stretches, with white space evened out. What lies past the limits is one differing stretch."""
    old, new = (_SPACE.sub(" ", text.strip()) + " " for text in (old, new))
    head = _shared_start(old, new)
    tail = _shared_start(old[head:][::-1], new[head:][::-1])
    left, right = old[head : len(old) - tail], new[head : len(new) - tail]
    a, b = (_PIECE.findall(text, 0, MOST_CHARACTERS)[:MOST_PIECES] for text in (left, right))
    stretches = [Stretch(True, old[:head], old[:head])]
    for tag, i, j, k, m in difflib.SequenceMatcher(None, a, b).get_opcodes():
        stretches.append(Stretch(tag == "equal", "".join(a[i:j]), "".join(b[k:m])))
    stretches.append(Stretch(False, left[sum(map(len, a)) :], right[sum(map(len, b)) :]))
    stretches.append(Stretch(True, old[len(old) - tail :], old[len(old) - tail :]))
    return [stretch for stretch in stretches if stretch.old or stretch.new]


def shorten(text: str, most: int) -> str:
    """About `most` characters of the text, from its two ends."""
    return text if len(text) <= most + 20 else f"{text[: most // 2]} … {text[-most // 2 :]}"
