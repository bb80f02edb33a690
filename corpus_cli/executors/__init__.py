"""Ways to run the same tasks. An executor has one method, a map, and none changes a result."""

from corpus_cli.executors.local import Processes, Threads, usable_cores
from corpus_cli.executors.ray import Ray

__all__ = ["Processes", "Ray", "Threads", "usable_cores"]
