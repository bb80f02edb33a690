"""Files that are whole or absent, and their hashes."""

import errno
import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.file_locks import locked as locked
from corpus_cli.core.scratch import SCRATCH_PATTERN, unique_name

T = TypeVar("T")
CHUNK = 1 << 20
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_syncs = ContextVar("syncs", default=True)


def user_path(typed: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with a leading ~ expanded."""
    try:
        return Path(typed).expanduser()
    except RuntimeError:
        raise UsageError(f"{typed} begins with a home folder that does not exist", "give the whole path") from None


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """A write to a full disk names no file, and a user must learn which disk it is."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            error.filename = error.filename or str(path)
        raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def unsynced() -> Iterator[None]:
    """Within it no file is durable. For short-lived files that are checked before they are used."""
    token = _syncs.set(False)
    try:
        yield
    finally:
        _syncs.reset(token)


@contextmanager
def atomic_path(destination: Path, durable: bool = True) -> Iterator[Path]:
    """A scratch path that takes the destination's name once the block ends well; if durable, on the disk too."""
    durable = durable and _syncs.get()
    destination.parent.mkdir(parents=True, exist_ok=True)
    scratch = destination.with_name(SCRATCH_PATTERN.replace("*", unique_name()))
    try:
        with writing_to(destination):
            yield scratch
            if durable:
                sync(scratch)
        scratch.replace(destination)
        if durable:
            sync(destination.parent)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_file(destination: Path) -> Iterator[BinaryIO]:
    with atomic_path(destination) as scratch, scratch.open("w+b") as file:
        yield file


def write_bytes(destination: Path, data: bytes) -> None:
    with atomic_file(destination) as file:
        file.write(data)


def write_json(destination: Path, value: Any) -> None:
    write_bytes(destination, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def recall(path: Path, kind: type[T]) -> T | None:
    """A record of finished work, or None if it is absent or damaged and the work must be done again."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def link(target: Path, destination: Path) -> None:
    """Give a file a second name without copying it: a hard link, or a symbolic one across file systems."""
    if destination.exists() and destination.samefile(target):
        return
    with atomic_path(destination) as scratch:
        try:
            scratch.hardlink_to(target.resolve())
        except OSError:
            scratch.symlink_to(target.resolve())


class SeekableReader(io.RawIOBase):
    """A file of known size that can seek. A subclass reads at `_position`, and moves it on."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position


def read_range(file: BinaryIO, start: int, length: int) -> Iterator[bytes]:
    """Up to `length` bytes from `start`, in chunks."""
    file.seek(start)
    while length and (chunk := file.read(min(length, CHUNK))):
        length -= len(chunk)
        yield chunk


def digest_ranges(file: BinaryIO, *ranges: tuple[int, int], name: str = "sha256") -> Any:
    digest = hashlib.new(name, usedforsecurity=False)
    for start, length in ranges:
        for chunk in read_range(file, start, length):
            digest.update(chunk)
    return digest


def sha256_of(path: Path) -> str | None:
    """The file's hash, or None if there is no such file."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def has_git_oid(path: Path, oid: str) -> bool:
    """Whether git names this file's content so, in a repository of either SHA-1 or SHA-256."""
    name, header = "sha1" if len(oid) == 40 else "sha256", b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(name, header, usedforsecurity=False)).hexdigest() == oid


def fingerprint(*values: Any) -> str:
    """The hash of values as compact JSON with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()


def user_cache() -> Path:
    """Where things that can be rebuilt are kept between runs."""
    if named := os.environ.get("CORPUS_CACHE"):
        return user_path(named)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "corpus")
    except RuntimeError:
        raise CorpusError("this user has no home folder to keep a cache in", "set CORPUS_CACHE to a folder") from None
