"""Memory maps that hold no file descriptor, within one budget for the whole process."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")
# Python's own mmap keeps a descriptor open for each map, and many systems allow a process only 1,024.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value


def _system_limit() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 65_530  # Linux's default.


MAX_MAPS = _system_limit() * 3 // 4  # The rest, 16,383 by default, is for malloc, threads and libraries.
_live: "weakref.WeakSet[_Map]" = weakref.WeakSet()


class _Map:
    """The owner of one map. NumPy keeps it alive for as long as any array or view reads from it."""

    def __init__(self, path: str | Path, descriptor: int, size: int) -> None:
        start = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if start == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        self.start = start
        self.__array_interface__ = {"version": 3, "data": (start, True), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc.munmap, start, size).atexit = False
        _live.add(self)


def has_room() -> bool:
    """Whether the process can afford to keep another map."""
    return len(_live) < MAX_MAPS


def for_random_reads(data: T) -> T:
    """A fault in a map then reads its own page, not the 128 KiB or more around it. What is no map stays as it is."""
    if isinstance(data, memoryview) and isinstance(owner := getattr(data.obj, "base", None), _Map):
        _libc.madvise(owner.start, len(data), mmap.MADV_RANDOM)
    return data


def map_file(path: str | Path) -> memoryview:
    """The file's bytes, read-only."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        return np.asarray(_Map(path, descriptor, size)).data if size else memoryview(b"")
    finally:
        os.close(descriptor)
