"""Where two texts differ, word by word. The search is bounded, so a huge document costs little more than reading it."""

import difflib
import re
from bisect import bisect_left
from typing import NamedTuple

WINDOW = 4000  # Pieces that are compared at a time, which can cost their square.
MOST_WINDOWS = 8
LONGEST_PIECE = 64
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\U00020000-\U0003ffff"
_LETTERS = re.compile(rf"[^\s{_UNSPACED}]*")
_PIECE = re.compile(rf"[^\s{_UNSPACED}]{{1,{LONGEST_PIECE}}} ?|\S ?| ")
_ODD_SPACE = re.compile(r"\s(?:\s+|(?<! ))")


class Stretch(NamedTuple):
    same: bool
    old: str
    new: str


def _shared_start(old: str, new: str) -> int:
    """How many characters agree, less the part of a word that goes on to differ."""
    size = bisect_left(range(min(len(old), len(new))), True, key=lambda i: not new.startswith(old[: i + 1]))
    return size - len(_LETTERS.findall(old[max(0, size - LONGEST_PIECE) : size][::-1])[0])


def _first_window(old: str, new: str) -> list[Stretch]:
    """The stretches that begin both texts, up to the last agreement that one window holds."""
    head = _shared_start(old, new)
    a, b = (_PIECE.findall(text, head, head + WINDOW * LONGEST_PIECE)[:WINDOW] for text in (old, new))
    stretches = [Stretch(True, old[:head], old[:head])] * bool(head)
    for tag, i, j, k, m in difflib.SequenceMatcher(None, a, b).get_opcodes():
        stretches.append(Stretch(tag == "equal", "".join(a[i:j]), "".join(b[k:m])))
    return stretches[:-1] if stretches and not stretches[-1].same else stretches


def compare(old: str, new: str) -> list[Stretch]:
    """Both texts in stretches, with white space evened out. What lies past the last window counts as differing."""
    old, new = (_ODD_SPACE.sub(" ", text.strip()) + " " for text in (old, new))
    head = _shared_start(old, new)
    tail = _shared_start(old[head:][::-1], new[head:][::-1])
    tail -= old.startswith(" ", len(old) - tail)  # A space belongs to the word before it.
    ending, old, new = old[len(old) - tail :], old[: len(old) - tail], new[: len(new) - tail]
    stretches: list[Stretch] = []
    for _ in range(MOST_WINDOWS):
        if not (found := _first_window(old, new)):
            break
        stretches += found
        old, new = old[sum(len(stretch.old) for stretch in found) :], new[sum(len(stretch.new) for stretch in found) :]
    stretches += [Stretch(False, old, new), Stretch(True, ending, ending)]
    return [stretch for stretch in stretches if stretch.old or stretch.new]


def shorten(text: str, most: int) -> str:
    """About `most` characters from the two ends of the text, cut between words where it has any."""
    if len(text) <= most + 20:
        return text
    return f"{text[: most // 2].rsplit(' ', 1)[0]} … {text[-most // 2 :].split(' ', 1)[-1]}"
