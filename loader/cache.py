"""A cache of blocks that any number of processes share, within a limit.

An entry is a folder with two locks. All who read or build it share `use`, and eviction needs that lock alone. One
builder at a time holds `build`. A builder claims its room before it writes, so the limit holds at every moment.
"""

import os
import random
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import SCRATCH_PATTERN, locked
from corpus_cli.core.settings import format_size
from corpus_cli.core.tasks import advance

T = TypeVar("T")
LONGEST_WAIT_FOR_ROOM = 600.0
_jitter = random.SystemRandom()


class Entry(NamedTuple, Generic[T]):
    key: str
    load: Callable[[Path], T | None]  # What the folder holds, or None if it is absent, unfinished or corrupt.
    build: Callable[[Path, Callable[[int], None]], None]  # It calls its second argument with all the room it needs.


class NoRoom(Exception):
    pass


def _size(folder: Path) -> int:
    """What an entry takes: its claim while it is built, and then its files."""
    with suppress(OSError, ValueError):
        return int((folder / "claim").read_text())
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Cache:
    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder, self.limit = folder, limit
        self.counts = {"cache_hits": 0, "cache_misses": 0, "bytes_fetched": 0, "bad_records": 0, "tail_tokens": 0}
        self._entries, self._locks = folder / "blocks", folder / "locks"
        self._held: list[int] = []  # The sizes of the entries that this loader needs now.
        self._guard = threading.Lock()

    def count(self, name: str, amount: int = 1) -> None:
        with self._guard:
            self.counts[name] += amount

    def check_room(self, needed: int) -> None:
        if self.limit is not None and needed > self.limit:
            raise UsageError(
                f"cache_limit is {format_size(self.limit)}, too small for one window of blocks, which needs about "
                f"{format_size(needed)} or more; raise it, or lower shuffle_window or block_size"
            )

    @contextmanager
    def _use(self, entry: Entry[T], builds: bool, spare_since: float | None = None) -> Iterator[tuple[T, Path]]:
        """It raises BlockingIOError if the entry is not there and this call is not the one to build it."""
        folder = self._entries / entry.key
        with locked(self._locks / f"{entry.key}.use", shared=True):
            if (value := entry.load(folder)) is None:
                if not builds:
                    raise BlockingIOError
                with locked(self._locks / f"{entry.key}.build", wait=False):
                    if (value := entry.load(folder)) is None:
                        value = self._build(entry, folder, spare_since)
            with suppress(PermissionError):  # Another user's entry.
                os.utime(folder, (now := time.time(), now))
            yield value, folder

    def _build(self, entry: Entry[T], folder: Path, spare_since: float | None) -> T:
        claimed = 0

        def claim(size: int) -> None:
            nonlocal claimed
            if size > claimed:
                self.check_room(sum(self._held) + size if spare_since is None else 0)
                claimed = self._claim(folder, size, spare_since)

        for leftover in folder.glob(SCRATCH_PATTERN):
            leftover.unlink()
        try:
            entry.build(folder, claim)
        finally:
            with locked(self._locks / "room"):
                (folder / "claim").unlink(missing_ok=True)
        if (value := entry.load(folder)) is None:
            raise CorpusError(f"{folder} does not read back as it was written; check that disk")
        return value

    def _claim(self, folder: Path, size: int, spare_since: float | None) -> int:
        """Make room for an entry of `size`, evicting the least recently used ones that nobody uses."""
        with locked(self._locks / "room"):
            folder.mkdir(parents=True, exist_ok=True)
            granted = size + size // 4  # Some to grow into, as each claim looks at every entry.
            if self.limit is not None:
                others = sorted(
                    (path.stat().st_mtime, path, _size(path)) for path in self._entries.iterdir() if path != folder
                )
                room = self.limit - sum(taken for *_, taken in others)
                for used, other, taken in others:
                    if room >= size or (spare_since is not None and used >= spare_since):
                        break
                    with suppress(BlockingIOError), locked(self._locks / f"{other.name}.use", wait=False):
                        shutil.rmtree(other)
                        room += taken
                if room < size:
                    raise NoRoom
                granted = min(granted, room)
            (folder / "claim").write_text(str(granted))
            return granted

    def warm(self, entry: Entry[T], spare_since: float) -> None:
        """Build an entry ahead of need, unless another is at it or it would evict one used since that time."""
        with suppress(BlockingIOError, NoRoom), self._use(entry, True, spare_since):
            pass

    def hold(self, entries: list[Entry[T]], stack: ExitStack) -> list[T]:
        """The entries' contents, safe from eviction until the stack closes. Processes share out the building."""
        values: dict[int, T] = {}
        builds, delay, stuck_since = False, 0.002, time.monotonic()
        while True:
            for index, entry in enumerate(entries):
                try:
                    if index not in values:
                        values[index], folder = stack.enter_context(self._use(entry, builds))
                        self._held.append(size := _size(folder))
                        stack.callback(self._held.remove, size)
                        stuck_since = time.monotonic()
                except BlockingIOError:
                    stuck_since = time.monotonic()
                except NoRoom:
                    if time.monotonic() - stuck_since > LONGEST_WAIT_FOR_ROOM:
                        raise CorpusError(
                            f"{self.folder} is full of blocks that other processes use; raise cache_limit, or give "
                            "each job its own cache_dir"
                        ) from None
            if len(values) == len(entries):
                return [values[index] for index in range(len(entries))]
            if builds:
                time.sleep(delay * _jitter.uniform(0.5, 1))
                delay = min(1.2 * delay, 0.5)
                advance(0)
            builds = True  # What was there is held first, so that building the rest cannot evict it.
