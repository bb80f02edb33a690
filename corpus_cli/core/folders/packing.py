"""Write a pack, from local or remote files."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK, atomic_file, fingerprint, unsynced
from corpus_cli.core.folders import contents, packs, rules
from corpus_cli.core.net.fetch import fetch
from corpus_cli.core.net.remote import Member, SourceFile
from corpus_cli.core.origin import DOCUMENT, Origin
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import advance


def stamp_of(pack: SourceFile) -> str:
    """It changes when any of the pack's files does."""
    return fingerprint(packs.VERSION, pack.root, pack.members)


def _local(path: str, size: int) -> bytes:
    """Three system calls, where `open` makes seven."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError) as error:
        raise CorpusError(f"it cannot be read ({error.strerror})", "mend that, and try again", file=path) from None
    try:
        content = os.read(descriptor, size + 1)
        while len(content) < size and (more := os.read(descriptor, size)):
            content += more
    finally:
        os.close(descriptor)
    if len(content) != size:
        raise CorpusError("it has changed since its folder was listed", "try again once it is still", file=path)
    return content


def _remote(file: SourceFile, member: Member, network: Network, received: Callable[[int], None]) -> bytes:
    with tempfile.TemporaryDirectory() as folder, unsynced():
        path = Path(folder, "file")
        try:
            fetch(replace(file, origin=Origin("", member.path, member.role)), path, network, received=received)
        except CorpusError as error:
            raise error.about(file.source) from None
        return path.read_bytes()


def write_pack(
    pack: SourceFile, destination: Path, network: Network, received: Callable[[int], None]
) -> tuple[str, list[tuple[str, str]]]:
    """Its sha256, and the path of each file that proved unfit, with the reason."""
    digest, left_out, pending, size = hashlib.sha256(), [], [packs.MAGIC], 0
    with atomic_file(destination) as file:
        for member in pack.members:
            if member.remote:
                content = _remote(member.remote, member, network, received)
            else:
                content = _local(pack.root + member.path, member.size)
            kind = contents.content_of(contents.head_of(content), member.path)
            if member.role == DOCUMENT and (reason := rules.unfit(kind)):
                left_out.append((member.path, reason))
            else:
                pending.append(packs.entry(member.role, member.path, content))
            if (size := size + len(content)) >= CHUNK or member is pack.members[-1]:
                file.write(chunk := b"".join(pending))
                digest.update(chunk)
                advance(0 if member.remote else size)
                pending, size = [], 0
    return digest.hexdigest(), left_out
