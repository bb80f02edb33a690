"""--discard-raw: each shard is fetched, condensed and let go in one task, so few raw files are on disk at once."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, locked
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.folders.left_out import LeftOut
from corpus_cli.core.manifest import DownloadManifest, FilterManifest, RawShard, Vouched
from corpus_cli.core.net.fetch import Receipt, receipt_path
from corpus_cli.core.net.ranges import describe
from corpus_cli.core.net.refusals import Exhausted
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.urls import is_http
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.settings import DownloadSettings, Network, require
from corpus_cli.core.shards import Shard, shards_after
from corpus_cli.core.tasks import Executor, Tick, advance, advancing, silent
from corpus_cli.core.web import pages
from corpus_cli.core.web.extractor import release_of
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download.counting import Halves
from corpus_cli.stages.download.taking import Taken, Wanted, put_back, take

MARKER = "discard-raw"  # An interrupted download has no manifest, and must still go on as it began.
Fetch = Callable[[Shard], object]  # Puts the raw file in its place, if it is not there. It may extract it too.
Condense = Callable[[Fetch, Shard], object]  # Stores what stands in for a shard, and deletes its raw file.


class _Seen(Struct, frozen=True):
    """What was learnt of a remote file while it was here."""

    key: str
    shard: RawShard
    left_out: list[LeftOut]


class _Marker(Struct, frozen=True):
    networks: dict[str, Network] = {}  # Of each subset's last download, for the stages that fetch its shards again.


def _networks(root: Path) -> dict[str, Network]:
    return (read_receipt(root / "manifests" / MARKER, _Marker) or _Marker()).networks


def keep_pages(fetch: Fetch, shard: Shard) -> None:
    """With no filter, every page is kept. A shard that has no pages is itself what is kept."""
    if not pages.intact_pages(shard):
        fetch(shard)
    if shard.raw.extractor:
        pages.extract(shard)
        (shard.root / shard.raw.path).unlink(missing_ok=True)


def fetch_again(shard: Shard) -> None:
    """For a stage after the download. It is as patient as that download was."""
    settings = DownloadSettings(network=_networks(shard.root).get(shard.raw.subset, Network()))
    put_back(shard, SourceFile(shard.raw.source, origin=shard.raw.origin), settings, silent)


def _key(wanted: Wanted, reading: str | None) -> str:
    return fingerprint(wanted.file.source, wanted.settings.read, wanted.file.origin, reading)


def _is_read_alike(seen: _Seen, wanted: Wanted, destination: Path) -> bool:
    """A lock settles a file's reading, and without one the survey finds it. What counts is that it is the same."""
    settled, reading = wanted.file.reading, seen.shard.reading
    if seen.key == _key(wanted, None):
        return settled in (None, reading)
    if seen.key != _key(wanted, reading):
        return False
    if settled is not None:
        return settled == reading
    # A lock of version 1 has an archive read plainly, where the survey might read it as a folder.
    is_archive = receipt_path(destination).with_suffix(".survey.json").exists()
    return bool(reading) or not is_archive


def _recalled(path: Path, wanted: Wanted, destination: Path) -> Taken | None:
    file, settings = wanted.file, wanted.settings
    seen = read_receipt(path, _Seen)
    if not seen or not _is_read_alike(seen, wanted, destination) or file.sha256 not in (None, seen.shard.sha256):
        return None
    if settings.refresh and not (file.sha256 or file.git_oid) and is_http(file.url):
        file = describe(file, settings.network)
    receipt = read_receipt(receipt_path(destination), Receipt)
    is_unproven = settings.refresh and not (file.validator or file.sha256 or file.git_oid)
    if is_unproven or (file.validator and file.validator != (receipt and receipt.validator)):
        return None
    advance(seen.shard.raw_bytes)
    extractor = seen.shard.extractor and release_of(settings.read.extractor)
    return Taken(
        replace(seen.shard, name=wanted.name, subset=settings.subset, extractor=extractor), 0, seen.left_out, []
    )


