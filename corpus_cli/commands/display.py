"""What the commands print. Progress goes to stderr and results to stdout. Users' text stays text."""

import json
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import msgspec

from corpus_cli.core.settings import format_size
from corpus_cli.core.tasks import Progress, Step

LOG_SECONDS, DRAW_SECONDS = 10.0, 0.1
MARK_SECONDS, MIN_PACE_SECONDS = 1.0, 3.0
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_results: TextIO | None = None


def plain(text: str) -> str:
    """The text with nothing that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def reserve_stdout() -> None:
    """From now on, whatever a library prints goes to stderr, and stdout holds the result alone."""
    global _results
    _results, sys.stdout = sys.stdout, sys.stderr


def _as_json(summary: Any) -> str:
    try:
        return msgspec.json.encode(summary).decode()
    except UnicodeEncodeError:  # A file's name that is not UTF-8. Its escapes give Python the same name back.
        return json.dumps(msgspec.to_builtins(summary))


def result(as_json: bool, summary: Any, text: str) -> None:
    if as_json:
        text = _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", _as_json(summary))
    print(plain(text), file=_results or sys.stdout, flush=True)


class _Pace:
    """The rate of the last quarter of a step's time so far. A resumed step begins with a rush that says nothing."""

    def __init__(self, now: float) -> None:
        self.started = now
        self._marks = deque([(now, 0)])

    def note(self, now: float, done: int) -> None:
        marks = self._marks
        if len(marks) > 1 and marks[-1][0] - marks[-2][0] < MARK_SECONDS:
            marks.pop()
        marks.append((now, done))
        while len(marks) > 2 and now - marks[1][0] >= max(MIN_PACE_SECONDS, (now - self.started) / 4):
            marks.popleft()

    def rate(self, of_whole: bool) -> float:
        (then, before), (now, done) = (self.started, 0) if of_whole else self._marks[0], self._marks[-1]
        return (done - before) / max(now - then, 1e-3)

    @property
    def is_known(self) -> bool:
        return self._marks[-1][0] - self.started >= MIN_PACE_SECONDS


def _amounts(step: Step, pace: _Pace, is_last: bool) -> str:
    def amount(count: float) -> str:
        return format_size(count) if step.unit == "bytes" else f"{count:,.0f}"

    done, rate = min(step.done, step.total or step.done), pace.rate(of_whole=is_last)
    text = amount(done) + (f" of {amount(step.total)}" if step.total is not None else "")
    text += f"{'' if step.unit == 'bytes' else ' ' + step.unit}, {amount(rate)}/s"
    if step.total and done < step.total and rate > 0 and pace.is_known:
        minutes, rest = divmod(round((step.total - done) / rate), 60)
        text += f", {minutes // 60}:{minutes % 60:02}:{rest:02} left"
    return text


@contextmanager
def progress() -> Iterator[Progress]:
    """Bars on a terminal, and otherwise a plain line now and then and at the end of each step."""
    bars: Any = None
    if sys.stderr.isatty():
        from rich import console
        from rich import progress as rich

        # Drawn by the caller: with a drawing thread about, workers could not be forked.
        columns = "{task.description:<9}", rich.BarColumn(), "{task.fields[amounts]}"
        bars = rich.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False)
        bars.console.width -= 4  # Room for the ^C that a terminal echoes, which would otherwise push the bars down.
        bars.start()
    current: Step | None = None
    pace, shown = _Pace(0.0), 0.0

    def draw(last: bool = False) -> None:
        nonlocal shown
        if current:
            shown, amounts = time.monotonic(), _amounts(current, pace, last)
            if bars:
                total = current.total or (current.done if last else None)
                bars.update(bars.task_ids[-1], completed=current.done, total=total, amounts=amounts, refresh=True)
            else:
                tell(f"{current.name}: {amounts}")

    def report(event: Step | str) -> None:
        nonlocal current, pace, shown
        if isinstance(event, str):
            if current and current.total and current.done >= current.total:  # Its last line comes before the news.
                draw(last=True)
                current = None
            if bars:
                bars.console.print(plain(event), markup=False, highlight=False, emoji=False, soft_wrap=True)
            else:
                tell(event)
            return
        if current is None or event.name != current.name:
            draw(last=True)
            pace = _Pace(shown := time.monotonic())
            if bars:
                bars.add_task(event.name, total=event.total, amounts="")
        current = event
        pace.note(updated := time.monotonic(), event.done)
        if updated - shown >= (DRAW_SECONDS if bars else LOG_SECONDS) and (bars or event.done != event.total):
            draw()

    try:
        yield report
        draw(last=True)
    finally:
        if bars:
            bars.stop()
