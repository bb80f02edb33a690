"""The one document reader: any format in, batches of text out, and an account of every record."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import Counts
from corpus_cli.core.tasks import advance
from corpus_cli.core.text import archives, json_records
from corpus_cli.core.text.compression import decompressed
from corpus_cli.core.text.detect import detect
from corpus_cli.core.text.records import Bad, Fields, Records, Request, Utf8

if TYPE_CHECKING:
    from corpus_cli.core.text.parquet import Parquet

VERSION = 1  # In the key of every task that reads documents.
HOPELESS = 10_000  # Bad records before the first good one, after which a shard is not read to its end.
_READERS = {
    "jsonl": json_records.read_lines,
    "array": json_records.read_array,
    "wet": archives.read_wet,
    "tar": archives.read_tar,
    "text": archives.read_text,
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
    """One pass over one shard. `skipped` is told the number of each record that is no document, and why."""

    def __init__(self, request: Request, skipped: Callable[[int, str], object] = lambda *_: None) -> None:
        self._request, self._skipped = request, skipped
        self._documents = self._blank = self._bad = self._bytes = 0
        self._unit = "record"
        self._examples: list[str] = []

    @property
    def counts(self) -> Counts:
        records = self._documents + self._blank + self._bad
        return Counts(records, self._documents, self._blank, self._bad, self._bytes)

    def read(self, path: Path) -> Iterator[Batch]:
        with path.open("rb") as file:
            reported = 0
            for batch in self._sift(self._records(file)):
                yield batch
                position = max(reported, file.tell())
                advance(position - reported)
                reported = position
            advance(file.seek(0, 2) - reported)

    def read_row_groups(self, parquet: "Parquet", groups: Sequence[int]) -> Iterator[Batch]:
        self._unit = "row"
        return self._sift(parquet.records(groups))

    def _records(self, file: BinaryIO) -> Iterator[Records]:
        head, stream = decompressed(file, self._request.name)
        kind = detect(head, self._request.name)
        self._unit = {"jsonl": "line", "parquet": "row"}.get(kind, "record")
        if kind != "parquet":
            yield from _READERS[kind](stream, self._request)
            self._bytes = stream.tell()
            return
        from corpus_cli.core.text.parquet import Parquet

        with tempfile.TemporaryFile() as plain:
            if stream is not file:  # Parquet is read from its end.
                shutil.copyfileobj(stream, plain)
            parquet = Parquet(file if stream is file else plain, self._request)
            yield from parquet.records()
            self._bytes = sum(parquet.text_bytes())

    def _sift(self, batches: Iterator[Records]) -> Iterator[Batch]:
        allowed = self._request.settings.max_bad_fraction
        for numbers, texts, fields, utf8 in batches:
            batch = Batch(numbers, cast(list[str], texts), fields, utf8)
            if not all(texts) or any(map(str.isspace, batch.texts)):
                batch = batch.take([i for i, text in enumerate(texts) if self._admit(numbers[i], text)])
            self._documents += len(batch.numbers)
            if self._bad >= HOPELESS and not self._documents and allowed < 1:
                break
            if batch.numbers:
                yield batch
        records = self.counts.records
        if self._bad and self._bad / records > allowed:
            raise CorpusError(
                f"{self._request.name}: {self._bad:,} of {records:,} records are bad, more than {allowed * 100:g}%:\n"
                + "".join(f"  {example}\n" for example in self._examples)
                + "Mend the file, or have such records skipped with `corpus download --max-bad-fraction`"
            )

    def _admit(self, number: int, text: object) -> bool:
        if isinstance(text, Bad):
            self._bad += 1
            self._skipped(number, text.reason)
            if len(self._examples) < 3:
                self._examples.append(f"{self._unit} {number}: {text.reason}" + (text.advice and f" ({text.advice})"))
            return False
        if not text or cast(str, text).isspace():
            self._blank += 1
            self._skipped(number, "blank")
            return False
        return True
