"""Three ways to run the same tasks: threads for transfers, processes for computing, and a Ray cluster."""

import logging
import multiprocessing
import os
import queue
import re
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import require
from corpus_cli.core.tasks import SERIAL, Stopped, Tick, advancing, silent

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
    """For work that waits. Its tasks share one process, so a pause that a host asks for holds for all of them."""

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
                        results[entry[0]] = task(entry[1])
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


def _count(amount: int) -> None:
    with _done.get_lock():
        _done.value += amount


def _run(task: Callable[[T], R], item: T) -> R:
    with advancing(_count):
        return task(item)


class Processes:
    """For work that computes. Its workers end with their parent, even if that is killed."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = usable_cores() if workers is None else workers
        require(self.workers > 0, "--workers must be at least 1")

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        if min(self.workers, len(items)) <= 1:
            return SERIAL.map(task, items, tick)
        # A fork starts at once, with the imports done. It is safe only where no other thread can hold a lock.
        can_fork = sys.platform == "linux" and threading.active_count() == 1
        context = multiprocessing.get_context("fork" if can_fork else "spawn")
        done, reported = context.Value("q", 0), 0
        pool = ProcessPoolExecutor(min(self.workers, len(items)), context, _start_worker, (done,))
        try:
            futures = [pool.submit(_run, task, item) for item in items]
            waiting = set(futures)
            while waiting:
                finished, waiting = wait(waiting, POLL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                total = done.get_obj().value  # Without the lock, which a killed worker may hold.
                tick(total - reported)
                reported = total
            return [future.result() for future in futures]
        except BaseException as error:
            for process in list(pool._processes.values()):
                process.kill()
            if isinstance(error, BrokenProcessPool):
                raise CorpusError(
                    "a worker was killed, perhaps for want of memory; run the same command again, with fewer --workers"
                ) from None
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _run_remotely(task: Callable[[T], R], item: T) -> tuple[R | Exception, int, bool]:
    """The result or a user's error, the work done, and whether it failed. Ray would wrap the error in a traceback."""
    done = 0

    def count(amount: int) -> None:
        nonlocal done
        done += amount

    try:
        with advancing(count):
            return task(item), done, False
    except (CorpusError, OSError) as error:
        return error, done, True


def _trouble(probe: str) -> str | None:
    return None if os.path.exists(probe) and os.access(os.path.dirname(probe), os.W_OK) else "cannot see the workspace"


class Ray:
    """For a cluster whose nodes share the workspace's file system. Only paths and counts pass through the driver."""

    RETRIES = 5

    def __init__(self, root: str | os.PathLike[str], address: str | None = None, workers: int | None = None) -> None:
        try:
            import ray
        except ImportError:
            raise CorpusError("--executor ray needs the extra `ray`; run `pip install ray`") from None
        require(workers is None or workers > 0, "--workers must be at least 1")
        self._ray = ray
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS", "auto")
            try:
                if head := re.fullmatch(r"([\w.-]+):(\d+)", address):  # Ray would try a wrong one for many minutes.
                    socket.create_connection((head[1], int(head[2])), timeout=30).close()
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:  # Ray's errors here share no base class.
                reason = str(error).strip().partition("\n")[0]
                raise CorpusError(
                    f"cannot join the Ray cluster at {address!r} ({reason}); "
                    "run `ray start`, or check --ray-address and the cluster's token"
                ) from None
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise CorpusError("the Ray cluster has no node with a CPU; start one")
        self.workers = workers or int(sum(node["Resources"]["CPU"] for node in nodes))
        self._check(Path(root).resolve(), nodes)

    def _check(self, root: Path, nodes: list[dict[str, Any]]) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        root.mkdir(parents=True, exist_ok=True)
        probe, look, faults = root / f".probe-{secrets.token_hex(8)}", self._ray.remote(_trouble), []
        probe.touch()
        try:
            pins = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
            answers = [look.options(num_cpus=0, scheduling_strategy=pin).remote(str(probe)) for pin in pins]
            for node, answer in zip(nodes, answers):
                try:
                    trouble = self._ray.get(answer)
                except self._ray.exceptions.RayTaskError:
                    trouble = "cannot import corpus"
                except self._ray.exceptions.RayError:
                    trouble = None  # It has left the cluster since.
                if trouble:
                    faults.append(
                        f"node {node['NodeManagerHostname']} ({node['NodeName']}, {node['NodeID'][:8]}) {trouble}"
                    )
        finally:
            probe.unlink()
        if faults:
            raise CorpusError(f"{'; '.join(faults)}. Each node needs corpus installed, and {root} at that same path")

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        ray = self._ray
        run = ray.remote(max_retries=self.RETRIES, scheduling_strategy="SPREAD")(_run_remotely)
        pending, results = list(enumerate(items))[::-1], {}
        running: dict[Any, int] = {}
        try:
            while pending or running:
                while pending and len(running) < self.workers:
                    index, item = pending.pop()
                    running[run.remote(task, item)] = index
                [ready], _ = ray.wait(list(running))
                result, done, failed = ray.get(ready)
                if failed:
                    raise result
                results[running.pop(ready)] = result
                tick(done)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise CorpusError(
                f"Ray lost a task for good ({type(error).__name__}); run the same command again"
            ) from None
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
        return [results[index] for index in range(len(items))]
