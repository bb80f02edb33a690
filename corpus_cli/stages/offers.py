"""How the task that cuts a shard hands parts to idle workers, through files, on any executor.

The task that owns a shard offers parts, and helpers take them. Nobody waits for a task that may not be running: the
owner does whatever no helper has done, and waits only for a lock, which dies with its holder.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from isal.isal_zlib import crc32
from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import locked, read_range, unsynced
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.text.parts import Part


class Offer(Struct, frozen=True):
    part: Part
    removed: tuple[int, ...]  # The part's records that are left out.
    crc32: int | None = None  # Of the copy of its lines, if it has one on disk.


def _is_held(lock: Path) -> bool:
    with suppress(BlockingIOError), locked(lock, shared=True, wait=False):
        return False
    return True


@dataclass(frozen=True)
class Offers:
    """One shard's offers in one run. Nothing in the folder outlives the command."""

    folder: Path

    def _path(self, part: Part, suffix: str) -> Path:
        return self.folder / f"{part.first:020}-{part.key[:16]}.{suffix}"

    def _named(self, suffix: str) -> list[Path]:
        return [self.folder / name for name in sorted(os.listdir(self.folder)) if name.endswith(suffix)]

    @contextmanager
    def open(self) -> Iterator[None]:
        """For the owner: helpers stay while this lasts."""
        with locked(self.folder / "owner"):
            (self.folder / "begun").touch()
            yield
            for spare in self._named(".spare"):
                spare.unlink()

    @property
    def has_begun(self) -> bool:
        return (self.folder / "begun").exists()

    @property
    def is_open(self) -> bool:
        return _is_held(self.folder / "owner")

    def enlist(self, helper: int) -> None:
        (self.folder / f"{helper}.helper").touch()

    @property
    def helpers(self) -> int:
        return len(self._named(".helper"))

    def _write_copy(self, path: Path, lines: memoryview) -> None:
        """Over a spare copy if there is one: its pages are in the cache, which more than halves the cost."""
        for spare in self._named(".spare")[:1]:
            spare.replace(path)
        with path.open("r+b" if path.exists() else "wb") as file:
            file.write(lines)
            file.truncate()

    def post(self, offer: Offer) -> Offer:
        """Make an offer. What is returned no longer needs the cutter's memory."""
        part = offer.part
        if part.copy:
            with part.copy.getbuffer() as lines:
                self._write_copy(self._path(part, "copy"), lines)
                offer = Offer(replace(part, copy=None), offer.removed, crc32(lines))
        with unsynced():
            write_receipt(self._path(part, "offer"), offer)
        return offer

    def readable(self, offer: Offer) -> Offer:
        """The offer with the copy of its lines, if it has one, which is checked here."""
        if offer.crc32 is None:
            return offer
        path, found = self._path(offer.part, "copy"), 0
        with path.open("rb") as file:
            for chunk in read_range(file, 0, offer.part.size):
                found = crc32(chunk, found)
        if found != offer.crc32:
            fix = "nothing is lost: run the same command again, and if this comes back, check the disk"
            raise CorpusError("it does not hold what was just written there", fix, file=str(path))
        return replace(offer, part=replace(offer.part, copy=path))

    @contextmanager
    def taking(self) -> Iterator[Offer | None]:
        """The earliest offer that nobody has taken, if there is one."""
        for path in self._named(".offer"):
            with ExitStack() as stack:
                try:
                    stack.enter_context(locked(path.with_suffix(".lock"), wait=False))
                except BlockingIOError:
                    continue
                if offer := read_receipt(path, Offer):
                    path.unlink(missing_ok=True)
                    yield offer
                    return
        yield None

    def is_settled(self, part: Part) -> bool:
        """Whether somebody took this part and has stopped working on it, with or without a result."""
        return not self._path(part, "offer").exists() and not _is_held(self._path(part, "lock"))

    @contextmanager
    def withdrawing(self, part: Part) -> Iterator[None]:
        """For the owner: wait for whoever works on this part, and free its files once the block ends."""
        with locked(self._path(part, "lock")):
            self._path(part, "offer").unlink(missing_ok=True)
            yield
            with suppress(FileNotFoundError):
                self._path(part, "copy").replace(self._path(part, "spare"))
            self._path(part, "lock").unlink()
