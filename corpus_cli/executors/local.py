"""Run tasks on this machine: threads for transfers, and processes for computing."""

import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import require
from corpus_cli.core.tasks import SERIAL, Stopped, Tick, advancing, silent, tell_finished

T = TypeVar("T")
R = TypeVar("R")
POLL_SECONDS = 0.1


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, round(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores


class Threads:
    """For work that waits.

    Args:
        workers: Tasks at a time. By default the usable cores, but from 4 to 16.
    """

    def __init__(self, workers: int | None = None) -> None:
        self.workers = min(max(usable_cores(), 4), 16) if workers is None else workers
        require(self.workers > 0, "--workers must be at least 1")

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        pending, results = iter(enumerate(items)), {}
        guard, stop = threading.Lock(), threading.Event()
        endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def report(amount: int) -> None:
            if stop.is_set():
                raise Stopped
            with guard:
                tick(amount)

        def work() -> None:
            try:
                with advancing(report):
                    while not stop.is_set():
                        with guard:
                            entry = next(pending, None)
                        if entry is None:
                            break
                        result = task(entry[1])
                        with guard:
                            results[entry[0]] = result if stop.is_set() else tell_finished(tick, result)
                endings.put(None)
            except BaseException as error:
                endings.put(error)

        # Daemons, so that Ctrl-C does not wait out a stalled read.
        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(self.workers, len(items)))]
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                if error := endings.get():
                    raise error
        finally:
            stop.set()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(2 / len(threads))
        return [results[index] for index in range(len(items))]


_done: Any = None  # In a worker process: the count that its tasks add to.


def _start_worker(done: Any) -> None:
    global _done
    _done = done
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent = multiprocessing.parent_process()
    assert parent

    def follow_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def count_work(amount: int) -> None:
    with _done.get_lock():
        _done.value += amount


def _run(task: Callable[[T], R], item: T) -> R:
    with advancing(count_work):
        return task(item)


@contextmanager
def worker_pool(workers: int) -> Iterator[tuple[ProcessPoolExecutor, Callable[[], int]]]:
    """Processes, and a function that sums what they passed to `count_work`. Tasks that outlast the block are killed."""
    # A fork starts at once, with the imports done. It is safe only where no other thread can hold a lock.
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    done = context.Value("q", 0)
    pool, is_busy = ProcessPoolExecutor(workers, context, _start_worker, (done,)), True
    try:
        yield pool, lambda: done.get_obj().value  # Without the lock, which a killed worker may hold.
        is_busy = bool(pool._pending_work_items)
    finally:
        for process in list(pool._processes.values()) if is_busy else ():
            process.kill()
        pool.shutdown(cancel_futures=True)


class Processes:
    """For work that computes. Its workers end with their parent, even if that is killed.

    Args:
        workers: Tasks at a time. By default the usable cores.
    """

    forks = True  # So its tasks cannot use CUDA.

    def __init__(self, workers: int | None = None) -> None:
        self.workers = usable_cores() if workers is None else workers
        require(self.workers > 0, "--workers must be at least 1")

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        if min(self.workers, len(items)) <= 1:
            return SERIAL.map(task, items, tick)
        try:
            with worker_pool(min(self.workers, len(items))) as (pool, work_done):
                futures = [pool.submit(_run, task, item) for item in items]
                waiting, reported = set(futures), 0
                while waiting:
                    finished, waiting = wait(waiting, POLL_SECONDS, FIRST_EXCEPTION)
                    results, total = [future.result() for future in finished], work_done()
                    tick(total - reported)
                    reported = total
                    for result in results:
                        tell_finished(tick, result)
                return [future.result() for future in futures]
        except BrokenProcessPool:
            raise CorpusError(
                "a worker was killed, perhaps for want of memory; run the same command again, with fewer --workers"
            ) from None
