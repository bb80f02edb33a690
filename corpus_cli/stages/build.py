"""Run every stage that is not current."""

import os
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from corpus_cli.core.chain import STAGES
from corpus_cli.core.errors import UsageError
from corpus_cli.core.filter_settings import FilterSettings
from corpus_cli.core.lock import Lock
from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.settings import DedupSettings, DownloadSettings
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.emptied import emptied_note
from corpus_cli.stages.runners import Recipe, Run, runner
from corpus_cli.stages.tokenize import Tokenized

__all__ = ["Recipe", "build", "recipe_of"]


def recipe_of(lock: Lock, python: Sequence[str] = ()) -> Recipe:
    """The recipe that rebuilds a lock's data set, in a workspace that has this lock.

    Args:
        lock: The `lock` of a `Workspace`.
        python: The functions that its filter may run, each as "FILE.py:FUNCTION". A lock runs no others.
    """
    fetch = DownloadSettings(read=lock.download, dedup=lock.dedup is not None)
    filters = lock.filter and lock.filter.mapped(lambda settings: _with_named_code(settings, python))
    # The lock's hashes hold any engine to the same ids.
    tokenize = replace(lock.tokenize, engine="auto") if lock.tokenize.engine == "tokenizers" else lock.tokenize
    return Recipe(fetch, lock.dedup or DedupSettings(), tokenize, filter=filters)


def _with_named_code(settings: FilterSettings, python: Sequence[str]) -> FilterSettings:
    """The user's own copy of each locked function: at the same place, or else the only one of that name."""
    named, chosen = FilterSettings(python=tuple(python)).with_places(os.path.abspath).python, []
    for locked in settings.python:
        alike = [typed for typed in named if typed.rpartition(":")[2] == locked.rpartition(":")[2]]
        if locked not in named and len(alike) != 1:
            fix = f"read that file, then allow it with `corpus build --lock FILE --python {shlex.quote(locked)}`"
            raise UsageError(f"the lock's filter runs the code in {locked}, which you have not named", fix)
        chosen.append(locked if locked in named else alike[0])
    return replace(settings, python=tuple(chosen))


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
        executor: Runs the tasks: `Processes()`, `Ray(...)` or `Slurm(...)`. By default they run in the caller.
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
        for kind in STAGES:
            done = runner(kind).build(run)
            if kind is DedupManifest and done and (note := emptied_note(workspace)):
                progress(note)
        return done
