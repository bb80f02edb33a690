"""Clean a corpus: measure each document once, store the measures, and judge from them.

The steps import pyarrow and their models, so they are imported only once there is a filter to run.
"""

from pathlib import Path
from typing import NamedTuple

from corpus_cli.core.chain import CURRENT, Chain
from corpus_cli.core.errors import UsageError
from corpus_cli.core.filter_settings import Filters, FilterSettings
from corpus_cli.core.manifest import DownloadManifest, FilterManifest
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.runners import HEX, Run, Runner, others


class Filtered(NamedTuple):
    manifest: FilterManifest
    shards_measured: int
    reasons: dict[str, int]  # How many documents each rule removed, less those that were restored. The largest first.


def filter(
    workspace: Workspace,
    settings: FilterSettings | Filters | None = None,
    executor: Executor = SERIAL,
    progress: Progress = silent,
    *,
    subset: str | None = None,
) -> Filtered:
    """Give a tombstone to each document that a step refuses, and edit the text of the others.

    Only steps that need the text make it read the shards again: a new limit, language, block list or condition does
    not. Unlike the command, it does not go on to dedup.

    Args:
        workspace: Its download must have finished.
        settings: The steps, in place of the last ones. `Filters` replaces those of every subset too. By default, the
            last ones again.
        executor: Runs the tasks: `Processes()`, `Ray(...)` or `Slurm(...)`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        subset: Make `settings` this subset's own. Without it, they serve every subset that has none.

    Returns:
        The `manifest`, `shards_measured` (how many had to be read), and `reasons` (each rule's removals).
    """
    from corpus_cli.stages.filter.running import run_filters
    from corpus_cli.stages.filter.tombstones import net_reasons

    with workspace.continuing() as chain:
        chain.held(DownloadManifest).check_subset(subset)
        filters = settings if isinstance(settings, Filters) else last_filters(workspace)
        for entry in filters.subsets:  # One of the last filter may have been taken out since. Any other is a slip.
            if not last_filters(workspace).own(entry.subset):
                chain.held(DownloadManifest).check_subset(entry.subset)
        if isinstance(settings, FilterSettings):
            filters = filters.for_subset(subset, settings)
        if not filters.each:
            raise UsageError("there is no filter yet", "name a step, as in `corpus filter --rules fineweb`")
        manifest, measured = run_filters(workspace, chain, filters, executor, progress)
        return Filtered(manifest, measured, net_reasons(chain, manifest))


def last_filters(workspace: Workspace) -> Filters:
    """The workspace's own, never a lock's: that may name code which the user has not."""
    return last.settings if (last := workspace.last(FilterManifest)) else Filters()


def clear_filter(workspace: Workspace) -> None:
    """Do without any filter: later stages take every document as it came. The measures stay until `prune`.

    Args:
        workspace: Its download must have finished.
    """
    with workspace.continuing() as chain:
        for path in (chain.path(FilterManifest), chain.path(FilterManifest, "unfinished"), workspace.filtered):
            path.unlink(missing_ok=True)


def _build(run: Run) -> Filtered | None:
    if run.recipe.filter:
        return filter(run.workspace, run.recipe.filter, run.computing, run.progress)
    if run.workspace.last(FilterManifest):
        run.progress("The recipe has no [filter], so the workspace's last filter is taken off.")
    clear_filter(run.workspace)
    return None


def _unused(chain: Chain) -> list[Path]:
    stems = set()
    if chain.held(DownloadManifest).discard_raw and chain.states[FilterManifest] != CURRENT:
        return []  # What the last download kept of its shards is in no manifest yet.
    if last := chain.last(FilterManifest):
        stems = {Path(shard.measures.path).stem for shard in last.shards}
        stems |= {Path(shard.kept.path).stem for shard in last.shards if shard.kept}
        stems |= {shard.sha256[:24] for shard in chain.held(DownloadManifest).shards}  # Their locks.
        stems |= {sha256[:24] for steps in last.steps.each for sha256 in steps.block_urls}
    return others(chain.root / "filter", f"{HEX * 24}.*", stems)


RUNNER = Runner(settings=lambda recipe: recipe.filter, build=_build, unused=_unused)
