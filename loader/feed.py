"""A rank's batches from a position on, and the thread that makes them ahead."""

import atexit
import time
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

import torch

from corpus_cli.core.errors import CorpusError
from loader.batches import BatchFormat, MicroBatch
from loader.cutting import Cut
from loader.order.ranks import Ranks
from loader.order.sequence import Order, ValidationOrder
from loader.order.share import Share
from loader.prefetch import Prefetcher, to_device
from loader.state import EndSeen, SourceState

TOKENS_AHEAD = 1 << 21  # In the batches that wait for the trainer.
MAX_LOOKAHEAD = 16_384  # Rows that are located at a time.
MAX_LOOKAHEAD_STREAMED = 512  # Copying streamed rows costs more than locating.
MAX_TOKENS_LOCATED = 1 << 25  # A long row may have thousands of pieces and masks, which all take memory.
MAX_TOKENS_WITH_STRETCHES = 1 << 23
REMOTE_LOOKAHEAD = 256  # Rows that are asked for together, which is enough to keep the connections busy.
CACHE_STATS = ("cache_hits", "cache_misses", "bytes_fetched", "bad_records", "tail_tokens")
# What has been consumed: whole steps, micro-batches of the next, and the sources' states after the whole steps.
Position = tuple[int, int, dict[str, SourceState]]
Batches = Iterator[tuple[MicroBatch, Position]]


