"""Fetch and verify every shard, and publish the manifest only if all of them arrived."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.manifest import DownloadManifest
from corpus_cli.core.net.ranges import describe
from corpus_cli.core.net.refusals import Exhausted
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.settings import DEFAULT_SUBSET, DownloadSettings, require
from corpus_cli.core.shards import shards_after
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.unfinished import mark_unfinished, unfinished_downloads
from corpus_cli.core.web import pages
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download.discarding import discarding_of, vouched
from corpus_cli.stages.download.listing import list_subset
from corpus_cli.stages.download.resuming import each_subset, known_subsets
from corpus_cli.stages.download.running import Downloaded, raise_failures, run_download
from corpus_cli.stages.filter import last_filters
from corpus_cli.stages.runners import HEX, Run, Runner, others

_RECEIPTS = (".json", ".survey.json", ".lock", ".seen.json", ".seen.lock")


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
    lists = [list_subset(workspace, one, last, progress) for one in each_subset(workspace, settings, progress)]
    results = executor.map(partial(_size, settings), [file for listed in lists for file in listed.files])
    unlisted = [failure for listed in lists for failure in listed.failures]
    raise_failures([*unlisted, *results], "cannot be reached", "Mend or remove them.")
    return [file for file in results if isinstance(file, SourceFile)]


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
        subsets, known = each_subset(workspace, settings, progress), known_subsets(workspace)
        discarding = discarding_of(workspace, settings, filters or last_filters(workspace))
        were_let_go = (last := workspace.last(DownloadManifest)) and last.discard_raw
        # A lock accepts no manifest with fewer subsets, and one that keeps raw shards must have those of all.
        if workspace.lock or (were_let_go and not discarding):
            named = {one.subset for one in subsets}
            refresh = settings.refresh and bool(workspace.lock)
            rest = (
                replace(settings, sources=(), subset=name, read=read, limit=None, refresh=refresh)
                for name, read in known.items()
            )
            subsets += [one for one in rest if one.subset not in named]
        if workspace.chain().has_tokens_alone and (absent := known.keys() - {one.subset for one in subsets}):
            problem = f"{workspace.root} holds tokens alone, and not the text of {some(sorted(absent))}"
            raise CorpusError(problem, "download into another --dir, or first run `corpus download` with no source")
        order = list(dict.fromkeys([*known, *(one.subset for one in subsets)]))
        done = run_download(workspace, order, subsets, settings.dedup, executor, progress, discarding)
        if settings.subset == DEFAULT_SUBSET and not any(one.sources for one in subsets):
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
        discarding = discarding_of(workspace, DownloadSettings(), Filters())
        done = run_download(workspace, order, [], last.dedup, SERIAL, silent, discarding)
        mark_unfinished(workspace.root, waiting)
        return done


def _build(run: Run) -> Downloaded:
    """A recipe names every subset, so those that it leaves out go."""
    default, named = run.recipe.download, list(run.recipe.subsets)
    discarding = discarding_of(run.workspace, default, filters := run.recipe.filter or Filters())
    executor = run.computing if discarding else run.transfers
    if not default.sources and not named:
        return download(run.workspace, default, executor, run.progress, filters=filters)
    subsets = [default] * bool(default.sources) + named
    order = [settings.subset for settings in subsets]
    require(len(set(order)) == len(order), "the recipe names a subset twice; keep one")
    last = run.workspace.last(DownloadManifest)
    done = run_download(
        run.workspace, order, subsets, default.dedup, executor, run.progress, discarding, by_recipe=True
    )
    if gone := [name for name in (last.reads if last else ()) if name not in order]:
        run.progress(
            f"Took out the subset{'s' * (len(gone) > 1)} {some(gone, 20)}, which the recipe does not name. "
            "The files stay until `corpus prune`."
        )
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