def take_and_let_go(workspace: Workspace, condense: Condense, wanted: Wanted) -> Taken | str:
    """Where locks hold within a node, another builder may let the file go under us. By then it has done the work."""
    destination = workspace.raw / wanted.file.stored_name

    def was_let_go() -> bool:
        return receipt_path(destination).with_suffix(".seen.json").exists() and not destination.exists()

    try:
        if not isinstance(result := _take_and_let_go(workspace, condense, wanted), str) or not was_let_go():
            return result
    except (CorpusError, OSError) as error:
        if isinstance(error, Exhausted) or not was_let_go():
            raise
    return _take_and_let_go(workspace, condense, wanted)


def _take_and_let_go(workspace: Workspace, condense: Condense, wanted: Wanted) -> Taken | str:
    file, settings = wanted.file, wanted.settings
    fetched: list[int] = []
    destination = workspace.raw / file.stored_name
    path = receipt_path(destination).with_suffix(".seen.json")
    halves = Halves()

    def fetch(shard: Shard) -> None:
        if recalled or not (shard.root / shard.raw.path).exists():  # Otherwise `take` has just hashed it.
            put_back(shard, file, settings, fetched.append)
        if shard.raw.extractor:  # Here, as `condense` tells nothing of its progress.
            with halves.counting():
                pages.extract(shard)

    with locked(path.with_suffix(".lock")), halves.counting():  # Two subsets may name one file.
        taken = recalled = None if file.is_local else _recalled(path, wanted, destination)
        if not taken:
            if isinstance(result := take(workspace, wanted), str):
                return result
            taken = result
        shard = Shard(workspace.root, taken.shard, settings.read, discards_raw=taken.shard.can_be_discarded)
        if shard.discards_raw:
            if not recalled:
                write_receipt(path, _Seen(_key(wanted, file.reading), taken.shard, taken.left_out))
            with advancing(silent):
                condense(fetch, shard)
    halves.fill(taken.shard.raw_bytes)
    return taken._replace(fetched=taken.fetched + sum(fetched))


def _refuse_cache(*subsets: DownloadSettings) -> None:
    problem = "--cache-dir keeps every raw shard, and --discard-raw lets them go"
    require(not any(one.cache_dir for one in subsets), f"{problem}; leave out the first, or give --keep-raw")


class Discarding(NamedTuple):
    filters: Filters

    def take_all(self, workspace: Workspace, wanted: list[Wanted], executor: Executor, tick: Tick) -> list[Taken | str]:
        _refuse_cache(*(item.settings for item in wanted))
        networks = {item.settings.subset: item.settings.network for item in wanted}
        write_receipt(workspace.manifests / MARKER, _Marker(_networks(workspace.root) | networks))
        condense: Condense = keep_pages
        if self.filters.each:
            from corpus_cli.stages.filter.running import early_filter

            subsets = list(dict.fromkeys(item.settings.subset for item in wanted))
            condense, executor = early_filter(workspace, self.filters, subsets, executor)
        return executor.map(partial(take_and_let_go, workspace, condense), wanted, tick)


def is_discarding(workspace: Workspace, asked: bool | None) -> bool:
    if asked is not None:
        return asked
    is_new = not (workspace.manifests / "download.json").exists()
    return (workspace.manifests / MARKER).exists() or bool(is_new and workspace.lock and workspace.lock.discard_raw)


def discarding_of(workspace: Workspace, settings: DownloadSettings, filters: Filters) -> Discarding | None:
    """None if raw shards stay. The choice is remembered."""
    if not is_discarding(workspace, settings.discard_raw):
        (workspace.manifests / MARKER).unlink(missing_ok=True)
        return None
    _refuse_cache(settings)
    write_receipt(workspace.manifests / MARKER, _Marker(_networks(workspace.root)))
    return Discarding(filters)


def vouched(chain: Chain) -> list[Vouched]:
    """The raw shards, less those that were let go for something that stands in for them, and the stored pages."""
    filtered = chain.last(FilterManifest)
    condensed = {(shard.name, shard.source) for shard in filtered.shards if shard.kept} if filtered else set()
    files: list[Vouched] = []
    for shard in shards_after(chain, [chain.held(DownloadManifest)], overridden=False):
        raw = shard.raw
        stored = read_receipt(pages.receipt_path(shard), pages.Pages) if raw.extractor else None
        has_stand_in = stored or (raw.name, raw.source) in condensed
        is_let_go = shard.discards_raw and has_stand_in and not (chain.root / raw.path).exists()
        files += [raw] * (not is_let_go) + ([stored.file] if stored else [])
    return files
