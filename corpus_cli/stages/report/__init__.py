"""One self-contained HTML page on what dedup did, and what it would do at other thresholds."""

from pathlib import Path

from corpus_cli.core.files import write_bytes
from corpus_cli.core.manifest import DedupManifest, DownloadManifest
from corpus_cli.core.settings import require
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.report.findings import collect_findings
from corpus_cli.stages.report.page import render
from corpus_cli.stages.status import status


def report(
    workspace: Workspace, out: str | Path | None = None, executor: Executor = SERIAL, progress: Progress = silent
) -> Path:
    """Write one self-contained HTML page on what the stages did, and return its path.

    Args:
        workspace: Its dedup must be current.
        out: The page. By default, report.html in the workspace.
        executor: Runs the tasks. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
    """
    path = Path(out or workspace.root / "report.html").expanduser().resolve()
    require(not path.is_dir(), f"{path} is a folder; give --out a file, such as {path / 'report.html'}")
    with workspace.continuing() as chain:
        download, dedup = chain.held(DownloadManifest), chain.require(DedupManifest)
        findings = collect_findings(workspace, download, dedup, executor, progress)
        write_bytes(path, render(dedup, status(workspace).ledger, findings).encode())
    return path
