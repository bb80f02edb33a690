"""The measures of a shard as a Parquet file: a row for each document, with its measures and then its fields."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from corpus_cli.core.chat.conversation import as_field
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.query.arrow_types import MAX_COLUMNS, json_texts, write_parquet
from corpus_cli.core.query.column_types import array, merged, type_of
from corpus_cli.core.query.spooling import dumped, loaded
from corpus_cli.core.settings import MIB
from corpus_cli.core.tables import StoredWriter
from corpus_cli.core.text.records import Fields

VERSION = 1
ROW_GROUP_BYTES = 2 * MIB
MAX_DEPTH = 100  # What a field nests deeper is kept as JSON text: a record's 500 levels would overflow the stack here.
SHADOWED = "field_"  # In front of a field that has the name of a measure.
GIVEN = ("subset", "shard", "text")  # Columns that a query gets from elsewhere.
OWN_NAME = b"field"  # In the metadata of a column that could not take its field's name.
Columns = dict[str, np.ndarray | list[Any]]
Types = dict[str, pa.DataType]


def _without_bulk(value: Any, text: Any, keys: set[str], depth: int = 0) -> Any:
    """Neither the text, which lies under one of `keys`, nor binary data such as an image is stored a second time.

    NaN is how tables spell a missing number, and DuckDB would take it for more than any limit, so it becomes null.
    """
    if depth == MAX_DEPTH and isinstance(value, dict | list):
        return json_texts([value])[0].as_py()
    if isinstance(value, dict):
        rest = ((key, item) for key, item in value.items() if not (item == text and key.lower() in keys))
        return {key: _without_bulk(item, text, keys, depth + 1) for key, item in rest} or None
    if isinstance(value, list):
        return [_without_bulk(item, text, keys, depth + 1) for item in value]
    return None if isinstance(value, bytes) or value != value else value


def field_columns(records: Sequence[Fields], texts: Sequence[str], text_field: str) -> dict[str, list[Any]]:
    keys = {"text", text_field.lower(), text_field.lower().rpartition(".")[2]}
    fields = [_without_bulk(record, as_field(text), keys) or {} for record, text in zip(records, texts)]
    names = list(dict.fromkeys(name for record in fields for name in record))[:MAX_COLUMNS]
    return {name: [record.get(name) for record in fields] for name in names}


def field_names(fields: Iterable[str], measures: Iterable[str]) -> dict[str, str]:
    """Each field's column. DuckDB does not tell upper from lower case."""
    taken, names = {name.lower() for name in (*GIVEN, *measures)}, {}
    for field in sorted(fields, key=lambda field: (field != field.lower(), field)):
        name = field or SHADOWED
        while name.lower() in taken:
            name = SHADOWED + name
        taken.add(name.lower())
        names[field] = name
    return names


class Spool:
    """Batches wait in a scratch file until every column and its type are known."""

    def __init__(self, file: BinaryIO, text_field: str) -> None:
        self._file, self._text_field, self._batches = file, text_field, 0
        self._measures: Types = {}
        self._fields: Types = {}

    def add(self, measures: Columns, fields: Columns) -> None:
        def types(columns: Columns) -> Types:
            return {
                name: pa.from_numpy_dtype(values.dtype) if isinstance(values, np.ndarray) else type_of(values)
                for name, values in columns.items()
            }

        self._measures = merged([self._measures, types(measures)])
        lower = {name.lower(): name for name in self._measures}
        if twin := next((name for name in self._measures if lower[name.lower()] != name), None):
            raise CorpusError(f"the columns {twin!r} and {lower[twin.lower()]!r} differ only in case", "rename one")
        self._fields = merged([self._fields, types(fields)])
        self._file.write(dumped((measures, fields)))
        self._batches += 1

    def _field_names(self) -> dict[str, str]:
        return dict(list(field_names(self._fields, self._measures).items())[:MAX_COLUMNS])

    @property
    def schema(self) -> pa.Schema:
        fields = [
            pa.field(name, self._fields[field], metadata=None if name == field else {OWN_NAME: field})
            for field, name in self._field_names().items()
        ]
        return pa.schema(
            [*self._measures.items(), *fields],
            {"version": str(VERSION), "text_field": self._text_field, "measures": str(len(self._measures))},
        )

    def _record_batches(self) -> Iterator[pa.RecordBatch]:
        schema, names, unread = self.schema, self._field_names(), self._batches
        self._file.seek(0)
        for measures, fields in loaded(self._file, is_own=True):
            unread -= 1
            nulls = [None] * len(measures["record"])
            arrays = [array(measures.get(name, nulls), kind) for name, kind in self._measures.items()]
            arrays += [array(fields.get(field, nulls), self._fields[field]) for field in names]
            yield pa.record_batch(arrays, schema)
        if unread:
            raise CorpusError("a scratch file lost its end", "check the workspace's disk")

    def write(self, file: StoredWriter) -> None:
        write_parquet(file.write, self.schema, self._record_batches(), ROW_GROUP_BYTES, use_dictionary=False)
