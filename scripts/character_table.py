"""Write the Unicode classes that the text rules ship, so that measures do not follow the interpreter's Unicode version.

A new table needs a new VERSION in rules/table.py. The classes come from the `regex` package (Unicode 18.0 in the
shipped table). Each is a list of ranges: the first code point, and the one after the last.
"""

import json
import sys
from pathlib import Path

import regex

TABLE = Path(__file__).parents[1] / "corpus_cli/stages/filter/rules/character_table.json"
CLASSES = {
    "letter": r"\p{L}",
    "lower": r"\p{Ll}",
    "upper": r"\p{Lu}",
    "decimal": r"\p{Nd}",
    "punctuation": r"\p{P}",
    "symbol": r"\p{So}",
    "currency": r"\p{Sc}",
    "ender": r"[\p{Sentence_Terminal}\u17d6\u17d9\u17da]",  # FineWeb adds three Khmer signs.
}


def main() -> None:
    every = "".join(map(chr, range(sys.maxunicode + 1)))
    table = {name: [run.span() for run in regex.finditer(f"{pattern}+", every)] for name, pattern in CLASSES.items()}
    TABLE.write_text(json.dumps(table, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
