"""Memory maps that hold no file descriptor, so that 10,000 shards fit under a limit of 256 open files."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_FAILED = ctypes.c_void_p(-1).value


def map_file(path: Path) -> memoryview:
    """The file's bytes, read-only. They stay mapped as long as any view of them lives."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return memoryview(b"")
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()


# All of memory as one buffer, so that one NumPy call gathers rows from many maps. It is read only at the `place_of` a
# buffer that the reader keeps alive.
MEMORY = memoryview((ctypes.c_ubyte * 2**48).from_address(mmap.PAGESIZE)).cast("B").toreadonly()


def place_of(buffer: bytes | memoryview) -> int:
    """Where a buffer starts in MEMORY."""
    return np.frombuffer(buffer, np.uint8).ctypes.data - mmap.PAGESIZE
