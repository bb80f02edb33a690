"""The windows of order version 2, which are sized by their text. They are part of the stored format.

1. Up to `shuffle_window` strands wait in a queue. The one in front gives its next block and goes to the back. Once it
   has no more, the pass's next strand takes its place there.
2. A window takes blocks until it has about `shuffle_window` times `block_size` of text. A run's first window is one
   small block, and its next ones double in size.
3. With `concat`, the tail that fills no row begins the next window. So a pass drops one tail, as a prepared one does.

A window is known by the queue as it stood before the block with its first id. So a resume tokenizes that window's
blocks and no others, and the blocks in the queue can be built side by side.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from msgspec import UNSET

from corpus_cli.core.net.remote import SourceFile
from loader.options import Options
from loader.state import Cursor, Lane, Queue, ShuffleWindow, WindowStart
from loader.streamed import strands
from loader.streamed.blocks import BlockReceipt, Blocks, estimated_text
from loader.streamed.cache import Cache, CacheEntry, tries
from loader.streamed.contents import Contents, Held
from loader.streamed.strands import Strand, Strands
from loader.streamed.text_blocks import MAX_WHOLE, TextBlocks
from loader.streamed.warming import THREADS, Warmer

MAX_BLOCKS = 16  # In a window, times `shuffle_window`. Each holds a file open.
MIN_TEXT = 32  # In a window, in bytes for each id of a row. `best_fit` would pad a window of less than a few rows.


class _Walk(NamedTuple):
    """A window's blocks: the queue before each and after the last, and their counts of ids."""

    start: tuple[int, int]  # The window's pass and index.
    queues: list[Queue]
    tokens: list[int]


