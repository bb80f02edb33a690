"""Worker processes that can be interrupted or killed at any moment, and leave nobody waiting.

Each worker has a pipe of its own, and the caller needs no thread and takes no lock. ProcessPoolExecutor can hang
instead: when a worker is killed halfway through sending a result, or when Ctrl-C lands inside one of its locks.
"""

import atexit
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self, cast

from corpus_cli.core.errors import CorpusError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
FILES_PER_WORKER = 3  # Its pipe, and two that multiprocessing holds.
SPARE_FILES = 512
_done: Any = None  # In a worker process: the count that its tasks add to.


class WorkerTraceback(Exception):
    """The cause of a task's error, as a pickle loses the traceback."""


class WorkerKilled(CorpusError):
    pass


class Returned(NamedTuple):
    """How the task with that number ended: with a value, or with an error."""

    number: int
    value: Any
    error: BaseException | None


def count_work(amount: int) -> None:
    with _done.get_lock():
        _done.value += amount


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _serve(pipe: Connection, done: Any) -> None:
    global _done
    _done = done
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_follow_parent, daemon=True).start()
    with suppress(ConnectionError):  # The parent is gone.
        while _answer(pipe):
            pass


def _answer(pipe: Connection) -> bool:
    """Run the next task, if there is one. Its arguments and its result are freed on return."""
    try:
        if not (call := pipe.recv()):
            return False
        pipe.send((call[0](*call[1:]), None, ""))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            pipe.send((None, error, trace))
        except Exception:  # The error cannot be pickled.
            pipe.send((None, RuntimeError(repr(error)), trace))
    return True


@contextmanager
def _stop_signals_deferred() -> Iterator[None]:
    """A new worker inherits this, and so takes no signal before it has set its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _receive(pipe: Connection) -> tuple[Any, BaseException | None]:
    """A task's value and its error."""
    try:
        answer = pipe.recv_bytes()
    except (EOFError, OSError):
        fix = "run the same command again, with fewer --workers"
        return None, WorkerKilled("a worker was killed, perhaps for want of memory", fix)
    value, error, trace = pickle.loads(answer)
    if error is not None:
        error.__cause__ = WorkerTraceback(trace)
    return value, error


def _allow_open_files(count: int) -> None:
    """The usual soft limit of 1,024 is too low for a worker on each of several hundred cores."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (count if hard == resource.RLIM_INFINITY else min(count, hard), hard)
        )


class Pool:
    """The workers run inside a `with` block. Tasks that outlast it are killed."""

    def __init__(self, workers: int) -> None:
        # A fork starts at once, with the imports done. It is safe only where no other thread can hold a lock.
        can_fork = sys.platform == "linux" and threading.active_count() == 1
        self._context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        self._size, self._done = workers, self._context.Value("q", 0)
        self._workers: dict[Connection, BaseProcess] = {}
        self._running: dict[Connection, int] = {}

    def __enter__(self) -> Self:
        _allow_open_files(self._size * FILES_PER_WORKER + SPARE_FILES)
        atexit.register(self._kill)  # A second Ctrl-C can cut __exit__ short, and Python waits for its children.
        try:
            for _ in range(self._size):
                self._start_worker()
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None and not self._running:  # Workers that end by themselves flush what their tasks printed.
                for pipe in self._workers:
                    with suppress(OSError):
                        pipe.send(())
                for process in self._workers.values():
                    process.join()
        finally:
            self._kill()

    def _start_worker(self) -> None:
        ours, theirs = self._context.Pipe()
        with _stop_signals_deferred(), theirs:  # Closed here, so that the pipe ends when the worker does.
            self._workers[ours] = self._context.Process(target=_serve, args=(theirs, self._done))
            self._workers[ours].start()

    def _kill(self) -> None:
        started = [process for process in self._workers.values() if process.pid]
        for process in started:
            process.kill()
        for process in started:
            process.join()
        for pipe in self._workers:
            pipe.close()
        atexit.unregister(self._kill)

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._size

    @property
    def running(self) -> list[int]:
        return list(self._running.values())

    @property
    def work_done(self) -> int:
        """The sum of what the tasks have passed to `count_work`."""
        return int(self._done.get_obj().value)  # Without the lock, which a killed worker may hold.

    def begin(self, number: int, function: Callable[..., Any], *arguments: Any) -> None:
        """Hand a task to an idle worker."""
        pipe = next(pipe for pipe in self._workers if pipe not in self._running)
        self._running[pipe] = number
        with suppress(ConnectionError):  # The worker is dead, which `returned` will tell.
            pipe.send((function, *arguments))

    def returned(self, seconds: float) -> Iterator[Returned]:
        """The tasks that have ended, after waiting at most that long for the first."""
        for pipe in cast(list[Connection], wait(list(self._running), seconds)):
            value, error = _receive(pipe)
            yield Returned(self._running.pop(pipe), value, error)
