"""A threaded HTTP server on loopback, whose answers come from one function."""

import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from corpus_cli.core.net.hosts import Host


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.answer(self)

    do_HEAD = do_CONNECT = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def span(self, size):
        """The start and stop that the request asks for, or None."""
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return match and (int(match[1]), min(size, int(match[2] or size) + 1))

    def reply_file(self, data, headers=None):
        """Answer as a sound server of ranges does, and return the bytes sent."""
        span, headers = self.span(len(data)), headers or {}
        if not span:
            self.reply(200, data, headers)
            return len(data)
        start, stop = span
        if start >= len(data):
            self.reply(416, b"", {"Content-Range": f"bytes */{len(data)}"})
            return 0
        self.reply(
            206, memoryview(data)[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        )
        return stop - start


class Server(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.answer, self.url = answer, f"http://127.0.0.1:{self.server_port}"
        if tls:
            self.socket, self.url = tls.wrap_socket(self.socket, server_side=True), self.url.replace("http", "https")
        Host(self.url).forget()  # An earlier server may have had this port.

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients hang up on purpose.
            super().handle_error(request, address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
