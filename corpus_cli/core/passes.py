"""One pass over a shard's current documents: the raw ones, with edits applied and removed ones left out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from corpus_cli.core.chat.conversation import edited, with_text
from corpus_cli.core.cuts import cuts_between, spans_by_record, without_lines
from corpus_cli.core.edits import Block, draws_of, read_blocks
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.kept import ABSENT, let_go, read_kept
from corpus_cli.core.manifest import Counts
from corpus_cli.core.tasks import advance
from corpus_cli.core.text import utf8
from corpus_cli.core.text.documents import Reader
from corpus_cli.core.text.records import Fields, Request, Utf8
from corpus_cli.core.web import pages

if TYPE_CHECKING:
    from corpus_cli.core.shards import Shard

Unquote = Callable[[list[Any]], Utf8 | None]


class Documents(NamedTuple):
    """About a megabyte of documents, with their record numbers."""

    numbers: Sequence[int]
    texts: list[str]
    fields: Sequence[Fields] | None = None
    utf8: Utf8 | None = None  # In place of `texts`, only if the pass was given `unquote`.
    draws: np.ndarray | None = None  # `draws_of` the original texts, if `texts` have been edited.
    uncut: list[str] | None = None  # The texts before dedup's cuts, where there are any.

    def take(self, indices: list[int]) -> "Documents":
        return Documents(
            [self.numbers[i] for i in indices],
            [] if self.utf8 else [self.texts[i] for i in indices],
            self.fields and [self.fields[i] for i in indices],
            self.utf8 and utf8.taken(self.utf8, indices),
            None if self.draws is None else self.draws[indices],
            self.uncut and [self.uncut[i] for i in indices],
        )

    def are_held_out(self, fraction: float) -> list[bool]:
        """By the text as it came, so that a document stays on its side of the split whatever else changes."""
        draws = draws_of(list(map(str.encode, self.uncut or self.texts))) if self.draws is None else self.draws
        return [draw < fraction * 2**64 for draw in draws.tolist()]


def with_cuts(shard: "Shard", batch: Documents) -> Documents:
    """The batch without the lines that dedup cut."""
    if not (spans := spans_by_record(cuts_between(shard.root, shard.cuts, batch.numbers[0], batch.numbers[-1]))):
        return batch
    if batch.utf8:
        pairs = zip(utf8.pieces(batch.utf8), map(spans.get, batch.numbers))
        return batch._replace(utf8=utf8.joined([without_lines(text, its) if its else text for text, its in pairs]))
    texts, fields = list(batch.texts), list(batch.fields or [])
    for i, number in enumerate(batch.numbers):
        if number in spans:
            texts[i] = without_lines(texts[i].encode(), spans[number]).decode()
            if fields:
                fields[i] = with_text(fields[i], batch.texts[i], texts[i])
    return batch._replace(texts=texts, fields=fields or None, uncut=batch.texts)


class Pass:
    """Batches of documents, none of them empty. Once they have all been taken, `counts` is that of the whole shard."""

    def __init__(
        self,
        shard: "Shard",
        whole: bool,
        unquote: Unquote | None,
        skipped: Callable[[int, str], object],
        stores_pages: bool = True,
    ) -> None:
        self._shard, self._whole, self._as_utf8 = shard, whole, bool(unquote)
        self._reads_raw = whole or not (shard.edits and shard.edits.is_complete)
        raw, unquote = shard.raw, None if shard.edits else unquote
        request = Request(raw.source, shard.read, whole, unquote, shard.gone(), raw.origin, raw.reading)
        has_pages = bool(raw.extractor) and self._reads_raw and not shard.kept
        if has_pages and stores_pages and not pages.stored_pages(shard):
            pages.extract(shard)
        self._pages = pages.stored_pages(shard) if has_pages else None
        if shard.block_lists and not self._pages:
            request = replace(request, whole=True, spared=partial(pages.unless_blocked, shard))
        self._reader, self._skipped = Reader(request, skipped), skipped

    @property
    def counts(self) -> Counts:
        shard = self._shard
        return shard.counts if shard.counts and (shard.kept or not self._reads_raw) else self._reader.counts

    def __iter__(self) -> Iterator[Documents]:
        shard, gone = self._shard, self._shard.gone()
        following = next(gone, None)
        pages.refuse_restored(shard, shard.restored)
        read = self._stored if not self._reads_raw else self._edited if shard.edits else self._raw
        for batch in self._kept() if shard.kept else read():
            dropped = set()
            while following is not None and following <= batch.numbers[-1]:
                dropped.add(following)
                following = next(gone, None)
            if dropped:
                batch = batch.take([i for i, number in enumerate(batch.numbers) if number not in dropped])
            if shard.kept and shard.tables and ABSENT in batch.texts:
                raise let_go(shard.raw.name, batch.numbers[batch.texts.index(ABSENT)])
            if batch.utf8 and not self._as_utf8:
                batch = batch._replace(texts=utf8.decoded(batch.utf8), utf8=None)
            if batch.numbers:
                yield with_cuts(shard, batch) if shard.cuts else batch
        if shard.counts not in (None, self.counts) or following is not None:
            stage = shard.tables[0].stage if shard.tables else "filter" if shard.measures else "dedup"
            raise CorpusError(
                f"{shard.raw.source} does not read as it did for {stage}",
                f"delete {stage}/ and manifests/{stage}.json in {shard.root}, and run `corpus {stage}`",
            )

    def _raw(self) -> Iterator[Documents]:
        path, part = self._shard.root / self._shard.raw.path, self._shard.part
        if self._pages:
            records = pages.read_pages(self._shard, self._pages, self._whole)
            batches = self._reader.read_extracted(records, self._pages.decompressed_bytes)
        else:
            batches = self._reader.read_part(path, part) if part else self._reader.read(path)
        try:
            for batch in batches:
                yield Documents(batch.numbers, batch.texts, batch.fields, batch.utf8)
        except CorpusError as error:
            raise self._shard.worded(error) from None

    def _kept(self) -> Iterator[Documents]:
        shard = self._shard
        assert shard.kept
        for numbers, texts, fields, draws in read_kept(
            shard.root / shard.kept.path, shard.raw.raw_bytes, self._skipped
        ):
            yield Documents(numbers, texts, fields if self._whole else None, None, draws)

    def _blocks(self, reports: bool) -> Iterator[Block]:
        """With `reports`, progress moves as if the raw shard were read."""
        assert self._shard.edits
        path, reported = self._shard.root / self._shard.edits.file.path, 0
        part = self._shard.part
        scale = (reports and not part) * self._shard.raw.raw_bytes / path.stat().st_size
        with path.open("rb") as file:
            for block in read_blocks(file, *part.edits) if part else read_blocks(file):
                yield block
                advance((position := round(file.tell() * scale)) - reported)
                reported = position

    def _stored(self) -> Iterator[Documents]:
        for block in self._blocks(reports=True):
            yield Documents(block.records.tolist(), [], None, block.texts, block.draws)

    def _edited(self) -> Iterator[Documents]:
        blocks = self._blocks(reports=False)
        edits = (edit for block in blocks for edit in zip(block.records.tolist(), utf8.pieces(block.texts)))
        first = self._shard.part.first if self._shard.part else 1
        record, text = next((edit for edit in edits if edit[0] >= first), (None, None))
        for batch in self._raw():
            if record is not None and record <= batch.numbers[-1]:
                batch = batch._replace(draws=draws_of(list(map(str.encode, batch.texts))))
            fields = list(batch.fields or [])
            for i, number in enumerate(batch.numbers):
                if number == record and text is not None:
                    old, batch.texts[i] = batch.texts[i], edited(batch.texts[i], str(text, "utf-8"))
                    if fields:
                        fields[i] = with_text(fields[i], old, batch.texts[i])
                    record, text = next(edits, (None, None))
            yield batch._replace(fields=fields or None)
