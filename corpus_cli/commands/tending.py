"""The commands that look after a workspace, and the report."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from corpus_cli.commands import display, summaries
from corpus_cli.commands.flags import DATA, Dir, Json, LockFile, Workers
from corpus_cli.core.errors import as_flag
from corpus_cli.core.settings import format_size
from corpus_cli.core.workspace import Workspace


def status(dir: Dir = DATA, as_json: Json = False) -> None:
    """Show the ledger from records to tokens, and which stages are stale."""
    from corpus_cli.stages.status import status

    found = status(Workspace(dir), display.tell)
    display.result(as_json, found, summaries.status_text(found))


def verify(lock: LockFile = None, dir: Dir = DATA, workers: Workers = None, as_json: Json = False) -> None:
    """Re-hash every file that the manifests name."""
    from corpus_cli.executors import Threads
    from corpus_cli.stages.verify import verify

    workspace = Workspace(dir, lock)
    with display.progress() as progress:
        files = verify(workspace, Threads(workers), progress)
    tokens_alone = workspace.chain().has_tokens_alone
    text = f"All {files:,} files match their manifests{' and the lock' * bool(lock)}."
    text += " The text is not here, and was not checked." * tokens_alone
    display.result(as_json, {"ok": True, "files": files, "tokens_alone": tokens_alone}, text)


def pin(file: Annotated[Path, Argument(help="The lock to write.")], dir: Dir = DATA, as_json: Json = False) -> None:
    """Write a lock: the sources, settings and hashes from which this data set is rebuilt."""
    from corpus_cli.stages.verify import pin

    lock = pin(Workspace(dir), file, display.tell)
    rebuild = f"corpus build {as_flag('lock', str(file))}"
    text = f"Pinned {lock.manifests['tokenize'][:16]} in {file}. Rebuild it with `{rebuild}`."
    display.result(as_json, {"file": str(file), "manifests": lock.manifests}, text)


def prune(
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the files.")] = False,
    dir: Dir = DATA,
    as_json: Json = False,
) -> None:
    """Show the files that no manifest names, then delete them. A run that trains on older tokens needs those."""
    from corpus_cli.stages.prune import prune, unnamed_files

    workspace = Workspace(dir)
    sizes = {path: path.lstat().st_size for path in unnamed_files(workspace)}
    for path, size in sizes.items():
        display.tell(f"{format_size(size):>11}  {workspace.relative(path)}")
    amount = f"{len(sizes):,} files, {format_size(sum(sizes.values()))}"
    asks = sys.stdin.isatty() and not yes
    deletes = bool(sizes) and not dry_run and (not asks or typer.confirm(f"Delete {amount}?", err=True))
    if deletes:
        prune(workspace, list(sizes))
    summary = {"files": list(map(workspace.relative, sizes)), "bytes": sum(sizes.values()), "deleted": deletes}
    outcome = "Deleted" if deletes else "Would delete" if dry_run else "Left"
    display.result(as_json, summary, f"{outcome} {amount}." if sizes else "Nothing to prune.")


def report(
    out: Annotated[Path | None, Option(help="The page to write.", show_default="report.html in --dir")] = None,
    dir: Dir = DATA,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page on what was kept and removed, and why."""
    from corpus_cli.executors import Processes
    from corpus_cli.stages.report import report

    with display.progress() as progress:
        path = report(Workspace(dir), out, Processes(workers), progress)
    display.result(as_json, {"file": str(path)}, f"Wrote {path}.")
