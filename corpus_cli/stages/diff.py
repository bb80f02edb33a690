"""Where two texts differ, word by word. The search is bounded, so a huge document costs little more than reading it.

The texts are compared as views of their UTF-8. Slices of a string are copies, at up to four bytes a character.
"""

import difflib
import re
from itertools import islice
from typing import NamedTuple

import numpy as np

WINDOW = 4000  # Pieces that are compared at a time, which can cost their square.
MAX_WINDOWS = 8
MAX_PIECE = 64
MAX_STRETCH = 1 << 20  # Bytes. A longer stretch keeps its two ends.
STEP = 1 << 16
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\U00020000-\U0003ffff"
_LETTERS = re.compile(rf"[^\s{_UNSPACED}]*")
_PIECE = re.compile(rf"[^\s{_UNSPACED}]{{1,{MAX_PIECE}}} ?|\S ?| ")


class Stretch(NamedTuple):
    same: bool
    old: str
    new: str


def _evened(text: str) -> np.ndarray:
    """The text's bytes, with one space after each word and no other white space."""
    evened = bytearray(b" ")
    for start in range(0, len(text), STEP):
        # Between two dots, white space at either end of the part survives as one space.
        part = " ".join(f".{text[start : start + STEP]}.".split())[1:-1]
        evened += (part.lstrip() if evened.endswith(b" ") else part).encode()
    evened += b" " * (not evened.endswith(b" "))
    return np.frombuffer(evened, np.uint8)[1:]


def _decoded(text: np.ndarray) -> str:
    """Without a character that is cut at either end."""
    if len(text) > MAX_STRETCH:
        return f"{_decoded(text[: MAX_STRETCH // 2])} … {_decoded(text[-MAX_STRETCH // 2 :])}"
    return text.tobytes().decode(errors="ignore")


def _agreeing(old: np.ndarray, new: np.ndarray) -> int:
    size = min(len(old), len(new))
    for start in range(0, size, STEP):
        part = slice(start, min(start + STEP, size))
        if (differs := old[part] != new[part]).any():
            return start + int(differs.argmax())
    return size


def _word_bytes(text: str) -> int:
    return len(_LETTERS.findall(text[:MAX_PIECE])[0].encode())


def _shared_start(old: np.ndarray, new: np.ndarray) -> int:
    """How many bytes agree, less the part of a character or a word that goes on to differ."""
    size = _agreeing(old, new)
    while size < len(old) and old[size] >> 6 == 2:
        size -= 1
    return size - _word_bytes(_decoded(old[max(0, size - 4 * MAX_PIECE) : size])[::-1])


def _shared_end(old: np.ndarray, new: np.ndarray) -> int:
    start = len(old) - _agreeing(old[::-1], new[::-1])
    while start < len(old) and old[start] >> 6 == 2:
        start += 1
    start += _word_bytes(_decoded(old[start : start + 4 * MAX_PIECE]))
    start += old[start : start + 1].tobytes() == b" "  # A space belongs to the word before it.
    return len(old) - start


def _pieces(text: np.ndarray) -> list[str]:
    return [match[0] for match in islice(_PIECE.finditer(_decoded(text[:MAX_STRETCH])), WINDOW)]


def _first_window(old: np.ndarray, new: np.ndarray) -> list[Stretch]:
    """The stretches that begin both texts, up to the last agreement that one window holds."""
    a, b = _pieces(old), _pieces(new)
    stretches = [
        Stretch(tag == "equal", "".join(a[i:j]), "".join(b[k:m]))
        for tag, i, j, k, m in difflib.SequenceMatcher(None, a, b).get_opcodes()
    ]
    return stretches[:-1] if stretches and not stretches[-1].same else stretches


def _same(text: np.ndarray) -> Stretch:
    return Stretch(True, shown := _decoded(text), shown)


def compare(old_text: str, new_text: str) -> list[Stretch]:
    """Both texts in stretches, with white space evened out. What lies past the last window counts as differing."""
    old, new = _evened(old_text), _evened(new_text)
    head = _shared_start(old, new)
    tail = _shared_end(old[head:], new[head:])
    ending, old, new = old[len(old) - tail :], old[: len(old) - tail], new[: len(new) - tail]
    stretches: list[Stretch] = []
    for _ in range(MAX_WINDOWS):
        head = _shared_start(old, new)
        found = _first_window(old[head:], new[head:])
        if not (head or found):
            break
        stretches += [_same(old[:head]), *found]
        old = old[head + sum(len(stretch.old.encode()) for stretch in found) :]
        new = new[head + sum(len(stretch.new.encode()) for stretch in found) :]
    stretches += [Stretch(False, _decoded(old), _decoded(new)), _same(ending)]
    return [stretch for stretch in stretches if stretch.old or stretch.new]


def shorten(text: str, most: int) -> str:
    """About `most` characters from the two ends of the text, cut between words where it has any."""
    if len(text) <= most + 20:
        return text
    return f"{text[: most // 2].rsplit(' ', 1)[0]} … {text[-most // 2 :].split(' ', 1)[-1]}"
