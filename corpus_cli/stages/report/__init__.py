"""One self-contained HTML page on what each stage removed, and on what lies just either side of each limit."""

from pathlib import Path

from corpus_cli.core.chain import CURRENT
from corpus_cli.core.files import user_path, write_bytes
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.manifest import DedupManifest, FilterManifest
from corpus_cli.core.settings import require
from corpus_cli.core.shards import shards_after
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.filter.measured import measured
from corpus_cli.stages.report.findings import collect_findings
from corpus_cli.stages.report.page import render
from corpus_cli.stages.report.passages import most_repeated, passages_section
from corpus_cli.stages.report.quotes import read_quotes
from corpus_cli.stages.report.tally import tally_subsets
from corpus_cli.stages.status import status


def report(
    workspace: Workspace, out: str | Path | None = None, executor: Executor = SERIAL, progress: Progress = silent
) -> Path:
    """Write one self-contained HTML page on what the stages did, and return its path.

    Args:
        workspace: Its download must have finished, and any filter be current. Later stages count if they are current.
        out: The page. By default, report.html in the workspace.
        executor: Runs the tasks. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
    """
    path = user_path(out or workspace.root / "report.html").resolve()
    require(not path.is_dir(), f"{path} is a folder; give --out a file, such as {path / 'report.html'}")
    with workspace.studying() as chain:
        chain.before(DedupManifest)
        filtered = chain.held(FilterManifest) if chain.states[FilterManifest] == CURRENT else None
        shards = measured(shards_after(chain, chain.current(), overridden=True), executor, progress)
        tallies = tally_subsets(shards, filtered.steps if filtered else Filters(), executor, progress)
        findings = collect_findings(workspace, executor, progress) if chain.states[DedupManifest] == CURRENT else None
        excerpts = [place for tally in tallies.values() for place in tally.places]
        excerpts += [place for _, place in findings.clusters] if findings else []
        quotes = read_quotes(shards, excerpts, findings.short if findings else [], executor, progress)
        passages = ""
        if chain.states[DedupManifest] == CURRENT and (judged := chain.held(DedupManifest)).cuts:
            passages = passages_section(judged, most_repeated(shards, executor, progress))
        write_bytes(path, render(status(workspace), filtered, tallies, findings, quotes, passages).encode())
    return path
