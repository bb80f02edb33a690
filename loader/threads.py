"""The loader's background threads."""

import threading
from collections.abc import Callable

PREFIX = "corpus-"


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
