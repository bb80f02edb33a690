"""Ways to run the same tasks. An executor has one method, a map, and none changes a result."""

from corpus_cli.executors.local import Processes, Threads, usable_cores
from corpus_cli.executors.ray import Ray
from corpus_cli.executors.slurm import Slurm

__all__ = ["Processes", "Ray", "Slurm", "Threads", "usable_cores"]
