"""The commands that look into a workspace."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Annotated, TextIO

import msgspec
from typer import Argument, Option

from corpus_cli.commands import answers, display
from corpus_cli.commands.flags import DATA, Dir, Json, SubsetName, Workers
from corpus_cli.core.tasks import Step
from corpus_cli.core.workspace import Workspace

if TYPE_CHECKING:
    from corpus_cli.stages.looking.find import Found

MAX_ON_A_TERMINAL = 100  # Documents or rows, unless --limit is given.
MAX_COUNT = 10**15
NAMES_AT_A_TIME = 4096

Document = Annotated[str, Argument(help="SHARD:RECORD, or a document's path or URL.")]
Where = Annotated[str | None, Option(help="A DuckDB condition on the fields and measures.")]
Removed = Annotated[bool, Option("--removed", help="Take the removed documents, which have the column `reason`.")]


def show(document: Document, dir: Dir = DATA, workers: Workers = None, as_json: Json = False) -> None:
    """Show a document: its text, fields and measures, what was cut, and its verdict."""
    from corpus_cli.executors import Processes
    from corpus_cli.stages.looking.show import show

    shown = show(Workspace(dir), document, Processes(workers))
    display.result(as_json, answers.as_builtins(shown), answers.shown_text(shown))


def explain(document: Document, dir: Dir = DATA, workers: Workers = None, as_json: Json = False) -> None:
    """Say why a document went, or what it displaced."""
    from corpus_cli.executors import Processes
    from corpus_cli.stages.audit import explain

    answer = explain(Workspace(dir), document, Processes(workers))
    display.result(as_json, answer, answers.explanation_text(answer))


def _print_json(found: Iterator["Found"], out: TextIO, bars: ExitStack) -> None:
    """By way of a file, so that a failure leaves nothing but its own object on stdout."""
    with tempfile.TemporaryFile() as spool:
        while names := [each.document for each in islice(found, NAMES_AT_A_TIME)]:
            spool.write(b"," * bool(spool.tell()) + msgspec.json.encode(names)[1:-1])
        bars.close()
        spool.seek(0)
        out.buffer.write(b'{"documents":[')
        shutil.copyfileobj(spool, out.buffer)
        out.buffer.write(b"]}\n")


def find(
    text: Annotated[str | None, Option(help="A phrase that the text holds.")] = None,
    regex: Annotated[str | None, Option(help="A regular expression, in RE2's syntax.")] = None,
    ignore_case: Annotated[bool, Option("--ignore-case", "-i", help="For --text and --regex.")] = False,
    where: Where = None,
    removed: Removed = False,
    subset: SubsetName = None,
    sample: Annotated[int | None, Option(min=1, max=MAX_COUNT, help="Draw this many of the matches.")] = None,
    seed: Annotated[int, Option(help="Chooses the sample.")] = 0,
    limit: Annotated[
        int | None,
        Option(min=1, max=MAX_COUNT, help="Stop after this many.", show_default=f"{MAX_ON_A_TERMINAL} on a terminal"),
    ] = None,
    dir: Dir = DATA,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Find kept documents: with excerpts on a terminal, and as bare names in a pipe."""
    from corpus_cli.executors import Processes
    from corpus_cli.stages.looking.find import find

    out = sys.stdout  # While there are bars, sys.stdout leads to them.
    on_terminal = out.isatty() and not as_json
    is_capped = on_terminal and not (limit or sample)
    # A bar would be drawn over the results, or over the output of the command that reads them.
    hides_search = not (as_json or stat.S_ISREG(os.fstat(out.fileno()).st_mode))
    with ExitStack() as bars:
        report = bars.enter_context(display.progress())

        def progress(event: Step | str) -> None:
            if not (hides_search and isinstance(event, Step) and event.name == "search"):
                report(event)

        found = find(
            *(Workspace(dir), Processes(workers), progress),
            text=text,
            regex=regex,
            where=where,
            ignore_case=ignore_case,
            removed=removed,
            subset=subset,
            sample=sample,
            seed=seed,
            limit=MAX_ON_A_TERMINAL + 1 if is_capped else limit,
            excerpts=on_terminal,
        )
        if hides_search:
            bars.close()
        if as_json:
            _print_json(found, out, bars)
        elif on_terminal:
            _print_excerpts(found, MAX_ON_A_TERMINAL if is_capped else None)
        else:
            out.writelines(f"{each.document}\n" for each in found)
        out.flush()


def _print_excerpts(found: Iterator["Found"], most: int | None) -> None:
    count = 0
    for each in islice(found, most):
        display.result(False, None, answers.found_text(each))
        count += 1
    if next(found, None):
        display.tell(f"These are the first {count:,}. For more, raise --limit, or send the names to a file or a pipe.")
    elif not count:
        display.tell("No document matches.")


def stats(
    by: Annotated[str, Option(help="A DuckDB expression of the fields and measures.")] = "subset",
    where: Where = None,
    removed: Removed = False,
    subset: SubsetName = None,
    limit: Annotated[
        int | None,
        Option(min=1, max=MAX_COUNT, help="The most rows.", show_default=f"10,000; {MAX_ON_A_TERMINAL} on a terminal"),
    ] = None,
    dir: Dir = DATA,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Count the kept documents, their bytes and their tokens, for each value of an expression."""
    from corpus_cli.executors import Processes
    from corpus_cli.stages.looking.stats import MAX_ROWS, stats

    limit = limit or (MAX_ON_A_TERMINAL if sys.stdout.isatty() and not as_json else MAX_ROWS)
    with display.progress() as progress:
        counted = stats(
            Workspace(dir), by, Processes(workers), progress, where=where, removed=removed, subset=subset, limit=limit
        )
    if as_json and counted.values > limit:
        display.tell(f"These are the largest {limit:,} of {counted.values:,} values. For more, raise --limit.")
    display.result(as_json, answers.as_builtins(counted), answers.stats_text(counted, by))
