"""The threads that fetch a loader's ranges."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from corpus_cli.core.net.small_ranges import SmallRanges
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import advance, stopping
from loader import threads
from loader.options import flags_as_arguments

T = TypeVar("T")
# A stretch of ids is two requests, so at 50 ms each these fetch 1,280 a second. A packed row has several.
THREADS = 128
IDLE_SECONDS = 60.0  # A thread ends after so long with no work.


def result(future: "Future[T]") -> T:
    """It waits in short steps, so that the thread that makes batches learns at once that it must stop."""
    while not future.done():
        try:
            future.exception(0.1)
        except TimeoutError:
            advance(0)
    return future.result()


def _settle(future: "Future[T]", task: Callable[..., T], arguments: Sequence[object]) -> None:
    try:
        advance(0)
        with flags_as_arguments():
            future.set_result(task(*arguments))
    except BaseException as error:
        future.set_exception(error)


class _Crew:
    """Daemon threads: those of ThreadPoolExecutor would hold up the end of the process while a server is down."""

    def __init__(self, ranges: SmallRanges) -> None:
        self.ranges, self.pid, self.stop = ranges, os.getpid(), threading.Event()
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._guard, self._threads = threading.Lock(), 0

    def add(self, job: Any) -> None:
        with self._guard:
            self.jobs.put(job)
            if self._threads < THREADS:
                self._threads += 1
                threads.start("fetch", self._work)

    def _next(self) -> Any:
        while True:
            try:
                return self.jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._guard:
                    if self.jobs.empty():
                        self._threads -= 1
                        return None

    def _work(self) -> None:
        with stopping(self.stop):
            while job := self._next():
                _settle(*job)
                del job  # An idle thread must not keep a shard's index in memory.


class Fetcher:
    """Tasks begin in the order in which they are given, so a task may wait for an earlier one."""

    def __init__(self, network: Network) -> None:
        self._network, self._guard = network, threading.Lock()
        self._crew: _Crew | None = None
        self.bytes_fetched = 0

    def _count(self, size: int) -> None:
        with self._guard:
            self.bytes_fetched += size

    def _own_crew(self) -> _Crew:
        """A forked child has none of its parent's threads, and must not use its connections."""
        if not (crew := self._crew) or crew.pid != os.getpid():
            if crew:
                self._guard = threading.Lock()
            crew = self._crew = _Crew(SmallRanges(self._network, THREADS, self._count))
        return crew

    def read(self, url: str, size: int, start: int, stop: int) -> bytes:
        return self._own_crew().ranges.read(url, size, start, stop)

    def submit(self, task: Callable[..., T], *arguments: object) -> "Future[T]":
        future: Future[T] = Future()
        self._own_crew().add((future, task, arguments))
        return future

    def together(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """The results of tasks that submit others and wait for them. In turn, their waits would add up."""
        if len(tasks) < 2:
            return [task() for task in tasks]
        self._own_crew()  # Or each thread might make one.
        futures: list[Future[T]] = [Future() for _ in tasks]
        left, stop = deque(zip(futures, tasks)), threading.Event()

        def work() -> None:
            with stopping(stop), suppress(IndexError):
                while True:
                    _settle(*left.popleft(), ())

        started = [threads.start("read", work) for _ in tasks[:THREADS]]
        try:
            return list(map(result, futures))
        finally:
            stop.set()
            for thread in started:
                thread.join()

    def close(self) -> None:
        """Drop the tasks that are left. Later ones get new threads."""
        crew, self._crew = self._crew, None
        if crew and crew.pid == os.getpid():
            crew.stop.set()
            for _ in range(THREADS):
                crew.jobs.put(None)
            crew.ranges.close()