class TextWindows:
    name = "text"

    def __init__(
        self, name: str, files: Sequence[SourceFile], blocks: Blocks, options: Options, cache: Cache, warmer: Warmer
    ) -> None:
        self._files, self._blocks, self._options, self._cache, self._warmer = files, blocks, options, cache, warmer
        self._strands, self._text_blocks = Strands(name, files, blocks, options), TextBlocks(blocks, options, cache)
        self._walked: _Walk | None = None
        self._prefetched = options.prefetch * self._least_text(1, 0)

    @property
    def window_bytes(self) -> int:
        """About what the largest window takes, with the block that it carries and one download."""
        most = max(self._least_text(1, 0), self._options.block_size) + 2 * self._options.block_size
        text = min(most, sum(map(estimated_text, self._files)))
        fetched = (file.size or 0 for file in self._files if file.pack or not file.is_local)
        return self._blocks.room_for(text, self._options.shuffle_window + 1) + min(MAX_WHOLE, max(fetched, default=0))

    def _least_text(self, epoch: int, index: int) -> int:
        """Blocks are only about `block_size`, so a window ends half a block short of its size."""
        options = self._options
        text = options.shuffle_window * options.block_size - options.block_size // 2
        if not epoch:
            text = min(text, strands.FIRST_BLOCK << min(index, 64) >> 1)
        return max(text, MIN_TEXT * options.context_length)

    def _strand(self, epoch: int, lane: Lane) -> Strand:
        return self._strands.of_group(epoch, lane.group)[lane.index]

    def _entry(self, epoch: int, lane: Lane) -> CacheEntry:
        return self._text_blocks.entry(self._strand(epoch, lane), lane.cursor)

    def _filled(self, epoch: int, lanes: list[Lane], group: int, index: int) -> Queue:
        while len(lanes) < self._options.shuffle_window and group < self._strands.groups:
            if index < len(self._strands.of_group(epoch, group)):
                lanes, index = [*lanes, Lane(group, index, Cursor())], index + 1
            else:
                group, index = group + 1, 0
        return Queue(lanes, group, index)

    def _next(self, epoch: int, queue: Queue, front: BlockReceipt) -> Queue:
        first, *rest = queue.lanes
        again = [Lane(first.group, first.index, front.following)] if front.following else []
        return self._filled(epoch, rest + again, queue.group, queue.index)

    def _start(self, window: ShuffleWindow) -> WindowStart:
        return WindowStart(self._filled(window.epoch, [], 0, 0)) if window.start is UNSET else window.start

    def _walk(self, window: ShuffleWindow) -> _Walk:
        """Each block is built and let go. To hold some while waiting for room for others could deadlock."""
        if self._walked and self._walked.start == (window.epoch, window.index):
            return self._walked
        start, epoch, missing = self._start(window), window.epoch, self._least_text(window.epoch, window.index)
        queues, tokens = [start.queue], list[int]()
        # Under a limit, later blocks could take the room of this window's, which nothing holds yet.
        wanted = missing + (self._prefetched if self._cache.limit is None else 0)
        threads = THREADS if self._walked else 1  # The first window is waited for, and this thread builds it too.
        self._warmer.want(partial(self._ahead, epoch, start.queue, start.carried, wanted, epoch), threads)
        most = start.carried + MAX_BLOCKS * self._options.shuffle_window
        while queues[-1].lanes and missing > 0 and len(tokens) < most:
            with ExitStack() as stack:
                [(_, made)] = self._cache.hold([self._entry(epoch, queues[-1].lanes[0])], stack)
            missing -= made.text if len(tokens) >= start.carried else 0
            queues.append(self._next(epoch, queues[-1], made))
            tokens.append(made.file.token_count)
        self._walked = _Walk((epoch, window.index), queues, tokens)
        return self._walked

    def hold(self, window: ShuffleWindow, stack: ExitStack) -> Contents:
        (_, queues, _), start = self._walk(window), self._start(window)
        lanes = [queue.lanes[0] for queue in queues[:-1]]
        found = self._cache.hold([self._entry(window.epoch, lane) for lane in lanes], stack)
        parts = [self._strand(window.epoch, lane).parts for lane in lanes]
        blocks = [Held(folder, made, its) for (folder, made), its in zip(found, parts)]
        return Contents(blocks, start.carried, start.skipped, drops_tail=not queues[-1].lanes)

    def after(self, window: ShuffleWindow) -> ShuffleWindow:
        (_, queues, tokens), rows = self._walk(window), window.rows or 0
        if not queues[-1].lanes:
            return ShuffleWindow(window.epoch + 1, 0, 0, window.first_row + rows)
        start = WindowStart(queues[-1])
        if self._options.packing == "concat":  # The tail begins with the last row's last label.
            tail = self._start(window).skipped + rows * self._options.context_length
            spent = [stop for stop in accumulate(tokens) if stop <= tail]
            start = WindowStart(queues[len(spent)], len(tokens) - len(spent), tail - max(spent, default=0))
        return ShuffleWindow(window.epoch, 0, window.index + 1, window.first_row + rows, start=start)

    def prefetch(self, window: ShuffleWindow, last_epoch: int) -> None:
        """Build as much text after this window as `prefetch` whole windows have."""
        queue = self._walk(window).queues[-1]
        self._warmer.want(partial(self._ahead, window.epoch, queue, 0, self._prefetched, last_epoch))

    def _ahead(self, epoch: int, queue: Queue, carried: int, text: int, last_epoch: int) -> Iterator[CacheEntry]:
        """The blocks to build for so much text after the carried blocks. Each comes again until it is there."""
        for _ in range(carried + (1 + self._options.prefetch) * MAX_BLOCKS * self._options.shuffle_window):
            if not queue.lanes and epoch < last_epoch:
                queue = self._filled(epoch := epoch + 1, [], 0, 0)
            if text <= 0 or not queue.lanes:
                return
            entries, sure = [], 0  # The blocks in the queue that are needed even if those before them are full.
            for place, lane in enumerate(queue.lanes):
                if sure < text:
                    entries.append(self._entry(epoch, lane))
                    size = self._strand(epoch, lane).border_after(lane.cursor.text) - lane.cursor.text
                    sure += size if place >= carried else 0
            turns = (entry for _ in tries() for entry in entries)
            while not (front := self._cache.peek(entries[0])):
                yield next(turns)
            text, carried = text - (0 if carried else front[1].text), max(0, carried - 1)
            queue = self._next(epoch, queue, front[1])

    def close(self) -> None:
        self._text_blocks.close()
