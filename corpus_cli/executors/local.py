"""Run tasks on this machine: threads for transfers, and processes for computing."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from corpus_cli.core.settings import require
from corpus_cli.core.tasks import SERIAL, Stopped, Tick, advancing, silent, tell_finished
from corpus_cli.executors.pool import Pool, count_work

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


def _run(task: Callable[[T], R], item: T) -> R:
    with advancing(count_work):
        return task(item)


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
        results: dict[int, R] = {}
        begun = reported = 0
        with Pool(min(self.workers, len(items))) as pool:
            while len(results) < len(items):
                while pool.has_room and begun < len(items):
                    pool.begin(begun, _run, task, items[begun])
                    begun += 1
                ended = list(pool.returned(POLL_SECONDS))
                tick((total := pool.work_done) - reported)
                reported = total
                for number, value, error in ended:
                    if error is not None:
                        raise error
                    results[number] = tell_finished(tick, value)
        return [results[index] for index in range(len(items))]
