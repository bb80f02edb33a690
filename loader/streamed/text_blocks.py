"""Blocks that are sized by their text: the documents of a strand from a cursor up to the next border.

A block's receipt says where the next one begins, so a strand's blocks are built in turn. The process that built one
keeps the file open for the next. Any other process would have to fetch and decompress the file up to there, so it
first waits a moment for that one to go on.
"""

import io
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from corpus_cli.core.files import CHUNK, fingerprint, locked
from corpus_cli.core.settings import MIB
from loader.options import Options
from loader.state import Cursor
from loader.streamed.blocks import Block, BlockReceipt, Blocks, Claim, FileCounts
from loader.streamed.cache import Cache, CacheEntry
from loader.streamed.reading import Reading
from loader.streamed.remote_file import RemoteFile, serves_ranges
from loader.streamed.strands import Strand

VERSION = 1  # In the key of every such block.
MAX_WHOLE = 16 * MIB  # A remote file up to this size is fetched whole, and so is checked before any of it is served.
PATIENCE = 10.0  # Seconds to wait for a process that has a remote file open at the block. A local one gets a fifth.
MAX_WAITING = 1024  # Blocks whose wait is remembered.


class _Kept(NamedTuple):
    reading: Reading
    closing: ExitStack  # Its file.
    sign: ExitStack  # The lock that tells other processes at which block it stands.

    def close(self) -> None:
        with self.sign:
            self.closing.close()


class TextBlocks:
    def __init__(self, blocks: Blocks, options: Options, cache: Cache) -> None:
        self._blocks, self._options, self._cache = blocks, options, cache
        self._guard = threading.Lock()
        self._kept: dict[str, _Kept] = {}  # By strand, the oldest first.
        self._waiting: dict[tuple[str, Cursor], float] = {}  # Since when each block was left to another process.

    def entry(self, strand: Strand, cursor: Cursor) -> CacheEntry[tuple[Path, BlockReceipt]]:
        place = cursor.file, cursor.record, cursor.text, strand.border_after(cursor.text)
        key = fingerprint(VERSION, strand.key, place)[:32]
        return CacheEntry(key, self._blocks.load, partial(self._build, strand, cursor))

    def _lock_of(self, strand: Strand, cursor: Cursor) -> Path:
        return self._cache.folder / "locks" / f"{self.entry(strand, cursor).key}.open"

    def _open(self, part: Block, folder: Path, grow: Claim) -> BinaryIO:
        file, blocks, network = part.file, self._blocks, self._options.network
        if part.row_groups is not None:
            return blocks.open(file)
        if not (file.is_local or file.pack) and (file.size or 0) > MAX_WHOLE and serves_ranges(file, network):
            verdict = folder.with_name(f"{blocks.key(part)}.wrong-sha256")
            return io.BufferedReader(RemoteFile(file, network, blocks.received, verdict), CHUNK)
        with blocks.on_disk(file, folder, grow) as path:  # A download loses its name here, and lasts while it is open.
            is_small_copy = path.parent == folder and path.stat().st_size <= MAX_WHOLE
            return io.BytesIO(path.read_bytes()) if is_small_copy else path.open("rb")

    def _take_over(self, strand: Strand, cursor: Cursor) -> tuple[Reading | None, ExitStack]:
        """This process's reading of the strand, if it helps. BlockingIOError leaves the block to another process."""
        with self._guard:
            kept = self._kept.get(strand.key)
            is_there = kept and kept.reading.cursor == cursor
            if kept and not is_there and not kept.reading.is_shortcut_to(cursor):
                self._kept.pop(strand.key).close()
            if cursor.record and not is_there:
                self._give_time(strand, cursor)
            if kept := self._kept.pop(strand.key, None):
                kept.sign.close()
                kept.reading.cursor = cursor
            return (kept.reading, kept.closing) if kept else (None, ExitStack())

    def _give_time(self, strand: Strand, cursor: Cursor) -> None:
        since = self._waiting.setdefault((strand.key, cursor), now := time.monotonic())
        if len(self._waiting) > MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]
        if now < since + PATIENCE / (5 if strand.parts[cursor.file].file.is_local else 1):
            with locked(self._lock_of(strand, cursor), wait=False):
                pass

    def _keep(self, strand: Strand, reading: Reading, closing: ExitStack) -> None:
        sign = ExitStack()
        sign.enter_context(locked(self._lock_of(strand, reading.cursor), shared=True))
        with self._guard:
            stale = [self._kept.pop(strand.key)] if strand.key in self._kept else []
            self._kept[strand.key] = _Kept(reading, closing.pop_all(), sign)
            if len(self._kept) > 2 * self._options.shuffle_window:
                stale.append(self._kept.pop(next(iter(self._kept))))
        for kept in stale:
            kept.close()

    def _begin(self, part: Block, cursor: Cursor, folder: Path, grow: Claim, closing: ExitStack) -> Reading:
        reading = Reading(self._open(part, folder, grow), part, self._blocks.request(part.file), cursor)
        closing.callback(reading.close)
        return reading

    def _build(self, strand: Strand, start: Cursor, folder: Path, claim: Claim) -> None:
        blocks, border, cursor = self._blocks, strand.border_after(start.text), start
        reading, closing = self._take_over(strand, start)
        stretches = []
        expected = min(border - start.text, strand.estimated_text)
        with closing, blocks.writing(folder, claim, expected) as (writer, grow):
            while cursor.file < len(strand.parts) and cursor.text < border:
                documents, part = 0, strand.parts[cursor.file]
                reading = reading or self._begin(part, cursor, folder, grow, closing)
                for batch in reading.until(border):
                    blocks.write(writer, part.file, batch)
                    documents += len(batch.numbers)
                reading.check_bad(is_early=border < strand.block_size)
                stretches.append(FileCounts(cursor.file, documents, reading.cursor.bad - cursor.bad))
                cursor = reading.cursor
                if reading.has_ended:
                    closing.close()
                    cursor, reading = Cursor(cursor.file + 1, text=cursor.text), None
            if reading:
                self._keep(strand, reading, closing)
            made = writer.finish("tokens.h5")
        following = cursor if cursor.file < len(strand.parts) else None
        bad = sum(stretch.bad for stretch in stretches)
        blocks.finish(folder, BlockReceipt(made, bad, stretches, cursor.text - start.text, following))

    def close(self) -> None:
        with self._guard:
            kept, self._kept = self._kept, {}
        for one in kept.values():
            one.close()
