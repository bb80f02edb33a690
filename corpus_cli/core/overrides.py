"""The documents that a user brought back or removed by hand. These lists outlive every manifest."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, write_json
from corpus_cli.core.manifest import DownloadManifest, Restored, check_version

VERSION = 1
Kind = Literal["restored", "removed"]
KINDS: tuple[Kind, ...] = ("restored", "removed")


class _List(Struct):
    version: int
    documents: list[Restored]


def _path(root: Path, kind: Kind) -> Path:
    return root / "manifests" / f"{kind}.json"


def recorded(root: Path, kind: Kind) -> list[Restored]:
    try:
        found = msgspec.json.decode(_path(root, kind).read_bytes(), type=_List)
    except FileNotFoundError:
        return []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = f"{_path(root, kind)} is damaged ({error})"
        raise CorpusError(problem, "mend it, or delete it and name those documents anew") from None
    check_version(_path(root, kind), found.version, VERSION)
    return found.documents


def record(root: Path, kind: Kind, documents: Iterable[Restored]) -> None:
    write_json(_path(root, kind), _List(VERSION, list(documents)))


def sha256_of(removed: list[Restored], restored: list[Restored]) -> str | None:
    return fingerprint(removed, restored) if removed or restored else None


def in_force(entries: list[Restored], download: DownloadManifest) -> list[Restored]:
    """Those whose shards are in this download with the same content, under the names that they have there."""
    names = {shard.sha256: shard.name for shard in reversed(download.shards)}
    hashes = {shard.name: shard.sha256 for shard in download.shards}
    current = {
        (entry.shard if hashes.get(entry.shard) == entry.shard_sha256 else names[entry.shard_sha256], entry.record)
        for entry in entries
        if entry.shard_sha256 in names
    }
    return [Restored(name, hashes[name], number) for name, number in sorted(current)]


def lapsed(entries: list[Restored], download: DownloadManifest) -> list[Restored]:
    """Those whose shards have changed or left the list."""
    held = {shard.sha256 for shard in download.shards}
    return [entry for entry in entries if entry.shard_sha256 not in held]
