"""What the rules need to know about each code point, as bits. None of it comes from the interpreter's Unicode data."""

import json
import string
from functools import cache
from pathlib import Path

import numpy as np

from corpus_cli.stages.kernels import U32

SPACE = 1 << 0
LINE_BREAK = 1 << 1
LETTER = 1 << 2
LOWER = 1 << 3  # A letter of a script without case is both LOWER and UPPER.
UPPER = 1 << 4
DIGIT = 1 << 5  # 0 to 9.
DECIMAL = 1 << 6  # A digit of any script.
CONTENT = 1 << 7  # Makes its word a content word.
ENDER = 1 << 8  # Ends a sentence.
NOT_PUNCTUATION = 1 << 9
SYMBOL = 1 << 10  # Such as an emoji: a word of its own wherever it stands.
UNIT_SIGN = 1 << 11  # Splits off the end of a number.
QUOTE = 1 << 12
PREFIX = 1 << 13  # Splits off the start of a word.
SUFFIX = 1 << 14  # Splits off the end.
BEFORE_STOP = 1 << 15  # A full stop after it splits off.
DASH = 1 << 16
INFIX = 1 << 17  # May split a word in the middle.
OPERATOR = 1 << 18  # Splits two numbers.
JOINER = 1 << 19  # Splits before a letter.
APOSTROPHE = 1 << 20
IN_HOST = 1 << 21
PATH_START = 1 << 22
TERMINAL = 1 << 23  # May end a line, for C4.

LINE_BREAKS = "\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029"
SPACES = LINE_BREAKS + "\t\x1f \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
QUOTES = "\"'`,´‘’‚“”„«»（）⟦⟧〈〉《》「」『』【】〔〕"
MARKS = "!#&()*:;<>?[]_{}¡¿·…、。！，：；？～،؛؟٪۔।"
DASHES = "-~–—"
CONTROLS = "".join(map(chr, (*range(0x20), *range(0x7F, 0xA0))))
# With the sentence enders, what Gopher's rules take for punctuation.
NOT_CONTENT = string.punctuation + CONTROLS + "«´»–—’“”„…∶━►、〈〉《》「」【】％（），１：；～"


@cache
def character_classes() -> U32:
    """The bits of every code point."""
    ranges = json.loads(Path(__file__).with_name("character_table.json").read_bytes())
    classes = np.full(0x110000, CONTENT | NOT_PUNCTUATION, np.uint32)

    def change(points: str | list[list[int]], add: int = 0, remove: int = 0) -> None:
        for start, end in ((ord(c), ord(c) + 1) for c in points) if isinstance(points, str) else points:
            classes[start:end] = classes[start:end] & ~np.uint32(remove) | add

    change(ranges["letter"], LETTER | LOWER | UPPER | BEFORE_STOP | IN_HOST)
    change(ranges["lower"], remove=UPPER)
    change(ranges["upper"], remove=LOWER | BEFORE_STOP)
    change(ranges["decimal"], DECIMAL)
    change(ranges["punctuation"], remove=NOT_PUNCTUATION)
    change(ranges["symbol"], SYMBOL | PREFIX | SUFFIX | INFIX)
    change(ranges["currency"], UNIT_SIGN | PREFIX)
    change(ranges["ender"], ENDER, remove=CONTENT)
    change(NOT_CONTENT, remove=CONTENT)
    change(SPACES, SPACE)
    change(LINE_BREAKS, LINE_BREAK)
    change(string.digits, DIGIT | BEFORE_STOP | IN_HOST)
    change(QUOTES, QUOTE)
    change(QUOTES + MARKS, PREFIX | SUFFIX | BEFORE_STOP)
    change("–—", PREFIX | SUFFIX)
    change("§%=", PREFIX)
    change("%+-|²", BEFORE_STOP)
    change("+%", UNIT_SIGN)
    change("'’", APOSTROPHE)
    change(".,…", INFIX)
    change(DASHES, INFIX | DASH)
    change("+-*^", INFIX | OPERATOR)
    change(":<>=/", INFIX | JOINER)
    change("._-", IN_HOST)
    change("/?#", PATH_START)
    change(".?!\"'", TERMINAL)
    return classes
