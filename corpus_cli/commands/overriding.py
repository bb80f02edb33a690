"""The commands that overrule the filter and dedup."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from corpus_cli.commands import display, summaries
from corpus_cli.commands.flags import DATA, Dir, Json, Workers
from corpus_cli.core.errors import UsageError
from corpus_cli.core.workspace import Workspace

MAX_NAME = 1 << 16  # Characters.
NEXT = (
    "Run `corpus tokenize` to update the shards that this touches. That moves the rows, so no job can then resume on"
    " them: to take documents out of a running job, give its loader exclude= instead."
)

Documents = Annotated[list[str], Argument(help="SHARD:RECORD, a path or a URL; - reads one from each line of stdin.")]


def _lines() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        while line := sys.stdin.readline(MAX_NAME):
            if len(line) == MAX_NAME:
                raise UsageError(f"a line of stdin has over {MAX_NAME:,} characters", "give one document on each")
            yield line.strip()
    except UnicodeDecodeError:
        raise UsageError("the names on stdin are not UTF-8", "save the list as UTF-8") from None


def _names(typed: list[str]) -> list[str]:
    return [name for one in typed for name in (filter(None, _lines()) if one == "-" else [one])]


def _kept(workspace: Workspace) -> tuple[dict[str, Any], str]:
    """The ledger's counts, if a stage has read the shards."""
    from corpus_cli.core import ledger

    lines = ledger.total(its for _, its in ledger.shard_ledgers(workspace.chain()))
    if "kept" not in lines:
        return {}, ""
    summary = {"documents": lines["documents"], "kept": lines["kept"], "removed": lines["documents"] - lines["kept"]}
    return summary, "Kept {kept:,} of {documents:,} documents; removed {removed:,}.\n".format(**summary)


def restore(
    documents: Documents,
    undo: Annotated[bool, Option("--undo", help="Leave them to the filter and dedup again.")] = False,
    dir: Dir = DATA,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Bring removed documents back, for this and every later run."""
    from corpus_cli.executors import Processes
    from corpus_cli.stages.overriding import restore

    workspace, names = Workspace(dir), _names(documents)
    with display.progress() as progress:
        done = restore(workspace, names, Processes(workers), progress, undo)
    counts, text = _kept(workspace)
    summary = summaries.dedup_result(done)[0] if done else {}
    display.result(as_json, summary | counts, text + NEXT if names else "No document was named.")


def remove(
    documents: Documents,
    undo: Annotated[bool, Option("--undo", help="Take them off the list again.")] = False,
    dir: Dir = DATA,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Leave documents out, for this and every later run."""
    from corpus_cli.executors import Processes
    from corpus_cli.stages.overriding import remove

    names = _names(documents)
    with display.progress() as progress:
        done = remove(Workspace(dir), names, Processes(workers), progress, undo)
    change = f"Took {done.changed:,} documents off the list" if undo else f"Removed {done.changed:,} more documents"
    text = f"{change}; {done.listed:,} are removed by hand, as listed in manifests/removed.json."
    display.result(as_json, done._asdict(), text + f"\n{NEXT}" * bool(done.changed))
