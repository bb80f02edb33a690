"""What is known of each host: how often it may be asked, and whether it serves anything at all.

It is kept in one small file a host in the user's cache, so that all threads and processes keep one pace. A host that
says it is overloaded is asked once a second. From its next good answer on, the interval halves every few seconds.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

import msgspec

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_path, fingerprint, locked, recall, user_cache
from corpus_cli.core.net.urls import origin, public

INTERVAL = 1.0  # Seconds between two requests to a throttled host. The next four are counted in such intervals.
HALVE_EVERY, RECOVERED_AFTER = 5, 30  # Since its first good answer.
THROTTLED_FOR = 120  # The throttle ends after this long with no good answer and no new 429 or 503.
IN_A_ROW_WITHIN = 60  # A file that is first asked for later than this after the last failure begins a new count.
REMEMBER_SECONDS = 900.0  # For how long other processes, and later runs, know that a host was working.
TELL_SECONDS = 30.0
KEEP_SECONDS = 86_400.0


class _Record(msgspec.Struct):
    """Times are those of the wall clock, which processes share."""

    written_at: float = 0.0
    next_turn: float = 0.0
    throttled_at: float = 0.0
    recovering_since: float = 0.0
    served_at: float = 0.0
    served_url: str = ""  # Never one that holds a secret.
    failed: dict[str, list[str]] = {}  # By kind of failure: hashes of the URLs that failed since the last good answer.
    failed_at: float = 0.0
    told_at: float = 0.0
    told_by: int = 0  # A process group, so that a command's workers say it once between them.
    version: int = 1

    def interval(self, now: float) -> float:
        if not self.recovering_since:
            return INTERVAL if now - self.throttled_at < THROTTLED_FOR * INTERVAL else 0.0
        passed = max(0.0, now - self.recovering_since) / INTERVAL
        return INTERVAL / 2 ** (passed // HALVE_EVERY) if passed < RECOVERED_AFTER else 0.0


_served: dict[str, str] = {}  # The hosts that have served this process, each with a URL as in `_Record`.
_unshared: dict[str, _Record] = {}  # Where the cache cannot be written, at least the threads keep one pace.
_guard = threading.Lock()
os.register_at_fork(after_in_child=lambda: globals().update(_guard=threading.Lock()))


@cache
def _sweep(folder: Path) -> None:
    for path in folder.glob("*.json"):
        if time.time() - path.stat().st_mtime > KEEP_SECONDS:
            path.unlink()


class Host:
    """The server of a URL."""

    def __init__(self, url: str) -> None:
        scheme, name, port = origin(url)
        self.name = quote(name or "", ":") + f":{port}" * (port not in (80, 443))
        self._key = fingerprint(scheme, name, port)[:32]

    def _path(self) -> Path:
        return user_cache() / "hosts" / f"{self._key}.json"

    def _read(self) -> _Record:
        record = _unshared.get(self._key)
        with suppress(OSError, CorpusError):
            record = record or recall(self._path(), _Record)
        # One from the future was written before the clock was set back.
        return record if record and record.written_at < time.time() + 10 else _Record()

    @contextmanager
    def _changing(self) -> Iterator[_Record]:
        with _guard, ExitStack() as stack:
            with suppress(OSError, CorpusError):
                stack.enter_context(locked(self._path().with_name("lock")))
                _sweep(self._path().parent)
            record = self._read()
            yield record
            record.written_at = time.time()
            _unshared[self._key] = record
            with suppress(OSError, CorpusError):
                with atomic_path(self._path(), durable=False) as scratch:
                    scratch.write_bytes(msgspec.json.encode(record))
                del _unshared[self._key]

    def take_turn(self) -> float:
        """0 if the caller may send a request now. Otherwise the seconds after which to call again."""
        record, now = self._read(), time.time()
        if now >= record.next_turn and record.interval(now):
            with self._changing() as record:
                if (now := time.time()) >= record.next_turn:
                    record.next_turn = now + record.interval(now)
                    return 0.0
        return max(0.0, record.next_turn - now)

    def throttle(self, pause: float = 0.0) -> None:
        with self._changing() as record:
            record.throttled_at, record.recovering_since = time.time(), 0.0
            record.next_turn = max(record.next_turn, record.throttled_at + max(pause, INTERVAL))

    def is_throttled(self) -> bool:
        return self._read().interval(time.time()) >= INTERVAL

    def note_served(self, url: str = "") -> None:
        """A healthy host costs one write a minute."""
        url = _served[self._key] = url if url and public(url) == url else _served.get(self._key, "")
        record, now = self._read(), time.time()
        is_throttled = record.throttled_at and not record.recovering_since
        if is_throttled or record.failed or now - record.served_at > 60 or (url and not record.served_url):
            with self._changing() as record:
                record.served_at, record.served_url, record.failed = now, url or record.served_url, {}
                if record.throttled_at and not record.recovering_since:
                    record.recovering_since = now

    def served_url(self) -> str | None:
        """A URL that it has served: "" if all of them held secrets, and None if it has served nothing."""
        record = self._read()
        if time.time() - record.served_at < REMEMBER_SECONDS:
            return _served.get(self._key) or record.served_url
        return _served.get(self._key)

    def has_failed(self, kind: str) -> bool:
        record = self._read()
        return kind in record.failed and time.time() - record.failed_at < IN_A_ROW_WITHIN * INTERVAL

    def note_failed(self, url: str, kind: str, most: int, tried_for: float = 0.0) -> bool:
        """Whether that makes `most` different URLs in a row. The count then begins anew, for the next run."""
        with self._changing() as record:
            if time.time() - tried_for - record.failed_at > IN_A_ROW_WITHIN * INTERVAL:
                record.failed = {}
            urls = {*record.failed.get(kind, ()), fingerprint(public(url))[:16]}
            record.failed = {} if len(urls) >= most else record.failed | {kind: sorted(urls)}
            record.failed_at = time.time()
            return len(urls) >= most

    def is_time_to_tell(self) -> bool:
        with self._changing() as record:
            if record.told_by == os.getpgrp() and time.time() - record.told_at < TELL_SECONDS:
                return False
            record.told_at, record.told_by = time.time(), os.getpgrp()
            return True

    def forget(self) -> None:
        """For when another server has taken its address."""
        _served.pop(self._key, None)
        _unshared.pop(self._key, None)
        with suppress(OSError, CorpusError):
            self._path().unlink()
