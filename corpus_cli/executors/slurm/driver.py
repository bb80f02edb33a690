"""One map on Slurm: submit its jobs, follow their journals, and replace those that end early.

A few jobs each take a *seat*, and claim items for it as their cores fall idle. So a job that leaves the queue late
holds nothing up. A job that replaces another takes over its seat, and with it the items claimed and not finished.
"""

import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.scratch import is_idle, is_unique_name, unique_name
from corpus_cli.core.tasks import Progress, Tick, is_optional, tell_finished
from corpus_cli.executors import nodes
from corpus_cli.executors.slurm import job as in_job
from corpus_cli.executors.slurm import scheduler
from corpus_cli.executors.slurm.exchange import Ended, Exchange, Failed, Finished, Started, Worked
from corpus_cli.executors.slurm.scheduler import State

MAX_FRUITLESS = 3  # Jobs in a row, in one seat, that finish no task.
POLL_SECONDS = 0.2  # Between looks at the journals.
MIN_ASK_SECONDS, MAX_ASK_SECONDS = 1.0, 15.0  # Between calls of squeue, which all users of the controller pay for.
TELL_OF_QUEUE_AFTER = 20.0
ORPHAN_SECONDS = 60.0  # A job that hears nothing from the driver for so long ends.
CONTROLLER_PATIENCE = 1800.0
KEEP_LOGS_SECONDS = 24 * 3600


@dataclass
class _Job:
    name: str
    seat: int
    fruitless: int  # How many jobs in a row before it finished no task.
    submitted: Any = None  # submitit's.
    offset: int = 0  # In its journal.
    started: Started | None = None
    trouble: str | None = None
    work: int = 0
    finished: list[nodes.Outcome] = field(default_factory=list)

    @property
    def work_under_way(self) -> int:
        return max(0, self.work - sum(outcome.work for outcome in self.finished))


