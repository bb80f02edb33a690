"""The one document reader: any format in, batches of text out, and an account of every record."""

import dataclasses
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, Flag, Words
from corpus_cli.core.folders import members, webdataset
from corpus_cli.core.manifest import Counts
from corpus_cli.core.tasks import advance
from corpus_cli.core.text import advice, html, json_lines, json_values, plain, spreadsheets, wet
from corpus_cli.core.text.compression import decompressed
from corpus_cli.core.text.records import Bad, Fields, Records, Request, Textless, Utf8, WrongField
from corpus_cli.core.web import warc
from corpus_cli.core.web.extracting import UNEXTRACTED, extracted

if TYPE_CHECKING:
    from corpus_cli.core.text.parquet import Parquet
    from corpus_cli.core.text.parts import Part

VERSION = 1  # In the key of every task that reads documents.
MAX_LEADING_BAD = 10_000  # Bad records before the first good one, after which a shard is not read to its end.
MAX_START = 64  # Batches in which a look at a shard's start expects a document.
MAX_EXAMPLES = 3
_READERS: dict[str, Callable[[BinaryIO, Request], Iterator[Records]]] = {
    "jsonl": json_lines.read_lines,
    "array": json_values.read_array,
    "object": json_values.read_objects,
    "objects": json_values.read_objects,
    "table": spreadsheets.read_table,
    "wet": wet.read_wet,
    "warc": warc.read_warc,
    "html": html.read_html,
    "tar": webdataset.read_samples,
    "text": plain.read_text,
    "binary": lambda *_: iter([Records([1], [members.BINARY])]),
}


class Batch(NamedTuple):
    """About a megabyte of documents, with their record numbers."""

    numbers: Sequence[int]
    texts: list[str]
    fields: Sequence[Fields] | None = None
    utf8: Utf8 | None = None  # In place of `texts`, only if the request has `unquote`.

    def take(self, indices: Sequence[int]) -> "Batch":
        fields = self.fields and [self.fields[i] for i in indices]
        return Batch([self.numbers[i] for i in indices], [self.texts[i] for i in indices], fields)


