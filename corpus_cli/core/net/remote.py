"""A file that a source resolves to, and what any store answers when asked for its bytes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from corpus_cli.core.files import fingerprint
from corpus_cli.core.net.urls import is_http, public, scheme_of, unsigned
from corpus_cli.core.origin import DOCUMENT, Origin


class Member(Struct, array_like=True, gc=False):
    """A file in a folder. It is small, as there may be millions."""

    path: str
    size: int
    stamp: int = 0  # Of a local file. It changes when the file does.
    remote: "SourceFile | None" = None
    role: str = ""


class SourceFile(Struct, frozen=True, omit_defaults=True):
    """One shard. `url` is an absolute path if it is local. It may hold secrets: show and store `source`."""

    url: str
    size: int | None = None
    sha256: str | None = None
    git_oid: str | None = None
    validator: str | None = None
    origin: Origin | None = None
    reading: str | None = None  # Where a lock or a loader's state has settled it.
    root: str = ""  # Of a pack, whose `url` is its folder or glob: what the paths of its `members` lead from.
    members: list[Member] = []

    @property
    def pack(self) -> int:
        """Its number, if it is a pack."""
        return self.origin.pack if self.origin else 0

    @property
    def is_document(self) -> bool:
        return bool(self.origin and self.origin.role == DOCUMENT)

    @property
    def source(self) -> str:
        return public(self.url)

    @property
    def is_local(self) -> bool:
        return not scheme_of(self.url)

    @property
    def name(self) -> str:
        """The file's own name, cut down to what is safe in a path, a table and a command."""
        if self.pack:
            return f"pack-{self.pack:05}"
        path = unquote(urlsplit(self.url).path) if is_http(self.url) else self.url
        name = re.sub(r"[^\w.~-]+", "_", path.rstrip("/").rpartition("/")[2], flags=re.ASCII)
        return name[-100:].lstrip(".-") or "shard"

    @property
    def stored_name(self) -> str:
        """A file name that no other source has."""
        return f"{fingerprint(unsigned(self.url))[:12]}-{self.name}"


@dataclass
class Reply:
    """Bytes from `start` of a file of `total` bytes. `validator` changes when the file does."""

    start: int
    total: int | None
    validator: str | None
    chunks: Iterator[bytes]
    whole: bool = False  # Whether a clean end of the chunks proves the end of the file.
    past_end: bool = False
    gzipped: bool = False


def unique_names(files: Sequence[SourceFile]) -> list[str]:
    """A name for each shard. A later one with the same file name gets ~2, ~3 and so on, so appending renames none."""
    taken: dict[str, int] = {}
    for file in files:
        name = first = file.name
        while name in taken:
            taken[first] += 1
            stem, dot, suffixes = first.partition(".")
            name = f"{stem}~{taken[first]}{dot}{suffixes}"
        taken[name] = 1
    return list(taken)
