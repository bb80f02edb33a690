"""WARC files: each capture is a record, and is either a page or counted by why it is none."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from corpus_cli.core.text.records import MAX_PAGE_BYTES, Fields, Records, Request, Textless, batched, page_of, utf8
from corpus_cli.core.web.extractor import release_of

NOT_HTML, NOT_200, TRUNCATED, UNDECODABLE = map(Textless.of, ("not_html", "not_200", "truncated", "undecodable"))
HTML_TYPES = ("text/html", "application/xhtml+xml")
MAX_HEADER_BYTES = 1 << 20
_CAPTURES = ("response", "resource", "revisit", "conversion")  # The other types only describe one of these.


def _is_html(*types: str | None) -> bool:
    """By the first type that is given. Common Crawl's own, from the content, is more often right than a server's."""
    return next(filter(None, types), "").partition(";")[0].strip().lower() in HTML_TYPES


def _response(record: Any, block: bytes, identified: str | None) -> Any:
    if not record.is_http:  # Such as a DNS look-up.
        return NOT_HTML
    record.set_bytes_content(block)
    try:
        record.parse_http("all", MAX_HEADER_BYTES, quirks_mode=True)
        body = record.reader.read(MAX_PAGE_BYTES + 1)
    except OSError:
        return UNDECODABLE
    headers = record.http_headers
    if headers.status_code != 200:
        return NOT_200
    if not _is_html(identified, record.http_content_type):
        return NOT_HTML
    promised = headers.get("Content-Length", "")
    is_as_sent = "Content-Encoding" not in headers and "Transfer-Encoding" not in headers
    is_short = is_as_sent and promised.isdecimal() and len(body) < min(float(promised), MAX_PAGE_BYTES)
    if is_short or "WARC-Truncated" in record.headers:
        return TRUNCATED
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
    return TRUNCATED if "WARC-Truncated" in record.headers else page_of(block)


def _captures(stream: BinaryIO, request: Request) -> Iterator[tuple[Any, Fields]]:
    release_of(None)
    from fastwarc.warc import ArchiveIterator

    number = 1
    try:
        for record in ArchiveIterator(stream, parse_http=False, max_header_len=MAX_HEADER_BYTES, stream_detect=False):
            headers, length, place = record.headers, record.content_length, f"record {number}"
            if not headers.get("Content-Length", "").isdecimal():
                raise request.damaged(f"{place} has no WARC header with a length")
            kind = (headers.get("WARC-Type") or "").lower()
            block = record.reader.read(MAX_PAGE_BYTES + MAX_HEADER_BYTES) if kind in _CAPTURES else b""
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
