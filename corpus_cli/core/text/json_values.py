"""JSON whose records do not go by lines: an array, objects in a row, or an array wrapped in an object."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO, cast

from corpus_cli.core.chat.conversation import is_message
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text import advice
from corpus_cli.core.text.detect import suffix_of
from corpus_cli.core.text.json_records import LENIENT, NOT_JSON, TOKEN, JsonParser
from corpus_cli.core.text.records import EVERY_FIELD, MAX_RECORDS, Bad, Records, Request, WrongField

_SPACE = re.compile(rb"(?:[\s\0\x1a]++|\xef\xbb\xbf)*+")
_QUOTE, _OPENS, _CLOSES, _COMMA = ord('"'), b"[{", b"]}", ord(",")


class _Scanner:
    """Finds the borders of values, and holds one value at a time. It checks no more of the syntax than it needs."""

    def __init__(self, stream: BinaryIO, request: Request) -> None:
        self._stream, self._request = stream, request
        self._buffer, self._at = b"", 0
        self.number = 1  # Of the record that comes next.
        self.is_oversize = False

    def _fill(self) -> bool:
        """Drop what was taken, and read on. An open string is searched again, so reads grow with it."""
        rest = self._buffer[self._at :]
        chunk = self._stream.read(max(CHUNK, min(len(rest), self._request.settings.max_record_size // 8)))
        self._buffer, self._at = rest + chunk, 0
        return bool(chunk)

    def _check_size(self, size: int) -> None:
        if size > self._request.settings.max_record_size:
            self.is_oversize = True
            self._request.check_size(size, f"record {self.number}")

    def peek(self) -> bytes:
        """The next byte that is not white space; nothing at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def accept(self, mark: bytes) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self, alone: bool = False) -> bytes:
        """All up to the next comma or closing bracket of this level. `alone` takes just one string or object."""
        depth, scanned = 0, self._at
        while True:
            for token in TOKEN.finditer(self._buffer, scanned):
                start, stop = token.span()
                mark = self._buffer[start]
                if mark == _QUOTE and stop - start == 1:
                    break
                if not depth and (mark == _COMMA or mark in _CLOSES):
                    return self._take(start)
                scanned, depth = stop, depth + (mark in _OPENS) - (mark in _CLOSES)
                if alone and not depth:
                    return self._take(stop)
            self._check_size(len(self._buffer) - self._at)
            scanned -= self._at
            if not self._fill():
                raise self._request.truncated(f"its JSON, at record {self.number}")

    def _take(self, stop: int) -> bytes:
        self._check_size(stop - self._at)
        value, self._at = self._buffer[self._at : stop], stop
        return value.strip()

    def elements(self) -> Iterator[bytes]:
        """The values of the array that opens here."""
        self._at += 1
        while True:
            if element := self.value():
                yield element
                self.number += 1
            self._at += 1
            if self._buffer[self._at - 1] != _COMMA:
                return

    def members(self) -> Iterator[str]:
        """The keys of the object that opens here. The caller takes each one's value."""
        self._at += 1
        while not self.accept(b"}"):
            if self.accept(b","):
                continue
            if not self.peek():
                raise self._request.truncated(f"its JSON, at record {self.number}")
            try:
                key = LENIENT.decode(self.value(alone=True).decode(errors="replace")) if self.peek() == b'"' else None
            except ValueError:
                key = None
            if key is None or not (self.accept(b":") or not self.peek()):
                raise _invalid(self._request, self.number)
            yield key

    def has_more_lines(self) -> bool:
        """Whether the line that is open could be a record, and another follows it."""
        room = self._request.settings.max_record_size
        while (end := self._buffer.find(b"\n", self._at)) < 0:
            room, self._at = room - (len(self._buffer) - self._at), len(self._buffer)
            if room < 0 or not self._fill():
                return False
        self._at = end
        return bool(self.peek())


def _invalid(request: Request, number: int) -> CorpusError:
    """Past a fault in the syntax, nothing shows where records begin, so it cannot count as one bad record."""
    return CorpusError("it is not valid JSON", "mend the file", file=request.name, place=f"record {number}")


def _closed(head: bytes) -> object:
    """As much of the first value as these first bytes hold."""
    opened, stop = [], 0
    for token in TOKEN.finditer(head):
        if token[0] == b'"':
            head, stop = re.sub(rb"\\+(u\w{0,3})?$", b"", head) + b'"', len(head) + 1
            break
        if token[0] in (b"[", b"{"):
            opened.append(b"]" if token[0] == b"[" else b"}")
        elif token[0] in (b"]", b"}"):
            del opened[-1:]
        stop = token.start() if token[0] == b"," else token.end()
    for ending in (b"", b":0"):  # The last token may be a key.
        with suppress(ValueError, RecursionError):
            return LENIENT.decode((head[:stop] + ending + b"".join(reversed(opened))).decode("utf-8-sig", "replace"))
    return None


