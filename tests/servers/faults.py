"""A server of one file that answers each request with the next fault of a schedule."""

import gzip
import hashlib
import random
import threading
import time
from email.utils import formatdate

from tests.servers.base import Server

# After these a client can go on from where it was. After the others it may have to start over.
MILD = ("drop", "hang up", "stall", "drip", "5xx", "429", "rate limit", "expired", "short 206", "no length", "chunked")
MILD += ("cut head", "404", "login")
HARSH = ("ignore range", "wrong range", "416", "change", "change, ignore if-range", "gzip")


class FaultServer(Server):
    """`/NAME` redirects to a signed URL. `starts` holds each request's query and the first byte that it asks for.

    The fault "kill" sends part of the body and sets `kill_now`; the test does the killing.
    """

    def __init__(self):
        super().__init__(self._answer)
        self.schedule(b"", [])

    def schedule(self, data, faults, validator="etag", seed=0):
        self.versions, self.faults, self.validator = [data], list(faults), validator
        self.rng, self.starts, self.kill_now = random.Random(seed), [], threading.Event()

    def _answer(self, exchange):
        if not exchange.path.startswith("/signed/"):
            return exchange.reply(302, b"", {"Location": f"/signed{exchange.path}"})
        self.starts.append((exchange.path.partition("?")[2], (exchange.span(1 << 60) or [0])[0]))
        fault, rng = self.faults.pop(0) if self.faults else None, self.rng
        refusals = {
            "5xx": (rng.choice([500, 502, 503, 504]), b"oops", {}),
            "429": (429, b"", {"Retry-After": rng.choice(["0", formatdate(usegmt=True)])}),
            "rate limit": (429, b"", {"RateLimit": '"api";r=0;t=0'}),
            "expired": (403, b"<Error>Request has expired</Error>", {}),
            "416": (416, b"", {"Content-Range": f"bytes */{len(self.versions[-1])}"}),
            "404": (404, b"", {}),
            "login": (200, b"<!DOCTYPE html><title>Sign in</title>", {}),
        }
        if fault in refusals:
            return exchange.reply(*refusals[fault])
        exchange.close_connection = True
        if fault == "cut head":
            exchange.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 123456\r\n"[: rng.randrange(38)])
        elif fault != "hang up":
            self._send(exchange, fault, *self._head(exchange, fault))

    def _head(self, exchange, fault):
        """Send the headers, and return the body that belongs to them and a place to cut it."""
        rng, size = self.rng, len(self.versions[-1])
        if fault in ("change", "change, ignore if-range"):
            self.versions.append(rng.randbytes(rng.choice([size, size, size // 2, size + 999])))
        data = self.versions[-1]
        tag = f'"{hashlib.md5(data).hexdigest()}"'
        headers = {
            "etag": {"ETag": tag},
            "date": {"Last-Modified": formatdate(1e9 + len(self.versions), usegmt=True)},
            "weak": {"ETag": f"W/{tag}"},
            "none": {},
        }[self.validator]
        span, condition = exchange.span(len(data)), exchange.headers["If-Range"]
        stale = condition and condition not in headers.values() and fault != "change, ignore if-range"
        if stale or fault in ("ignore range", "gzip"):
            span = None
        if fault == "gzip":
            data, headers = gzip.compress(data, 1, mtime=0), headers | {"Content-Encoding": "gzip"}
        start, stop = span or (0, len(data))
        status = 206 if span else 200
        if span and start >= len(data):
            status, start, stop, headers = 416, 0, 0, {"Content-Range": f"bytes */{len(data)}"}
        elif span:
            start = rng.randrange(stop) if fault == "wrong range" else start
            stop = rng.randint(start + 1, stop) if fault == "short 206" else stop
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        framing = {"no length": {}, "chunked": {"Transfer-Encoding": "chunked"}}
        exchange.send_response(status)
        for name, value in (headers | framing.get(fault, {"Content-Length": stop - start})).items():
            exchange.send_header(name, str(value))
        exchange.send_header("Connection", "close")
        exchange.end_headers()
        return data[start:stop], rng.randint(0, stop - start)

    def _send(self, exchange, fault, body, cut):
        if fault == "chunked":
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        kill_now, pause = self.kill_now, self.rng.uniform(0, 0.01)
        is_cut = fault in ("drop", "stall", "drip", "kill", "no length", "chunked")
        exchange.wfile.write(body[:cut] if is_cut else body)
        if fault == "kill":
            time.sleep(pause)  # So that kills land before, in and after checkpoints.
            kill_now.set()
        if fault == "drip":
            for byte in body[cut:]:
                time.sleep(0.02)
                exchange.wfile.write(bytes([byte]))
        if fault in ("stall", "kill"):
            exchange.rfile.read(1)  # Until the client is gone.
