"""One run of the download: list, take every shard, and publish."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, some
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
from corpus_cli.core.net.remote import SourceFile, unique_names
from corpus_cli.core.settings import DEFAULT_SUBSET, DownloadSettings, ReadSettings, require
from corpus_cli.core.tasks import Executor, Progress
from corpus_cli.core.unfinished import mark_unfinished, unfinished_downloads
from corpus_cli.core.web.extractor import require_release
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download.counting import Tally
from corpus_cli.stages.download.discarding import Discarding
from corpus_cli.stages.download.listing import Listed, list_subset
from corpus_cli.stages.download.resuming import begun_as, changes
from corpus_cli.stages.download.taking import Taken, Wanted, take

MAX_FAILURES_SHOWN = 50
MAX_NOTES_SHOWN = 5  # On what archives hold, and on separators that were not found.
_AFTER_FAILURES = "No manifest was written. Mend what is named, if anything, and run this again: it fetches only these."


class Downloaded(NamedTuple):
    manifest: DownloadManifest
    bytes_fetched: int


def raise_failures(results: Sequence[object], verb: str, advice: str) -> None:
    if failures := [result for result in results if isinstance(result, str)]:
        shown = "".join(f"\n  {failure}" for failure in failures[:MAX_FAILURES_SHOWN])
        more = f"\n  and {len(failures) - MAX_FAILURES_SHOWN:,} more" * (len(failures) > MAX_FAILURES_SHOWN)
        raise CorpusError(f"{len(failures):,} of {len(results):,} shards {verb}:{shown}{more}\n{advice}")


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


@contextmanager
def _no_empty_raw_folder(workspace: Workspace) -> Iterator[None]:
    """A pulled workspace is known by its lack of raw/. It stays one if a download fails before any text has arrived."""
    had_tokens_alone = workspace.chain().has_tokens_alone
    try:
        yield
    except BaseException:
        receipts = workspace.raw / ".receipts"
        if had_tokens_alone and set(workspace.raw.glob("*")) <= {receipts}:
            for lock in receipts.glob("*.lock"):
                lock.unlink(missing_ok=True)
            for folder in (receipts, workspace.raw):
                with suppress(OSError):  # It is not there, or holds the receipts of shards that were let go.
                    folder.rmdir()
        raise


def run_download(
    workspace: Workspace,
    order: list[str],
    subsets: list[DownloadSettings],
    dedup: bool,
    executor: Executor,
    progress: Progress,
    discarding: Discarding | None,
    by_recipe: bool = False,
) -> Downloaded:
    """Make the workspace hold the subsets in `order`. Those that have no settings here stay as they are."""
    require(len(set(map(str.lower, order))) == len(order), f"two of {some(order, 20)} differ only in case; rename one")
    last = workspace.last(DownloadManifest)
    for release in {shard.extractor for shard in workspace.lock.shards if shard.extractor} if workspace.lock else ():
        require_release(release, "the lock's", "work without the lock and run `corpus pin` again")
    lists = {settings.subset: list_subset(workspace, settings, last, progress) for settings in subsets}
    waiting = unfinished_downloads(workspace.root)
    begun = {name: begun_as(listed.settings, by_recipe) for name, listed in lists.items() if changes(listed, last)}
    mark_unfinished(workspace.root, waiting | begun)

    plan = _plan(order, lists, last)
    wanted = [item for item in plan if isinstance(item, Wanted)]
    tick = Tally(progress, wanted)
    with _no_empty_raw_folder(workspace):
        if discarding and wanted:
            results = discarding.take_all(workspace, wanted, executor, tick)
        else:
            results = executor.map(partial(take, workspace), wanted, tick)
        tick.settle(results)
        unlisted = [failure for listed in lists.values() for failure in listed.failures]
        raise_failures([*unlisted, *results], "failed", _AFTER_FAILURES)

    taken = {result.shard.name: result for result in results if isinstance(result, Taken)}
    if empty := [shard.source for shard, *_ in taken.values() if not shard.raw_bytes and not shard.origin]:
        progress(f"These shards are empty: {some(empty)}.")
    let_go = (
        {shard.source: shard.sha256 for shard in last.shards if shard.can_be_discarded}
        if last and last.discard_raw
        else {}
    )
    if other := [
        shard.source for shard, *_ in taken.values() if let_go.get(shard.source, shard.sha256) != shard.sha256
    ]:
        progress(f"These have changed since they were let go, and are taken as they are now: {some(other)}.")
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
    mark_unfinished(workspace.root, {name: its for name, its in waiting.items() if name not in lists})
    return Downloaded(manifest, sum(one.fetched for one in taken.values()))
