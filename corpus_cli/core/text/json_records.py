"""JSON Lines, and JSON arrays of objects."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, BinaryIO

import msgspec

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text.detect import BOM
from corpus_cli.core.text.records import (
    EVERY_FIELD,
    NOT_UTF8,
    Bad,
    Fields,
    Records,
    Request,
    Text,
    Utf8,
    batched,
    every_string,
    mend,
)

_REFUSED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_NOT_JSON = Bad("not valid JSON", "JSONL has one whole object on each line")
# A string, or a bracket or comma outside strings. A lone quote is a string that runs past the buffer.
_TOKEN = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|["\[\]{},]', re.DOTALL)


def _decoder(path: list[str], kind: Any) -> Callable[[bytes], Any]:
    for key in reversed(path):
        kind = msgspec.defstruct("Record", [("value", kind)], rename={"value": key}, gc=False)
    return msgspec.json.Decoder(kind).decode


class JsonParser:
    """msgspec takes the text field alone. What it refuses (NaN, a BOM, half a surrogate pair) gets a second look."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._path = request.settings.text_field.split(".")
        self._decode, self._find = _decoder(self._path, str | None), _decoder(self._path, msgspec.Raw)
        self._pick = attrgetter(".".join("value" for _ in self._path))

    def stand_in(self) -> bytes:
        """The shortest record that is a document."""
        record: Any = "-"
        for key in reversed(self._path):
            record = {key: record}
        return msgspec.json.encode(record)

    def utf8(self, records: list[bytes]) -> Utf8 | None:
        unquote = self._request.unquote
        try:
            return unquote(list(map(self._pick, map(self._find, records)))) if unquote else None
        except _REFUSED:
            return None

    def texts(self, records: list[bytes]) -> list[Text]:
        try:
            return list(map(self._pick, map(self._decode, records)))
        except _REFUSED:
            return list(map(self.text, records))

    def text(self, record: bytes) -> Text:
        try:
            return self._pick(self._decode(record))
        except _REFUSED:
            pass
        try:
            value = json.loads(record.decode("utf-8-sig"))
        except UnicodeDecodeError:
            return NOT_UTF8
        except ValueError:
            return _NOT_JSON
        except RecursionError:
            return Bad("nested too deeply")
        field = self._request.settings.text_field
        if field == EVERY_FIELD:
            return every_string(value)
        if not isinstance(value, dict):
            return Bad("not a JSON object")
        for key in [field] if field in value else self._path:
            if value is None:
                break
            if not isinstance(value, dict) or key not in value:
                return self._request.no_field(value if isinstance(value, dict) else ())
            value = value[key]
        if isinstance(value, str):
            return mend(value)
        return None if value is None else Bad(f"field {field!r} is not a string", "choose another with --text-field")

    def fields(self, record: bytes, text: Text) -> Fields:
        if not (text and self._request.whole):
            return {}
        try:
            return msgspec.json.decode(record)
        except _REFUSED:
            loose = json.loads(record.decode("utf-8-sig", "replace"))
            return json.loads(mend(json.dumps(loose, ensure_ascii=False)))


def _rest_of_line(stream: BinaryIO, start: bytes, request: Request, number: int) -> bytes:
    parts, size = [start], len(start)
    while not parts[-1].endswith(b"\n") and (part := stream.readline(CHUNK)):
        request.check_size(size, f"line {number}")
        parts.append(part)
        size += len(part)
    return b"".join(parts)


def read_lines(stream: BinaryIO, request: Request) -> Iterator[Records]:
    parser, limit, first = JsonParser(request), request.settings.max_record_size, 1
    unread, stand_in = chain(request.unread, repeat(sys.maxsize)), parser.stand_in()
    dropped = next(unread)
    while chunk := stream.read(CHUNK):
        lines = io.BytesIO(chunk).readlines()  # Splits on \n alone, at the speed of memchr.
        if not chunk.endswith(b"\n"):
            lines[-1] = _rest_of_line(stream, lines[-1], request, first + len(lines) - 1)
        numbers: range | list[int] = range(first, first + len(lines))
        first += len(lines)
        if max(map(len, lines)) > limit:
            for number, line in zip(numbers, lines):
                request.check_size(len(line) - line.endswith(b"\n"), f"line {number}")
        while dropped < first:
            lines[dropped - first], dropped = stand_in, next(unread)
        if utf8 := parser.utf8(lines):
            yield Records(numbers, [], utf8=utf8)
            continue
        texts = parser.texts(lines)
        if not all(texts):
            if texts[-1] in (_NOT_JSON, NOT_UTF8) and lines[-1].startswith(b"{") and _is_cut(lines[-1]):
                raise request.truncated(f"line {numbers[-1]}")
            kept = [i for i, line in enumerate(lines) if texts[i] or line.removeprefix(BOM).strip(b" \t\r\n\x1a")]
            numbers, texts, lines = [numbers[i] for i in kept], [texts[i] for i in kept], [lines[i] for i in kept]
        yield Records(numbers, texts, list(map(parser.fields, lines, texts)) if request.whole else None)


def _is_cut(line: bytes) -> bool:
    """Whether this is the file's last line, and ends inside its object."""
    if line.endswith(b"\n"):
        return False
    tokens = [match[0] for match in _TOKEN.finditer(line)]
    return b'"' in tokens or tokens.count(b"{") > tokens.count(b"}")


def _elements(stream: BinaryIO, request: Request) -> Iterator[bytes]:
    """The elements of a top-level array, holding one at a time."""
    buffer, start, scanned, depth, number = b"", 0, 0, 0, 1
    while chunk := stream.read(max(CHUNK, min(len(buffer), request.settings.max_record_size // 8))):
        buffer += chunk
        for token in _TOKEN.finditer(buffer, scanned):
            mark = buffer[token.start()]
            if mark == 0x22 and token.end() - token.start() == 1:
                break
            scanned = token.end()
            depth += (mark in b"[{") - (mark in b"]}")
            if depth == 1 and mark == 0x5B:
                start = scanned
            elif depth == 0 or (depth == 1 and mark == 0x2C):
                request.check_size(token.start() - start, f"record {number}")
                if element := buffer[start : token.start()].strip():
                    yield element
                    number += 1
                start = scanned
                if depth == 0:
                    if buffer[scanned:].strip() or any(rest.strip() for rest in iter(lambda: stream.read(CHUNK), b"")):
                        raise CorpusError(f"{request.name} goes on after its JSON array; use one array, or JSONL")
                    return
        buffer, scanned, start = buffer[start:], scanned - start, 0
        request.check_size(len(buffer), f"record {number}")
    raise request.truncated(f"its JSON array, at record {number}")


def read_array(stream: BinaryIO, request: Request) -> Iterator[Records]:
    parser = JsonParser(request)
    pairs = ((text := parser.text(element), parser.fields(element, text)) for element in _elements(stream, request))
    return batched(pairs, request)
