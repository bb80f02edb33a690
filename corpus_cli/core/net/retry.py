"""The one retry policy: bounded back-off with jitter, a budget that progress resets, and pauses per host."""

import random
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import advance

T = TypeVar("T")
FIRST_DELAY, LONGEST_DELAY, LONGEST_PAUSE = 0.25, 60.0, 900.0
_jitter = random.SystemRandom()  # A training run's seeded generator must not move with the network.
_paused_until: dict[Hashable, float] = {}


class Transient(Exception):
    """A fault that another try may get past. Its text holds no URL."""

    def __init__(self, reason: str, *, progress_counts: bool = True) -> None:
        super().__init__(reason)
        self.progress_counts = progress_counts


class Unreachable(CorpusError):
    """No answer was had, good or bad."""


def pause_host(host: Hashable, seconds: float) -> None:
    if seconds > LONGEST_PAUSE:
        raise CorpusError(f"the server asks for a pause of {seconds / 60:,.0f} minutes; run this again after that")
    _paused_until[host] = max(_paused_until.get(host, 0), time.monotonic() + seconds)


def wait_for_host(host: Hashable) -> None:
    while (left := _paused_until.get(host, 0) - time.monotonic()) > 0:
        _sleep(left)


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        advance(0)


def retry(attempt: Callable[[], T], network: Network, position: Callable[[], int] = lambda: 0) -> T:
    """Call `attempt` until it returns. Each time `position` is further than ever, the budget starts anew."""
    failures, furthest = 0, position()
    while True:
        try:
            return attempt()
        except Transient as fault:
            if fault.progress_counts and position() > furthest:
                failures = 0
            else:
                failures += 1
            furthest = max(furthest, position())
            if failures > network.retries:
                raise Unreachable(f"{fault} (gave up after {failures} tries)") from None
            delay = FIRST_DELAY * 2 ** min(failures - 1, 16) if failures else FIRST_DELAY / 8
            _sleep(min(delay, LONGEST_DELAY) * _jitter.uniform(0.5, 1))
