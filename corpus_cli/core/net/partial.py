"""A download in flight: `X.partial`, and a checkpoint that never claims a byte that is not durably on disk.

The caller's lock may hold within its node alone, so `X.partial.owner` names the node that writes. Any other node copies
what is there to a partial file of its own, and goes on with that.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.files import digest_ranges, read_range, sync, writing_to
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.scratch import ABANDONED_AFTER, RUN_VARIABLE, is_foreign, is_idle, this_node

VERSION = 2
CHECKPOINT_SECONDS = 5.0


class Checkpoint(Struct, frozen=True):
    version: int
    url: str
    verified_bytes: int
    expected_size: int | None
    sha256_prefix: str
    validator: str | None
    gzipped: bool


def _read_checkpoint(path: Path) -> Checkpoint | None:
    """Version 1 had no checksum. A wrong size there could pass a prefix off as the file, so the server is asked."""
    saved = read_receipt(path, Checkpoint, vouched=lambda old: old.version == 1)
    if saved and saved.version == 1:
        return replace(saved, expected_size=None)
    return saved if saved and saved.version == VERSION else None


def _claim(owner: Path, partial: Path) -> bool:
    """Whether this process may write the partial file: nobody else does, or whoever did has ended."""
    task, mode = os.environ.get(RUN_VARIABLE, ""), "x"
    with suppress(FileNotFoundError):
        node, _, its_task = owner.read_text(errors="replace").partition("\n")
        is_retry = task and its_task == task  # An executor tries a task again only once it has ended.
        is_abandoned = all(is_idle(path, ABANDONED_AFTER) for path in (owner, partial) if path.exists())
        if not ((node and not is_foreign(node)) or is_retry or is_abandoned):
            return False
        mode = "w"
    try:
        with writing_to(owner), owner.open(mode) as file:
            file.write(f"{this_node()}\n{task}")
    except FileExistsError:
        return False
    except OSError:
        owner.unlink(missing_ok=True)
        raise
    return True


class Partial:
    """Opening it re-hashes the prefix, cuts off anything past it, and starts over if it differs."""

    def __init__(self, destination: Path, source: str, checkpoint_bytes: int) -> None:
        self.path = destination.with_name(destination.name + ".partial")
        self._destination, self._source, self._interval = destination, source, checkpoint_bytes
        destination.parent.mkdir(parents=True, exist_ok=True)
        shared, owner = self.path, self.path.with_suffix(".partial.owner")
        self._owner = owner if _claim(owner, shared) else None
        if not self._owner:
            self.path = shared.with_suffix(f".{this_node()[:8]}.partial")
        self._checkpoint_path = self.path.with_suffix(".partial.json")
        if not (self._owner or self._checkpoint_path.exists()):
            self._copy(shared)
        self._file = self.path.open("a+b", buffering=0)
        self.size, self.digest = 0, hashlib.sha256()
        self.expected_size: int | None = None
        self.validator: str | None = None
        self.gzipped = False
        saved = _read_checkpoint(self._checkpoint_path)
        if saved and 0 < saved.verified_bytes <= self.path.stat().st_size:
            digest = digest_ranges(self._file, (0, saved.verified_bytes))
            if digest.hexdigest() == saved.sha256_prefix:
                self.size, self.digest = saved.verified_bytes, digest
                self.expected_size, self.validator, self.gzipped = saved.expected_size, saved.validator, saved.gzipped
        self._cut()

    def _copy(self, shared: Path) -> None:
        if saved := _read_checkpoint(shared.with_suffix(".partial.json")):
            with suppress(FileNotFoundError), shared.open("rb") as theirs, self.path.open("wb") as ours:
                with writing_to(self.path):
                    ours.writelines(read_range(theirs, 0, saved.verified_bytes))
                    ours.flush()
                    os.fsync(ours.fileno())
                write_receipt(self._checkpoint_path, replace(saved, version=VERSION))

    def _cut(self) -> None:
        if not self.size:
            self._checkpoint_path.unlink(missing_ok=True)
        self._file.truncate(self.size)
        self._saved_size, self._saved_at = self.size, time.monotonic()

    def restart(self) -> None:
        self.size, self.digest, self.expected_size, self.validator = 0, hashlib.sha256(), None, None
        self._cut()

    def append(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while rest:
            with writing_to(self.path):
                written = self._file.write(rest[: self._saved_size + self._interval - self.size])
            self.digest.update(rest[:written])
            self.size, rest = self.size + written, rest[written:]
            if self.size - self._saved_size >= self._interval or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
                self.save()

    def save(self) -> None:
        if self.size > self._saved_size:
            os.fsync(self._file.fileno())
            prefix = self.digest.hexdigest()
            saved = Checkpoint(
                VERSION, self._source, self.size, self.expected_size, prefix, self.validator, self.gzipped
            )
            write_receipt(self._checkpoint_path, saved)
            self._saved_size, self._saved_at = self.size, time.monotonic()

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self.path.replace(self._destination)
        self._checkpoint_path.unlink(missing_ok=True)
        sync(self._destination.parent)

    def close(self) -> None:
        self._file.close()
        if not self.size:
            self.path.unlink(missing_ok=True)
        if self._owner:
            self._owner.unlink(missing_ok=True)
