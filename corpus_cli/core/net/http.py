"""HTTP: redirects, credentials, and the meaning of each answer. No message made here holds a URL."""

import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urljoin, urlsplit

import requests
import urllib3

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.net.drips import Dripping, MeteringAdapter
from corpus_cli.core.net.hosts import Host
from corpus_cli.core.net.refusals import Refused, ca_bundle, causes, hub_reason, known_refusal, obstacle
from corpus_cli.core.net.remote import Reply
from corpus_cli.core.net.retry import FEW_TRIES, Transient, counted, slow_down, wait_for_turn
from corpus_cli.core.net.urls import is_http, origin, public
from corpus_cli.core.settings import Network

HEADERS = {"Accept-Encoding": "identity", "User-Agent": "corpus"}
MAX_REDIRECTS = 10
FORBIDDEN_AFTER = 3  # Refusals of one file, each while its host serves another.
_MALFORMED = "the URL, a redirect from it, or a token for it is malformed"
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
        for prefix in ("http://", "https://"):
            _local.session.mount(prefix, MeteringAdapter())
    return _local.session


def authorize(request: requests.PreparedRequest, first_url: str) -> requests.PreparedRequest:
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


def _fault(error: BaseException, is_new_host: bool = False) -> Exception:
    """The root of a network error in a few words. The libraries' own messages quote signed URLs."""
    if refusal := obstacle(error):
        return refusal
    *_, root = causes(error)
    if isinstance(root, Dripping):
        return Transient("the server sends under 1 KiB a second", progress_counts=False)
    reason = "the server stalled" if isinstance(root, TimeoutError) else getattr(root, "strerror", None)
    tries = None
    if isinstance(root, socket.gaierror):
        reason = f"the host name was not found ({reason})"
        if is_new_host:  # It is more likely misspelt than out of order.
            tries = FEW_TRIES if root.errno == socket.EAI_AGAIN else 1
    elif is_new_host and type(root) is ssl.SSLError:  # As from https:// on a port that speaks plain HTTP.
        tries = FEW_TRIES
    if isinstance(error, requests.exceptions.ProxyError):
        reason = f"{reason or 'the connection dropped'}, at the proxy of HTTPS_PROXY or HTTP_PROXY"
    return Transient(reason or "the connection dropped", tries=tries)


def _pause_asked(response: requests.Response) -> float | None:
    after = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    try:
        return parsedate_to_datetime(after).timestamp() - time.time()
    except ValueError:
        limit = re.search(r"\b(?:t|reset)=(\d+)", response.headers.get("RateLimit", ""))
        return float(limit[1]) if limit and response.status_code == 429 else None


def _send(url: str, first_url: str, network: Network, headers: dict[str, str]) -> requests.Response:
    try:
        return _session().get(
            url,
            headers=HEADERS | headers,
            auth=lambda request: authorize(request, first_url),
            stream=True,
            allow_redirects=False,
            timeout=network.timeout,
            verify=(origin(url)[0] == "https" and ca_bundle()) or True,
        )
    except ValueError:
        raise CorpusError(_MALFORMED) from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _fault(error, Host(url).served_url() is None) from None


def _doubt_403(response: requests.Response, url: str, refusal: Refused, network: Network) -> None:
    """Raise Transient if a 403 may be a rate limit, as Common Crawl's is, and not a forbidden file.

    To tell them apart, one byte of a file that the host has served is asked for at once. A rate limit refuses that
    too. A host that has served nothing gets no such benefit, nor does a signed URL, which has more likely expired.
    """
    host = Host(url)
    served = host.served_url()
    if not served or public(url) != url:
        return
    limited = Transient("HTTP 403 from a server that was working, as from a rate limit")
    if host.is_throttled():  # A second request would break the pace.
        raise limited
    if served != url:
        with _send(served, served, network, {"Range": "bytes=0-0"}) as other:
            if other.status_code not in (403, 429, 503):
                raise Transient("HTTP 403", tries=1 if host.has_failed("refusal") else FORBIDDEN_AFTER, refusal=refusal)
    slow_down(host, _pause_asked(response) or 0, network)
    raise limited


