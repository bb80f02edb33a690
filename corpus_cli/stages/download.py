"""Fetch and verify every shard, and publish the manifest only if all of them arrived."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, UsageError, some
from corpus_cli.core.files import link, locked, sha256_of, write_bytes
from corpus_cli.core.lock import Lock
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, RawShard
from corpus_cli.core.net.fetch import fetch, held
from corpus_cli.core.net.lists import read_entries
from corpus_cli.core.net.ranges import describe
from corpus_cli.core.net.remote import SourceFile, unique_names
from corpus_cli.core.net.sources import resolve
from corpus_cli.core.net.urls import is_http, is_redacted
from corpus_cli.core.settings import DownloadSettings, require
from corpus_cli.core.tasks import SERIAL, Executor, Progress, advance, silent, ticker
from corpus_cli.core.text.detect import refuse_stand_in
from corpus_cli.core.workspace import Workspace

MOST_FAILURES_SHOWN = 50


class Downloaded(NamedTuple):
    manifest: DownloadManifest
    bytes_fetched: int


class _Task(NamedTuple):
    name: str
    file: SourceFile
    earlier: RawShard | None  # A shard of the last manifest that has the hash wanted.


def _under_lock(files: list[SourceFile], lock: Lock) -> list[SourceFile]:
    given, pinned = [file.source for file in files], [shard.source for shard in lock.shards]
    if given != pinned:
        other = sorted(set(given) ^ set(pinned))
        difference = f"only one of them has {some(other)}" if other else "they are in another order"
        raise CorpusError(f"the sources differ from the lock: {difference}. Leave them out to take the lock's own")
    return [replace(file, sha256=shard.sha256) for file, shard in zip(files, lock.shards)]


def _files(workspace: Workspace, settings: DownloadSettings, progress: Progress) -> tuple[list[SourceFile], list[str]]:
    """The files to take, and why any source could not be listed."""
    lock = workspace.lock
    if not settings.sources:
        if lock:
            return [SourceFile(shard.source, sha256=shard.sha256) for shard in lock.shards], []
        require(not settings.refresh, "--refresh needs the sources; give them again")
        if last := workspace.last(DownloadManifest):
            if workspace.unfinished_download.exists():
                progress("Going back to the sources of the last finished download; a later one did not finish.")
            return [SourceFile(shard.source, sha256=shard.sha256) for shard in last.shards][: settings.limit], []
        raise UsageError("there is nothing to download; give a list such as urls.txt, a URL, a file or a folder")
    entries = read_entries(settings.sources, settings.network)
    pins = Path(settings.cache_dir).expanduser() / ".listings" if settings.cache_dir else workspace.listings
    failures: list[str] = []
    files, _ = resolve(
        entries,
        pins,
        settings.network,
        allow_partial=settings.allow_partial,
        refresh=settings.refresh,
        commits=[shard.source for shard in lock.shards] if lock else [],
        limit=settings.limit,
        failed=None if lock else failures.append,
        progress=progress,
    )
    if inside := [file.url for file in files if file.is_local and file.url.startswith(f"{workspace.raw}/")]:
        raise UsageError(f"{inside[0]} lies in the workspace's own raw folder; choose another --dir")
    return _under_lock(files, lock) if lock else files, failures


def _size(settings: DownloadSettings, file: SourceFile) -> SourceFile | str:
    try:
        return replace(file, size=Path(file.url).stat().st_size) if file.is_local else describe(file, settings.network)
    except CorpusError as error:
        return str(error)


def _raise_failures(results: list, verb: str, advice: str) -> None:
    if failures := [result for result in results if isinstance(result, str)]:
        shown = "".join(f"\n  {failure}" for failure in failures[:MOST_FAILURES_SHOWN])
        more = f"\n  and {len(failures) - MOST_FAILURES_SHOWN:,} more" * (len(failures) > MOST_FAILURES_SHOWN)
        raise CorpusError(f"{len(failures):,} of {len(results):,} shards {verb}:{shown}{more}\n{advice}")


def list_sources(
    workspace: Workspace, settings: DownloadSettings, executor: Executor = SERIAL, progress: Progress = silent
) -> list[SourceFile]:
    """The files that `download` would take, with their sizes where servers tell them."""
    files, unlisted = _files(workspace, settings, progress)
    results = executor.map(partial(_size, settings), files)
    _raise_failures([*unlisted, *results], "cannot be reached", "Mend or remove them.")
    return [file for file in results if isinstance(file, SourceFile)]


def _take_local(file: SourceFile, destination: Path) -> str:
    path = Path(file.url)
    sha256 = sha256_of(path)
    if sha256 is None:
        raise CorpusError("there is no such file; put it back, or give the sources again")
    if file.sha256 not in (None, sha256):
        raise CorpusError(f"its sha256 is {sha256}, not {file.sha256}; to take it as it is now, list it without a hash")
    with path.open("rb") as stream:
        refuse_stand_in(stream.read(1024), file.name)
    link(path, destination)
    return sha256


def _take(workspace: Workspace, settings: DownloadSettings, task: _Task) -> tuple[RawShard, int] | str:
    """The shard and the bytes that crossed the network for it, or why it failed."""
    name, file, earlier = task
    destination, fetched = workspace.raw / file.stored_name, 0

    def received(count: int) -> None:
        nonlocal fetched
        fetched += count
        advance(count)

    try:
        if earlier and sha256_of(workspace.root / earlier.path) == earlier.sha256:
            sha256 = earlier.sha256
            if earlier.source == file.source:
                destination = workspace.root / earlier.path
            link(workspace.root / earlier.path, destination)
        elif file.is_local:
            sha256 = _take_local(file, destination)
        elif is_redacted(file.url):
            raise CorpusError("its URL held secrets, which are never stored; give the list of sources again")
        else:
            if settings.refresh and is_http(file.url):
                file = describe(file, settings.network)
            store = Path(settings.cache_dir).expanduser() / file.stored_name if settings.cache_dir else destination
            with locked(store.parent / ".receipts" / f"{store.name}.lock"):
                unproven = settings.refresh and not (file.validator or file.sha256 or file.git_oid)
                receipt = None if unproven else held(file, destination) or held(file, store)
                if not receipt:
                    receipt = fetch(file, store, settings.network, resume_only=settings.resume_only, received=received)
                    link(store, destination)
                elif store != destination and not held(file, destination):
                    link(store, destination)
                sha256 = receipt.sha256
    except CorpusError as error:
        return f"{file.source}: {str(error).removeprefix(file.source + ': ')}"
    size = destination.stat().st_size
    advance(0 if fetched else size)
    return RawShard(name, file.source, workspace.relative(destination), sha256, size), fetched


def _are_shards_of(manifest: DownloadManifest, files: list[SourceFile]) -> bool:
    return len(files) == len(manifest.shards) and all(
        file.source == shard.source and file.sha256 in (None, shard.sha256)
        for file, shard in zip(files, manifest.shards)
    )


def download(
    workspace: Workspace, settings: DownloadSettings, executor: Executor = SERIAL, progress: Progress = silent
) -> Downloaded:
    with workspace.writing():
        files, unlisted = _files(workspace, settings, progress)
        last = workspace.last(DownloadManifest)
        earlier = {(shard.sha256, key): shard for shard in (last.shards if last else []) for key in ("", shard.source)}
        tasks = [
            _Task(name, file, earlier.get((str(file.sha256), file.source)) or earlier.get((str(file.sha256), "")))
            for name, file in zip(unique_names(files), files)
        ]
        if last and (unlisted or not _are_shards_of(last, files)):
            write_bytes(workspace.unfinished_download, b"")  # The old manifest must not pass for this download.
        sizes = [file.size for file in files if file.size is not None]
        tick = ticker(progress, "download", sum(sizes) if len(sizes) == len(files) else None)
        results = executor.map(partial(_take, workspace, settings), tasks, tick)
        advice = "No manifest was written. Mend what is named, if anything, and run this again: it fetches only these."
        _raise_failures([*unlisted, *results], "failed", advice)

        taken = [result for result in results if not isinstance(result, str)]
        shards = [shard for shard, _ in taken]
        if empty := [shard.source for shard in shards if not shard.raw_bytes]:
            progress(f"These shards are empty: {some(empty)}.")
        manifest = workspace.seal(DownloadManifest(settings=settings.read, dedup=settings.dedup, shards=shards))
        if (
            not settings.dedup
            and workspace.manifest_path(DedupManifest).exists()
            and not (workspace.lock and workspace.lock.dedup)
        ):
            workspace.manifest_path(DedupManifest).replace(workspace.dedup_set_aside)
        workspace.publish(manifest)
        workspace.unfinished_download.unlink(missing_ok=True)
        return Downloaded(manifest, sum(fetched for _, fetched in taken))
