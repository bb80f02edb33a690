"""The one reading of a JSON record. It depends on the record's bytes alone, never on the stage or on its neighbours.

1. A record that nests deeper than MAX_DEPTH is bad.
2. msgspec takes the text field and skips the others, so a bad byte or a huge number among those does no harm.
3. What msgspec refuses (NaN, a BOM, half a surrogate pair) is read by `json`, and must then be UTF-8 throughout.

Of a repeated key, the last value counts. Rules 2 and 3 have quicker forms for a batch, which give up at any doubt.
"""

import json
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, compress
from operator import attrgetter, length_hint, sub
from typing import Any, cast

import msgspec

from corpus_cli.core.chat.conversation import TOOLS, conversation_of, is_message
from corpus_cli.core.text.records import (
    EVERY_FIELD,
    NOT_UTF8,
    Bad,
    Fields,
    LineUnquote,
    Records,
    Request,
    Text,
    Utf8,
    every_string,
    mend,
)

MAX_DEPTH = 500  # Half of Python's recursion limit, so that every parser and encoder has room.
MAX_DIGITS = 4300  # Python refuses to convert a longer integer.
NOT_JSON = Bad("not valid JSON", "JSONL has one whole object on each line")
TOO_DEEP = Bad("nested too deeply", f"the limit is {MAX_DEPTH} levels")
# A string, or a bracket or comma outside strings. A lone quote is a string that runs past the buffer.
TOKEN = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|["\[\]{},]', re.DOTALL)
_REFUSED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_MISSING = object()
_LIFTED = msgspec.Raw(b'"\xff"')
_decode_string = msgspec.json.Decoder(str).decode


def _has_many_brackets(record: bytes) -> bool:
    # `replace` counts at the speed of memchr, several times as fast as `count`.
    return len(record) - len(record.replace(b"[", b"", MAX_DEPTH + 1).replace(b"{", b"", MAX_DEPTH + 1)) > MAX_DEPTH


def is_too_deep(record: bytes) -> bool:
    if not _has_many_brackets(record):
        return False
    outside_strings = b"".join(record.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = memoryview(outside_strings.translate(_STEPS, _NO_BRACKETS)).cast("b")
    return max(accumulate(steps), default=0) > MAX_DEPTH


class _Digits(str):
    """An integer that is too long to convert."""


LENIENT = json.JSONDecoder(parse_int=lambda digits: _Digits(digits) if len(digits) > MAX_DIGITS else int(digits))


def _decoder(path: Sequence[str], kind: Any) -> Callable[[bytes], Any]:
    for key in reversed(path):
        kind = msgspec.defstruct("Record", [("value", kind)], rename={"value": key}, gc=False)
    return msgspec.json.Decoder(kind).decode


_find_tools: Any = msgspec.json.Decoder(msgspec.defstruct("Record", [(TOOLS, Any, None)], gc=False)).decode


def _mended(value: Any) -> Any:
    return json.loads(mend(json.dumps(value, ensure_ascii=False)))


def _refuse(record: bytes) -> Any:
    raise msgspec.DecodeError


class JsonParser:
    """`path` holds the keys that lead to the text, if they are not those of the request's text field."""

    def __init__(self, request: Request, path: Sequence[str] = ()) -> None:
        self._request, self._field = request, request.settings.text_field
        self._path = path or self._field.split(".")
        # It may fail this many times more than it works: an earlier object may have a key of the same name.
        self._spare_lifts = 3 if isinstance(request.unquote, LineUnquote) and not request.whole else 0
        self._pick = attrgetter(".".join("value" for _ in self._path))
        self._decode: Callable[[bytes], Any] = _refuse
        self._find: Callable[[bytes], Any] = _refuse
        self._decode_list: Callable[[bytes], Any] = _refuse
        # msgspec cannot name a field that needs escapes.
        if self._field != EVERY_FIELD and not re.search(r'["\\\0-\x1f]', self._field):
            self._decode, self._find = _decoder(self._path, str | None), _decoder(self._path, msgspec.Raw)
            self._decode_list = _decoder(self._path, list)

    def stand_in(self) -> bytes:
        """The shortest record that is a document."""
        record: Any = "-"
        for key in reversed(self._path):
            record = {key: record}
        return msgspec.json.encode(record)

    def records(self, numbers: Sequence[int], records: list[bytes]) -> Records:
        return self.regular(numbers, records) or self._with_fields(numbers, records, list(map(self.text, records)))

    def regular(self, numbers: Sequence[int], records: list[bytes]) -> Records | None:
        """All the records at once, unless one of them needs a closer look."""
        if utf8 := self.utf8(records):
            return Records(numbers, [], utf8=utf8)
        try:
            texts = list(map(self._pick, map(self._decode, records)))
        except _REFUSED:
            return None
        return None if self._any_too_deep(records, texts) else self._with_fields(numbers, records, texts)

    def utf8(self, records: list[bytes]) -> Utf8 | None:
        if not (records and self._request.unquote) or self._request.whole:
            return None
        try:
            values = list(map(self._pick, map(self._find, records)))
        except _REFUSED:
            return None
        return None if self._any_too_deep(records, values) else self._request.unquote(values)

    @property
    def can_lift(self) -> bool:
        return self._spare_lifts > 0

    def lifted(self, pieces: list[bytes]) -> Utf8 | None:
        """The texts of whole lines. The kernel guesses where each lies, and msgspec confirms it from the rest."""
        unquote, key = cast(LineUnquote, self._request.unquote), msgspec.json.encode(self._path[-1]) + b":"
        self._spare_lifts -= 1
        if not (found := unquote.lift(pieces, key)):
            return None
        utf8, rest = found
        records = rest.split(b"\n")[:-1]
        try:
            values = list(map(self._pick, map(self._find, records)))
        except _REFUSED:
            return None
        if not rest.count(0xFF) == values.count(_LIFTED) == len(records) or self._any_too_deep(records, values):
            return None
        self._spare_lifts += 2
        return utf8

    def _any_too_deep(self, records: list[bytes], texts: list[Any]) -> bool:
        """Each level of a valid record takes two bytes outside its text. The tests go from cheap to exact."""
        room = 2 * MAX_DEPTH
        if max(map(len, records), default=0) <= room:
            return False
        spare = map(sub, map(len, records), map(length_hint, texts))  # A null has no length, and counts as 0.
        suspects = filter(_has_many_brackets, compress(records, map(room.__lt__, spare)))
        try:
            return any(len(r) - len(self._pick(self._find(r))) > room and is_too_deep(r) for r in suspects)
        except RecursionError:
            return True

    def _with_fields(self, numbers: Sequence[int], records: list[bytes], texts: list[Text]) -> Records:
        return Records(numbers, texts, list(map(self._fields, records, texts)) if self._request.whole else None)

    def text(self, record: bytes) -> Text:
        if len(record) > MAX_DEPTH and is_too_deep(record):
            return TOO_DEEP if record.decode(errors="ignore").encode() == record else NOT_UTF8
        try:
            return self._pick(self._decode(record))
        except _REFUSED:
            pass
        try:
            if (items := self._pick(self._decode_list(record))) and is_message(items[0]):
                return conversation_of(items, _find_tools(record).tools if b'"tools"' in record else None)
        except _REFUSED:
            pass
        try:
            return _decode_string(self._pick(self._find(record)))  # The fault may lie in a key's earlier value.
        except _REFUSED:
            pass
        try:
            value = LENIENT.decode(record.decode("utf-8-sig"))
        except UnicodeDecodeError:
            return NOT_UTF8
        except ValueError:
            return NOT_JSON
        return every_string(value) if self._field == EVERY_FIELD else self._text_of(value)

    def _text_of(self, record: Any) -> Text:
        if not isinstance(record, dict):
            return Bad("not a JSON object", record=record if isinstance(record, str) else None)
        parent, value = record, record
        for key in self._path:
            if isinstance(value, dict):
                parent, value = value, value.get(key, _MISSING)
            elif value is not _MISSING:
                parent, value = {}, None if value is None else _MISSING
        if not (type(value) is str or (value is None and parent)):  # Only now does a key with a dot in it count.
            value = record.get(".".join(self._path), value)
        if value is _MISSING:
            return self._request.no_field(parent or record, record)
        if type(value) is str:
            return mend(value)
        if isinstance(value, list) and value and is_message(value[0]):
            return conversation_of(_mended(value), _mended(record.get(TOOLS)))
        return None if value is None else Bad(f"field {self._field!r} is not a string", record=record)

    def fields(self, record: bytes, text: Text) -> Fields:
        """Those of any JSON that goes with a text, if they are wanted. It is a ValueError if they cannot be read."""
        if self._request.whole and text and is_too_deep(record):
            raise ValueError(TOO_DEEP.reason)
        return self._fields(record, text) if self._request.whole else {}

    def _fields(self, record: bytes, text: Text) -> Fields:
        if not text:
            return {}
        try:
            return msgspec.json.decode(record)
        except _REFUSED:
            return _mended(LENIENT.decode(record.decode("utf-8-sig", "replace")))
