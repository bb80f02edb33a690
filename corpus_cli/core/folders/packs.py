"""Packs: many small files of a folder as one shard.

A pack is MAGIC, then for each file a header (its role, and the lengths of its path and its content), the path in UTF-8,
and the bytes as they came. No setting or time goes into it, so its hash is the same on any machine.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.folders.rules import MAX_PACKED_FILE
from corpus_cli.core.origin import DOCUMENT, RECORD
from corpus_cli.core.settings import MIB
from corpus_cli.core.text.records import Request

VERSION = 1
SIGN = b"\0corpus pack "
MAGIC = SIGN + b"%d\n" % VERSION
PACK_BYTES = 32 * MIB  # A pack ends with the file that takes it past either limit.
PACK_FILES = 50_000
REMOTE_PACK_FILES = 1000  # They are fetched one by one, and an unfinished pack is begun again.
_HEADER = struct.Struct("<BHI")
_ROLES = (DOCUMENT, RECORD)


def entry(role: str, path: str, content: bytes) -> bytes:
    name = path.encode()
    return _HEADER.pack(_ROLES.index(role), len(name), len(content)) + name + content


def _headers(pack: BinaryIO, request: Request) -> Iterator[tuple[str, str, int]]:
    """Each file's role, path and size. The caller moves past its content."""
    pack.seek(0)
    if pack.read(len(MAGIC)) != MAGIC:
        raise CorpusError("it is a pack of a newer format", "upgrade corpus", file=request.name)
    while header := pack.read(_HEADER.size):
        role, path_bytes, size = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
        if role >= len(_ROLES) or size > MAX_PACKED_FILE:
            raise request.damaged("a file in it has no header")
        yield _ROLES[role], pack.read(path_bytes).decode(errors="replace"), size


def paths_in(pack: BinaryIO, request: Request) -> Iterator[str]:
    for _, path, size in _headers(pack, request):
        pack.seek(size, 1)
        yield path


def files_in(pack: BinaryIO, request: Request) -> Iterator[tuple[str, str, bytes]]:
    """Each file's role, path and content."""
    for role, path, size in _headers(pack, request):
        if len(content := pack.read(size)) < size:
            raise request.truncated(repr(path))
        yield role, path, content
