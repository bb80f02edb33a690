"""JSON Lines. A record's number is that of its line, and a blank line is no record."""

import io
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, compress, repeat
from typing import BinaryIO

from corpus_cli.core.files import CHUNK
from corpus_cli.core.text.detect import BOM
from corpus_cli.core.text.json_records import NOT_JSON, TOKEN, JsonParser
from corpus_cli.core.text.records import NOT_UTF8, Records, Request

_BLANK = b" \t\r\n\x1a"  # DOS ends a file with 0x1a.


def rest_of_line(stream: BinaryIO, start: bytes, request: Request, number: int) -> bytes:
    parts, size = [start], len(start)
    while not parts[-1].endswith(b"\n") and (part := stream.readline(CHUNK)):
        request.check_size(size, f"line {number}")
        parts.append(part)
        size += len(part)
    return b"".join(parts)


def _is_cut(line: bytes) -> bool:
    """Whether this is the file's last line, and ends inside its object."""
    if line.endswith(b"\n") or not line.startswith(b"{"):
        return False
    tokens = [match[0] for match in TOKEN.finditer(line)]
    return b'"' in tokens or tokens.count(b"{") > tokens.count(b"}")


def _without_nul(line: bytes) -> bytes:
    """A crash can leave a run of NUL between two lines. One at the file's end stays bad: data may be missing there."""
    if line.endswith(b"\n"):
        return line.rstrip(b"\r\n").strip(b"\0") + b"\n"
    return line.lstrip(b"\0") or line


def _without_blanks(numbers: Sequence[int], lines: list[bytes]) -> tuple[list[int], list[bytes]]:
    filled = list(map(bytes.strip, map(bytes.removeprefix, lines, repeat(BOM)), repeat(_BLANK)))
    return list(compress(numbers, filled)), list(compress(lines, filled))


def read_lines(stream: BinaryIO, request: Request, first: int = 1, size: int = sys.maxsize) -> Iterator[Records]:
    """`first` is the number of the line at which the stream stands. Reading stops after `size` bytes."""
    parser, limit = JsonParser(request), request.settings.max_record_size
    unread, stand_in = chain(request.unread, repeat(sys.maxsize)), parser.stand_in()
    dropped = next(unread)
    while chunk := stream.read(min(CHUNK, max(size, 0))):
        if parser.can_lift and dropped == sys.maxsize:
            pieces = [chunk] if chunk.endswith(b"\n") else [chunk, stream.readline(CHUNK)]
            if (length := sum(map(len, pieces))) <= limit and (utf8 := parser.lifted(pieces)):
                yield Records(range(first, first + len(utf8.ends)), [], utf8=utf8)
                first, size = first + len(utf8.ends), size - length
                continue
            chunk = b"".join(pieces)
        lines = io.BytesIO(chunk).readlines()  # Splits on \n alone, at the speed of memchr.
        size -= len(chunk) - len(lines[-1])
        if not chunk.endswith(b"\n"):
            lines[-1] = rest_of_line(stream, lines[-1], request, first + len(lines) - 1)
        size -= len(lines[-1])
        numbers: Sequence[int] = range(first, first + len(lines))
        first += len(lines)
        if len(chunk) + len(lines[-1]) > limit:
            for number, line in zip(numbers, lines):
                request.check_size(len(line) - line.endswith(b"\n"), f"line {number}")
        while dropped < first:
            if dropped in numbers:
                lines[dropped - first] = stand_in
            dropped = next(unread)
        if not (records := parser.regular(numbers, lines)):
            if b"\0" in chunk or b"\0" in lines[-1]:
                lines = list(map(_without_nul, lines))
            numbers, lines = _without_blanks(numbers, lines)
            records = parser.records(numbers, lines)
            if records.texts and records.texts[-1] in (NOT_JSON, NOT_UTF8) and _is_cut(lines[-1]):
                raise request.truncated(f"line {numbers[-1]}")
        yield records
