"""Common Crawl WET files."""

from collections.abc import Iterator
from typing import BinaryIO

from corpus_cli.core.text.records import Bad, Fields, Records, Request, Text, batched, utf8

MAX_HEADER_BYTES = 1 << 16


def _wet_records(stream: BinaryIO, request: Request) -> Iterator[tuple[Text, Fields]]:
    number = 1
    while line := stream.readline(MAX_HEADER_BYTES):
        if not line.strip():
            continue
        place, headers, room = f"record {number}", {}, MAX_HEADER_BYTES
        is_warc = line.startswith(b"WARC/")
        while is_warc and (line := stream.readline(room)).strip():
            key, _, value = line.decode(errors="replace").partition(":")
            headers[key.lower()], room = value.strip(), room - len(line)
        if not line and room:
            raise request.truncated(place)
        if not headers.get("content-length", "").isdecimal():
            raise request.damaged(f"{place} has no WARC header with a length")
        length = int(headers["content-length"])
        request.check_size(length, place)
        if len(data := stream.read(length)) < length:
            raise request.truncated(place)
        if headers.get("warc-type") != "warcinfo":
            other = Bad("not a WET text record", "use the crawl's WARC or WET files, not its WAT files")
            text = utf8(data) if headers.get("warc-type") == "conversion" else other
            fields = {"url": "warc-target-uri", "date": "warc-date", "id": "warc-record-id"}
            yield text, {"text": text} | {field: headers.get(header) for field, header in fields.items()}
            number += 1


def read_wet(stream: BinaryIO, request: Request) -> Iterator[Records]:
    return batched(_wet_records(stream, request), request)
