"""A raw source as an endless sequence of rows. The order is part of the stored format.

Each pass permutes the files and takes them in groups of `shuffle_window`. A group's blocks are interleaved: the first
of each file, then the second of each, and so on. Each `shuffle_window` of those make a window, whose rows are permuted.
So a window is found from its own group's files.
"""

import threading
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import pairwise, zip_longest
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from corpus_cli.core import engines
from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.net.remote import unique_names
from corpus_cli.core.settings import MIB, require
from loader.options import Options, as_argument, cache_errors, flags_as_arguments
from loader.permutation import key_of, permute, shuffled
from loader.source import Source
from loader.state import EndSeen, ShuffleWindow, SourceState
from loader.stored.prepared import row_table
from loader.stored.rows import Rows
from loader.stored.tables import RowTable
from loader.stored.token_array import Records, ShardFile, TokenArray
from loader.streamed.blocks import Block, BlockReceipt, Blocks
from loader.streamed.cache import Cache, CacheEntry
from loader.streamed.folder_limit import FolderLimit
from loader.streamed.listing import PinnedFiles, list_source
from loader.streamed.warming import Warmer

WINDOW_CUT = "files"  # The name, in a state, of the way that this module cuts windows.
SLOW_START = 16 * MIB  # A larger first window comes in parts of 1, 1, 2, 4... blocks, so that training starts sooner.


