"""Refuse a document that cannot fit in memory, by name: a failed allocation in native code ends the process unheard."""

import os
import re
import resource
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import KIB, format_size

MIN_CHECKED = 256 * KIB  # Characters. Smaller documents are spared the look at the limits.
PROCESS, CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_FIX = "split the document or take it out of its file, or run with more memory"


def _read(path: Path) -> str:
    """Empty where the system has no such file."""
    with suppress(OSError):
        return path.read_text()
    return ""


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's group and of the groups above it, where Slurm and Kubernetes set theirs."""
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)$", _read(PROCESS / "cgroup"), re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            if (limit := _read(CGROUPS / controller / folder / name).strip()).isdigit():
                yield int(limit)


def spare_memory() -> int:
    """How many more bytes this process may have. What other processes hold just now is not taken off."""
    used = {name: int(size) * KIB for name, size in re.findall(r"(\w+):\s+(\d+) kB", _read(PROCESS / "status"))}
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    spare = [min([machine, *_cgroup_limits()]) - used.get("RssAnon", 0)]
    for kind, counted in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            spare.append(limit - used.get(counted, 0))
    return max(0, min(spare))


@contextmanager
def _room(document: str, size: int, multiple: float) -> Iterator[None]:
    if size < MIN_CHECKED:
        yield  # Such a batch is not to blame if memory runs out.
        return
    if size * multiple > (spare := spare_memory()):
        raise CorpusError(
            f"the document {document} is too large: its {format_size(size)} need about {format_size(size * multiple)} "
            f"of memory, and this process may have {format_size(spare)} more",
            _FIX,
        )
    try:
        yield
    except MemoryError:
        problem = f"the document {document} is too large: memory ran out on its {format_size(size)}"
        raise CorpusError(problem, _FIX) from None


def room_for(
    shard: str, numbers: Sequence[int], texts: Sequence[str | bytes], multiple: float
) -> AbstractContextManager[None]:
    """Around work on a batch of documents that takes `multiple` bytes of memory for each byte of the longest.

    If that cannot fit, or the work raises MemoryError, the error names the document as SHARD:RECORD.
    """
    longest = max(texts, key=len, default="")
    if (size := len(longest)) < MIN_CHECKED:
        return nullcontext()
    if isinstance(longest, str) and not longest.isascii():
        size = sum(len(longest[start : start + MIN_CHECKED].encode()) for start in range(0, size, MIN_CHECKED))
    return _room(f"{shard}:{numbers[texts.index(longest)]}", size, multiple)


def room_for_utf8(shard: str, numbers: Sequence[int], ends: Any, multiple: float) -> AbstractContextManager[None]:
    """The same for texts that lie end to end, and stop at the array `ends`."""
    sizes = ends.copy()
    sizes[1:] -= ends[:-1]
    return _room(f"{shard}:{numbers[sizes.argmax()]}", int(sizes.max()), multiple)
