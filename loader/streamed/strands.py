"""Strands: the pieces of a raw source that are read from their start to their end. They are part of the order.

A strand is a file, a run of row groups of a Parquet file, or a bundle of small files that follow each other in the
listing. Its blocks end where its text passes a multiple of `block_size`. None of that depends on the seed or the pass,
so one tokenized block serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest

import numpy as np

from corpus_cli.core.files import fingerprint
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.settings import KIB
from loader.options import Options
from loader.permutation import key_of, permute, shuffled
from loader.streamed.blocks import Block, Blocks, by_ranges, estimated_text
from loader.threads import cached_property

FIRST_BLOCK = 512 * KIB  # The slowest engine takes a quarter of a second for it.
SMALL_SHARE = 4  # A file is small if this many of its size fit a block.
MAX_BUNDLE = 4096  # Files.
MAX_STARTERS = 16  # Times `shuffle_window`.


@dataclass(frozen=True)
class Strand:
    parts: list[Block]  # The files of a bundle, or else one.
    block_size: int
    starts_small: bool  # Its first block comes in parts that double in size, so that training starts sooner.
    key_of_part: Callable[[Block], str]

    @cached_property
    def key(self) -> str:
        return fingerprint(list(map(self.key_of_part, self.parts)))[:32]

    @cached_property
    def estimated_text(self) -> int:
        return sum(estimated_text(part.file) if part.row_groups is None else part.size for part in self.parts)

    def border_after(self, text: int) -> int:
        """A block that begins after this much of the strand's text ends with the document that reaches the border."""
        size = self.block_size
        if self.starts_small and (early := FIRST_BLOCK << (text // FIRST_BLOCK).bit_length()) <= size:
            return early
        # A run of row groups has a little more than `block_size`, and that little needs no block of its own.
        least = 1 if self.parts[0].row_groups is None else 2
        return size * max(least, text // size + 1)


def bundled(files: Sequence[SourceFile], block_size: int) -> list[Sequence[SourceFile]]:
    """The files in their order: each large one alone, and small ones together for as long as they fit a block."""
    bundles: list[list[SourceFile]] = []
    room = count = -1
    for file in files:
        size, members = estimated_text(file), len(file.members) or 1
        is_small = file.size is not None and size * SMALL_SHARE <= block_size
        if not is_small or size > room or count + members > MAX_BUNDLE:
            bundles.append([])
            room, count = block_size if is_small else -1, 0
        bundles[-1].append(file)
        room, count = room - size, count + members
    return list(bundles)


class Strands:
    """Each pass permutes the files and bundles, and takes them in groups of `shuffle_window`.

    A group's strands are interleaved: the first of each file, then the second of each, and so on. So a strand is found
    from its own group's files.
    """

    def __init__(self, name: str, files: Sequence[SourceFile], blocks: Blocks, options: Options) -> None:
        self._name, self._blocks, self._options = name, blocks, options
        self._bundles = bundled(files, options.block_size)
        self.groups = -(-len(self._bundles) // options.shuffle_window)
        self.of_group = lru_cache(maxsize=4 * options.shuffle_window)(self._of_group)

    def _permuted(self, epoch: int, start: int, count: int) -> list[int]:
        size, key = len(self._bundles), key_of(self._options.seed, self._name, epoch, "files")
        return permute(np.arange(start, min(start + count, size)), size, key).tolist()

    @cached_property
    def _starters(self) -> set[int]:
        """The files and bundles that give a run its first window's worth of text."""
        size, width = self._options.block_size, self._options.shuffle_window
        found, text = set(), 0
        for index in self._permuted(0, 0, MAX_STARTERS * width):
            if text < width * size:
                found.add(index)
                text += min(size, sum(map(estimated_text, self._bundles[index])))
        return found

    def _of_bundle(self, epoch: int, index: int) -> list[Strand]:
        """Those that start small do so in every pass, which then finds their blocks in the cache."""
        options, files = self._options, self._bundles[index]
        if len(files) == 1 and by_ranges(files[0]):
            parts = [[run] for run in self._blocks.of(files[0])]
        else:
            parts = [[Block(file, size=file.size or 0) for file in files]]

        def order(epoch: int) -> list[int]:
            return shuffled(len(parts), options.seed, self._name, epoch, "blocks", index).tolist()

        # Where there are fewer files than a window has blocks, one file's runs fill the other places.
        early = order(0)[: max(1, 1 + options.shuffle_window - len(self._bundles))] if index in self._starters else []
        return [Strand(parts[i], options.block_size, i in early, self._blocks.key) for i in order(epoch)]

    def _of_group(self, epoch: int, group: int) -> list[Strand]:
        width = self._options.shuffle_window
        by_file = [self._of_bundle(epoch, index) for index in self._permuted(epoch, group * width, width)]
        return [strand for turn in zip_longest(*by_file) for strand in turn if strand]
