"""WARC files: each capture is a record, and is either a page or counted by why it is none."""

import re
import zlib
from collections.abc import Iterator
from io import BytesIO
from typing import Any, BinaryIO

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.text.compression import COMPRESSED, decompressed
from corpus_cli.core.text.records import MAX_PAGE_BYTES, Fields, Records, Request, Textless, batched, page_of, utf8
from corpus_cli.core.web.extractor import release_of

NOT_HTML, NOT_200, TRUNCATED, UNDECODABLE = map(Textless.of, ("not_html", "not_200", "truncated", "undecodable"))
HTML_TYPES = ("text/html", "application/xhtml+xml")
MAX_HEADER_BYTES = 1 << 20
_OPENS_CHUNK = re.compile(rb"[0-9a-fA-F]+[ \t]*(;[^\n]*)?\r?\n")
_OPENS_TAG = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z][-a-zA-Z]")
_CAPTURES = ("response", "resource", "revisit", "conversion")  # The other types only describe one of these.


def _is_html(*types: str | None) -> bool:
    """By the first type that is given. Common Crawl's own, from the content, is more often right than a server's."""
    return next(filter(None, types), "").partition(";")[0].strip().lower() in HTML_TYPES


def _unpacked(body: bytes, coding: str) -> bytes:
    """By what the body is. Servers mislabel it, and some crawlers unpack it but keep its headers."""
    from fastwarc.stream_io import BrotliReader

    if COMPRESSED.match(body):
        return decompressed(BytesIO(body), "")[1].read(MAX_PAGE_BYTES + 1)
    if coding in ("", "identity") or _OPENS_TAG.match(body):
        return body
    if coding == "br":
        return BrotliReader(BytesIO(body)).read(MAX_PAGE_BYTES + 1)
    inflating = zlib.decompressobj()  # It refuses whatever is not deflate.
    if len(body := inflating.decompress(body, MAX_PAGE_BYTES + 1)) <= MAX_PAGE_BYTES and not inflating.eof:
        raise zlib.error("the stream has no end")
    return body


def _is_cut(record: Any) -> bool:
    """A segment's other parts are records of their own, often in another file."""
    return "WARC-Truncated" in record.headers or "WARC-Segment-Number" in record.headers


def _response(record: Any, block: bytes, identified: str | None) -> Any:
    from fastwarc.stream_io import ChunkedReader

    if not record.is_http:  # Such as a DNS look-up.
        return NOT_HTML
    record.set_bytes_content(block)
    try:
        record.parse_http("none", MAX_HEADER_BYTES, quirks_mode=True)
        headers = record.http_headers
        if headers.status_code != 200:
            return NOT_200
        if not _is_html(identified, record.http_content_type):
            return NOT_HTML
        body, promised = block[len(block) - record.content_length :], headers.get("Content-Length", "")
        is_chunked = "chunked" in headers.get("Transfer-Encoding", "").lower()
        is_short = not is_chunked and promised.isdecimal() and len(body) < min(float(promised), MAX_PAGE_BYTES)
        if is_short or _is_cut(record):
            return TRUNCATED
        if len(body) <= MAX_PAGE_BYTES:
            body = ChunkedReader(BytesIO(body)).read() if is_chunked and _OPENS_CHUNK.match(body) else body
            body = _unpacked(body, headers.get("Content-Encoding", "").strip().lower())
    except (OSError, zlib.error, CorpusError):
        return UNDECODABLE
    return page_of(body, (record.http_charset or "").strip("\"' "))


def _content(record: Any, kind: str, block: bytes) -> Any:
    identified = record.headers.get("WARC-Identified-Payload-Type")
    if kind == "response":
        return _response(record, block, identified)
    if kind == "conversion":
        return utf8(block)
    if kind == "revisit":
        return Textless.of("revisit")
    if not _is_html(identified, record.headers.get("Content-Type")):
        return NOT_HTML
    return TRUNCATED if _is_cut(record) else page_of(block)


def _captures(stream: BinaryIO, request: Request) -> Iterator[tuple[Any, Fields]]:
    release_of(None)
    from fastwarc.warc import ArchiveIterator

    number = 1
    try:
        for record in ArchiveIterator(stream, parse_http=False, max_header_len=MAX_HEADER_BYTES, stream_detect=False):
            headers, length, place = record.headers, record.content_length, f"record {number}"
            if not (headers.get("Content-Length") or "").isdecimal():
                raise request.damaged(f"{place} has no WARC header with a length")
            kind = (headers.get("WARC-Type") or "").lower()
            block = record.reader.read(min(length, MAX_PAGE_BYTES + MAX_HEADER_BYTES)) if kind in _CAPTURES else b""
            if len(block) + record.consume() < length:  # FastWARC takes a file that stops early for whole.
                raise request.truncated(place)
            if kind in _CAPTURES:
                url = headers.get("WARC-Target-URI")  # wget puts it in angle brackets.
                fields = {"url": url and url.removeprefix("<").removesuffix(">" * url.startswith("<"))}
                fields |= {"date": headers.get("WARC-Date"), "id": headers.get("WARC-Record-ID")}
                content = _content(record, kind, block)
                yield content, {"text": content if isinstance(content, str) else None} | fields
                number += 1
    except OSError as error:
        if error.errno:  # The disk's, not FastWARC's.
            raise
        raise request.damaged(f"{str(error).lower()} at record {number}") from None


def read_warc(stream: BinaryIO, request: Request) -> Iterator[Records]:
    return batched(_captures(stream, request), request)
