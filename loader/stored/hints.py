"""Tell the kernel of the coming rows, where they are not in the page cache.

Left alone, it reads one row at a time, and waits for the disk each time. Told of thousands, it reads them side by side.
A hint costs about as much as copying a row that is in memory, so a sample is touched first, and hints are given only if
that made this thread read from a disk or a server.
"""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

SAMPLE_EVERY = 64  # Pieces.
MAX_HINT = 128 * 1024  # Bytes. The kernel cuts a longer hint down to its own read-ahead, which may be this small.
CAN_HINT = hasattr(os, "posix_fadvise") and hasattr(resource, "RUSAGE_THREAD")


def _reads() -> int:
    use = resource.getrusage(resource.RUSAGE_THREAD)
    return use.ru_majflt + use.ru_inblock


def are_cold(buffers: np.ndarray, places: np.ndarray) -> bool:
    """Whether a sample of these bytes had to be read in. mincore does not say, of a file that one cannot write."""
    if not CAN_HINT:
        return False
    before, sample = _reads(), zip(buffers[::SAMPLE_EVERY].tolist(), places[::SAMPLE_EVERY].tolist())
    for number, (buffer, place) in enumerate(sample):
        bytes(buffer[place : place + 1])
        if number % 16 == 0 and _reads() > before:
            return True
    return _reads() > before


def will_need(files: Sequence[Any], numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    """Begin to read these bytes of the files with these numbers. Each file is opened once."""
    order = np.lexsort((starts, numbers))
    for number, ranges in groupby(zip(*(column[order].tolist() for column in (numbers, starts, stops))), itemgetter(0)):
        with suppress(OSError):  # The read itself reports it.
            descriptor = os.open(files[number].path, os.O_RDONLY)
            try:
                for _, start, stop in ranges:
                    for place in range(start, stop, MAX_HINT):
                        os.posix_fadvise(descriptor, place, min(MAX_HINT, stop - place), os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)
