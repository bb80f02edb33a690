"""Ctrl-C and SIGTERM. A scheduler's notice stops a command as cleanly as the user does."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

REPEAT_SECONDS = 2.0
_interrupted_at: float | None = None


def _interrupt(*_: object) -> None:
    """Signals in quick succession count as one, so that the second cannot cut short the clean-up after the first."""
    global _interrupted_at
    if _interrupted_at is None or time.monotonic() - _interrupted_at > REPEAT_SECONDS:
        _interrupted_at = time.monotonic()
        raise KeyboardInterrupt


def stop_on_signals() -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A script's background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, _interrupt)


@contextmanager
def interrupts_restored() -> Iterator[None]:
    """DuckDB turns a KeyboardInterrupt into a RuntimeError, and the import of a C extension into an ImportError."""
    try:
        yield
    except Exception:
        if _interrupted_at is None:
            raise
        raise KeyboardInterrupt from None
