"""Locks that die with their process, and hold across nodes wherever the file system lets them.

A file is locked in two ways. `flock` is what the first release takes, but GPFS keeps it within a node. `fcntl` locks
cross nodes there; those used here belong to the open file, as a `flock` does, where the classic ones belong to the
process and would let its threads through. If the file system refuses both, a file in the node's temporary folder stands
in. So a lock always holds within a node, and callers must survive one that holds no further: see `scratch.py`.
"""

import errno
import fcntl
import hashlib
import os
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
# What Lustre without `flock` and NFS without its lock daemon answer. EBADF: NFS, to a file that is not open to write.
_REFUSALS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF)
_FLOCK = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_UNLCK: fcntl.LOCK_UN}


def _flock(file: int, kind: int, wait: bool) -> None:
    fcntl.flock(file, _FLOCK[kind] | (0 if wait else fcntl.LOCK_NB))


def _fcntl(file: int, kind: int, wait: bool, byte: int = 0) -> None:
    if not hasattr(fcntl, "F_OFD_SETLK"):
        raise OSError(errno.ENOSYS, "only Linux has these locks")
    request = struct.pack("hhqqi0q", kind, os.SEEK_SET, byte, 1, 0)
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)
    except PermissionError:  # POSIX allows either answer for a lock that is taken.
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None


def _take(stack: ExitStack, lock: Callable[..., None], file: int, kind: int, wait: bool, *where: int) -> bool:
    """Hold a lock until the stack closes. False if the file system has no such locks."""
    try:
        lock(file, kind, wait, *where)
    except OSError as error:
        if error.errno in _REFUSALS:
            return False
        raise
    owner = os.getpid()

    @stack.callback
    def unlock() -> None:
        # A forked child holds the same open file. So closing is not enough, and the child must not unlock it.
        if os.getpid() == owner:
            lock(file, fcntl.F_UNLCK, True, *where)

    return True


def _are_one_lock(folder: Path) -> bool:
    """Whether this file system makes a `flock` of an `fcntl` lock, so that to take both is to wait for oneself."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        _flock(probe.fileno(), fcntl.F_WRLCK, False)
        try:
            _fcntl(probe.fileno(), fcntl.F_WRLCK, False)
        except BlockingIOError:
            return True
    return False


def _open(stack: ExitStack, path: Path) -> int | None:
    """None if the file is not there and cannot be made."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return stack.enter_context(path.open("a+b")).fileno()
    except OSError as error:
        if error.errno not in READ_ONLY:
            raise
    with suppress(FileNotFoundError, PermissionError):
        return stack.enter_context(path.open("rb")).fileno()
    return None


def _take_stand_in(stack: ExitStack, file: int, kind: int, wait: bool) -> None:
    """One empty file serves all of a user's locks, each as a byte of it."""
    status = os.fstat(file)
    byte = int.from_bytes(hashlib.sha256(f"{status.st_dev} {status.st_ino}".encode()).digest()[:7])
    path = Path(tempfile.gettempdir(), f"corpus-{os.getuid()}.locks")
    stack.callback(os.close, stand_in := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    _take(stack, _fcntl, stand_in, kind, wait, byte)


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold a lock, against threads and processes alike. Without `wait`, a taken lock raises BlockingIOError.

    In a folder that cannot be written it is no error: a warm cache needs no write, and a cold one fails at its first.
    """
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    with ExitStack() as stack:
        if (file := _open(stack, path)) is not None:
            has_flock = _take(stack, _flock, file, kind, wait)
            try:
                has_fcntl = _take(stack, _fcntl, file, kind, False)
            except BlockingIOError:
                has_fcntl = (has_flock and _are_one_lock(path.parent)) or _take(stack, _fcntl, file, kind, wait)
            if not (has_flock or has_fcntl):
                _take_stand_in(stack, file, kind, wait)
        yield
