"""What a download takes when it is given no sources: the lock's, the last ones, or those of one that did not finish."""

import os

from msgspec.structs import replace

from corpus_cli.core.errors import UsageError, some
from corpus_cli.core.manifest import DownloadManifest
from corpus_cli.core.net.urls import public, scheme_of
from corpus_cli.core.settings import DEFAULT_SUBSET, DownloadSettings, ReadSettings, require
from corpus_cli.core.tasks import Progress
from corpus_cli.core.unfinished import Begun, Flags, unfinished_downloads
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download.listing import Listed


def known_subsets(workspace: Workspace) -> dict[str, ReadSettings]:
    """How each subset of the lock, or else of the last download, is read."""
    if lock := workspace.lock:
        return lock.reads
    return last.reads if (last := workspace.last(DownloadManifest)) else {}


def last_read(workspace: Workspace, subset: str, has_sources: bool, has_flags: bool) -> ReadSettings | None:
    """The reading flags that a command's own are laid over. One that goes on with a download takes that download's."""
    known, begun = known_subsets(workspace).get(subset), unfinished_downloads(workspace.root).get(subset)
    if begun and begun.sources and not (has_sources or workspace.lock) and (has_flags or not known):
        return begun.flags.read
    return known


def _going_on(settings: DownloadSettings, begun: Begun) -> DownloadSettings:
    flags = begun.flags
    if flags.by_recipe and settings.read == flags.read:  # It would go on without the recipe's filter and subsets.
        raise UsageError("the download that did not finish was begun by a recipe", "run that `corpus build` again")
    limit, base_url = settings.limit or flags.limit, settings.base_url or flags.base_url
    return replace(settings, sources=begun.sources, limit=limit, base_url=base_url)


def each_subset(workspace: Workspace, settings: DownloadSettings, progress: Progress) -> list[DownloadSettings]:
    """A download that names neither sources nor a subset takes every known subset again."""
    known, unfinished = known_subsets(workspace), unfinished_downloads(workspace.root)
    if settings.sources:
        return [settings]
    can_go_back = known if settings.subset == DEFAULT_SUBSET else settings.subset in known
    mends_flags = not workspace.lock and settings.read != known.get(settings.subset, ReadSettings())
    if (mends_flags or not can_go_back) and (begun := unfinished.get(settings.subset, Begun())).sources:
        return [_going_on(settings, begun)]
    if known and unfinished and not workspace.lock:
        progress("Going back to the sources of the last finished download; a later one did not finish.")
    if settings.subset != DEFAULT_SUBSET or not known:
        return [settings]
    is_meant = DEFAULT_SUBSET in known or settings.read == ReadSettings()
    require(is_meant, f"say with --subset which of {some(known)} is to be read with these flags")
    reads = known | {DEFAULT_SUBSET: settings.read}
    return [replace(settings, subset=name, read=reads[name]) for name in known]


def changes(listed: Listed, last: DownloadManifest | None) -> bool:
    shards = [shard for shard in last.shards if shard.subset == listed.settings.subset] if last else []
    pairs = zip(listed.files, shards)
    is_same = all(file.source == shard.source and file.sha256 in (None, shard.sha256) for file, shard in pairs)
    return bool(listed.failures) or len(listed.files) != len(shards) or not is_same


def begun_as(settings: DownloadSettings, by_recipe: bool) -> Begun:
    """With the sources as they read from any folder, or with none if one holds a secret or is standard input."""
    typed = list(map(os.fspath, settings.sources))
    if any(source == "-" or public(source) != source for source in [*typed, settings.base_url or ""]):
        return Begun()
    sources = tuple(source if scheme_of(source) else os.path.abspath(os.path.expanduser(source)) for source in typed)
    return Begun(sources, Flags(settings.read, settings.limit, settings.base_url, by_recipe))
