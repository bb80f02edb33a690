"""Lists of documents' names, as `corpus find` writes them and as people save them."""

import io
import json
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from corpus_cli.core.errors import UsageError
from corpus_cli.core.files import user_path
from corpus_cli.core.net.urls import public
from corpus_cli.core.settings import require

MAX_NAME = 1 << 13  # Characters.
MAX_DIGITS = 18  # Of a record's number, so that it fits an int64.
MAX_SHOWN = 200
_BLANKS = " \t\r\n\ufeff\xa0\u200b"  # A byte order mark stands inside a list that was joined from several.


def shown(name: str) -> str:
    return repr((public(name) if "://" in name else name)[:MAX_SHOWN])


class Names:
    """For each SHARD as it was typed: a RECORD, the number of its line, the next RECORD, and so on."""

    def __init__(self, lines: Iterable[Any], file: str = "") -> None:
        self.file = file
        self.by_shard: dict[str, array[int]] = defaultdict(partial(array, "q"))
        for number, line in enumerate(lines, 1):
            if not isinstance(line, str):
                fix = "give its `document`" if isinstance(line, dict) or hasattr(line, "document") else ""
                raise self.refusal(number, f"a document's name is a string, and {shown(repr(line))[1:-1]} is not", fix)
            shard, _, record = (name := line.strip(_BLANKS)).rpartition(":")
            if name.startswith("#"):  # No shard's name does.
                continue
            if shard and record.isdecimal() and len(record) <= MAX_DIGITS:
                self.by_shard[shard].extend((int(record), number))
            elif name:
                fix = "write one SHARD:RECORD on each line, as `corpus find` does into a file"
                if "://" in name:
                    fix += """; `corpus find --where "url = '...'"` gives the names for a URL"""
                elif not file and os.path.isfile(name):
                    fix = "give one file as exclude='takedown.txt', and several as a list of Path objects"
                raise self.refusal(number, f"{shown(name)} is not a document's name", fix)

    def refusal(self, line: int, problem: str, fix: str = "") -> UsageError:
        return UsageError(problem, fix, file=self.file, place=f"line {line}" if self.file else "")


def read_names(given: Any) -> Names:
    """From a file's path, or from the names themselves."""
    if not isinstance(given, str | os.PathLike):
        is_list = isinstance(given, Iterable) and not isinstance(given, bytes)
        require(is_list, "exclude must be a file of documents' names, a list of names, or a dict of those by source")
        return Names(given)
    path = user_path(given)
    try:
        with path.open("rb") as file:
            # PowerShell's > writes UTF-16. A byte that is not text ends up in a name, which is then refused.
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")
            return Names(iter(partial(text.readline, MAX_NAME), ""), str(path))
    except OSError as error:
        fix = "give exclude= a file with a document's name on each line, or a list, as in ['part-0.jsonl:7']"
        raise UsageError(f"exclude={shown(os.fspath(given))} cannot be read ({error.strerror})", fix) from None


def names_documents(glob: str) -> bool:
    """Whether what was given as a glob of files is a document's name, or a file of such names."""
    try:
        return bool(read_names(glob if os.path.isfile(os.path.expanduser(glob)) else [glob]).by_shard)
    except UsageError:
        return False