def _check(response: requests.Response, first_url: str, redirected: bool, network: Network) -> None:
    status, login = response.status_code, response.request.headers.get("Authorization")
    if status in (200, 206, 416):
        return
    from_hub = origin(first_url) == origin(hub_endpoint())
    reason = hub_reason(response.headers, login and str(login)) if from_hub else ""
    if status in (408, 425, 429) or status >= 500:
        pause = _pause_asked(response)
        if pause is not None or status in (429, 503):
            slow_down(Host(response.url), pause or 0, network)
        problem = f"HTTP {status}" + (", too many requests" if status == 429 else "") + reason
        raise Transient(problem, pause=max(pause or 0, 0), tries=FEW_TRIES if status in (501, 505) else None)
    if known := known_refusal(status, response.headers.get("X-Error-Code"), reason, bool(login), from_hub):
        raise known
    if redirected and status in (400, 401, 403, 410) and origin(response.url) != origin(hub_endpoint()):
        raise Transient(f"HTTP {status} after a redirect, as from an expired signature{reason}", tries=FEW_TRIES)
    problem = f"HTTP {status}{' (not found)' if status == 404 else ''}{reason}"
    if status not in (401, 403):
        raise counted(Refused(problem, "check the URL"), first_url, "missing")
    access = "check what your HF_TOKEN may read" if from_hub else "check your credentials, or sign the URL again"
    if status == 401 or from_hub:
        raise counted(Refused(problem, access), first_url, "refusal")
    refusal = Refused(problem, f"{access}; if this is the server's rate limit, try later")
    _doubt_403(response, first_url, refusal, network)
    raise counted(refusal, first_url, "refusal")


def _follow(first_url: str, network: Network, headers: dict[str, str]) -> requests.Response:
    url = first_url
    for hop in range(MAX_REDIRECTS + 1):
        try:
            host = Host(url)
        except ValueError:
            raise CorpusError(_MALFORMED) from None
        wait_for_turn(host)
        with ExitStack() as stack:
            response = stack.enter_context(_send(url, first_url, network, headers))
            if not response.is_redirect:
                _check(response, first_url, hop > 0, network)
                if hop:
                    host.note_served()
                Host(first_url).note_served(first_url)
                stack.pop_all()
                return response
            url = urljoin(url, _session().get_redirect_target(response))
        if not is_http(url):
            raise CorpusError("the server redirects to something that is not http(s)")
    raise CorpusError(f"the server redirects more than {MAX_REDIRECTS} times; check the URL")


def get(url: str, network: Network, headers: dict[str, str] | None = None) -> requests.Response:
    """A response with status 200, 206 or 416, its body unread. Use it in a `with`."""
    try:
        return _follow(url, network, headers or {})
    except Transient as fault:
        fault.url = url
        raise


def body(response: requests.Response) -> Iterator[bytes]:
    """The bytes on the wire, as they arrive."""
    try:
        while chunk := response.raw.read1(CHUNK, decode_content=False):
            yield chunk
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise _fault(error) from None


def _exactly(chunks: Iterator[bytes], length: int) -> Iterator[bytes]:
    for chunk in chunks:
        if len(chunk) > length:
            raise Transient("the server sent more than the range that it announced", tries=FEW_TRIES)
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
        reply = Reply(0, None, _validator(response), body(response), gzipped="gzip" in coding)
        # Some servers answer a range with 200, and give themselves away only by Content-Range.
        if span and span[1]:
            reply.start, reply.total = int(span[1]), total
            reply.chunks = _exactly(reply.chunks, int(span[2]) + 1 - reply.start)
        elif response.status_code == 206:
            raise Transient("the server sent part of the file without saying which", tries=FEW_TRIES)
        else:
            reply.total, reply.whole = response.raw.length_remaining, bool(response.raw.chunked)
        yield reply
