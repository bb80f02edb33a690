"""Run tasks on a Ray cluster."""

import logging
import os
import re
import secrets
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import user_path
from corpus_cli.core.scratch import unique_name
from corpus_cli.core.settings import require
from corpus_cli.core.tasks import Tick, silent, tell_finished
from corpus_cli.executors.nodes import BLIND, Outcome, look_again, other_release, refusal, release, run_task

T = TypeVar("T")
R = TypeVar("R")


def _run_remotely(task: Callable[[T], R], item: T, name: str, release: str, root: Path) -> Outcome | Exception:
    """The outcome, or a user's error, which Ray would wrap in a traceback."""
    if trouble := other_release(release):  # The node has joined since the start.
        return refusal([f"node {socket.gethostname()} {trouble}"], root)
    try:
        return run_task(task, item, name, silent)
    except (CorpusError, OSError) as error:
        return error


def _trouble(probe: str, release: str) -> str | None:
    is_seen = os.path.exists(probe) and os.access(os.path.dirname(probe), os.W_OK)
    return other_release(release) or (None if is_seen else BLIND)


class Ray:
    """For a cluster whose nodes share the workspace's file system. Only paths and counts pass through the driver.

    Args:
        root: The workspace's folder, which every node must see at this path.
        address: The cluster's `HOST:PORT`. By default `RAY_ADDRESS`, else the cluster that runs here.
        workers: Tasks at a time. By default the cluster's CPUs.
    """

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
        self._root = user_path(root).resolve()
        self._check(self._root, nodes)

    def _check(self, root: Path, nodes: list[dict[str, Any]]) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        root.mkdir(parents=True, exist_ok=True)
        probe, look, faults = root / f".probe-{secrets.token_hex(8)}", self._ray.remote(_trouble), []
        probe.touch()
        try:
            pins = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
            answers = [look.options(num_cpus=0, scheduling_strategy=pin).remote(str(probe), release()) for pin in pins]
            for node, answer in zip(nodes, answers):
                try:
                    trouble = self._ray.get(answer)
                except self._ray.exceptions.RayTaskError:
                    trouble = "has no corpus, or another version of it"
                except self._ray.exceptions.RayError:
                    trouble = None  # It has left the cluster since.
                if trouble:
                    faults.append(
                        f"node {node['NodeManagerHostname']} ({node['NodeName']}, {node['NodeID'][:8]}) {trouble}"
                    )
        finally:
            probe.unlink()
        if faults:
            raise refusal(faults, root)

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        ray = self._ray
        run = ray.remote(max_retries=self.RETRIES, scheduling_strategy="SPREAD")(_run_remotely)
        pending, results = list(enumerate(items))[::-1], {}
        name = unique_name()
        running: dict[Any, int] = {}
        try:
            while pending or running:
                while pending and len(running) < self.workers:
                    index, item = pending.pop()
                    running[run.remote(task, item, f"{name}-{index}", release(), self._root)] = index
                [ready], _ = ray.wait(list(running))
                if isinstance(outcome := ray.get(ready), Exception):
                    raise outcome
                results[running.pop(ready)] = outcome.result
                tick(outcome.work)
                tell_finished(tick, outcome.result)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise CorpusError(
                f"Ray lost a task for good ({type(error).__name__}); run the same command again"
            ) from None
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
        look_again(self._root)
        return [results[index] for index in range(len(items))]
