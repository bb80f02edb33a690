"""Notes on the files that the rules take, though they may be about the data and no part of it."""

import re
from collections.abc import Sequence

from corpus_cli.core.errors import some
from corpus_cli.core.folders import contents
from corpus_cli.core.origin import DOCUMENT
from corpus_cli.core.settings import KIB, ReadSettings

SAMPLE = 256  # Documents of a folder whose first bytes are looked at.
_STRAY = re.compile(
    r"(?:\.(?:log|out|err)(?:\.\d+)?(?:\.gz)?|\.(?:part|partial|crdownload|tmp|bak|orig)|~)$"
    r"|(?:^|/)(?:std(?:out|err)$|(?:README|LICEN[CS]E|COPYING|CITATION)[._-][^/]*$)"
)


def may_be_doubtful(path: str) -> bool:
    return contents.suffix_of(path) in ("txt", "jsonl", "ndjson")


def is_doubtful(head: bytes, read: ReadSettings) -> bool:
    """Whether a document looks like data with another text field, or like a list of sources."""
    is_other_data = len(contents.json_lines(head)) > 1 and not contents.opens_with_records(head, read)
    return is_other_data or contents.is_list(head[: 4 * KIB])


def notes(source: str, files: Sequence[tuple[str, str]], doubtful: list[str], read: ReadSettings) -> list[str]:
    """`files` are the roles and paths of all that are taken."""
    told = []
    if doubtful:
        told.append(
            f"Each text file of {source} is one document, also those that look like lists of sources or like records "
            f"with no field {read.text_field!r}, such as {some(map(repr, doubtful), 3)}."
        )
    has_shards = any(role != DOCUMENT for role, _ in files)
    if strays := [path for role, path in files if (has_shards and role == DOCUMENT) or _STRAY.search(path)]:
        told.append(f"These files of {source} are taken as data, but may be strays: {some(map(repr, strays), 3)}.")
    return [f"{note} To leave them out, use --exclude." for note in told]
