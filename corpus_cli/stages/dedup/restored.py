"""The record of the documents that a user brought back. It outlives every manifest."""

from pathlib import Path

import msgspec
from msgspec import Struct

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import write_json
from corpus_cli.core.manifest import DownloadManifest, Restored, check_version
from corpus_cli.core.tasks import Progress
from corpus_cli.core.workspace import Workspace

VERSION = 1


class _Record(Struct):
    version: int
    documents: list[Restored]


def _path(workspace: Workspace) -> Path:
    return workspace.manifests / "restored.json"


def read_restored(workspace: Workspace) -> list[Restored]:
    try:
        record = msgspec.json.decode(_path(workspace).read_bytes(), type=_Record)
    except FileNotFoundError:
        return []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CorpusError(f"{_path(workspace)} is damaged ({error}); mend it, or delete it and restore anew") from None
    check_version(_path(workspace), record.version, VERSION)
    return record.documents


def write_restored(workspace: Workspace, documents: list[Restored]) -> None:
    write_json(_path(workspace), _Record(VERSION, documents))


def restored_in(workspace: Workspace, download: DownloadManifest, progress: Progress) -> list[Restored]:
    """Those whose shards are in this download with the same content, under the names that they have there."""
    recorded = read_restored(workspace)
    if workspace.lock and not recorded and workspace.lock.restored:
        write_restored(workspace, recorded := workspace.lock.restored)
    names = {shard.sha256: shard.name for shard in reversed(download.shards)}
    hashes = {shard.name: shard.sha256 for shard in download.shards}
    if lapsed := [f"{entry.shard}:{entry.record}" for entry in recorded if entry.shard_sha256 not in names]:
        progress(f"Not restored, as their shards have changed or left the list: {some(lapsed)}.")
    current = {
        (entry.shard if hashes.get(entry.shard) == entry.shard_sha256 else names[entry.shard_sha256], entry.record)
        for entry in recorded
        if entry.shard_sha256 in names
    }
    return [Restored(name, hashes[name], record) for name, record in sorted(current)]
