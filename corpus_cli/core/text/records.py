"""What every format reader yields."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from corpus_cli.core.errors import CorpusError, Flag, Words
from corpus_cli.core.files import CHUNK
from corpus_cli.core.origin import Origin
from corpus_cli.core.settings import ReadSettings, format_size

_SURROGATE = re.compile("[\ud800-\udfff]")
MAX_RECORDS = 8192  # In one batch.
MAX_PAGE_BYTES = 10 << 20  # Of HTML. Common Crawl cuts pages at half of this.
EVERY_FIELD = "*"  # As the text field: all the strings of a record, one on each line.


@dataclass(frozen=True)
class Bad:
    """A record that gives no text. `reason` is stored and hashed; the rest is for the error message alone."""

    reason: str
    advice: Words = ""
    record: object = field(default=None, compare=False)  # What it holds, if another text field may suit it.

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Textless(Bad):
    """A sound record that has no text to give, such as an image in a WARC file. It counts as blank, by its `kind`."""

    kind: str = ""

    @staticmethod
    def of(kind: str) -> "Textless":
        return Textless(kind, kind=kind)


class Page(NamedTuple):
    """HTML, which stands in for a record's text until that is extracted. `charset` is what its server declared."""

    html: bytes
    charset: str = ""


class Plain(str):
    """Text that is no HTML, though other records of the same subset are."""


def page_of(html: bytes, charset: str = "") -> Page | Textless:
    return Page(html, charset) if len(html) <= MAX_PAGE_BYTES else Textless.of("too_large")


NOT_UTF8 = Bad("not valid UTF-8", "convert the file to UTF-8")
Text = str | Bad | None
Fields = dict[str, Any]


class Utf8(NamedTuple):
    """Valid texts that are not blank, end to end in an array of bytes."""

    text: Any
    ends: Any


@runtime_checkable
class LineUnquote(Protocol):
    """A request's `unquote` that can also work on whole lines, which spares the parser a pass over their texts."""

    def lift(self, pieces: list[bytes], key: bytes) -> tuple[Utf8, bytes] | None:
        """Each line's first string after `key`, if all are valid, and the lines with the byte 0xFF in place of each."""


class Records(NamedTuple):
    """Records in source order, numbered from 1. `fields` holds each whole record, if those were asked for."""

    numbers: Sequence[int]
    texts: Sequence[Text]
    fields: Sequence[Fields] | None = None
    utf8: Utf8 | None = None  # In place of `texts`.


class WrongField(CorpusError):
    """An error that another text field may mend. The reader tries the `candidates`, and advises those that work."""

    candidates: Sequence[str] = ()
    otherwise: Words = ""  # The fix if none works.

    def among(self, candidates: Iterable[str], otherwise: Words = "") -> "WrongField":
        self.candidates, self.otherwise = list(candidates), otherwise or self.fix
        return self

    def advising(self, fix: Words) -> "WrongField":
        return WrongField(self.problem, fix, file=self.file, place=self.place)


@dataclass(frozen=True)
class Request:
    """What to read, and the name to blame.

    `unquote` decodes JSON values for a caller that wants bytes. Where it gives None, they are read as usual.
    `spared` is asked of each page, by its number and fields, and gives its text if it need not be extracted.
    `unread` numbers, in order, documents that the caller drops. A reader may give any text for them.
    """

    name: str
    settings: ReadSettings
    whole: bool = False
    unquote: Callable[[list[Any]], Utf8 | None] | None = None
    unread: Iterable[int] = ()
    origin: Origin | None = None
    reading: str | None = None  # As a manifest has it. With None, the reader looks through a tar first.
    spared: Callable[[int, Fields], Text] | None = None

    def check_size(self, size: float, place: str, other_fix: Words = "") -> None:
        limit = self.settings.max_record_size
        if size > limit:
            fix = (other_fix, "raise ", Flag("max_record_size"), " to take it")
            raise CorpusError(f"the record is over {format_size(limit)}", fix, file=self.name, place=place)

    def truncated(self, place: str) -> CorpusError:
        return CorpusError(f"it is truncated, and stops in the middle of {place}", "get a whole copy", file=self.name)

    def damaged(self, sign: str) -> CorpusError:
        return CorpusError(f"it is truncated or damaged ({sign})", "get a sound copy", file=self.name)

    def no_field(self, present: Iterable[str], record: object = None) -> Bad:
        """`present` names the fields beside the missing one. Without `record`, each of them may be the text."""
        present = list(present)
        names = ", ".join(repr(name[:40]) for name in present[:12]) or "none"
        record = dict.fromkeys(present, "-") if record is None else record
        return Bad(f"no field {self.settings.text_field!r}", f"it has {names}", record)


def mend(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair."""
    return _SURROGATE.sub("\ufffd", text)


def strings_of(value: object) -> list[str]:
    strings, stack = [], [value]
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, dict | list | tuple):
            stack += reversed(value.values() if isinstance(value, dict) else value)
    return strings


def every_string(value: object) -> str:
    return mend("\n".join(strings_of(value)))


def utf8(data: bytes) -> Text:
    try:
        return data.removeprefix(BOM_UTF8).decode()
    except UnicodeDecodeError:
        return NOT_UTF8


def batched(records: Iterable[tuple[Any, Fields]], request: Request) -> Iterator[Records]:
    """Number single records, and gather them by size."""
    first, size = 1, 0
    texts: list[Text] = []
    fields: list[Fields] = []
    for text, whole in records:
        texts.append(text)
        fields.append(whole if request.whole else {})
        size += len(text) if isinstance(text, str) else len(text.html) if isinstance(text, Page) else 0
        if request.whole:
            size += len(every_string([value for value in whole.values() if value is not text]))
        if size >= CHUNK or len(texts) == MAX_RECORDS:
            numbers = range(first, first + len(texts))  # The caller may empty the list.
            yield Records(numbers, texts, fields if request.whole else None)
            first, size, texts, fields = numbers.stop, 0, [], []
    yield Records(range(first, first + len(texts)), texts, fields if request.whole else None)
