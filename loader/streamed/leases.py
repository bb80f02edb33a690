"""Locks for the block cache that hold across nodes even where the file system's own do not.

Beside the lock, its holder leaves a file, and then looks for those of other nodes. Of two that come at once, at least
one sees the other and steps back. A thread keeps the files fresh, so those of a killed process lapse.
"""

import errno
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from corpus_cli.core.file_locks import READ_ONLY, locked
from corpus_cli.core.scratch import is_foreign, unique_name
from loader.threads import start

RENEW_SECONDS = 5.0
LAPSE_SECONDS = 45.0
_jitter = random.SystemRandom()


def _folder(lock: Path) -> Path:
    return lock.with_name(f"{lock.name}.leases")


def is_leased(lock: Path, kinds: tuple[str, ...] = ("alone",), now: float | None = None) -> bool:
    """Whether another node holds the lock in one of these ways. `now` is by the file server's clock."""
    names = []
    with suppress(FileNotFoundError):
        names = os.listdir(_folder(lock))
    for path in (_folder(lock) / name for name in names if name.startswith(kinds) and is_foreign(name)):
        with suppress(FileNotFoundError), path.open("rb") as file:  # Opened, as NFS may answer a stat from its cache.
            if (now or time.time()) - os.fstat(file.fileno()).st_mtime < LAPSE_SECONDS:
                return True
            with suppress(OSError):
                path.unlink()
    return False


class Leases:
    def __init__(self) -> None:
        self._held: set[Path] = set()
        self._users = 0
        self._guard = threading.RLock()  # The garbage collector may end a lease in a thread that is taking one.
        self._renewer: tuple[threading.Thread, threading.Event] | None = None

    def _renew(self, stop: threading.Event) -> None:
        while not stop.wait(RENEW_SECONDS):
            for path in self._held.copy():
                with suppress(OSError):
                    path.touch()
                    if path not in self._held:  # It has ended meanwhile.
                        path.unlink()

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """One thread serves all the leases within it. To start and join one for each would keep others waiting."""
        with self._guard:
            self._users += 1
            if not (self._renewer and self._renewer[0].is_alive()):
                self._renewer = start("leases", self._renew, stop := threading.Event()), stop
        try:
            yield
        finally:
            with self._guard:
                self._users -= 1
                renewer, self._renewer = (None, self._renewer) if self._users else (self._renewer, None)
            if renewer:
                renewer[1].set()
                if renewer[0] is not threading.current_thread():  # It waits for no other, so any thread may join it.
                    renewer[0].join()

    def _end(self, path: Path, owner: int) -> None:
        self._held.discard(path)
        if os.getpid() == owner:  # A forked child must not end its parent's lease.
            path.unlink(missing_ok=True)

    def _take(self, stack: ExitStack, lock: Path, shared: bool) -> bool:
        path = _folder(lock) / f"{'shared' if shared else 'alone'}.{unique_name()}"
        try:
            path.parent.mkdir(exist_ok=True)
            path.touch()
        except OSError as error:
            if error.errno in READ_ONLY:
                return True
            raise
        with ExitStack() as mine:
            mine.callback(self._end, path, os.getpid())
            if is_leased(lock, ("alone",) if shared else ("alone", "shared"), path.stat().st_mtime):
                return False
            self._held.add(path)
            stack.push(mine.pop_all())
        return True

    @contextmanager
    def locked(self, lock: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
        """As the plain `locked`."""
        with ExitStack() as renewal, locked(lock, shared=shared, wait=wait), ExitStack() as stack:
            # Only now: hundreds of ranks may poll for this lock, and a thread for each try would starve its holder.
            renewal.enter_context(self.renewing())
            pause = 0.004
            while not self._take(stack, lock, shared):
                if not wait:
                    raise BlockingIOError(errno.EAGAIN, "another node holds it", str(lock))
                time.sleep(_jitter.uniform(0, pause := min(1.5 * pause, 0.5)))
            yield
