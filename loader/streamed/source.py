"""A raw source as an endless sequence of rows: one window after another, each with its rows permuted.

How the windows are cut is part of the stored format. A state names the way: see text_windows.py and file_windows.py.
"""

import logging
import threading
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
from msgspec.structs import replace

from corpus_cli.core import engines
from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.net.remote import SourceFile, unique_names
from corpus_cli.core.settings import require
from corpus_cli.core.vocabulary import remarks
from loader.options import Options, as_argument, cache_errors, flags_as_arguments
from loader.permutation import shuffled
from loader.source import Source
from loader.state import ORDER_VERSIONS, EndSeen, ShuffleWindow, SourceState
from loader.stored.prepared import row_table
from loader.stored.rows import Rows
from loader.stored.tables import RowTable
from loader.stored.token_array import Records, TokenArray
from loader.streamed.blocks import Blocks
from loader.streamed.cache import Cache
from loader.streamed.contents import Contents
from loader.streamed.file_windows import FileWindows
from loader.streamed.folder_limit import FolderLimit
from loader.streamed.listing import PinnedFiles, list_source
from loader.streamed.template import SourceTemplate
from loader.streamed.text_windows import TextWindows
from loader.streamed.warming import Warmer

CUTS: dict[str, type[TextWindows | FileWindows]] = {cut.name: cut for cut in (TextWindows, FileWindows)}


