"""A server of a crawl, which refuses what a test tells it to and notes every request."""

import gzip
import threading
import time

from tests.servers.base import Server


class Crawl(Server):
    """`refuse(path)` gives a status, "hang up", or nothing. `seen` and `times` already hold the request by then."""

    def __init__(self, files, clock=time.time):
        super().__init__(self._answer)
        self.files = files | {"crawl/warc.paths.gz": gzip.compress("\n".join(files).encode())}
        self.list_url, self.urls = f"{self.url}/crawl/warc.paths.gz", [f"{self.url}/{path}" for path in files]
        self.seen, self.times, self.refuse = [], [], lambda path: None
        self._clock, self._guard = clock, threading.Lock()

    def _answer(self, exchange):
        path = exchange.path.partition("?")[0]
        with self._guard:
            self.seen.append(path)
            self.times.append(self._clock())
            refusal = self.refuse(path)
        if refusal == "hang up":
            exchange.close_connection = True
        elif refusal:
            exchange.reply(refusal)
        else:
            exchange.reply_file(self.files[path[1:]], {"ETag": '"1"'})
