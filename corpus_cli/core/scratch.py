"""Whose a scratch file is, and when another process may delete it.

On some shared file systems a lock holds within one node alone. So holding a folder's lock proves only that no other
process of this node works there. Each scratch name therefore carries the node that holds the lock for it, and a sweep
takes what is this node's, and of other nodes only what nobody has written to for a day.
"""

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

SCRATCH_PATTERN = ".*.scratch"
ABANDONED_AFTER = 24 * 3600  # Seconds.
RUN_VARIABLE = "CORPUS_RUN"  # In a cluster's task: a `unique_name` from the driver, which holds the workspace's lock.
_NODE = re.compile(r"([0-9a-f]{8})-([0-9a-f]{8})-")


@cache
def this_node() -> str:
    """Hashes of the host's name, which outlasts a reboot, and of the kernel's boot id, which containers share."""
    host = boot = os.uname().nodename
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return "-".join(hashlib.sha256(os.fsencode(name)).hexdigest()[:8] for name in (host, boot)) + "-"


def is_foreign(name: str) -> bool:
    """Whether a name carries another node. Those of the first release carry none."""
    found = _NODE.search(name)
    return bool(found and set(found.groups()).isdisjoint(this_node().split("-")))


def unique_name() -> str:
    driver = _NODE.match(os.environ.get(RUN_VARIABLE, ""))
    return (driver[0] if driver else this_node()) + secrets.token_hex(6)


def is_unique_name(name: str) -> bool:
    return bool(re.fullmatch(_NODE.pattern + "[0-9a-f]{12}", name))


def is_idle(path: Path, seconds: float) -> bool:
    """Whether nothing has been written for so long to a file, or to a folder and the files directly in it."""
    with suppress(FileNotFoundError):
        paths = [path, *path.iterdir()] if path.is_dir() else [path]
        return all(time.time() - each.lstat().st_ctime > seconds for each in paths)
    return False


def sweep(paths: Iterable[Path]) -> None:
    """Delete those of these scratch files and folders that are leftovers. The caller holds the lock of their makers."""
    for path in list(paths):
        if not is_foreign(path.name) or is_idle(path, ABANDONED_AFTER):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def clear_leftovers(folder: Path) -> None:
    """Delete what killed atomic writes left in a folder. The caller holds the lock that all its writers take."""
    sweep(folder.glob(SCRATCH_PATTERN))
