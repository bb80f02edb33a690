"""Free the files that no manifest names."""

from pathlib import Path

from corpus_cli.core.chain import NOT_RUN, OFF, STAGES
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.runners import runner


def unnamed_files(workspace: Workspace) -> list[Path]:
    """The files that `prune` would delete.

    They have names that the stages give, so a user's own file is never among them. A stage that was interrupted, or
    has never finished, keeps all its files for the run that goes on.

    Args:
        workspace: Its download must have finished.
    """
    chain = workspace.chain()
    chain.require(STAGES[0])
    finished = [
        kind for kind in STAGES if chain.states[kind] != NOT_RUN and not chain.path(kind, "unfinished").exists()
    ]
    if chain.has_tokens_alone:  # With no text, columns that no manifest names could not be stored again.
        finished = [kind for kind in finished if chain.states[kind] != OFF]
    return sorted({path for kind in finished for path in runner(kind).unused(chain) if not path.is_dir()})


def prune(workspace: Workspace, files: list[Path] | None = None) -> list[Path]:
    """Delete the files that no manifest names, and return them. A run that trains on older tokens needs those.

    Args:
        workspace: Its download must have finished.
        files: Delete only these, as far as they are still unnamed. By default, all of `unnamed_files`.
    """
    with workspace.continuing(needs_text=False):
        unnamed = unnamed_files(workspace)
        chosen = unnamed if files is None else sorted(set(unnamed) & set(files))
        for path in chosen:
            path.unlink()
        return chosen
