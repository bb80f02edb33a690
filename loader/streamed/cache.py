"""A cache of blocks that any number of processes share, within a limit.

An entry is a folder with two locks. All who read or build it share `use`, and eviction needs that lock alone. One
builder at a time holds `build`. A builder claims its room before it writes, so the limit holds at every moment.

Processes that need different windows could fill the cache and wait for each other for ever. So one that finds no room
lets go of what it has, and queues for `turn`. Only the holder of `turn` waits for room. If that lasts it takes
`starved`, which asks the others to let go of the windows that they are not reading at that moment.

The locks are backed by leases, so all this holds across nodes on any shared file system.
"""

import os
import random
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import locked
from corpus_cli.core.scratch import clear_leftovers
from corpus_cli.core.settings import format_size
from corpus_cli.core.tasks import advance
from loader.streamed.leases import Leases, is_leased

T = TypeVar("T")
GRACE = 2.0  # Seconds for the other ranks to leave the last window by themselves.
MAX_WAIT_FOR_ROOM = 600.0
SLACK_SHARE = 16  # A full cache of many entries frees one part in so many at a time.
KEY_PATTERN = "[0-9a-f]" * 32  # Whatever else lies among the entries is the user's.
_jitter = random.SystemRandom()


class CacheEntry(NamedTuple, Generic[T]):
    key: str
    load: Callable[[Path], T | None]  # What the folder holds, or None if it is absent, unfinished or corrupt.
    build: Callable[[Path, Callable[[int], None]], None]  # It calls its second argument with all the room it needs.


class NoRoom(Exception):
    pass


def _file_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # A builder clears what a killed one left.
                total += os.lstat(f"{parent}/{name}").st_size
    return total


def _claim_of(folder: Path) -> int:
    with suppress(OSError, ValueError):
        return int((folder / "claim").read_text())
    return 0


def _size(folder: Path) -> int:
    """What an entry takes: its claim while it is built, and then its files."""
    return _claim_of(folder) or _file_bytes(folder)


def tries() -> Iterator[float]:
    """The seconds waited so far, again and again, with growing pauses."""
    started, delay = time.monotonic(), 0.002
    while True:
        yield time.monotonic() - started
        time.sleep(delay * _jitter.uniform(0.5, 1))
        delay = min(1.2 * delay, 0.5)
        advance(0)


