"""Which files a subset's download takes: those of its sources, of the lock, or of the last download."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, UsageError, some
from corpus_cli.core.files import sha256_of, user_path
from corpus_cli.core.folders.left_out import LeftOut, read_table
from corpus_cli.core.manifest import DownloadManifest
from corpus_cli.core.net.lists import Entry, read_entries
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.sources import Selection, resolve
from corpus_cli.core.settings import DEFAULT_SUBSET, DownloadSettings, require
from corpus_cli.core.tasks import Progress, silent
from corpus_cli.core.workspace import Workspace

_MISSPELT = re.compile(r"(?:(?:new|blank|empty)[-_ ]?)?lines?|blank|paragraphs?", re.IGNORECASE)


class Listed(NamedTuple):
    settings: DownloadSettings
    files: list[SourceFile]
    failures: list[str]  # Why any source could not be listed.
    left_out: list[LeftOut]


def _keys(files: list[SourceFile]) -> list[str]:
    return [f"{file.name} of {file.source}" if file.pack else file.source for file in files]


class _Lister:
    def __init__(self, workspace: Workspace, settings: DownloadSettings, pinned: list[SourceFile], progress: Progress):
        self._workspace, self._settings, self._pinned, self._progress = workspace, settings, pinned, progress

    def resolved(self, entries: list[Entry], by_rules: bool = True, progress: Progress | None = None) -> Listed:
        workspace, settings = self._workspace, self._settings
        listed = Listed(settings, [], [], [])
        files, _ = resolve(
            entries,
            user_path(settings.cache_dir) / ".listings" if settings.cache_dir else workspace.listings,
            settings.network,
            allow_partial=settings.allow_partial,
            refresh=settings.refresh,
            commits=self._locked_urls(),
            limit=settings.limit if settings.sources else None,
            failed=None if workspace.lock else listed.failures.append,
            progress=progress or self._progress,
            selection=Selection(settings.read, by_rules, left_out=listed.left_out.extend),
        )
        if inside := [file.url for file in files if file.is_local and f"{file.url}/".startswith(f"{workspace.raw}/")]:
            raise UsageError(f"{inside[0]} lies in the workspace's own raw folder", "choose another --dir")
        return listed._replace(files=files)

    def _locked_urls(self) -> list[str]:
        return [file.url for file in self._pinned] if self._workspace.lock else []

    def as_held(self, entries: list[Entry]) -> Listed:
        """A manifest of version 1 may hold files that the rules leave out or pack. They stay, unless others come."""
        held, read = _keys(self._pinned), self._settings.read
        if not held or read.include or read.exclude or any(file.origin for file in self._pinned):
            return self.resolved(entries)
        told: list[Any] = []
        listed = self.resolved(entries, progress=told.append)
        if lost := sorted(set(held) - set(_keys(listed.files))):
            earlier = self.resolved(entries, by_rules=False, progress=silent)
            if _keys(earlier.files) == held and not earlier.failures:
                self._progress(
                    f"This workspace holds these files already, each as a shard, and stays as it is. The rules of "
                    f"folders would pack or leave out {some(lost, 3)}. To have them applied, use a new --dir."
                )
                return earlier
        for note in told:
            self._progress(note)
        return listed

    def under_lock(self, entries: list[Entry]) -> Listed:
        """A lock of version 1 may name files that the rules of folders leave out or pack."""
        wanted, may_be_old = _keys(self._pinned), not any(file.origin for file in self._pinned)
        listed = Listed(self._settings, [], [], [])
        with suppress(*[CorpusError] * may_be_old):
            listed = self.resolved(entries)
        given = _keys(listed.files)
        if may_be_old and given != wanted:
            listed = self.resolved(entries, by_rules=False)
        if _keys(listed.files) != wanted:
            other = sorted(set(given or _keys(listed.files)) ^ set(wanted))
            difference = f"only one of them has {some(other)}" if other else "they are in another order"
            raise CorpusError(f"the sources differ from the lock: {difference}. Leave them out to take the lock's own")
        pairs = zip(listed.files, self._pinned)
        files = [replace(file, sha256=its.sha256, origin=its.origin, reading=its.reading) for file, its in pairs]
        return listed._replace(files=files)

    def again(self, last: DownloadManifest | None) -> Listed:
        """The known shards. A folder is listed only if one of its packs must be written anew."""
        root, settings, files = self._workspace.root, self._settings, self._pinned
        files = files if self._workspace.lock else files[: settings.limit]
        packs = [shard for shard in last.shards if shard.origin and shard.origin.pack] if last else []
        held = {shard.sha256 for shard in packs if sha256_of(root / shard.path) == shard.sha256}
        folders = dict.fromkeys(file.url for file in files if file.pack and file.sha256 not in held)
        listed = self.resolved(list(map(Entry, folders)))
        found = dict(zip(_keys(listed.files), listed.files))
        files = [
            replace(file, root=found[key].root, members=found[key].members) if file.pack and key in found else file
            for key, file in zip(_keys(files), files)
        ]
        earlier = [row for subset, row in read_table(root) if subset == settings.subset and row.source not in folders]
        return listed._replace(files=files, left_out=earlier + listed.left_out)


def list_subset(
    workspace: Workspace, settings: DownloadSettings, last: DownloadManifest | None, progress: Progress
) -> Listed:
    lock, read = workspace.lock, settings.read
    pinned = [
        SourceFile(shard.source, sha256=shard.sha256, origin=shard.origin, reading=shard.reading if lock else None)
        for shard in (lock.shards if lock else last.shards if last else [])
        if shard.subset == settings.subset
    ]
    if (word := read.separator) not in ("line", "blank-line") and _MISSPELT.fullmatch(word or ""):
        progress(f"Plain text is split at the word {word!r}. For line breaks, give --separator line or blank-line.")
    lister = _Lister(workspace, settings, pinned, progress)
    if settings.sources:
        entries = read_entries(settings.sources, settings.network, settings.base_url, read.separator, progress)
        return lister.under_lock(entries) if lock else lister.as_held(entries)
    require(lock or not settings.refresh, "--refresh needs the sources; give them again")
    if not pinned:
        whose = f" for the subset {settings.subset}" * (settings.subset != DEFAULT_SUBSET)
        raise UsageError(f"there is nothing to download{whose}", "give a list such as urls.txt, a URL or a folder")
    before = last.reads[settings.subset] if last and not lock else read
    is_same = (before.include, before.exclude) == (read.include, read.exclude)
    require(is_same, "--include and --exclude need the sources; give them again")
    return lister.again(last)