class StreamedSource:
    def __init__(self, name: str, source: Source, vocabulary: Vocabulary, options: Options, cache: Cache) -> None:
        self.name, self._source, self._vocabulary, self._options = name, source, vocabulary, options
        self.cache, self._blocks = cache, Blocks(source.read, vocabulary, options, cache)
        self._held, self._warmer = ExitStack(), Warmer(cache, self._give_way)
        self._reading = threading.RLock()  # While it is free, the window may be let go.
        self._open: tuple[ShuffleWindow, RowTable, np.ndarray] | None = None
        self.excluded = Records()
        self._adopt(self._list({}))
        self.resume(None, None)
        for advice in engines.advice(options.tokenizers, vocabulary, options.engine, bool(options.eos_token)):
            warnings.warn(str(advice.worded(as_argument)), stacklevel=1)

    def _list(self, pins: dict[str, str], by_rules: bool = True) -> PinnedFiles:
        return list_source(self._source, self.cache.folder / "listings", self._options.network, pins, by_rules)

    def _adopt(self, listing: PinnedFiles) -> None:
        self._names = dict(zip(map(id, listing.files), unique_names(listing.files)))
        self.urls = {self._names[id(file)]: file.source for file in listing.files}
        self._limit = FolderLimit(listing.files, self._source.max_bad_fraction)
        self._listing, self._group = listing, lru_cache(maxsize=4)(self._windows_of)
        self.state = SourceState(self.identity_of(listing), pins=listing.pins, ends={}, window_cut=WINDOW_CUT)
        self.state = replace(self.state, folder_rules=listing.files[0].reading is None)

    def identity_of(self, listing: PinnedFiles) -> dict[str, str | int]:
        order = {"block_size": self._options.block_size, "shuffle_window": self._options.shuffle_window}
        separator = {"separator": self._source.separator} if self._source.separator else {}  # Older states have none.
        globs = {name: repr(value) for name in ("include", "exclude") if (value := getattr(self._source.read, name))}
        return {"data": listing.identity, "text_field": self._source.text_field, **separator, **globs, **order}

    def listing_for(self, saved: SourceState) -> PinnedFiles:
        with flags_as_arguments(), cache_errors(self.cache.folder):
            is_same = (saved.pins or {}, saved.folder_rules) == (self._listing.pins, self.state.folder_rules)
            listing = self._listing if is_same else self._list(saved.pins or {}, saved.folder_rules)
        if unknown := self.excluded.keys() - set(unique_names(listing.files)):
            problem = f"exclude= names {min(unknown)}, which the state does not read for {self.name!r}"
            raise UsageError(problem, "take the names from provenance() of the resumed run")
        return listing

    def check_state(self, saved: SourceState | None) -> None:
        if saved and saved.window_cut not in (None, WINDOW_CUT):
            raise CorpusError(
                f"the state cuts {self.name!r} into windows in a way that is newer than this release", "upgrade corpus"
            )
        cap = self._source.epochs
        is_past = cap and saved and saved.window and saved.window.epoch >= cap
        require(not is_past, f"{self.name!r} is already past {cap} passes; to end it, give it weight=0")

    def resume(self, saved: SourceState | None, listing: PinnedFiles | None) -> None:
        if listing:
            self._adopt(listing)
        self._counted = (-1, 0, 0)  # The last window that is in the statistics.
        self.state = replace(self.state, ends=(saved and saved.ends) or {})
        self._seen = [(saved and saved.window) or ShuffleWindow()]  # Every window since the start or the resume.

    @property
    def window_bytes(self) -> int:
        return self._blocks.window_bytes(self._listing.files)

    def _windows_of(self, epoch: int, group: int) -> list[list[Block]]:
        """The windows of one group of files."""
        files, size, seed = self._listing.files, self._options.shuffle_window, (self._options.seed, self.name, epoch)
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

    def _after(self, window: ShuffleWindow) -> ShuffleWindow:
        first_row = window.first_row + (window.rows or 0)
        if window.index + 1 < len(self._group(window.epoch, window.group)):
            return ShuffleWindow(window.epoch, window.group, window.index + 1, first_row)
        if (window.group + 1) * self._options.shuffle_window < len(self._listing.files):
            return ShuffleWindow(window.epoch, window.group + 1, 0, first_row)
        return ShuffleWindow(window.epoch + 1, 0, 0, first_row)

    def _enter(self, window: ShuffleWindow) -> tuple[ShuffleWindow, RowTable, np.ndarray]:
        """Hold a window's blocks, and no others. It gives the window with its row count, its rows, and their order."""
        if self._open and self._open[0] == window:
            return self._open
        options, cache = self._options, self.cache
        self._let_go()
        blocks = self._group(window.epoch, window.group)[window.index]
        entries = list(map(self._blocks.entry, blocks))
        self._warmer.want(lambda: reversed(entries[1:]), threads=1)  # It works towards this thread from the other end.
        held = cache.hold(entries, self._held)
        self._warmer.want(partial(self._upcoming, window))
        names = [(self._names[id(block.file)], block.file.source) for block in blocks]
        shards = [ShardFile(folder, made.file, *name) for name, (folder, made) in zip(names, held)]
        array = TokenArray(shards, self._vocabulary)
        table = row_table(array, options, cached=False)
        table.view.exclude(self.excluded)
        if (place := (window.epoch, window.group, window.index)) > self._counted:
            self._counted = place
            self._limit.check(blocks, [made for _, made in held])
            self._account(held, array.tokens, table.count)
        if window.rows not in (None, table.count):
            raise CorpusError(f"{self._source.shown} has changed: a window has {table.count} rows, not {window.rows}")
        order = shuffled(table.count, options.seed, self.name, window.epoch, "rows", window.group, window.index)
        self._open = replace(window, rows=table.count), table, order
        return self._open

    def _let_go(self) -> None:
        self._open = None
        self._held.close()

    def _account(self, held: list[tuple[Path, BlockReceipt]], tokens: int, rows: int) -> None:
        cache, shown = self.cache, self._source.shown
        for folder, made in held:
            cache.count("cache_misses" if folder.name in self._blocks.built else "cache_hits")
            self._blocks.built.discard(folder.name)
            cache.count("bad_records", made.bad_records)
            if made.bad_records:
                warnings.warn(f"{shown} has bad records, which are skipped; see stats()", stacklevel=1)
        if self._options.packing == "concat":
            cache.count("tail_tokens", tail := max(0, tokens - 1 - rows * self._options.context_length))
            if tail > tokens / 20:
                warnings.warn(
                    f"the windows of {shown} are so small that their tails, which fill no row, lose over 5% of the "
                    "tokens; raise shuffle_window or block_size, or use packing='best_fit'",
                    stacklevel=1,
                )

    def reach(self, count: int) -> None:
        """Learn the windows that hold the first `count` rows."""
        while (last := self._seen[-1]).first_row + (last.rows or 0) < count:
            with cache_errors(self.cache.folder):
                window = last if last.rows is None else self._after(last)
            if window.epoch and not window.first_row:
                raise UsageError(
                    f"{self._source.shown} is too short for one row; raise shuffle_window, or lower context_length"
                )
            if window.epoch == self._source.epochs:
                self.state = replace(self.state, ends={**(self.state.ends or {}), window.epoch: window.first_row})
                raise EndSeen
            with self._reading, cache_errors(self.cache.folder):
                self._seen[len(self._seen) - (window is last) :] = [self._enter(window)[0]]

    def _holding(self, number: int) -> ShuffleWindow:
        window = self._seen[bisect_right(self._seen, number, key=lambda window: window.first_row) - 1]
        if not window.first_row <= number < window.first_row + (window.rows or 0):
            raise UsageError(f"{self.name!r} is streamed, and has not seen that step in this run; resume from a state")
        return window

    @property
    def seen_rows(self) -> range:
        """The numbers of the rows in the windows that it has been through, since the start or the resume."""
        return range(self._seen[0].first_row, self._seen[-1].first_row + (self._seen[-1].rows or 0))

    def revisit(self, numbers: range) -> Iterator[tuple[int, RowTable, np.ndarray]]:
        """Hold in turn each seen window that has some of these rows: its first row, its table, and their order."""
        for window in self._seen:
            if max(window.first_row, numbers.start) < min(window.first_row + (window.rows or 0), numbers.stop):
                with self._reading, cache_errors(self.cache.folder):
                    yield window.first_row, *self._enter(window)[1:]

    def state_after(self, count: int) -> SourceState:
        if not count:
            require(not self._seen[0].first_row, f"{self.name!r} is streamed; make a new loader to start it over")
            return self.state
        return replace(self.state, window=self._holding(count - 1))

    def read(self, numbers: np.ndarray, with_spans: bool) -> Rows:
        groups, start = [], 0
        while start < len(numbers):
            with self._reading, cache_errors(self.cache.folder):
                rows = self._read_in_window(numbers[start:], with_spans)
            groups.append((np.arange(start, start := start + len(rows.counts)), rows))
        return Rows.merge(groups)

    def _read_in_window(self, numbers: np.ndarray, with_spans: bool) -> Rows:
        """Those of the rows that share a window with the first."""
        self.reach(int(numbers[0]) + 1)
        window, table, order = self._enter(self._holding(int(numbers[0])))
        stop = numbers.searchsorted(window.first_row + table.count)
        rows = table.read(order[numbers[:stop] - window.first_row], with_spans)
        return rows.copied()  # The blocks may be let go before these rows are served.

    def _upcoming(self, window: ShuffleWindow) -> Iterator[CacheEntry]:
        """As many blocks after this window as `prefetch` whole windows have."""
        room, last_epoch = self._options.prefetch * self._options.shuffle_window, window.epoch + 1
        while room > 0 and (window := self._after(window)).epoch <= last_epoch and window.epoch != self._source.epochs:
            blocks = self._group(window.epoch, window.group)[window.index]
            yield from map(self._blocks.entry, blocks[:room])
            room -= len(blocks)

    def _give_way(self) -> None:
        if self._reading.acquire(blocking=False):
            self._let_go()
            self._reading.release()

    def stop(self) -> None:
        """Tell the background threads to end, without waiting for them."""
        self._warmer.stop()

    def close(self) -> None:
        self._warmer.close()
        self._let_go()
