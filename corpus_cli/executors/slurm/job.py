"""What runs in a Slurm job: it claims items, one for each idle core, until none is left."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from corpus_cli.core.errors import CorpusError, spelt
from corpus_cli.core.tasks import is_optional
from corpus_cli.executors.nodes import other_release, run_task
from corpus_cli.executors.pool import Pool, WorkerKilled, count_work
from corpus_cli.executors.slurm.exchange import Ended, Event, Exchange, Failed, Finished, Started, Worked

POLL_SECONDS = 0.2
PAUSE_AFTER = 3.0  # Seconds without a sign of the driver, after which no task is begun.
REPORT_SECONDS = 1.0


class _Driver:
    """What a job knows of it. Only a beat that the job has seen change counts, so clocks need not agree."""

    def __init__(self, exchange: Exchange, job: str, patience: float) -> None:
        self._exchange, self._job, self._patience = exchange, job, patience
        self._beat, self._changed_at, self._has_changed = exchange.last_beat(), time.monotonic(), False

    def is_gone(self) -> bool:
        if (beat := self._exchange.last_beat()) and beat != self._beat:
            self._beat, self._changed_at, self._has_changed = beat, time.monotonic(), True
        return time.monotonic() - self._changed_at > self._patience

    @property
    def wants_work(self) -> bool:
        return self._has_changed and time.monotonic() - self._changed_at < PAUSE_AFTER and self._job in self._beat

    @property
    def has_replaced_us(self) -> bool:
        return self._has_changed and self._job not in self._beat


def _node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _failure(error: BaseException) -> Event:
    if isinstance(error, WorkerKilled):  # No fault of the task, so the driver may try it again.
        return Ended(spelt(error.problem))
    if not isinstance(error, CorpusError | OSError):  # A pickle loses the traceback, which a bug's report needs.
        error.add_note(f"On {_node()}: {error.__cause__}")
    return Failed(error)


def _work(exchange: Exchange, job: str, seat: int, cores: int, done: set[int], driver: _Driver) -> list[Event]:
    """Run tasks, and return the last events once every worker has stopped."""
    task, items = exchange.tasks()

    def claims(optional: bool) -> Iterator[int]:
        wanted = (index for index, item in enumerate(items) if is_optional(item) == optional and index not in done)
        return filter(partial(exchange.claim, seat=seat), wanted)

    needed, spare = claims(optional=False), claims(optional=True)
    events: list[Event] = []
    reported_at = 0.0
    with Pool(cores) as pool:
        while not (driver.is_gone() or driver.has_replaced_us):
            while driver.wants_work and pool.has_room:
                if (index := next(needed, None)) is None:
                    # Optional items only fill the cores of a job that has to go on anyway.
                    if all(is_optional(items[its]) for its in pool.running):
                        return [*events, Ended(None)]
                    if (index := next(spare, None)) is None:
                        break
                pool.begin(index, run_task, task, items[index], f"{exchange.folder.name}-{index}", count_work)
            if events or time.monotonic() - reported_at > REPORT_SECONDS:
                exchange.write(job, [Worked(pool.work_done), *events])
                events, reported_at = [], time.monotonic()
            for index, outcome, error in pool.returned(POLL_SECONDS if pool.running else POLL_SECONDS / 4):
                if error is not None:
                    return [*events, _failure(error)]
                events.append(Finished(index, outcome))
    return [*events, Ended("it heard nothing from the driver")]


def main(folder: str, job: str, seat: int, cores: int, done: set[int], release: str, patience: float) -> Any:
    # submitit would ignore SIGTERM, and fail at Slurm's early warning. Here the driver replaces a job.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    exchange = Exchange(Path(folder))
    with suppress(FileNotFoundError):  # The driver has ended, and cleared the folder.
        exchange.write(job, [Started(_node(), trouble := other_release(release))])
        if not trouble:
            exchange.write(job, _work(exchange, job, seat, cores, done, _Driver(exchange, job, patience)))
    os._exit(0)  # submitit would store a result, in a folder that the driver may be deleting.
