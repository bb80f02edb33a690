"""Hundreds of small ranges a second, for a caller that checks the bytes itself.

requests and the stores' clients spend 2 to 4 ms of CPU on a request, under the lock that a trainer's own Python needs.
So each range is first asked for on a bare connection, of a store by a signed URL. Once urllib3 has opened one, further
requests are written to its socket, as most of what is left is the making and parsing of headers. Any answer but the
very range is dropped, and the range goes the usual way, with its redirects, retries and errors.
"""

import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
import urllib3

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import http, stores
from corpus_cli.core.net.drips import MIN_RATE, MeteringAdapter
from corpus_cli.core.net.ranges import RangeReader
from corpus_cli.core.net.refusals import ca_bundle
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import Transient, retry
from corpus_cli.core.net.urls import is_http, origin
from corpus_cli.core.settings import Network

MAX_ROUTES = 100_000  # A signed URL takes up to 2 KB.
BARE_TIMEOUT = 2.0  # Seconds. To ask again is quicker than to wait for a straggler, while the batches run out.
MAX_MISSES = 16  # After so many in a row, only one range in so many is tried on a bare connection.
MAX_HEAD = 1 << 16  # Bytes of an answer's headers.
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class _Route(NamedTuple):
    pool: Any
    target: str
    headers: dict[str, str]
    head: bytes  # The request up to its range. It is empty if some part would need escaping.


def _head(url: str, target: str, headers: dict[str, str]) -> bytes:
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].removesuffix(_DEFAULT_PORTS[parts.scheme])
    lines = [f"GET {target} HTTP/1.1", f"Host: {host}", *map(": ".join, headers.items())]
    is_plain = re.fullmatch(r"[\w/.~%?&=:+-]+", target) and re.fullmatch("[ -~]+", "".join(lines))
    return "\r\n".join([*lines, "Range: bytes="]).encode() if is_plain else b""


def _exchange(link: socket.socket, head: bytes, size: int, start: int, stop: int, timeout: float) -> tuple[bytes, bool]:
    """The range, and whether the connection stays open. Any other answer is a ValueError."""
    deadline = time.monotonic() + timeout

    def receive(most: int) -> bytes:
        if not (more := link.recv(most)) or time.monotonic() > deadline:
            raise ValueError
        return more

    link.sendall(b"%s%d-%d\r\n\r\n" % (head, start, stop - 1))
    data = receive(MAX_HEAD)
    while b"\r\n\r\n" not in data and len(data) < MAX_HEAD:
        data += receive(MAX_HEAD)
    answer, _, first = data.partition(b"\r\n\r\n")
    status, *lines = answer.lower().translate(None, b" \t").split(b"\r\n")
    wanted = b"content-range:bytes%d-%d/%d" % (start, stop - 1, size), b"content-length:%d" % (stop - start)
    if not (status.startswith((b"http/1.1206", b"http/1.0206")) and all(line in lines for line in wanted)):
        raise ValueError
    parts, left = [first], stop - start - len(first)
    while left > 0:
        parts.append(receive(min(left, 1 << 20)))
        left -= len(parts[-1])
        deadline += len(parts[-1]) / MIN_RATE
    if left:
        raise ValueError
    return b"".join(parts), b"connection:close" not in lines


class SmallRanges:
    """For the threads of one process. `received` is told of the bytes of each answer."""

    def __init__(self, network: Network, connections: int, received: Callable[[int], None]) -> None:
        self._network, self._received = network, received
        self._adapter = MeteringAdapter(pool_maxsize=connections)
        self._origins: dict[object, tuple[Any, dict[str, str], dict[str, str]]] = {}
        self._routes: dict[str, _Route] = {}
        self._misses, self._reads = 0, count()

    def _route(self, url: str) -> _Route:
        direct, own = (url, {}) if is_http(url) else stores.signed(url)
        request = requests.PreparedRequest()
        request.url = direct
        if origin(direct) not in self._origins:
            request.prepare("GET", direct, http.HEADERS, auth=partial(http.authorize, first_url=url))
            proxies = requests.utils.get_environ_proxies(direct)
            verify = (origin(direct)[0] == "https" and ca_bundle()) or True
            pool = self._adapter.get_connection_with_tls_context(request, verify, proxies)
            self._adapter.cert_verify(pool, direct, verify, None)
            self._origins[origin(direct)] = pool, proxies, dict(request.headers if is_http(url) else http.HEADERS)
        pool, proxies, headers = self._origins[origin(direct)]
        if len(self._routes) >= MAX_ROUTES:
            self._routes.clear()
        target = self._adapter.request_url(request, proxies)
        route = self._routes[url] = _Route(pool, target, headers | own, _head(direct, target, headers | own))
        return route

    def _on_open_socket(self, route: _Route, size: int, start: int, stop: int, timeout: float) -> bytes | None:
        """None if the pool has no open connection, or the answer was another."""
        connection, data, stays_open = route.pool._get_conn(), None, False
        try:
            if connection.sock:
                with suppress(ValueError):
                    data, stays_open = _exchange(connection.sock, route.head, size, start, stop, timeout)
        finally:
            if not stays_open:
                connection.close()
            route.pool._put_conn(connection)
        return data

    def _bare(self, url: str, size: int, start: int, stop: int) -> bytes | None:
        with suppress(urllib3.exceptions.HTTPError, OSError, ValueError, CorpusError, Transient):
            pool, target, headers, head = route = self._routes.get(url) or self._route(url)
            timeout = min(BARE_TIMEOUT, self._network.timeout)
            if head and (data := self._on_open_socket(route, size, start, stop, timeout)):
                return data
            options = {"retries": False, "redirect": False, "assert_same_host": False, "preload_content": False}
            headers = headers | {"Range": f"bytes={start}-{stop - 1}"}
            response = pool.urlopen("GET", target, headers=headers, timeout=timeout, **options)
            try:
                is_range = response.headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{size}"
                if is_range and response.length_remaining == stop - start:
                    return response.read(decode_content=False)
                if response.status in (400, 401, 403):  # The credentials behind all signatures may have expired.
                    self._routes.clear()
                response.close()
            finally:
                response.release_conn()
        return None

    def read(self, url: str, size: int, start: int, stop: int) -> bytes:
        """A stretch of a file of `size` bytes. A store's object that has become shorter gives less."""
        if self._misses < MAX_MISSES or next(self._reads) % MAX_MISSES == 0:
            data = self._bare(url, size, start, stop)
            self._misses = self._misses + 1 if data is None else 0
            if data is not None:
                self._received(len(data))
                return data
        if is_http(url):
            with RangeReader(SourceFile(url, size), self._network, self._received) as reader:
                reader.seek(start)
                return reader.read(stop - start)
        self._received(len(data := retry(partial(stores.read_range, url, start, stop), self._network)))
        return data

    def close(self) -> None:
        self._adapter.close()
