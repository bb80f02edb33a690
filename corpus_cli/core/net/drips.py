"""Connections that give up on a server that drips. A byte now and then never trips the socket's own timeout.

The rate is measured below the HTTP parser, so it holds for headers, chunk headers and bodies alike. A TLS handshake
needs nothing here, as Python gives the whole of it one timeout.
"""

import http.client
import io
import time
from functools import cache
from typing import Any

from requests.adapters import HTTPAdapter

MIN_RATE = 1024  # Bytes a second, over one timeout.


class Dripping(OSError):
    """The server sends too slowly."""


class _Metered(io.RawIOBase):
    """Only the time in reads counts. What the caller spends between them is not the server's."""

    def __init__(self, stream: Any, timeout: float) -> None:
        self._stream, self._timeout = stream, timeout
        self.restart()

    def restart(self) -> None:
        self._waited, self._received = 0.0, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._waited > self._timeout:
            if self._received < MIN_RATE * self._waited:
                raise Dripping
            self.restart()
        started = time.monotonic()
        count: int = self._stream.readinto(buffer)
        self._waited += time.monotonic() - started
        self._received += count
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, timeout: float, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._metered = _Metered(self.fp.detach(), timeout)
        self.fp = io.BufferedReader(self._metered)

    def begin(self) -> None:
        super().begin()
        self._metered.restart()  # A server that was slow to begin may still send its body quickly.


def _respond(connection: Any, *arguments: Any, **options: Any) -> _Response:
    return _Response(connection.timeout, *arguments, **options)


@cache
def _metering(connection_class: Any) -> type:
    """Plain, TLS and SOCKS connections are classes of their own."""
    if connection_class.response_class is _respond:
        return connection_class
    return type(connection_class.__name__, (connection_class,), {"response_class": _respond})


class MeteringAdapter(HTTPAdapter):
    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        pool.ConnectionCls = _metering(pool.ConnectionCls)
        return pool