class StreamedSource:
    def __init__(self, name: str, source: Source, vocabulary: Vocabulary, options: Options, cache: Cache) -> None:
        self.name, self._source, self._vocabulary, self._options = name, source, vocabulary, options
        engine, line = engines.choose(options.tokenizers, vocabulary, options.engine)
        self._template = SourceTemplate(source, vocabulary, options)
        self.cache, self._blocks = cache, Blocks(source.read, vocabulary, options, cache, engine, self._template)
        self._held, self._warmer = ExitStack(), Warmer(cache, self._give_way)
        self._reading = threading.RLock()  # While it is free, the window may be let go.
        self._open: tuple[ShuffleWindow, RowTable, np.ndarray] | None = None
        self.excluded = Records()
        self.resume(None, self._list({}), ORDER_VERSIONS[-1])
        notes = remarks(vocabulary, options.tokenizers, bool(options.eos_token))
        if line and not line.fix:  # Only a slow engine calls for a warning from every rank.
            logging.getLogger("corpus").info("%s", line)
        elif line:
            notes.append(line)
        for note in notes:
            warnings.warn(str(note.worded(as_argument)), stacklevel=1)

    def _list(self, pins: dict[str, str], by_rules: bool = True) -> PinnedFiles:
        return list_source(self._source, self.cache.folder / "listings", self._options.network, pins, by_rules)

    def _adopt(self, listing: PinnedFiles) -> None:
        self._names = dict(zip(map(id, listing.files), unique_names(listing.files)))
        self.urls = {self._names[id(file)]: file.source for file in listing.files}
        self._limit = FolderLimit(listing.files, self._source.max_bad_fraction)
        self._listing = listing
        self.state = SourceState(self.identity_of(listing), pins=listing.pins, ends={})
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

    def parquet_rows(self, name: str) -> int | None:
        """The rows of a file by its footer, or None if it has none."""
        file = next(file for file in self._listing.files if self._name_of(file) == name)
        with cache_errors(self.cache.folder):
            return next((block.metadata.num_rows for block in self._blocks.of(file) if block.metadata), None)

    def check_state(self, saved: SourceState | None) -> None:
        self._template.check(saved.template if saved else None)
        if saved and saved.window_cut not in (None, *CUTS):
            raise CorpusError(
                f"the state cuts {self.name!r} into windows in a way that is newer than this release", "upgrade corpus"
            )
        cap = self._source.epochs
        is_past = cap and saved and saved.window and saved.window.epoch >= cap
        fix = "to end it, give it weight=0, and leave out max_epochs and on_exhausted"
        require(not is_past, f"{self.name!r} is already past {cap} passes; {fix}")

    def resume(self, saved: SourceState | None, listing: PinnedFiles | None, order_version: int) -> None:
        """A source that has begun keeps its windows, whatever the order that a remix asks for."""
        if listing:
            self._adopt(listing)
        cut = TextWindows.name if order_version > 1 else FileWindows.name
        self._windows = self._cut((saved.window_cut or FileWindows.name) if saved and saved.window else cut)
        self._counted = (-1, 0, 0)  # The last window that is in the statistics.
        self.state = replace(self.state, ends=(saved and saved.ends) or {}, window_cut=self._windows.name)
        self._seen = [(saved and saved.window) or ShuffleWindow()]  # Every window since the start or the resume.

    def _cut(self, name: str) -> TextWindows | FileWindows:
        return CUTS[name](self.name, self._listing.files, self._blocks, self._options, self.cache, self._warmer)

    @property
    def window_bytes(self) -> int:
        """A state may yet bring the order of version 1, whose windows can be smaller."""
        return min(self._windows.window_bytes, self._cut(FileWindows.name).window_bytes)

    def _enter(self, window: ShuffleWindow) -> tuple[ShuffleWindow, RowTable, np.ndarray]:
        """Hold a window's blocks, and no others. It gives the window with its row count, its rows, and their order."""
        if self._open and self._open[0] == window:
            return self._open
        options, cap = self._options, self._source.epochs
        self._let_go()
        if self._counted[0] < 0 and self.cache.limit is not None:
            self.cache.check_room(self._windows.window_bytes)
        contents = self._windows.hold(window, self._held)
        self._windows.prefetch(window, window.epoch + (window.epoch + 1 != cap))
        dtype = np.dtype(self._vocabulary.dtype)
        shards = [shard for block in contents.blocks for shard in block.shards(self._name_of, dtype)]
        array = TokenArray(shards, self._vocabulary)
        table = row_table(array, options, cached=False, first=contents.skipped)
        table.view.exclude(self.excluded)
        if (place := (window.epoch, window.group, window.index)) > self._counted:
            self._limit.check(contents.blocks)
            self._counted = place
            self._account(contents, array.tokens - contents.skipped, table.count)
        if window.rows not in (None, table.count):
            raise CorpusError(f"{self._source.shown} has changed: a window has {table.count} rows, not {window.rows}")
        order = shuffled(table.count, options.seed, self.name, window.epoch, "rows", window.group, window.index)
        self._open = replace(window, rows=table.count), table, order
        return self._open

    def _name_of(self, file: SourceFile) -> str:
        return self._names[id(file)]

    def _let_go(self) -> None:
        self._open = None
        self._held.close()

    def _account(self, contents: Contents, tokens: int, rows: int) -> None:
        cache, shown = self.cache, self._source.shown
        for folder, made, _ in contents.blocks[contents.carried :]:
            cache.count("cache_misses" if folder.name in self._blocks.built else "cache_hits")
            self._blocks.built.discard(folder.name)
            cache.count("bad_records", made.bad_records)
            if made.file.mask and made.file.mask.tokens == made.file.token_count:
                warnings.warn(f"a block of {shown} has no message of the role 'assistant' to train on", stacklevel=1)
            if made.bad_records:
                warnings.warn(f"{shown} has bad records, which are skipped; see stats()", stacklevel=1)
        if self._options.packing == "concat" and contents.drops_tail:
            cache.count("tail_tokens", tail := max(0, tokens - 1 - rows * self._options.context_length))
            if tail > tokens / 20 and isinstance(self._windows, FileWindows):
                warnings.warn(
                    f"the windows of {shown} are so small that their tails, which fill no row, lose over 5% of the "
                    "tokens; start a new run with order_version=2, which carries them",
                    stacklevel=1,
                )

    def reach(self, count: int) -> None:
        """Learn the windows that hold the first `count` rows."""
        while (last := self._seen[-1]).first_row + (last.rows or 0) < count:
            with cache_errors(self.cache.folder):
                window = last if last.rows is None else self._windows.after(last)
            if window.epoch and not window.first_row:
                raise UsageError(f"{self._source.shown} is too short for one row; lower context_length")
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
        return replace(self.state, window=self._holding(count - 1), template=self._template.used)

    def read(self, numbers: np.ndarray, with_stretches: bool) -> Rows:
        groups, start = [], 0
        while start < len(numbers):
            with self._reading, cache_errors(self.cache.folder):
                rows = self._read_in_window(numbers[start:], with_stretches)
            groups.append((np.arange(start, start := start + len(rows.counts)), rows))
        return Rows.merge(groups)

    def _read_in_window(self, numbers: np.ndarray, with_stretches: bool) -> Rows:
        """Those of the rows that share a window with the first."""
        self.reach(int(numbers[0]) + 1)
        window, table, order = self._enter(self._holding(int(numbers[0])))
        stop = numbers.searchsorted(window.first_row + table.count)
        rows = table.read(order[numbers[:stop] - window.first_row], with_stretches)
        return rows.copied()  # The blocks may be let go before these rows are served.

    def _give_way(self) -> None:
        if self._reading.acquire(blocking=False):
            self._let_go()
            self._reading.release()

    def stop(self) -> None:
        """Tell the background threads to end, without waiting for them."""
        self._warmer.stop()

    def close(self) -> None:
        self._warmer.close()
        self._windows.close()
        self._let_go()
