"""Read each document once: measure it, edit it, and store both."""

import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from corpus_cli.core.chat import conversation
from corpus_cli.core.chat.conversation import Conversation
from corpus_cli.core.edits import Block, EditsWriter, draws_of, edits_writer
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import Counts, Stored
from corpus_cli.core.manifest.filter import Edits
from corpus_cli.core.memory import room_for
from corpus_cli.core.passes import Documents
from corpus_cli.core.query.columns import GIVEN, Columns, Spool
from corpus_cli.core.query.measures import first_measures, measures_receipt
from corpus_cli.core.query.spooling import dumped, loaded
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import StoredWriter, intact, skip_writer, stored_file
from corpus_cli.core.text import utf8
from corpus_cli.core.text.records import Utf8
from corpus_cli.stages.filter import pii, user_code
from corpus_cli.stages.filter.classifiers import classify
from corpus_cli.stages.filter.language import identify
from corpus_cli.stages.filter.rules import measure as rules
from corpus_cli.stages.filter.steps import Reading
from corpus_cli.stages.parts import Parts
from corpus_cli.stages.shard_tasks import ShardTask

MEMORY_PER_BYTE = 10  # The text as a string and as bytes, before and after each edit.
_LATER_COLUMNS = ("python_reason", "emails", "ip_addresses", "edited", "bytes")  # Added after a user's own.


class MeasuredShard(Struct, frozen=True):
    counts: Counts
    edited: int
    measures: Stored
    edits: Edits | None
    skipped: Stored


class _Measured(NamedTuple):
    measures: Columns
    fields: Columns
    texts: Utf8  # After every edit.
    originals: list[memoryview]


def _apply_rules(reading: Reading, texts: Utf8, measures: Columns, is_conversation: np.ndarray) -> Utf8:
    """A document of which the edit leaves nothing is removed. It keeps its text, in case it is restored.

    A conversation is judged like any text, but keeps its lines: a turn with holes would teach the model to leave them.
    """
    measured = rules.measure(texts, reading.rules)
    measures |= measured.columns
    if "c4" not in reading.rules.families:
        return texts
    measures["left_empty"] = is_empty = np.diff(measured.texts.ends, prepend=0) == 0
    if not (stays := is_empty | is_conversation).any():
        return measured.texts
    measures |= {name: cut * ~is_conversation for name, cut in measured.columns.items() if name.startswith("cut_")}
    versions = zip(stays, utf8.pieces(texts), utf8.pieces(measured.texts))
    return utf8.joined([old if is_whole else new for is_whole, old, new in versions])


def _add(measures: Columns, added: Any, source: str) -> None:
    taken = {name.lower() for name in (*measures, *GIVEN, *_LATER_COLUMNS)}
    if clash := next((name for name in added if name.lower() in taken), None):
        raise CorpusError(f"{source} adds the column {clash!r}, which is there already", "give it another name")
    measures.update(added)


def _apply_functions(reading: Reading, shard: Shard, batch: Documents, texts: list[str], measures: Columns) -> None:
    """In place. A document that one function drops goes to no later one."""
    reasons: list[str | None] = [None] * len(texts)
    for function in reading.functions:
        live = [i for i, reason in enumerate(reasons) if not reason]
        names, fields = [f"{shard.raw.name}:{batch.numbers[i]}" for i in live], [(batch.fields or [])[i] for i in live]
        edited, dropped, added = user_code.run(function, names, [texts[i] for i in live], fields)
        for i, text, reason in zip(live, edited, dropped):
            texts[i], reasons[i] = text, reason
        spread = {name: dict(zip(live, values)) for name, values in added.items()}
        whole = {name: list(map(values.get, range(len(texts)))) for name, values in spread.items()}
        _add(measures, whole, f"the function {function.name}")
    measures["python_reason"] = reasons


def measure_batch(reading: Reading, shard: Shard, batch: Documents) -> _Measured:
    """Every step runs on every document, so that no later change of a limit finds one unmeasured."""
    measures, fields, originals = first_measures(shard, batch)
    texts = originals
    if reading.normalize:
        texts = utf8.encoded([unicodedata.normalize("NFC", text) for text in batch.texts])
    if reading.language_model:
        measures["language"], measures["language_score"] = identify(reading.language_model, texts)
    if reading.rules.families:
        is_conversation = np.array([isinstance(text, Conversation) for text in batch.texts], bool)
        texts = _apply_rules(reading, texts, measures, is_conversation)
    strings = utf8.decoded(texts) if reading.functions or reading.classifiers else []
    if reading.functions:
        strings = list(map(conversation.edited, batch.texts, strings))
        _apply_functions(reading, shard, batch, strings, measures)
        texts = utf8.encoded(strings)
    for classifier in reading.classifiers:
        _add(measures, dict(zip(classifier.columns, classify(classifier, strings))), "a classifier")
    if reading.mask_pii:
        texts, measures["emails"], measures["ip_addresses"] = pii.mask(texts)
    before = utf8.pieces(originals)
    is_same = texts is originals
    changes = [False] * len(before) if is_same else [bytes(a) != bytes(b) for a, b in zip(before, utf8.pieces(texts))]
    measures |= {"edited": np.array(changes), "bytes": np.diff(texts.ends, prepend=0)}
    return _Measured(measures, fields, texts, before)


