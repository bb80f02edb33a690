"""Run every stage that is not current."""

from corpus_cli.core.chain import STAGES
from corpus_cli.core.lock import Lock
from corpus_cli.core.settings import DedupSettings, DownloadSettings
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.runners import Recipe, Run, runner
from corpus_cli.stages.tokenize import Tokenized

__all__ = ["Recipe", "build", "recipe_of"]


def recipe_of(lock: Lock) -> Recipe:
    """The recipe that rebuilds a lock's data set, in a workspace that has this lock.

    Args:
        lock: The `lock` of a `Workspace`.
    """
    fetch = DownloadSettings(read=lock.download, dedup=lock.dedup is not None)
    return Recipe(fetch, lock.dedup or DedupSettings(), lock.tokenize)


def build(
    workspace: Workspace,
    recipe: Recipe,
    executor: Executor = SERIAL,
    progress: Progress = silent,
    download_executor: Executor | None = None,
) -> Tokenized:
    """Run the stages of a recipe in order. Each reuses the work that is there.

    Args:
        workspace: Where to build. If it has a lock, a result that differs from the lock is refused.
        recipe: A `Recipe`, or what `read_recipe` gives.
        executor: Runs the tasks: `Processes()` or `Ray(...)`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        download_executor: Runs the transfers, such as `Threads()`. By default, `executor` does.

    Returns:
        The result of `tokenize`.
    """
    if lock := workspace.lock:  # Before the hours of work that would end in the same refusal.
        for kind in STAGES:
            lock.check_settings(kind.stage, runner(kind).settings(recipe))
    run = Run(workspace, recipe, executor, download_executor or executor, progress)
    with workspace.writing():
        return [runner(kind).build(run) for kind in STAGES][-1]
