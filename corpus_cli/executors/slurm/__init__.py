"""Run tasks as jobs of a Slurm cluster."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from corpus_cli.core.errors import Flag
from corpus_cli.core.files import user_path
from corpus_cli.core.settings import require
from corpus_cli.core.tasks import Progress, Tick, silent

T = TypeVar("T")
R = TypeVar("R")
DEFAULT_JOBS = 4


class Slurm:
    """For a cluster whose nodes share the workspace's file system. Each map is a few jobs, which end with it.

    Args:
        root: The workspace's folder, which every node must see at this path.
        partition: By default the cluster's.
        time: The limit of each job, as minutes or "4:00:00". One task must fit in it. By default the partition's.
        memory: Of each job, such as "64G". By default the partition's.
        account: The account to charge.
        cpus: Of each job, which runs a task on each. By default those of the partition's smallest node.
        options: Other options of sbatch, such as `["qos=high", "exclusive"]`.
        workers: Tasks at a time, in all jobs together. By default those of four jobs.
        progress: Is told of jobs that wait in the queue or end early.
    """

    queues = True  # So a stage does its small steps in the driver.

    def __init__(
        self,
        root: str | os.PathLike[str],
        partition: str | None = None,
        time: str | int | None = None,
        memory: str | None = None,
        *,
        account: str | None = None,
        cpus: int | None = None,
        options: Sequence[str] = (),
        workers: int | None = None,
        progress: Progress = silent,
    ) -> None:
        from corpus_cli.executors import nodes
        from corpus_cli.executors.slurm import scheduler

        self._root, self._progress = user_path(root).resolve(), progress
        require(workers is None or workers > 0, "--workers must be at least 1")
        require(cpus is None or cpus > 0, (Flag("slurm_cpus"), " must be at least 1"))
        is_plain = str(self._root).isprintable() and not set(str(self._root)) & set("%\\")
        require(is_plain, f"Slurm cannot write logs under {self._root}; choose a path with no % and no backslash")
        self._options = scheduler.sbatch_options(partition, time, memory, account, options)
        scheduler.check_installed()
        self._cpus = cpus or scheduler.node_cpus(partition)
        self.workers = workers or DEFAULT_JOBS * self._cpus
        nodes.release()  # Now, as the files may be upgraded while this process runs.

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        from corpus_cli.executors import nodes
        from corpus_cli.executors.slurm.driver import Driver

        if not items:
            return []
        results = Driver(self._root, self._options, self._cpus, self.workers, self._progress).map(task, [*items], tick)
        nodes.look_again(self._root)
        return results
