"""Hundreds of small ranges a second, for a caller that checks the bytes itself.

requests and the stores' clients spend 2 to 4 ms of CPU on a request, under the lock that a trainer's own Python needs.
So each range is first asked for on a bare connection, of a store by a signed URL, which costs a fifth of that. Any
answer but the very range is dropped, and the range goes the usual way, with its redirects, retries and errors.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import requests
import urllib3

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import http, stores
from corpus_cli.core.net.drips import MeteringAdapter
from corpus_cli.core.net.ranges import RangeReader
from corpus_cli.core.net.refusals import ca_bundle
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import Transient, retry
from corpus_cli.core.net.urls import is_http, origin
from corpus_cli.core.settings import Network

MAX_ROUTES = 100_000  # A signed URL takes up to 2 KB.
BARE_TIMEOUT = 2.0  # Seconds. To ask again is quicker than to wait for a straggler, while the batches run out.
MAX_MISSES = 16  # After so many in a row, only one range in so many is tried on a bare connection.


class _Route(NamedTuple):
    pool: Any
    target: str
    headers: dict[str, str]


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
        route = self._routes[url] = _Route(pool, self._adapter.request_url(request, proxies), headers | own)
        return route

    def _bare(self, url: str, size: int, start: int, stop: int) -> bytes | None:
        with suppress(urllib3.exceptions.HTTPError, OSError, ValueError, CorpusError, Transient):
            pool, target, headers = self._routes.get(url) or self._route(url)
            options = {"retries": False, "redirect": False, "assert_same_host": False, "preload_content": False}
            headers = headers | {"Range": f"bytes={start}-{stop - 1}"}
            timeout = min(BARE_TIMEOUT, self._network.timeout)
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