class Reader:
    """One pass over one shard. `skipped` is told the number of each record that is no document, and why.

    `seen` is shown every record, once its page is extracted.
    """

    def __init__(
        self,
        request: Request,
        skipped: Callable[[int, str], object] = lambda *_: None,
        seen: Callable[[Records], object] = lambda _: None,
    ) -> None:
        if request.settings.extract_html:  # Whether a record is a document shows only once it is extracted.
            request = dataclasses.replace(request, unquote=None, unread=())
        self._request, self._skipped, self._seen = request, skipped, seen
        self._textless: Counter[str] = Counter()
        self._documents = self._blank = self._bad = self._bytes = 0
        self._misfits = 0  # The bad records that another text field may suit.
        self._unit, self._is_part = "record", False
        self._examples: list[Words] = []
        self._samples: list[object] = []

    @property
    def counts(self) -> Counts:
        records = self._documents + self._blank + self._bad
        textless = tuple(sorted(self._textless.items()))
        return Counts(records, self._documents, self._blank, self._bad, self._bytes, textless)

    def read(self, path: Path) -> Iterator[Batch]:
        with path.open("rb") as file:
            reported = 0
            for batch in self._advised(self._sift(self._records(file)), file):
                yield batch
                position = max(reported, file.tell())
                advance(position - reported)
                reported = position
            advance(file.seek(0, 2) - reported)

    def read_part(self, path: Path, part: "Part") -> Iterator[Batch]:
        """The limit on bad records holds over a whole shard, so it is left to whoever adds up the parts."""
        self._is_part, self._bytes = True, part.size
        for batch in self._sift(part.records(path, self._request)):
            yield batch
            advance(0)

    def read_row_groups(self, parquet: "Parquet", groups: Sequence[int]) -> Iterator[Batch]:
        self._unit = "row"
        return self._sift(parquet.records(groups))

    def read_extracted(self, batches: Iterable[Records], decompressed_bytes: int) -> Iterator[Batch]:
        """Records that an earlier pass has `seen`."""
        self._bytes = decompressed_bytes
        return self._admitted(batches)

    def _start(self, file: BinaryIO) -> Iterator[Batch]:
        """The first batch that holds a document, if it comes soon. No page is extracted for it."""
        request = dataclasses.replace(self._request, spared=lambda *_: UNEXTRACTED)
        return islice(self._admitted(extracted(islice(self._records(file), MAX_START), request)), 1)

    def _records(self, file: BinaryIO) -> Iterator[Records]:
        kind = members.kind_of(file, self._request, records_of)
        if kind in ("pack", "folder"):
            yield from (files := members.Members(kind, file, self._request)).records(records_of)
            self._bytes = files.bytes
        else:
            yield from members.with_path(self._read_as(kind, file), self._request)

    def _read_as(self, kind: str, file: BinaryIO) -> Iterator[Records]:
        request = self._request
        head, stream = decompressed(file, request.name)
        if kind in ("parquet", "arrow"):
            yield from self._columnar(kind, file, stream)
            return
        if request.settings.extract_html and kind == "text" and html.is_html_file(head, request.name):
            kind = "html"
        read = _READERS[kind]
        if kind == "object" or (kind == "jsonl" and b"\n" not in head.strip()):
            if keys := json_values.wrapping(stream, head, request, by_lines=kind == "jsonl"):
                kind, read = "object", partial(json_values.read_objects, keys=keys)
            stream = decompressed(file, request.name)[1]
        self._unit = "line" if kind == "jsonl" else "record"
        is_plain = kind in ("wet", "warc") or (kind == "text" and not request.settings.separator)
        batches = read(stream, request)
        yield from html.as_plain(batches) if request.settings.extract_html and is_plain else batches
        self._bytes = stream.tell()

    def _columnar(self, kind: str, file: BinaryIO, stream: BinaryIO) -> Iterator[Records]:
        from corpus_cli.core.text.arrow import read_arrow
        from corpus_cli.core.text.parquet import Parquet

        self._unit = "row"
        with ExitStack() as stack:
            if stream is not file:  # Both are read from their end.
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, file)
            if kind == "arrow":
                yield from read_arrow(file, self._request)
                self._bytes = file.seek(0, 2)
            else:
                parquet = Parquet(file, self._request)
                yield from parquet.records()
                self._bytes = sum(parquet.text_bytes())

    def _sift(self, batches: Iterable[Records]) -> Iterator[Batch]:
        return self._admitted(extracted(batches, self._request))

    def _admitted(self, batches: Iterable[Records]) -> Iterator[Batch]:
        for records in batches:
            self._seen(records)
            numbers, texts, fields, utf8 = records
            batch = Batch(numbers, cast(list[str], texts), fields, utf8)
            if not all(texts) or any(map(str.isspace, batch.texts)):
                batch = batch.take([i for i, text in enumerate(texts) if self._admit(numbers[i], text)])
            self._documents += len(batch.numbers)
            if self._bad >= MAX_LEADING_BAD and not self._documents and self._is_too_many(self._bad):
                break
            if batch.numbers:
                yield batch
        if self._is_too_many(self._bad):
            raise self._too_many_bad()

    def _admit(self, number: int, text: object) -> bool:
        if isinstance(text, Textless):
            self._blank += 1
            self._textless[text.kind] += 1
            self._skipped(number, text.reason)
            return False
        if isinstance(text, Bad):
            self._bad += 1
            self._skipped(number, text.reason)
            if self._bad <= MAX_EXAMPLES:
                self._examples += [f"{', ' if self._examples else ''}{self._unit} {number}: {text.reason}"]
                self._examples += [" (", text.advice, ")"] if text.advice else []
            if text.record is not None:
                self._misfits += 1
                self._samples += [text.record] * (self._misfits <= MAX_EXAMPLES)
            return False
        if not text or cast(str, text).isspace():
            self._blank += 1
            self._skipped(number, "blank")
            return False
        return True

    def _is_too_many(self, count: int) -> bool:
        if self._is_part or ((origin := self._request.origin) and origin.shares_limit):
            return False
        return count > 0 and count / self.counts.records > self._request.settings.max_bad_fraction

    def _too_many_bad(self) -> CorpusError:
        name, allowed = self._request.name, self._request.settings.max_bad_fraction
        count = f"{self._bad:,} of {self.counts.records:,} records are bad, more than {allowed * 100:g}%"
        problem = (f"{count}; ", *self._examples)
        skip = ("mend the file, or have such records skipped with ", Flag("max_bad_fraction"))
        if self._misfits <= self._documents:
            return CorpusError(problem, skip if self._documents else "mend the file", file=name)
        if self.counts.records == 1 and advice.is_whole_table(self._samples[0]):
            return WrongField(problem, advice.AS_RECORDS, file=name).among([])
        error = WrongField(problem, skip if self._documents else advice.choose([]), file=name)
        return error.among(advice.candidates(self._samples))

    def _advised(self, batches: Iterator[Batch], file: BinaryIO) -> Iterator[Batch]:
        """An error advises only text fields that have been tried on the file's first records."""
        try:
            yield from batches
        except WrongField as error:
            names = islice(filter(advice.can_be_typed, error.candidates), advice.MAX_CANDIDATES)
            working = [name for name in names if self._would_read(file, name)]
            raise error.advising(advice.choose(working) if working else error.otherwise) from None

    def _would_read(self, file: BinaryIO, field: str) -> bool:
        trial = Reader(Request(self._request.name, replace(self._request.settings, text_field=field)))
        with suppress(CorpusError):
            return any(trial._start(file)) and not trial._is_too_many(trial._misfits)
        return False


def records_of(file: BinaryIO, request: Request) -> Iterator[Records]:
    """Every record of a file, bad and blank ones too."""
    return Reader(request)._records(file)


def check_start(path: Path, request: Request) -> None:
    """Raise the error that reading this shard would, if its format or the text field is plainly wrong.

    It stops at the first document, and otherwise after MAX_START batches of about a megabyte.
    """
    reader = Reader(request)
    with path.open("rb") as file:
        list(reader._advised(reader._start(file), file))
