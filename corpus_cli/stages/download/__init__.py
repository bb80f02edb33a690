"""Fetch and verify every shard, and publish the manifest only if all of them arrived."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.folders.left_out import (
    LeftOut,
    damage,
    damaged_subsets,
    note,
    read_table,
    rows_sha256,
    write_table,
)
from corpus_cli.core.manifest import DownloadManifest, RawShard, Subset
from corpus_cli.core.net.ranges import describe
from corpus_cli.core.net.refusals import Exhausted
from corpus_cli.core.net.remote import SourceFile, unique_names
from corpus_cli.core.net.urls import public, scheme_of
from corpus_cli.core.settings import DEFAULT_SUBSET, DownloadSettings, ReadSettings, require
from corpus_cli.core.shards import shards_after
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent, ticker
from corpus_cli.core.unfinished import mark_unfinished, unfinished_downloads
from corpus_cli.core.web import pages
from corpus_cli.core.web.extractor import require_release
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download.discarding import Discarding, discarding_of, vouched
from corpus_cli.stages.download.listing import Listed, list_subset
from corpus_cli.stages.download.taking import Taken, Wanted, take
from corpus_cli.stages.filter import last_filters
from corpus_cli.stages.runners import HEX, Run, Runner, others

MAX_FAILURES_SHOWN = 50
MAX_NOTES_SHOWN = 5  # On what archives hold, and on separators that were not found.
_RECEIPTS = (".json", ".survey.json", ".lock", ".seen.json", ".seen.lock")


class Downloaded(NamedTuple):
    manifest: DownloadManifest
    bytes_fetched: int


def known_subsets(workspace: Workspace) -> dict[str, ReadSettings]:
    """How each subset of the lock, or else of the last download, is read."""
    if lock := workspace.lock:
        return lock.reads
    return last.reads if (last := workspace.last(DownloadManifest)) else {}


def _each_subset(workspace: Workspace, settings: DownloadSettings, progress: Progress) -> list[DownloadSettings]:
    """A download that names neither sources nor a subset takes every known subset again."""
    known, unfinished = known_subsets(workspace), unfinished_downloads(workspace.root)
    if settings.sources:
        return [settings]
    can_go_back = known if settings.subset == DEFAULT_SUBSET else settings.subset in known
    mends_flags = not workspace.lock and settings.read != known.get(settings.subset, ReadSettings())
    if (mends_flags or not can_go_back) and unfinished.get(settings.subset):
        return [replace(settings, sources=unfinished[settings.subset])]
    if known and unfinished and not workspace.lock:
        progress("Going back to the sources of the last finished download; a later one did not finish.")
    if settings.subset != DEFAULT_SUBSET or not known:
        return [settings]
    is_meant = DEFAULT_SUBSET in known or settings.read == ReadSettings()
    require(is_meant, f"say with --subset which of {some(known)} is to be read with these flags")
    reads = known | {DEFAULT_SUBSET: settings.read}
    return [replace(settings, subset=name, read=reads[name]) for name in known]


def _raise_failures(results: Sequence[object], verb: str, advice: str) -> None:
    if failures := [result for result in results if isinstance(result, str)]:
        shown = "".join(f"\n  {failure}" for failure in failures[:MAX_FAILURES_SHOWN])
        more = f"\n  and {len(failures) - MAX_FAILURES_SHOWN:,} more" * (len(failures) > MAX_FAILURES_SHOWN)
        raise CorpusError(f"{len(failures):,} of {len(results):,} shards {verb}:{shown}{more}\n{advice}")


def _size(settings: DownloadSettings, file: SourceFile) -> SourceFile | str:
    if file.pack:
        return file
    try:
        return replace(file, size=Path(file.url).stat().st_size) if file.is_local else describe(file, settings.network)
    except Exhausted as error:
        raise error.about(file.source) from None
    except CorpusError as error:
        return str(error)


def list_sources(
    workspace: Workspace, settings: DownloadSettings, executor: Executor = SERIAL, progress: Progress = silent
) -> list[SourceFile]:
    """The files that `download` would take, with their sizes where servers tell them.

    Args:
        workspace: Its last download or its lock gives the sources, if `settings` has none.
        settings: As for `download`.
        executor: Asks the servers, such as `Threads()`. By default they are asked one at a time.
        progress: Is called with sentences for the user.
    """
    last = workspace.last(DownloadManifest)
    lists = [list_subset(workspace, one, last, progress) for one in _each_subset(workspace, settings, progress)]
    results = executor.map(partial(_size, settings), [file for listed in lists for file in listed.files])
    unlisted = [failure for listed in lists for failure in listed.failures]
    _raise_failures([*unlisted, *results], "cannot be reached", "Mend or remove them.")
    return [file for file in results if isinstance(file, SourceFile)]


def _changes(listed: Listed, last: DownloadManifest | None) -> bool:
    shards = [shard for shard in last.shards if shard.subset == listed.settings.subset] if last else []
    pairs = zip(listed.files, shards)
    is_same = all(file.source == shard.source and file.sha256 in (None, shard.sha256) for file, shard in pairs)
    return bool(listed.failures) or len(listed.files) != len(shards) or not is_same


def _storable(sources: tuple[str, ...]) -> tuple[str, ...]:
    """The sources as they read from any folder, or none if one holds a secret or is standard input."""
    typed = list(map(os.fspath, sources))
    if any(source == "-" or public(source) != source for source in typed):
        return ()
    return tuple(source if scheme_of(source) else os.path.abspath(os.path.expanduser(source)) for source in typed)


def _plan(order: list[str], lists: dict[str, Listed], last: DownloadManifest | None) -> list[Wanted | RawShard]:
    """Every shard of the new manifest, under its name there: one to take, or one of a subset that stays as it is."""
    held = last.shards if last else []
    earlier = {(shard.sha256, key): shard for shard in held for key in ("", shard.source)}
    plan: list[Wanted | RawShard] = []
    for subset in order:
        if subset not in lists:
            plan += [shard for shard in held if shard.subset == subset]
            continue
        for index, file in enumerate(lists[subset].files):
            same = earlier.get((str(file.sha256), file.source)) or earlier.get((str(file.sha256), ""))
            plan.append(Wanted("", file, lists[subset].settings, same, index == 0))
    files = [item.file if isinstance(item, Wanted) else SourceFile(item.source, origin=item.origin) for item in plan]
    names = unique_names(files)
    return [
        item._replace(name=name) if isinstance(item, Wanted) else replace(item, name=name)
        for item, name in zip(plan, names)
    ]


def _left_out(
    workspace: Workspace, order: list[str], lists: dict[str, Listed], taken: list[Taken], progress: Progress
) -> dict[str, list[LeftOut]]:
    """For each subset, the files that its listing left out, and those that packs and archives did."""
    opened = {one.shard.source for one in taken if not (one.shard.origin and one.shard.origin.pack)}
    rows: dict[str, set[LeftOut]] = {subset: set() for subset in order}
    for subset, row in read_table(workspace.root):
        if subset in rows and subset not in lists:
            rows[subset].add(row)
    for subset, listed in lists.items():
        rows[subset].update(row for row in listed.left_out if row.source not in opened)
    for one in taken:
        rows[one.shard.subset].update(one.left_out)
    if late := [row for one in taken for row in one.left_out]:
        progress(note(some(dict.fromkeys(row.source for row in late), 2), late))
    return {subset: sorted(its) for subset, its in rows.items()}


def _counted(taken: dict[str, Taken], wanted: Wanted, totals: dict[str, tuple[int | None, str]]) -> RawShard:
    shard = taken[wanted.name].shard
    count, sha256 = totals[shard.subset] if wanted.is_first else (None, "")
    return replace(shard, files_left_out=count, left_out_sha256=sha256)


def _download(
    workspace: Workspace,
    order: list[str],
    subsets: list[DownloadSettings],
    dedup: bool,
    executor: Executor,
    progress: Progress,
    discarding: Discarding | None,
) -> Downloaded:
    """Make the workspace hold the subsets in `order`. Those that have no settings here stay as they are."""
    require(len(set(map(str.lower, order))) == len(order), f"two of {some(order, 20)} differ only in case; rename one")
    last = workspace.last(DownloadManifest)
    for release in {shard.extractor for shard in workspace.lock.shards if shard.extractor} if workspace.lock else ():
        require_release(release, "the lock's", "work without the lock and run `corpus pin` again")
    lists = {settings.subset: list_subset(workspace, settings, last, progress) for settings in subsets}
    waiting = unfinished_downloads(workspace.root)
    begun = {name: _storable(listed.settings.sources) for name, listed in lists.items() if _changes(listed, last)}
    mark_unfinished(workspace.root, waiting | begun)

    plan = _plan(order, lists, last)
    wanted = [item for item in plan if isinstance(item, Wanted)]
    sizes = [item.file.size for item in wanted if item.file.size is not None]
    tick = ticker(progress, "download", sum(sizes) if len(sizes) == len(wanted) else None)
    if discarding and wanted:
        results = discarding.take_all(workspace, wanted, executor, tick)
    else:
        results = executor.map(partial(take, workspace), wanted, tick)
    advice = "No manifest was written. Mend what is named, if anything, and run this again: it fetches only these."
    unlisted = [failure for listed in lists.values() for failure in listed.failures]
    _raise_failures([*unlisted, *results], "failed", advice)

    taken = {result.shard.name: result for result in results if isinstance(result, Taken)}
    if empty := [shard.source for shard, *_ in taken.values() if not shard.raw_bytes and not shard.origin]:
        progress(f"These shards are empty: {some(empty)}.")
    for told in [told for one in taken.values() for told in one.notes][:MAX_NOTES_SHOWN]:
        progress(told)
    left_out = _left_out(workspace, order, lists, list(taken.values()), progress)
    totals = {
        name: (sum(row.files for row in rows) or None, rows_sha256(name, rows)) for name, rows in left_out.items()
    }
    # Without sources, a subset's rows come from the table. A damaged one must not get a fresh hash.
    held = [shard for shard in last.shards if shard.left_out_sha256] if last else []
    carried = [shard for shard in held if shard.subset in lists and not lists[shard.subset].settings.sources]
    if damaged := damaged_subsets(workspace.root, carried):
        progress(f"{damage(workspace.root, damaged)}.")
        totals |= {one.subset: (one.files_left_out, one.left_out_sha256) for one in held if one.subset in damaged}
    reads = (last.reads if last else {}) | {settings.subset: settings.read for settings in subsets}
    manifest = DownloadManifest(
        settings=reads[DEFAULT_SUBSET] if DEFAULT_SUBSET in order else ReadSettings(),
        dedup=dedup,
        discard_raw=bool(discarding),
        subsets=[Subset(name, reads[name]) for name in order if name != DEFAULT_SUBSET],
        shards=[_counted(taken, item, totals) if isinstance(item, Wanted) else item for item in plan],
    )
    workspace.seal(manifest)
    write_table(workspace.root, ((subset, row) for subset in order for row in left_out[subset]))
    if not dedup:
        workspace.set_dedup_aside()
    manifest = workspace.publish(manifest)
    mark_unfinished(workspace.root, {name: sources for name, sources in waiting.items() if name not in lists})
    return Downloaded(manifest, sum(one.fetched for one in taken.values()))


def download(
    workspace: Workspace,
    settings: DownloadSettings = DownloadSettings(),
    executor: Executor = SERIAL,
    progress: Progress = silent,
    *,
    filters: Filters | None = None,
) -> Downloaded:
    """Fetch and verify the shards of one subset, in place of those that it had. Other subsets stay as they are.

    Unlike the command, it does not go on to the filter or to dedup.

    Args:
        workspace: Where the shards go. It is made if it is not there.
        settings: The sources, how they are read, and the subset. With no sources and no subset, it takes every
            subset of the lock, or else of the last download, again.
        executor: Runs the transfers: `Threads()` or `Ray(...)`. By default they run in the caller, one at a time.
            With `discard_raw` it also extracts and filters, so give it `Processes()`.
        progress: Is called with each `Step`, and with sentences for the user.
        filters: With `discard_raw`, what decides which texts stay: those that `filter` is to be given. By default,
            the last ones.

    Returns:
        The `manifest`, and `bytes_fetched` over the network.
    """
    with workspace.writing():
        subsets, known = _each_subset(workspace, settings, progress), known_subsets(workspace)
        if workspace.lock:  # It names every subset, and no manifest with fewer would be accepted.
            named = {one.subset for one in subsets}
            rest = (replace(settings, sources=(), subset=name, read=read) for name, read in known.items())
            subsets += [one for one in rest if one.subset not in named]
        order = list(dict.fromkeys([*known, *(one.subset for one in subsets)]))
        discarding = discarding_of(workspace, settings.discard_raw, filters or last_filters(workspace))
        done = _download(workspace, order, subsets, settings.dedup, executor, progress, discarding)
        if not settings.sources and settings.subset == DEFAULT_SUBSET:
            mark_unfinished(workspace.root, {})
        return done


def clear_subset(workspace: Workspace, subset: str) -> Downloaded:
    """Take a subset out of the workspace. Its files stay until `prune`.

    Args:
        workspace: It must keep at least one subset.
        subset: The name of one that it has, or whose download did not finish.
    """
    with workspace.writing():
        last, waiting = workspace.chain().held(DownloadManifest), unfinished_downloads(workspace.root)
        if waiting.pop(subset, None) is None:
            last.check_subset(subset)
        order = [name for name in last.reads if name != subset]
        require(order, f"{subset} is the only subset; to start over, delete {workspace.root}")
        done = _download(workspace, order, [], last.dedup, SERIAL, silent, discarding_of(workspace, None, Filters()))
        mark_unfinished(workspace.root, waiting)
        return done


def _build(run: Run) -> Downloaded:
    """A recipe names every subset, so those that it leaves out go."""
    default, named = run.recipe.download, list(run.recipe.subsets)
    discarding = discarding_of(run.workspace, default.discard_raw, filters := run.recipe.filter or Filters())
    executor = run.computing if discarding else run.transfers
    if not default.sources and not named:
        return download(run.workspace, default, executor, run.progress, filters=filters)
    subsets = [default] * bool(default.sources) + named
    order = [settings.subset for settings in subsets]
    require(len(set(order)) == len(order), "the recipe names a subset twice; keep one")
    done = _download(run.workspace, order, subsets, default.dedup, executor, run.progress, discarding)
    mark_unfinished(run.workspace.root, {})
    return done


def _unused(chain: Chain) -> set[Path]:
    named: set[Path] = set()
    download = chain.held(DownloadManifest)
    for shard in download.shards:
        path = chain.root / shard.path
        named |= {path, path.resolve(), Path(shard.source)}
        named |= {path.parent / ".receipts" / f"{path.name}{suffix}" for suffix in _RECEIPTS}
    shards = [shard for shard in shards_after(chain, [download], overridden=False) if shard.raw.extractor]
    stores = others(chain.root / "pages", f"{HEX * 24}.*", {pages.receipt_path(shard).stem for shard in shards})
    return {*(chain.root / "raw").rglob(f"{HEX * 12}-*"), *stores} - named


RUNNER = Runner(settings=lambda recipe: recipe.default_read, build=_build, unused=_unused, vouched=vouched)
