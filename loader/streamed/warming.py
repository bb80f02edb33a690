"""The threads that build a stream's blocks ahead of need."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from corpus_cli.core.tasks import Stopped, advance, stopping
from loader.streamed.cache import Cache, CacheEntry
from loader.threads import join, start

THREADS = 2  # One can fetch while the other tokenizes.
WATCH_EVERY = 0.25  # Seconds.


class Warmer:
    """`give_way` is called while another process has no room for its window: our trainer may be waiting for it."""

    def __init__(self, cache: Cache, give_way: Callable[[], None]) -> None:
        self._cache, self._give_way = cache, give_way
        self._guard, self._stop = threading.Lock(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._working, self._watching = 0, False
        self._wanted: tuple[Callable[[], Iterator[CacheEntry]], int, float] | None = None

    def want(self, entries: Callable[[], Iterator[CacheEntry]], threads: int = THREADS) -> None:
        """Build these next. Threads end when they run out of work."""
        with self._guard:
            self._wanted = entries, threads, time.time()
            self._threads = list(filter(threading.Thread.is_alive, self._threads))
            self._start_workers(1)
            if self._cache.limit is not None and not self._watching:
                self._watching = True
                self._start(self._watch)

    def _start_workers(self, threads: int) -> None:
        while self._working < threads:
            self._working += 1
            self._start(self._work)

    def _start(self, task: Callable[[threading.Event], None]) -> None:
        self._threads.append(start("blocks", task, self._stop))

    def _watch(self, stop: threading.Event) -> None:
        while not stop.wait(WATCH_EVERY):
            with suppress(OSError):  # The window that needs the cache reports it.
                if self._cache.is_starved():
                    self._give_way()

    def _work(self, stop: threading.Event) -> None:
        done = None
        while True:
            with self._guard:
                if stop.is_set() or self._wanted is done or not self._wanted:
                    self._working -= not stop.is_set()
                    return
                done = entries, threads, since = self._wanted
            # A fault here loses nothing: the window that needs the block meets it again, and raises it.
            with stopping(stop), suppress(Exception, Stopped):
                for entry in entries():
                    advance(0)
                    self._cache.warm(entry, since)
                    with self._guard:  # The block that is needed first has had the processor to itself.
                        self._start_workers(0 if stop.is_set() else threads)
                        if self._wanted is not done:
                            break

    def stop(self) -> None:
        self._stop.set()

    def close(self) -> None:
        with self._guard:
            self._stop.set()
            self._stop, self._working, self._watching, threads = threading.Event(), 0, False, self._threads
        for thread in threads:
            join(thread)
