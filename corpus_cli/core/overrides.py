"""The documents that a user brought back or removed by hand. These lists outlive every manifest."""

from collections import defaultdict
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


class Group(Struct):
    """The listed documents of one shard."""

    shard: str
    shard_sha256: str
    records: list[int]


class _List(Struct, omit_defaults=True):
    """Restored documents have an entry each. Removed ones may be millions, and are grouped."""

    version: int
    documents: list[Restored] | None = None
    shards: list[Group] | None = None


def _path(root: Path, kind: Kind) -> Path:
    return root / "manifests" / f"{kind}.json"


def grouped(entries: Iterable[Restored]) -> list[Group]:
    records = defaultdict(list)
    for entry in entries:
        records[entry.shard, entry.shard_sha256].append(entry.record)
    return [Group(*shard, its) for shard, its in records.items()]


def recorded(root: Path, kind: Kind) -> list[Group]:
    try:
        found = msgspec.json.decode(_path(root, kind).read_bytes(), type=_List)
        check_version(_path(root, kind), found.version, VERSION)
        if found.documents is None and found.shards is None:
            raise msgspec.DecodeError("it has no list")
    except FileNotFoundError:
        return []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = f"{_path(root, kind)} is damaged ({error})"
        raise CorpusError(problem, "mend it, or delete it and name those documents anew") from None
    return grouped(found.documents or ()) + (found.shards or [])


def record(root: Path, kind: Kind, documents: Iterable[Restored]) -> None:
    listed = _List(VERSION, list(documents)) if kind == "restored" else _List(VERSION, shards=grouped(documents))
    write_json(_path(root, kind), listed)


def sha256_of(removed: list[Restored], restored: list[Restored]) -> str | None:
    return fingerprint(grouped(removed), grouped(restored)) if removed or restored else None


def in_force(groups: list[Group], download: DownloadManifest) -> list[Restored]:
    """Those whose shards are in this download with the same content, under the names that they have there."""
    names = {shard.sha256: shard.name for shard in reversed(download.shards)}
    hashes = {shard.name: shard.sha256 for shard in download.shards}
    records: dict[str, set[int]] = defaultdict(set)
    for group in groups:
        if name := group.shard if hashes.get(group.shard) == group.shard_sha256 else names.get(group.shard_sha256):
            records[name].update(group.records)
    return [Restored(name, hashes[name], number) for name in sorted(records) for number in sorted(records[name])]


def lapsed(groups: list[Group], download: DownloadManifest) -> list[Restored]:
    """Those whose shards have changed or left the list."""
    held = {shard.sha256 for shard in download.shards}
    gone = (group for group in groups if group.shard_sha256 not in held)
    return [Restored(group.shard, group.shard_sha256, number) for group in gone for number in group.records]
