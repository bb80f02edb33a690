"""HTTP: redirects, credentials, and the meaning of each answer. No message made here holds a URL."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urljoin, urlsplit

import requests
import urllib3

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.net.refusals import Refused, ca_bundle, causes, hub_reason, known_refusal, obstacle
from corpus_cli.core.net.remote import Reply
from corpus_cli.core.net.retry import Transient, pause_host, wait_for_host
from corpus_cli.core.net.urls import is_http, origin
from corpus_cli.core.settings import Network

MAX_REDIRECTS = 10
SLOWEST_RATE = 1024  # Bytes a second, over one timeout. A slow drip never trips the socket's own timeout.
_local = threading.local()


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def hub_token() -> str | None:
    from huggingface_hub import get_token

    try:
        return get_token()
    except OSError:  # The login is kept in the home folder, which this user may not have.
        return None


def _session() -> requests.Session:
    if getattr(_local, "pid", None) != os.getpid():  # A forked child must not share its parent's connections.
        _local.pid, _local.session = os.getpid(), requests.Session()
    return _local.session


def _authorize(request: requests.PreparedRequest, first_url: str) -> requests.PreparedRequest:
    """Add credentials only at the origin that they are for. Left to itself, requests lets .netrc override them."""
    url, first = str(request.url), urlsplit(first_url)
    if origin(url) == origin(hub_endpoint()) and (token := hub_token()):
        request.headers["Authorization"] = f"Bearer {token}"
        return request
    if origin(url) == origin(first_url):
        typed = (unquote(first.username), unquote(first.password or "")) if first.username else None
        if login := typed or requests.utils.get_netrc_auth(url):
            return requests.auth.HTTPBasicAuth(*(part.encode() for part in login))(request)
    return request


def _fault(error: BaseException) -> Exception:
    """The root of a network error in a few words. The libraries' own messages quote signed URLs."""
    if refusal := obstacle(error):
        return refusal
    *_, root = causes(error)
    reason = "the server stalled" if isinstance(root, TimeoutError) else getattr(root, "strerror", None)
    by_proxy = isinstance(error, requests.exceptions.ProxyError)
    return Transient((reason or "the connection dropped") + ", at the proxy of HTTPS_PROXY or HTTP_PROXY" * by_proxy)


def _pause_asked(response: requests.Response) -> float | None:
    after = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    try:
        return parsedate_to_datetime(after).timestamp() - time.time()
    except ValueError:
        limit = re.search(r"\b(?:t|reset)=(\d+)", response.headers.get("RateLimit", ""))
        return float(limit[1]) if limit and response.status_code == 429 else None


def _check(response: requests.Response, first_url: str, redirected: bool) -> None:
    status, login = response.status_code, response.request.headers.get("Authorization")
    if status in (200, 206, 416):
        return
    from_hub = origin(first_url) == origin(hub_endpoint())
    reason = hub_reason(response.headers, login and str(login)) if from_hub else ""
    if status in (408, 425, 429) or status >= 500:
        pause = _pause_asked(response)
        if pause is not None or status == 429:
            pause_host(origin(response.url), 1.0 if pause is None else pause)
        raise Transient(f"HTTP {status}" + (", too many requests" if status == 429 else "") + reason)
    if refusal := known_refusal(status, response.headers.get("X-Error-Code"), reason, bool(login), from_hub):
        raise refusal
    if redirected and status in (400, 401, 403, 410) and origin(response.url) != origin(hub_endpoint()):
        raise Transient(f"HTTP {status} after a redirect, as from an expired signature{reason}")
    access = "check what your HF_TOKEN may read" if from_hub else "check your credentials, or sign the URL again"
    raise Refused(
        f"HTTP {status}{' (not found)' if status == 404 else ''}{reason}",
        access if status in (401, 403) else "check the URL",
    )


