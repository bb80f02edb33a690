"""Write the table of word characters that dedup ships, so that words do not follow the interpreter's Unicode version.

The table is part of the stored format: a new one needs a new signature version. Classes and scripts come from the
`regex` package (Unicode 18.0 in the shipped table), and lower case from the interpreter (Unicode 14.0).
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import regex

TABLE = Path(__file__).parents[1] / "corpus_cli/stages/dedup/word_table.json"
SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
LETTER = regex.compile(r"[\p{L}\p{N}\p{M}]")
UNSPACED = regex.compile("|".join(rf"\p{{{script}}}" for script in SCRIPTS))


def kind(point: int) -> str | None:
    return ("unspaced" if UNSPACED.match(chr(point)) else "spaced") if LETTER.match(chr(point)) else None


def main() -> None:
    table: dict[str, list[list[int]]] = {"spaced": [], "unspaced": []}
    for name, run in groupby(range(sys.maxunicode + 1), kind):
        points = list(run)
        if name:
            table[name].append([points[0], points[-1] + 1])
    # A final sigma counts as a plain one, so that a word in capitals matches the same word in lower case.
    lower = {point: ord(chr(point).lower()[0]) for point in range(sys.maxunicode + 1)} | {0x3C2: 0x3C3}
    table["lower"] = [[point, other] for point, other in lower.items() if other != point and kind(point)]
    TABLE.write_text(json.dumps(table, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