class Driver:
    def __init__(self, root: Path, options: dict[str, Any], cpus: int, workers: int, progress: Progress) -> None:
        self._root, self._options, self._cpus, self._workers, self._progress = root, options, cpus, workers, progress
        self._exchange = Exchange(root / "slurm" / unique_name())
        self._name = f"corpus-{self._exchange.folder.name[-12:]}"
        self._jobs: dict[str, _Job] = {}
        self._outcomes: dict[int, nodes.Outcome] = {}
        self._cores: list[int] = []  # Of each seat.
        self._submissions = self._work = 0
        self._keeps_logs = self._has_told_of_queue = False
        self._began_at = self._answered_at = time.monotonic()

    def map(self, task: Any, items: list[Any], tick: Tick) -> list[Any]:
        needed = {index for index, item in enumerate(items) if not is_optional(item)}
        at_once = min(self._workers, len(items))
        # Optional items add cores to the jobs, and no job. The last job may be a smaller one.
        seats = -(-min(at_once, len(needed)) // self._cpus)
        self._cores = [min(self._cpus, at_once - seat * self._cpus) for seat in range(seats)]
        for earlier in self._exchange.folder.parent.glob("*"):
            if is_unique_name(earlier.name) and is_idle(earlier, KEEP_LOGS_SECONDS):  # The rest are the user's.
                shutil.rmtree(earlier, ignore_errors=True)
        try:
            self._exchange.post(task, items)
            with self._exchange.beating(self._jobs):
                for seat in range(seats):
                    self._submit(seat, 0)
                self._follow(needed, tick)
        finally:
            self._clear()
        return [self._outcomes[index].result if index in needed else None for index in range(len(items))]

    def _submit(self, seat: int, fruitless: int) -> None:
        self._submissions += 1
        job = _Job(f"job-{self._submissions}", seat, fruitless)
        self._exchange.journal(job.name).touch()
        self._jobs[job.name], folder, cores = job, self._exchange.folder, self._cores[seat]
        values = str(folder), job.name, seat, cores, set(self._outcomes), nodes.release(), ORPHAN_SECONDS
        job.submitted = scheduler.submit(folder, self._name, cores, self._options, in_job.main, *values)

    def _follow(self, needed: set[int], tick: Tick) -> None:
        asked_at, pause, reported = time.monotonic(), MIN_ASK_SECONDS, 0
        told: set[int] = set()
        while not needed <= self._outcomes.keys():
            time.sleep(POLL_SECONDS)
            states = {}
            if time.monotonic() - asked_at > pause:  # Before the journals, so that an ended job's is whole.
                states = self._states()
                asked_at, pause = time.monotonic(), min(1.5 * pause, MAX_ASK_SECONDS)
            for job in list(self._jobs.values()):
                self._read(job)
            work = self._work + sum(job.work_under_way for job in self._jobs.values())
            tick(max(0, work - reported))  # The work of a lost task counts once.
            reported = max(work, reported)
            for index in self._outcomes.keys() - told:
                tell_finished(tick, self._outcomes[index].result)
                told.add(index)
            for name, state in states.items():
                if name in self._jobs and not needed <= self._outcomes.keys():
                    self._attend(self._jobs[name], state)

    def _states(self) -> dict[str, State]:
        names = {job.submitted.job_id: job.name for job in self._jobs.values()}
        try:
            found = scheduler.states(list(names))
        except CorpusError:  # Jobs run on while the controller is restarted.
            if time.monotonic() - self._answered_at > CONTROLLER_PATIENCE:
                raise
            return {}
        self._answered_at = time.monotonic()
        return {names[job_id]: state for job_id, state in found.items()}

    def _read(self, job: _Job) -> None:
        events, job.offset = self._exchange.read(job.name, job.offset)
        for event in events:
            if isinstance(event, Started):
                job.started = event
                if event.trouble:
                    raise nodes.refusal([f"node {event.node} {event.trouble}"], self._root)
            elif isinstance(event, Worked):
                job.work = event.work
            elif isinstance(event, Finished):
                self._work += 0 if event.item in self._outcomes else event.outcome.work
                self._outcomes[event.item] = event.outcome
                job.finished.append(event.outcome)
            elif isinstance(event, Failed):
                raise event.error
            elif isinstance(event, Ended):
                job.trouble = event.trouble
                if not event.trouble:
                    del self._jobs[job.name]

    def _attend(self, job: _Job, state: State) -> None:
        job_id = job.submitted.job_id
        if state.is_hopeless:
            raise CorpusError(f"Slurm will never start job {job_id} ({state.reason})", "check the --slurm flags")
        is_late = state.name == "PENDING" and time.monotonic() - self._began_at > TELL_OF_QUEUE_AFTER
        if is_late and not self._has_told_of_queue:
            self._has_told_of_queue = True
            self._progress(f"Job {job_id} waits in Slurm's queue ({state.reason}).")
        if not state.has_ended:
            return
        if state.name == "FAILED" and not job.started:
            self._check_node(state.node, job.submitted.paths.stdout)
        del self._jobs[job.name]
        fruitless, why = 0 if job.finished else job.fruitless + 1, job.trouble or state.name
        if fruitless >= MAX_FRUITLESS:
            self._keeps_logs = True
            more = Flag("slurm_time") if why == "TIMEOUT" else Flag("slurm_memory") if "memory" in why.lower() else None
            fix = ("finished work is saved: run the same command again", (", with more ", more) if more else "")
            logs = f"the logs are in {self._exchange.folder}"
            raise CorpusError(f"{fruitless} jobs in a row finished no task (job {job_id}: {why}; {logs})", fix)
        self._progress(f"Job {job_id} ended early ({why}); another takes over what it had not finished.")
        self._submit(job.seat, fruitless)

    def _check_node(self, node: str, log: Path) -> None:
        """For a job that failed before our code ran. If its log shows no fault of the node, it was only killed."""
        nodes.look_again(self._exchange.folder)
        if not log.exists():
            raise nodes.refusal([f"node {node} {nodes.BLIND}"], self._root)
        if re.search("Error|No module|No such file", said := scheduler.last_line(log.read_text(errors="replace"))):
            raise nodes.refusal([f"node {node} cannot run this corpus ({said})"], self._root)

    def _clear(self) -> None:
        folder = self._exchange.folder
        try:
            if ids := [job.submitted.job_id for job in self._jobs.values() if job.submitted]:
                scheduler.cancel(*ids)
            if not all(job.submitted for job in self._jobs.values()):  # sbatch was interrupted before it gave an id.
                scheduler.cancel(f"--name={self._name}")
        finally:
            for name in ("alive", "tasks"):
                (folder / name).unlink(missing_ok=True)
            if not self._keeps_logs:
                shutil.rmtree(folder, ignore_errors=True)
