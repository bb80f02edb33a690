"""The windows of order version 1, which count files and not text. They are part of the stored format.

Each pass permutes the files and takes them in groups of `shuffle_window`. A group's blocks are interleaved: the first
of each file, then the second of each, and so on. Each `shuffle_window` of those make a window, whose tail is dropped.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import pairwise, zip_longest

import numpy as np

from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.settings import MIB
from loader.options import Options
from loader.permutation import key_of, permute, shuffled
from loader.state import ShuffleWindow
from loader.streamed.blocks import Block, Blocks, by_ranges, download_bytes, estimated_text
from loader.streamed.cache import Cache, CacheEntry
from loader.streamed.contents import Contents, Held
from loader.streamed.warming import Warmer

SLOW_START = 16 * MIB  # A larger first window comes in parts of 1, 1, 2, 4... blocks, so that training starts sooner.


class FileWindows:
    name = "files"

    def __init__(
        self, name: str, files: Sequence[SourceFile], blocks: Blocks, options: Options, cache: Cache, warmer: Warmer
    ) -> None:
        self._files, self._blocks, self._options, self._cache, self._warmer = files, blocks, options, cache, warmer
        self._name, self._group = name, lru_cache(maxsize=4)(self._windows_of)

    @property
    def window_bytes(self) -> int:
        """About what the largest window takes, with one download beside it."""
        block_size, count = self._options.block_size, self._options.shuffle_window
        texts: list[int] = []
        for file in self._files:
            whole, rest = divmod(estimated_text(file), block_size) if by_ranges(file) else (0, estimated_text(file))
            joined = rest if whole and rest < block_size // 2 else 0
            texts += [block_size + joined] * bool(whole) + [block_size] * min(whole - 1, count) + [rest - joined]
        return sum(map(self._blocks.room_for, sorted(texts)[-count:])) + max(map(download_bytes, self._files))

    def _windows_of(self, epoch: int, group: int) -> list[list[Block]]:
        """The windows of one group of files."""
        files, size, seed = self._files, self._options.shuffle_window, (self._options.seed, self._name, epoch)
        places = np.arange(group * size, min((group + 1) * size, len(files)))
        by_file = []
        for index in permute(places, len(files), key_of(*seed, "files")).tolist():
            blocks = self._blocks.of(files[index])
            by_file.append([blocks[i] for i in shuffled(len(blocks), *seed, "blocks", index)])
        interleaved = [block for turn in zip_longest(*by_file) for block in turn if block]
        starts = {*range(0, len(interleaved), size), 0, len(interleaved)}
        if (epoch, group) == (0, 0) and sum(block.size for block in interleaved[:size]) > SLOW_START:
            starts |= {2**power for power in range(size.bit_length()) if 2**power < min(size, len(interleaved))}
        return [interleaved[start:stop] for start, stop in pairwise(sorted(starts))] or [[]]

    def hold(self, window: ShuffleWindow, stack: ExitStack) -> Contents:
        blocks = self._group(window.epoch, window.group)[window.index]
        entries = list(map(self._blocks.entry, blocks))
        self._warmer.want(lambda: reversed(entries[1:]), threads=1)  # It works towards this thread from the other end.
        return Contents([Held(*found, [block]) for block, found in zip(blocks, self._cache.hold(entries, stack))])

    def after(self, window: ShuffleWindow) -> ShuffleWindow:
        first_row = window.first_row + (window.rows or 0)
        if window.index + 1 < len(self._group(window.epoch, window.group)):
            return ShuffleWindow(window.epoch, window.group, window.index + 1, first_row)
        if (window.group + 1) * self._options.shuffle_window < len(self._files):
            return ShuffleWindow(window.epoch, window.group + 1, 0, first_row)
        return ShuffleWindow(window.epoch + 1, 0, 0, first_row)

    def prefetch(self, window: ShuffleWindow, last_epoch: int) -> None:
        """Build as many blocks after this window as `prefetch` whole windows have."""
        self._warmer.want(partial(self._upcoming, window, last_epoch))

    def _upcoming(self, window: ShuffleWindow, last_epoch: int) -> Iterator[CacheEntry]:
        room = self._options.prefetch * self._options.shuffle_window
        while room > 0 and (window := self.after(window)).epoch <= last_epoch:
            blocks = self._group(window.epoch, window.group)[window.index]
            yield from map(self._blocks.entry, blocks[:room])
            room -= len(blocks)

    def close(self) -> None:
        """It keeps no file open between blocks."""