class Cache:
    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder, self.limit = folder, limit
        self.counts: Counter[str] = Counter()
        self._entries, self._locks = folder / "blocks", folder / "locks"
        self._total, self._has_counted = self._locks / "total", False  # At least what the entries take, in bytes.
        self._held: list[int] = []  # The sizes of the entries that this loader needs now.
        self._guard = threading.Lock()
        self._leases = Leases()
        self._locked = locked if limit is None else self._leases.locked  # With no limit nothing is evicted, or counted.

    def count(self, name: str, amount: int = 1) -> None:
        with self._guard:
            self.counts[name] += amount

    def check_room(self, needed: int) -> None:
        if self.limit is not None and needed > self.limit:
            raise UsageError(
                f"cache_limit is {format_size(self.limit)}, too small for one window of blocks, which needs about "
                f"{format_size(needed)}; raise it, or lower shuffle_window or block_size"
            )

    def is_starved(self) -> bool:
        """Whether some process cannot go on until others let go of their windows."""
        if self.limit is None:
            return False
        with suppress(BlockingIOError), locked(self._locks / "starved", shared=True, wait=False):
            return is_leased(self._locks / "starved")
        return True

    @contextmanager
    def _use(self, entry: CacheEntry[T], claim: Callable[[Path, int], int] | None) -> Iterator[tuple[T, Path]]:
        """It raises BlockingIOError if the entry is not there, and another builds it or there is no `claim`."""
        folder = self._entries / entry.key
        with self._locked(self._locks / f"{entry.key}.use", shared=True):
            if (value := entry.load(folder)) is None:
                if not claim:
                    raise BlockingIOError
                with self._leases.locked(self._locks / f"{entry.key}.build", wait=False):
                    if (value := entry.load(folder)) is None:
                        value = self._build(entry, folder, claim)
            with suppress(OSError):  # Another user's entry, or a read-only cache.
                os.utime(folder, (now := time.time(), now))
            yield value, folder

    def _build(self, entry: CacheEntry[T], folder: Path, claim: Callable[[Path, int], int]) -> T:
        claimed = 0

        def need(size: int) -> None:
            nonlocal claimed
            if size > claimed:
                claimed = claim(folder, size)

        clear_leftovers(folder)
        try:
            entry.build(folder, need)
        finally:
            self._settle(folder)
        if (value := entry.load(folder)) is None:
            raise CorpusError(f"{folder} does not read back as it was written; check that disk")
        return value

    def _claim(self, folder: Path, size: int, spare_since: float | None = None) -> int:
        """Make room for an entry of `size`, evicting the least recently used ones that nobody uses."""
        if spare_since is None:
            self.check_room(sum(self._held) + size)
        with self._locked(self._locks / "room"):
            folder.mkdir(parents=True, exist_ok=True)
            granted = size + size // 4  # Some to grow into.
            if self.limit is None:
                self._total.unlink(missing_ok=True)
            else:
                others = self._others_take(folder)
                if others is None or others + size > self.limit:
                    others = self._evict(folder, self.limit - size, spare_since)
                granted = min(granted, self.limit - others)
                self._total.write_text(str(others + granted))
            (folder / "claim").write_text(str(granted))
            return granted

    def _others_take(self, folder: Path) -> int | None:
        """By the running total. It is not trusted until this process has counted the entries once."""
        with suppress(OSError, ValueError):
            return int(self._total.read_text()) - _claim_of(folder) if self._has_counted else None
        return None

    def _evict(self, folder: Path, most: int, spare_since: float | None) -> int:
        """Bring the other entries down to `most` bytes, and return what they take.

        This looks at every entry. So a large cache frees some more among its older half, and then needs no look for
        as long as that lasts.
        """
        entries = (path for path in self._entries.glob(KEY_PATTERN) if path != folder and path.is_dir())
        others = sorted((path.stat().st_mtime, path, _size(path)) for path in entries)
        total = sum(taken for *_, taken in others)
        slack = most // SLACK_SHARE if total > most and len(others) > 2 * SLACK_SHARE else 0
        for place, (used, other, taken) in enumerate(others):
            if total <= most - slack * (2 * place < len(others)) or (spare_since is not None and used >= spare_since):
                break
            with suppress(BlockingIOError), self._locked(self._locks / f"{other.name}.use", wait=False):
                shutil.rmtree(other)
                total -= taken
        self._has_counted = True
        self._total.write_text(str(total + _size(folder)))
        if total > most:
            raise NoRoom
        return total

    def _settle(self, folder: Path) -> None:
        """From now on an entry takes what its files do, and not what it claimed."""
        with self._locked(self._locks / "room"):
            if (folder / "claim").exists() and (others := self._others_take(folder)) is not None:
                self._total.write_text(str(others + _file_bytes(folder)))
            (folder / "claim").unlink(missing_ok=True)

    def _await_room(self, starving: ExitStack, folder: Path, size: int) -> int:
        waits = tries()
        while (waited := next(waits)) < MAX_WAIT_FOR_ROOM:
            with suppress(NoRoom):
                return self._claim(folder, size)
            if waited > GRACE and not self.is_starved():
                starving.enter_context(self._locked(self._locks / "starved"))
        raise CorpusError(
            f"{self.folder} is full of blocks that other processes use; raise cache_limit, or give each job its own "
            "cache_dir"
        )

    def warm(self, entry: CacheEntry[T], spare_since: float) -> None:
        """Build an entry ahead of need, unless another is at it. NoRoom spares the entries used since that time."""
        with suppress(BlockingIOError), self._use(entry, partial(self._claim, spare_since=spare_since)):
            pass

    def peek(self, entry: CacheEntry[T]) -> T | None:
        """What an entry holds, if it is there. It may be evicted at any moment."""
        with suppress(BlockingIOError), self._use(entry, None) as (value, _):
            return value
        return None

    def hold(self, entries: list[CacheEntry[T]], stack: ExitStack) -> list[T]:
        """The entries' contents, safe from eviction until the stack closes. Processes share out the building."""
        with suppress(NoRoom):
            return self._gather(entries, stack, self._claim, gives_way=True)
        with ExitStack() as turn:
            for _ in tries():
                with suppress(BlockingIOError):
                    turn.enter_context(self._locked(self._locks / "turn", wait=False))
                    break
            return self._gather(entries, stack, partial(self._await_room, turn), gives_way=False)

    def _gather(
        self, entries: list[CacheEntry[T]], stack: ExitStack, claim: Callable[[Path, int], int], gives_way: bool
    ) -> list[T]:
        """Hold all of the entries, or none."""
        values: dict[int, T] = {}
        with nullcontext() if self.limit is None else self._leases.renewing(), ExitStack() as held:
            # What is there is held first, so that building the rest cannot evict it.
            for way in chain([None], (claim for _ in tries())):
                if gives_way and self.is_starved():
                    raise NoRoom
                for index, entry in enumerate(entries):
                    if index not in values:
                        with suppress(BlockingIOError):
                            values[index], folder = held.enter_context(self._use(entry, way))
                            self._held.append(size := _file_bytes(folder))
                            held.callback(self._held.remove, size)
                if len(values) == len(entries):
                    break
            stack.push(held.pop_all())
        return [values[index] for index in range(len(entries))]
