"""The loader's background threads."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
PREFIX = "corpus-"


class cached_property(Generic[T]):
    """That of functools without the lock that it has in Python 3.11, which a fork can leave held for good."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, _: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def start(name: str, task: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=task, args=arguments, name=PREFIX + name, daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread) -> None:
    """Wait for a thread that was told to stop. A stalled read can hold it for as long as the network's timeout.

    The garbage collector may close a loader from one of its own threads, which the others could be waiting for.
    """
    if not threading.current_thread().name.startswith(PREFIX):
        thread.join()
