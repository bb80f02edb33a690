"""The ledger from records to tokens, and which stages are stale."""

from collections.abc import Callable

from msgspec import Struct

from corpus_cli.core import ledger
from corpus_cli.core.chain import CURRENT, OFF, STAGES, STALE, Chain
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import FilterManifest
from corpus_cli.core.settings import DEFAULT_SUBSET
from corpus_cli.core.tasks import silent
from corpus_cli.core.unfinished import unfinished_downloads
from corpus_cli.core.workspace import Workspace


class Stage(Struct, frozen=True):
    state: str  # current, stale, unfinished, off, or not run
    manifest_sha256: str | None


class Status(Struct, frozen=True):
    stages: dict[str, Stage]
    ledger: dict[str, int]
    next: str | None
    subsets: dict[str, dict[str, int]] = {}  # The ledger of each.
    tokens_alone: bool = False  # Whether it lacks the text, as a pulled workspace does.


def note_changed_files(chain: Chain, progress: Callable[[str], object]) -> None:
    """The filter stays current, since its result is intact. But a rebuild would need the files as they were."""
    if chain.states[FilterManifest] == CURRENT and not chain.has_tokens_alone:
        for path in chain.held(FilterManifest).changed_files():
            progress(
                f"{path} has changed since the filter ran. Run `corpus filter` to apply the change. "
                "Until then the workspace, and any lock of it, stand for the file as it was."
            )


def status(workspace: Workspace, progress: Callable[[str], object] = silent) -> Status:
    """Each stage's state and hash, the ledger in all and by subset, and the command to run next.

    Args:
        workspace: Only its manifests are read, and its filter's block lists and functions.
        progress: Is called with a sentence for each of those files that has changed since the filter ran.
    """
    if not workspace.raw.is_dir() and not workspace.manifests.is_dir():
        raise CorpusError(
            f"{workspace.root} is no workspace", "start one with `corpus download SOURCE`, or check --dir"
        )
    chain, stages = workspace.chain(), {}
    for kind, state in chain.states.items():
        if state == OFF and not kind.is_shown_when_off:
            continue
        last = chain.last(kind)
        stages[kind.stage] = Stage(state, last.sha256 if last and state in (CURRENT, STALE) else None)
    waiting = next((kind for kind, state in chain.states.items() if state not in (CURRENT, OFF)), None)
    # Without its sources, `download` would go back to those of the last download that finished.
    following = f"corpus {waiting.stage}{' SOURCE...' * (waiting is STAGES[0])}" if waiting else None
    unfinished = unfinished_downloads(workspace.root)
    if any(begun.flags.by_recipe for begun in unfinished.values()):
        following = "corpus build RECIPE"
    elif following and (subset := next(iter(unfinished), DEFAULT_SUBSET)) != DEFAULT_SUBSET:
        following += f" --subset {subset}"
    note_changed_files(chain, progress)
    lines = ledger.shard_ledgers(chain)
    total = ledger.total(shard_lines for _, shard_lines in lines)
    return Status(stages, total, following, ledger.by_subset(lines), chain.has_tokens_alone)