class _Files(NamedTuple):
    table: StoredWriter
    skipped: StoredWriter
    texts: EditsWriter
    spool: Spool


def _if_edited(root: Path, edits: Edits, edited: int) -> Edits | None:
    if not edited:
        (root / edits.file.path).unlink(missing_ok=True)
    return edits if edited else None


@dataclass(frozen=True)
class Measure(ShardTask[MeasuredShard]):
    """`readings` has the steps of each subset. For a subset that it lacks, only sizes, URLs and fields are stored."""

    step, receipt, checks_when_reused = "measure", MeasuredShard, False
    readings: dict[str, Reading]

    def reading(self, shard: Shard) -> Reading:
        return self.readings.get(shard.raw.subset, Reading())

    def receipt_path(self, shard: Shard) -> Path:
        reading = self.reading(shard)
        name = shard.raw.name if reading.functions else None  # A function sees each document's name.
        return measures_receipt(shard, reading.identity, name)

    def preload(self) -> None:
        """Do once, before workers are forked, what each would do before its first batch."""
        for reading in self.readings.values():
            if reading.rules.families:
                rules.preload(reading.rules)
            if reading.mask_pii:
                pii.preload_masking()

    @contextmanager
    def _writing(self, shard: Shard, receipt_path: Path) -> Iterator[_Files]:
        root, stem = shard.root, receipt_path.stem
        texts_path = (receipt_path.parent if shard.part else root / "filter" / "text") / f"{stem}.zst"
        # C4 edits nearly every page. With the few others stored too, later stages need not read the raw shard.
        is_complete = "c4" in self.reading(shard).rules.families
        with (
            stored_file(root, receipt_path.with_suffix(".columns" if shard.part else ".parquet")) as table,
            stored_file(root, receipt_path.with_suffix(".skipped")) as skipped,
            edits_writer(root, texts_path, is_complete) as texts,
            tempfile.TemporaryFile(dir=receipt_path.parent) as scratch,
        ):
            yield _Files(table, skipped, texts, Spool(scratch, shard.read.text_field))

    def make(self, shard: Shard, receipt_path: Path) -> MeasuredShard:
        reading, edited = self.reading(shard), 0
        with self._writing(shard, receipt_path) as (table, skipped, writer, spool):
            stores_all = writer.is_complete
            for batch in (documents := shard.documents(whole=True, skipped=skip_writer(skipped))):
                with room_for(shard.raw.name, batch.numbers, batch.texts, MEMORY_PER_BYTE):
                    measures, fields, texts, originals = measure_batch(reading, shard, batch)
                if shard.part:  # A column's type depends on the other parts too, so its values wait as they are.
                    table.write(dumped((measures, fields)))
                else:
                    spool.add(measures, fields)
                chosen, records = np.flatnonzero(measures["edited"]), np.asarray(measures["record"])
                edited += len(chosen)
                # The stored texts do not say where a conversation's messages begin, so its shard must be read too.
                writer.is_complete = writer.is_complete and Conversation not in map(type, batch.texts)
                if stores_all:
                    writer.add(Block(records, draws_of(originals), texts))
                elif len(chosen):
                    writer.add(
                        Block(records[chosen], draws_of([originals[i] for i in chosen]), utf8.taken(texts, chosen))
                    )
                del batch, texts, originals  # Or a long document is held twice more while the next one is read.
            if not shard.part:
                spool.write(table)
        edits = writer.finish() if shard.part else _if_edited(shard.root, writer.finish(), edited)
        return MeasuredShard(documents.counts, edited, table.stored, edits, skipped.stored)

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[MeasuredShard]) -> MeasuredShard:
        root, edited = shard.root, 0
        with self._writing(shard, receipt_path) as (table, skipped, writer, spool):
            for part in parts:
                assert part.edits
                writer.append(root / part.edits.file.path)
                writer.is_complete &= part.edits.is_complete
                skipped.append(root / part.skipped.path)
                with (root / part.measures.path).open("rb") as file:
                    for measures, fields in loaded(file):
                        spool.add(measures, fields)
                edited += part.edited
            spool.write(table)
        edits = _if_edited(root, writer.finish(), edited)
        return MeasuredShard(parts.counts, edited, table.stored, edits, skipped.stored)

    def is_intact(self, root: Path, receipt: MeasuredShard) -> bool:
        return intact(root, receipt.measures, receipt.skipped, *([receipt.edits.file] if receipt.edits else []))

    def sample_schema(self, shard: Shard) -> pa.Schema:
        """The columns that the shard's first batch gives, with no classifier run."""
        reading = self.reading(shard)
        with tempfile.TemporaryFile() as scratch:
            spool = Spool(scratch, shard.read.text_field)
            if batch := shard.first_documents():
                measures, fields, *_ = measure_batch(replace(reading, classifiers=()), shard, batch)
                for classifier in reading.classifiers:
                    _add(measures, dict(zip(classifier.columns, (np.zeros(1), [""]))), "a classifier")
                spool.add(measures, fields)
            return spool.schema
