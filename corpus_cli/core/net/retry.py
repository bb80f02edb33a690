"""The one retry policy: back-off with jitter, for a length of time or a number of tries that progress resets."""

import logging
import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.net import hosts
from corpus_cli.core.net.hosts import Host
from corpus_cli.core.net.refusals import Exhausted
from corpus_cli.core.net.urls import is_http
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import advance

T = TypeVar("T")
FIRST_DELAY, MAX_DELAY, MAX_PAUSE = 0.25, 60.0, 900.0
PATIENCE = 600.0  # Seconds, where the settings give neither `patience` nor `retries`.
FEW_TRIES = 8  # For a fault that is no outage, so that waiting is unlikely to mend it.
# The different files that one host may fail in a row, with no good answer between them, by the kind of failure.
MAX_FAILED = {"outage": 2, "fault": 5, "refusal": 5, "missing": 100}
_jitter = random.SystemRandom()  # A training run's seeded generator must not move with the network.
_log = logging.getLogger("corpus")  # Unless logging is set up otherwise, warnings go to stderr, from workers too.


class Transient(Exception):
    """A fault that another try may get past. Its text holds no URL.

    Args:
        progress_counts: Whether the bytes that came before it make the patience start anew.
        tries: Give up after so many faults like it in a row, however much patience is left.
        refusal: What the fault proves to be if it lasts.
        pause: The seconds that the server asks to be left alone for.
    """

    url: str | None = None  # Of the request, if it got no good answer.

    def __init__(
        self,
        reason: str,
        *,
        progress_counts: bool = True,
        tries: int | None = None,
        refusal: CorpusError | None = None,
        pause: float = 0.0,
    ) -> None:
        super().__init__(reason)
        self.progress_counts, self.tries, self.refusal, self.pause = progress_counts, tries, refusal, pause


class Unreachable(CorpusError):
    """No answer was had, good or bad."""


class HostGivenUp(Exhausted, Unreachable):
    """A host fails one file after another, so the rest are not asked for."""


def _duration(seconds: float) -> str:
    count, unit = (round(seconds / 60), "minute") if seconds >= 100 else (math.ceil(seconds), "second")
    return f"{count:,} {unit}{'s' * (count != 1)}"


def sleep(seconds: float) -> None:
    """In short steps, so that a thread learns at once that it must stop."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        advance(0)


def slow_down(host: Host, pause: float, network: Network) -> None:
    if pause > max(MAX_PAUSE, network.patience or 0):
        host.throttle()
        raise Exhausted(f"the server asks for a pause of {_duration(pause)}", "run this again after that")
    host.throttle(pause)


def wait_for_turn(host: Host) -> None:
    while left := host.take_turn():
        if left > 2 * hosts.INTERVAL and host.is_time_to_tell():
            _log.warning("%s has asked for a pause. Waiting for %s.", host.name, _duration(left))
        sleep(min(left, hosts.TELL_SECONDS))


def counted(error: CorpusError, url: str, kind: str, tried_for: float = 0.0) -> CorpusError:
    """The error for a file that has failed for good, or the one that ends the command if too many have in a row."""
    host, most = Host(url), MAX_FAILED[kind]
    if not host.note_failed(url, kind, most, tried_for):
        return error
    problem = (error.problem, f". That makes {most} files in a row from {host.name}, so the rest are not asked for")
    fix = (error.fix or "try later", ". Finished files are kept, and the same command goes on from there")
    return HostGivenUp(problem, fix)


def _is_new(fault: Transient) -> bool:
    """Whether its host has never answered, as far as is known here."""
    url = fault.url or ""
    return is_http(url) and not str(fault).startswith("HTTP") and Host(url).served_url() is None


def _tell(fault: Transient, plan: str) -> None:
    host = Host(fault.url or "")
    if host.is_time_to_tell():
        doubt = " It has not answered yet, so check the address." * _is_new(fault)
        _log.warning("%s: %s.%s Trying again %s.", host.name or "A transfer failed", fault, doubt, plan)


def _given_up(fault: Transient, tries: int, waited: float, is_out_of_patience: bool) -> CorpusError:
    problem = f"{fault} (gave up after {tries} {'try' if tries == 1 else 'tries'}"
    check = "check the address" * _is_new(fault)
    error: CorpusError
    if fault.refusal:
        error, kind = fault.refusal, "refusal"
    elif is_out_of_patience:
        fix = (check or "try later", ", or wait longer with ", Flag("patience"))
        error, kind = Unreachable(f"{problem} in {_duration(waited)})", fix), "outage"
    else:
        error, kind = Unreachable(f"{problem})", check), "fault"
    return counted(error, fault.url, kind, waited) if fault.url else error


def retry(attempt: Callable[[], T], network: Network, position: Callable[[], int] = lambda: 0) -> T:
    """Call `attempt` until it returns. Each time `position` is further than ever, the budget starts anew."""
    retries, default = (math.inf, PATIENCE) if network.retries is None else (network.retries, math.inf)
    patience = default if network.patience is None else network.patience
    reasons: list[str] = []  # Of the failures since the last progress.
    furthest, failing_since = position(), 0.0
    while True:
        try:
            return attempt()
        except Transient as fault:
            has_progressed, furthest = fault.progress_counts and position() > furthest, max(furthest, position())
            if has_progressed:
                reasons.clear()
                sleep(FIRST_DELAY / 8 * _jitter.uniform(0.5, 1))
                continue
            if not reasons:
                failing_since = time.monotonic()
            reasons.append(str(fault))
            waited = time.monotonic() - failing_since
            most = fault.tries if network.retries is None or fault.refusal else None  # The user's number comes first.
            # By default a pause is sat out, even one that is longer than the patience.
            is_out_of_patience = waited + (0 if network.patience is None else fault.pause) >= patience
            if is_out_of_patience or len(reasons) > retries or (most and reasons[-most:] == [str(fault)] * most):
                raise _given_up(fault, len(reasons), waited, is_out_of_patience) from None
            if not fault.refusal:
                is_timed = not most and network.retries is None
                _tell(fault, f"for up to {_duration(patience - waited)}" if is_timed else "a few times")
            delay = min(FIRST_DELAY * 2 ** min(len(reasons) - 1, 16), MAX_DELAY) * _jitter.uniform(0.5, 1)
            sleep(min(delay, patience - waited))
