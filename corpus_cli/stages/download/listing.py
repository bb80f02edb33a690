"""Which files a subset's download takes: those of its sources, of the lock, or of the last download."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, UsageError, some
from corpus_cli.core.manifest import DownloadManifest
from corpus_cli.core.net.lists import read_entries
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.sources import resolve
from corpus_cli.core.settings import DEFAULT_SUBSET, DownloadSettings, require
from corpus_cli.core.tasks import Progress
from corpus_cli.core.workspace import Workspace


class Listed(NamedTuple):
    settings: DownloadSettings
    files: list[SourceFile]
    failures: list[str]  # Why any source could not be listed.


def _under_lock(files: list[SourceFile], pinned: list[SourceFile]) -> list[SourceFile]:
    given, wanted = [file.source for file in files], [file.url for file in pinned]
    if given != wanted:
        other = sorted(set(given) ^ set(wanted))
        difference = f"only one of them has {some(other)}" if other else "they are in another order"
        raise CorpusError(f"the sources differ from the lock: {difference}. Leave them out to take the lock's own")
    return [replace(file, sha256=locked.sha256) for file, locked in zip(files, pinned)]


def list_subset(
    workspace: Workspace, settings: DownloadSettings, last: DownloadManifest | None, progress: Progress
) -> Listed:
    lock = workspace.lock
    known = lock.shards if lock else last.shards if last else []
    pinned = [SourceFile(shard.source, sha256=shard.sha256) for shard in known if shard.subset == settings.subset]
    if not settings.sources:
        require(lock or not settings.refresh, "--refresh needs the sources; give them again")
        if not pinned:
            whose = f" for the subset {settings.subset}" * (settings.subset != DEFAULT_SUBSET)
            raise UsageError(f"there is nothing to download{whose}", "give a list such as urls.txt, a URL or a folder")
        return Listed(settings, pinned if lock else pinned[: settings.limit], [])
    failures: list[str] = []
    files, _ = resolve(
        read_entries(settings.sources, settings.network, settings.base_url, settings.read.separator, progress),
        Path(settings.cache_dir).expanduser() / ".listings" if settings.cache_dir else workspace.listings,
        settings.network,
        allow_partial=settings.allow_partial,
        refresh=settings.refresh,
        commits=[file.url for file in pinned] if lock else [],
        limit=settings.limit,
        failed=None if lock else failures.append,
        progress=progress,
    )
    if inside := [file.url for file in files if file.is_local and file.url.startswith(f"{workspace.raw}/")]:
        raise UsageError(f"{inside[0]} lies in the workspace's own raw folder", "choose another --dir")
    return Listed(settings, _under_lock(files, pinned) if lock else files, failures)
