"""The measures that every document has, whatever the filter's steps, and where a shard's are kept."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from corpus_cli.core.files import fingerprint
from corpus_cli.core.manifest import Counts, Stored
from corpus_cli.core.passes import Documents
from corpus_cli.core.query import columns
from corpus_cli.core.query.columns import Columns, Spool, field_columns
from corpus_cli.core.query.hosts import domain_of, url_of
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.shards import READER_VERSION, Shard
from corpus_cli.core.tables import stored_file
from corpus_cli.core.text import utf8
from corpus_cli.core.text.records import Utf8

NO_STEPS: tuple[Any, ...] = (False, None, None, [], [], False)  # The identity of the filter's empty `Reading`.


class _Receipt(Struct, frozen=True):
    """As much of the filter's receipt as a query needs."""

    counts: Counts
    measures: Stored


def _origins(batch: Documents, fields: Columns) -> Columns:
    """`url` and `domain`. A field of either name that says nothing else is not stored beside them."""
    records = batch.fields or []
    urls = list(map(url_of, records))
    own = [domain if isinstance(domain := record.get("domain"), str) else None for record in records]
    origins: Columns = {"url": urls, "domain": [domain_of(url) or domain for url, domain in zip(urls, own)]}
    for name, values in origins.items():
        if all(field in (None, value) for field, value in zip(fields.get(name, ()), values)):
            fields.pop(name, None)
    return origins


def first_measures(shard: Shard, batch: Documents) -> tuple[Columns, Columns, Utf8]:
    """The measures that come before any step's, the records' fields, and the texts."""
    fields: Columns = {**field_columns(batch.fields or [], batch.texts, shard.read.text_field)}
    texts = utf8.encoded(batch.texts)
    measures: Columns = {"record": np.array(batch.numbers, np.int64), **_origins(batch, fields)}
    measures["original_bytes"] = np.diff(texts.ends, prepend=0)
    return measures, fields, texts


def measures_receipt(shard: Shard, steps: tuple[Any, ...] = NO_STEPS, name: str | None = None) -> Path:
    """The receipt of a shard's measures after these steps. Give the shard's `name` if a step's result may use it."""
    origin = shard.raw.origin and shard.raw.origin.path  # It is among the fields.
    key = fingerprint(columns.VERSION, READER_VERSION, *shard.identity, steps, name, origin)[:24]
    return shard.root / "filter" / "measures" / f"{key}.json"


def _with(shard: Shard, root: Path, receipt: _Receipt) -> Shard:
    measures = Stored(str(root / receipt.measures.path), receipt.measures.sha256)
    return replace(shard, measures=measures, counts=receipt.counts)


def plain_measures(shard: Shard, folder: Path) -> Shard:
    """A shard that no filter has read, with the measures that its workspace or `folder` has of it, if either does."""
    own = measures_receipt(shard.original())
    for root, path in ((shard.root, own), (folder, folder / own.name)):
        if (receipt := read_receipt(path, _Receipt)) and receipt.measures.is_intact(root):
            return _with(shard, root, receipt)
    return shard


def measure_plainly(shard: Shard, folder: Path) -> Shard:
    """Store those measures in `folder`, for a caller that must not write to the workspace."""
    original = shard.original()
    path = folder / measures_receipt(original).name
    original.check()
    with stored_file(folder, path.with_suffix(".parquet")) as table, tempfile.TemporaryFile(dir=folder) as scratch:
        spool = Spool(scratch, shard.read.text_field)
        for batch in (documents := original.documents(whole=True)):
            measures, fields, _ = first_measures(shard, batch)
            measures |= {"edited": np.zeros(len(batch.numbers), bool), "bytes": measures["original_bytes"]}
            spool.add(measures, fields)
        spool.write(table)
    write_receipt(path, receipt := _Receipt(documents.counts, table.stored))
    return _with(shard, folder, receipt)
