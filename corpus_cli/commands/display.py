"""What the commands print. Progress goes to stderr and results to stdout. Users' text stays text."""

import json
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

import msgspec

from corpus_cli.core.settings import format_size
from corpus_cli.core.tasks import FilesStep, Progress, Step

LOG_SECONDS, DRAW_SECONDS = 10.0, 0.1
MARK_SECONDS, MIN_PACE_SECONDS = 1.0, 3.0
MIN_PACE_LUMPS = 8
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


class _Mark(NamedTuple):
    time: float
    done: int
    lumps: int  # How often `done` has grown.


class _Pace:
    """The rate of the last quarter of a step's time so far. A resumed step begins with a rush that says nothing.

    Work may be reported in lumps, seconds apart. So the rate is taken from one lump to another, over several.
    """

    def __init__(self, now: float) -> None:
        self.started = self._now = now
        self._marks = deque([_Mark(now, 0, 0)])

    def note(self, now: float, done: int) -> None:
        marks, self._now = self._marks, now
        if done == marks[-1].done:
            return
        lumps = marks[-1].lumps + 1
        if len(marks) > 1 and marks[-1].time - marks[-2].time < MARK_SECONDS:
            marks.pop()
        marks.append(_Mark(now, done, lumps))
        seconds = max(MIN_PACE_SECONDS, (now - self.started) / 4)
        while now - marks[1].time >= seconds and lumps - marks[1].lumps >= MIN_PACE_LUMPS:
            marks.popleft()

    def rate(self, of_whole: bool) -> float:
        first, last = self._marks[0], self._marks[-1]
        if of_whole:
            return last.done / max(self._now - self.started, 1e-3)
        gap = (last.time - first.time) / max(last.lumps - first.lumps, 1)
        end = max(last.time, self._now - 2 * gap)  # A longer wait is a stall, and lowers the rate.
        return (last.done - first.done) / max(end - first.time, 1e-3)

    @property
    def is_known(self) -> bool:
        return self._marks[-1].time - self.started >= MIN_PACE_SECONDS


def _estimate(step: Step) -> int | None:
    """Of a total that is not known, unless the step has outrun it."""
    return step.estimate if isinstance(step, FilesStep) and (step.estimate or 0) > step.done else None


def _amounts(step: Step, pace: _Pace, is_last: bool) -> str:
    def amount(count: float) -> str:
        return format_size(count) if step.unit == "bytes" else f"{count:,.0f}"

    done, rate = min(step.done, step.total or step.done), pace.rate(of_whole=is_last)
    total, about = (step.total, "") if step.total is not None or is_last else (_estimate(step), "~")
    text = f"{step.files_done:,} of {step.files:,} files, " if isinstance(step, FilesStep) and step.files > 1 else ""
    text += amount(done) + (f" of {about}{amount(total)}" if total is not None else "")
    text += f"{'' if step.unit == 'bytes' else ' ' + step.unit}, {amount(rate)}/s"
    if total and done < total and rate > 0 and pace.is_known:
        minutes, rest = divmod(round((total - done) / rate), 60)
        text += f", {about}{minutes // 60}:{minutes % 60:02}:{rest:02} left"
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
                total = current.total or (current.done if last else _estimate(current))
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