def _opens_with_message(scanner: _Scanner) -> bool:
    """Whether the array that opens here is one conversation, and not a file's records."""
    scanner.accept(b"[")
    with suppress(ValueError, RecursionError):
        return scanner.peek() == b"{" and is_message(LENIENT.decode(scanner.value().decode(errors="replace")))
    return False


def wrapping(stream: BinaryIO, head: bytes, request: Request, by_lines: bool) -> Sequence[str]:
    """The first keys of the text field, if they lead to an array in the file's first object. That holds the records.

    In JSON Lines each line is a record whatever it holds, so a file of that name or of several lines wraps nothing.
    """
    if by_lines and suffix_of(request.name) in ("jsonl", "ndjson"):
        return ()
    scanner, path = _Scanner(stream, request), request.settings.text_field.split(".")
    try:
        for depth, wanted in enumerate(path if path != [EVERY_FIELD] else [], 1):
            if scanner.peek() != b"{":
                break
            for key in scanner.members():
                if key == wanted:
                    break
                scanner.value()
            else:
                break
            if scanner.peek() == b"[":
                if depth == len(path) and _opens_with_message(scanner):
                    break
                return () if by_lines and scanner.has_more_lines() else path[:depth]
    except CorpusError as error:  # Any other fault is left to the reader of records, which knows its place.
        if scanner.is_oversize:
            large = WrongField(error.problem, error.fix, file=error.file, place=error.place)
            if advice.is_whole_table(start := _closed(head)):
                raise large.among([], advice.AS_RECORDS) from None
            raise large.among(advice.candidates([start])) from None
    return ()


def _unwrapped(scanner: _Scanner, keys: Sequence[str]) -> Iterator[bytes]:
    """The elements of the array that these keys lead to."""
    for key in scanner.members():
        if key == keys[0] and scanner.peek() == (b"{" if keys[1:] else b"["):
            yield from _unwrapped(scanner, keys[1:]) if keys[1:] else scanner.elements()
        else:
            scanner.value()


def _objects(scanner: _Scanner, request: Request) -> Iterator[bytes]:
    while mark := scanner.peek():
        if mark != b"{":
            raise _invalid(request, scanner.number)
        yield scanner.value(alone=True)
        scanner.number += 1
        scanner.accept(b",")


def _wrapped(scanner: _Scanner, keys: Sequence[str], request: Request) -> Iterator[bytes]:
    scanner.peek()
    yield from _unwrapped(scanner, keys)
    if scanner.peek():
        raise CorpusError("it goes on after the object that wraps its records", "use one, or JSONL", file=request.name)


def _array(scanner: _Scanner, request: Request) -> Iterator[bytes]:
    scanner.peek()
    yield from scanner.elements()
    if scanner.peek():
        raise CorpusError("it goes on after its JSON array", "use one array, or JSONL", file=request.name)


def _gathered(values: Iterable[bytes]) -> Iterator[tuple[range, list[bytes]]]:
    first, size, batch = 1, 0, []
    for value in values:
        batch.append(value)
        size += len(value)
        if size >= CHUNK or len(batch) == MAX_RECORDS:
            yield range(first, first + len(batch)), batch
            first, size, batch = first + len(batch), 0, []
    if batch:
        yield range(first, first + len(batch)), batch


def _as_objects(values: list[bytes]) -> list[bytes]:
    return [b'{"text":%b}' % value for value in values]


def read_array(stream: BinaryIO, request: Request) -> Iterator[Records]:
    """An array of objects, or of strings."""
    parser, is_bare = JsonParser(request), None
    for numbers, values in _gathered(_array(_Scanner(stream, request), request)):
        if is_bare is None and (is_bare := {value[:1] for value in values} in ({b'"'}, {b'"', b"n"})):
            parser = JsonParser(request, ["text"])
        yield parser.records(numbers, _as_objects(values) if is_bare else values)


def read_objects(stream: BinaryIO, request: Request, keys: Sequence[str] = ()) -> Iterator[Records]:
    """Objects one after another, or the records that one object wraps under the `keys` that `wrapping` gave."""
    inner = request.settings.text_field.split(".")[len(keys) :]
    parser = JsonParser(request, inner or ["text"])
    scanner = _Scanner(stream, request)
    for numbers, values in _gathered(_wrapped(scanner, keys, request) if keys else _objects(scanner, request)):
        records = parser.records(numbers, values if inner else _as_objects(values))
        if not all(records.texts) and NOT_JSON in records.texts:
            raise _invalid(request, numbers[records.texts.index(NOT_JSON)])
        yield records if not keys or all(records.texts) else _rewrapped(records, keys, bool(inner))


def _rewrapped(records: Records, keys: Sequence[str], has_inner: bool) -> Records:
    """Advice names fields from the top of the file, so a bad record shows what it holds under its wrapping."""

    def wrapped(bad: Bad) -> Bad:
        record = bad.record if has_inner else cast(dict, bad.record)["text"]
        for key in reversed(keys):
            record = {key: record}
        return replace(bad, record=record)

    return records._replace(
        texts=[wrapped(t) if isinstance(t, Bad) and t.record is not None else t for t in records.texts]
    )