@contextmanager
def get(first_url: str, network: Network, headers: dict[str, str] | None = None) -> Iterator[requests.Response]:
    """A response with status 200, 206 or 416, its body unread."""
    url, headers = first_url, {"Accept-Encoding": "identity", "User-Agent": "corpus", **(headers or {})}
    for hop in range(MAX_REDIRECTS + 1):
        try:
            wait_for_host(origin(url))
            response = _session().get(
                url,
                headers=headers,
                auth=lambda request: _authorize(request, first_url),
                stream=True,
                allow_redirects=False,
                timeout=network.timeout,
                verify=(origin(url)[0] == "https" and ca_bundle()) or True,
            )
        except ValueError:
            raise CorpusError("the URL, a redirect from it, or a token for it is malformed") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _fault(error) from None
        with response:
            if not response.is_redirect:
                _check(response, first_url, redirected=hop > 0)
                yield response
                return
            url = urljoin(url, _session().get_redirect_target(response))
        if not is_http(url):
            raise CorpusError("the server redirects to something that is not http(s)")
    raise CorpusError(f"the server redirects more than {MAX_REDIRECTS} times; check the URL")


def body(response: requests.Response, network: Network) -> Iterator[bytes]:
    """The bytes on the wire, as they arrive. Time that the caller spends on them is not the server's."""
    waited, received = 0.0, 0
    while True:
        started = time.monotonic()
        try:
            chunk = response.raw.read1(CHUNK, decode_content=False)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise _fault(error) from None
        if not chunk:
            return
        waited, received = waited + time.monotonic() - started, received + len(chunk)
        yield chunk
        if waited > network.timeout:
            if received < SLOWEST_RATE * waited:
                raise Transient("the server sends under 1 KiB a second", progress_counts=False)
            waited, received = 0.0, 0


def _exactly(chunks: Iterator[bytes], length: int) -> Iterator[bytes]:
    for chunk in chunks:
        if len(chunk) > length:
            raise Transient("the server sent more than the range that it announced")
        length -= len(chunk)
        yield chunk
    if length:
        raise Transient("the connection dropped")


def _validator(response: requests.Response) -> str | None:
    """What If-Range may carry, then, after a tab, whatever else tells versions apart. A weak ETag alone is none."""
    etag, coding = response.headers.get("ETag", ""), response.headers.get("Content-Encoding", "")
    weak = etag if etag.startswith("W/") else ""
    strong = etag if etag and not weak else response.headers.get("Last-Modified")
    return "\t".join(filter(None, (strong, weak, coding.replace("identity", "")))) if strong else None


@contextmanager
def open_range(url: str, start: int, stop: int | None, validator: str | None, network: Network) -> Iterator[Reply]:
    headers = {}
    if start or stop:
        headers["Range"] = f"bytes={start}-{stop - 1 if stop else ''}"
        if validator:
            headers["If-Range"] = validator.partition("\t")[0]
    with get(url, network, headers) as response:
        span = re.fullmatch(r"bytes (?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)", response.headers.get("Content-Range", ""))
        total = int(span[3]) if span and span[3] else None
        if response.status_code == 416:
            yield Reply(start, total, _validator(response), iter(()), past_end=True)
            return
        coding = response.headers.get("Content-Encoding", "identity").lower()
        if coding in ("br", "deflate", "compress"):
            raise CorpusError(f"the server insists on Content-Encoding {coding}; fetch the file some other way")
        reply = Reply(0, None, _validator(response), body(response, network), gzipped="gzip" in coding)
        # Some servers answer a range with 200, and give themselves away only by Content-Range.
        if span and span[1]:
            reply.start, reply.total = int(span[1]), total
            reply.chunks = _exactly(reply.chunks, int(span[2]) + 1 - reply.start)
        elif response.status_code == 206:
            raise Transient("the server sent part of the file without saying which")
        else:
            reply.total, reply.whole = response.raw.length_remaining, bool(response.raw.chunked)
        yield reply