def make_batches(order: Order, share: Share, span_format: BatchFormat, eos_id: int, position: Position) -> Batches:
    """It locates one step at first, so that the first batch comes at once, and then ever more at a time."""
    step, served, sources = position
    schedule, changes, count = order.schedule, share.changes(order.schedule), 1
    max_tokens = MAX_TOKENS_WITH_STRETCHES if span_format.needs_stretches else MAX_TOKENS_LOCATED
    max_rows = min(MAX_LOOKAHEAD_STREAMED if order.streamed else MAX_LOOKAHEAD, max(1, max_tokens // schedule.span))
    if not order.streamed:  # Each source costs the same few hundred NumPy calls, however few of the rows it has.
        max_rows *= min(8, 1 + len(order.sources) // 12)
    if order.fetcher:
        count = max_rows = min(max_rows, REMOTE_LOOKAHEAD)
    while steps := share.steps_from(step, count, order.steps):
        order.check_step(steps.start + 1)
        interval, shape = schedule.at(steps.start), share.shape(schedule, steps.start)
        stop = min([schedule.max_steps, *changes[bisect_right(changes, steps.start) :][:1]])
        steps = steps[: min(stop - steps.start, max(1, max_rows * share.ranks // interval.batch_size))]
        # A streamed source must not wait for a window that the trainer does not need yet.
        if len(steps) > 1 and not order.stays_in_windows(sources, steps.stop):
            count = len(steps) // 2
            continue
        wanted = share.rows(interval, steps)
        is_cut = interval.context_length < schedule.span or (interval.served and steps.start == interval.step)
        cut = Cut(wanted, interval, schedule.span) if is_cut else None
        try:
            rows = order.read(cut.spans if cut else wanted, span_format.needs_stretches)
            order.follow(steps.stop)
        except EndSeen:
            order.rebuild_mixture()
            continue
        after = order.source_states(steps.stop)
        row_format = replace(
            span_format, context_length=interval.context_length, micro_batch_size=shape.micro_batch_size
        )
        micro_batches = shape.accumulation_steps
        for index, batch in enumerate(cut.batches(rows, row_format, eos_id) if cut else row_format.batches(rows)):
            if index >= served:
                done, begun = divmod(index + 1, micro_batches)
                # `sources` belongs to `step`, which lies before any skipped steps.
                yield batch, (steps.start + done if done else step, begun, sources if begun else after)
        step, served, sources = steps.stop, 0, after
        count = min(4 * count, max_rows * share.ranks)


class Feed:
    """Where a loader stands, and the batches from there on. `span_format` is that of a batch of one whole span."""

    def __init__(
        self, order: Order, share: Share, span_format: BatchFormat, eos_id: int, device: torch.device | None
    ) -> None:
        self._order, self._share, self._format = order, share, span_format
        self._eos_id, self._device = eos_id, device
        self._batches: Batches | None = None
        self._prefetcher: Prefetcher | None = None
        self.position: Position = (0, 0, order.source_states(0))
        self._loop: object = None  # Marks the newest iterator, until it ends.
        self._served, self._first_wait, self._waited = 0, 0.0, 0.0
        self._cache = next((source.cache for source in order.streamed.values()), None)
        if self._cache:
            self._cache.check_room(sum(source.window_bytes for source in order.streamed.values()))

    @property
    def step(self) -> int:
        """The step of the next batch, after any skipped steps."""
        return next(iter(self._share.steps_from(self.position[0], 1, None)), self.position[0])

    def loop(self, ranks: Ranks) -> Generator[MicroBatch, None, None]:
        restarts = isinstance(self._order, ValidationOrder)
        if restarts and self._loop:
            self.seek(0)
        self._loop = loop = object()
        is_confirmed = False
        try:
            while True:
                is_confirmed = is_confirmed or ranks.confirm()
                if (batch := self._take()) is None:
                    return
                yield batch
        finally:
            if self._loop in (loop, None):  # An abandoned iterator may be collected in the middle of a newer loop.
                self._loop = None
                self.close()
                if restarts:
                    self.seek(0)

    def by_step(self, batches: Generator[MicroBatch, None, None]) -> Iterator[tuple[int, list[MicroBatch]]]:
        """Group the batches of a loop over this feed."""
        with closing(batches):
            for first in batches:
                done, begun, _ = self.position
                step = self.step if begun else done - 1
                rest = self._share.shape(self._order.schedule, step).accumulation_steps - begun if begun else 0
                yield step, [first, *islice(batches, rest)]

    def _take(self) -> MicroBatch | None:
        """The next batch, or None at the end."""
        started = time.perf_counter()
        if self._prefetcher and self._prefetcher.is_inherited:
            self.restart()
        item = next(self._batches or self._start(), None)
        if item is None:
            return None
        batch = to_device(item[0], self._device) if self._device else item[0]
        self.position = item[1]
        if self._served:
            self._waited += time.perf_counter() - started
        else:
            self._first_wait = time.perf_counter() - started
        self._served += 1
        return batch

    def _start(self) -> Batches:
        self._batches = make_batches(self._order, self._share, self._format, self._eos_id, self.position)
        if self._device or self._order.streamed or self._order.fetcher:
            depth = max(2, min(256, TOKENS_AHEAD // self._share.largest_batch(self._order.schedule, self.position[0])))
            self._batches = self._prefetcher = Prefetcher(self._batches, depth)
            atexit.register(self.close)
        return self._batches

    def close(self) -> None:
        prefetcher, streamed = self._prefetcher, self._order.streamed.values()
        is_inherited = prefetcher and prefetcher.is_inherited
        if is_inherited and streamed:
            return  # The blocks are the parent's, and its threads may have held any lock at the fork.
        self._batches = self._prefetcher = None
        for source in streamed:
            source.stop()
        if prefetcher and not is_inherited:
            prefetcher.close()
            atexit.unregister(self.close)
        for source in streamed:
            source.close()
        if self._order.fetcher:
            self._order.fetcher.close()

    def restart(self) -> None:
        """Drop what was made ahead, so that the next batch is made from `position`."""
        self.close()
        if self._prefetcher:
            raise CorpusError(
                "this process was forked while the loader was streaming, and has none of its threads",
                "make a loader in the child and give it this one's state_dict(), or call close() before the fork",
            )

    def seek(self, step: int) -> None:
        self.restart()
        self.position = (step, 0, self._order.source_states(step))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A streamed source holds one window at a time, so its thread must stop while other steps are looked at."""
        if self._order.streamed:
            self.restart()
        try:
            yield
        finally:
            if self._order.streamed:
                self.close()

    def stats(self) -> dict[str, float]:
        waits = {"first_batch_seconds": self._first_wait, "wait_seconds": self._waited}
        counts = dict.fromkeys(CACHE_STATS, 0) | dict(self._cache.counts if self._cache else {})
        counts["bytes_fetched"] += self._order.fetcher.bytes_fetched if self._order.fetcher else 0
        return {"batches": self._served, **waits, **counts}
