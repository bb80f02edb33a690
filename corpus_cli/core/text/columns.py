"""From Arrow's record batches, which Parquet also yields, to records."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from corpus_cli.core.chat.conversation import TOOLS, Conversation, conversation_of, has_message_keys
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text import advice
from corpus_cli.core.text.detect import BOM
from corpus_cli.core.text.records import (
    EVERY_FIELD,
    MAX_RECORDS,
    Fields,
    Records,
    Request,
    Text,
    WrongField,
    every_string,
    utf8,
)

_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


@contextmanager
def sound(request: Request, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise request.damaged(f"as {kind}: {reason}") from None


def _leaves(fields: Iterable[pa.Field], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """The keys that lead to each column within structs, and the type of its values."""
    for field in fields:
        kind = getattr(field.type, "storage_type", field.type)
        if pa.types.is_struct(kind):
            yield from _leaves(kind, (*path, field.name))
        else:
            yield (*path, field.name), kind.value_type if pa.types.is_dictionary(kind) else kind


def _holds_messages(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and pa.types.is_struct(kind.value_type) and has_message_keys(kind.value_type.names)


def is_conversation(schema: pa.Schema, path: tuple[str, ...]) -> bool:
    return any(keys == path and _holds_messages(kind) for keys, kind in _leaves(schema))


def companions(schema: pa.Schema, path: tuple[str, ...]) -> list[str]:
    """The columns that are read with the text's."""
    has_tools = schema.names.count(TOOLS) == 1 and path[:1] != (TOOLS,)
    return [TOOLS] if has_tools and is_conversation(schema, path) else []


def text_column(schema: pa.Schema, request: Request) -> tuple[str, ...]:
    """The keys that lead to the text; none if every field is text. A column's own name wins over a struct's."""
    field, leaves = request.settings.text_field, list(_leaves(schema))
    if field == EVERY_FIELD:
        return ()
    named = sorted((leaf for leaf in leaves if ".".join(leaf[0]) == field), key=lambda leaf: len(leaf[0]))
    if named and (named[0][1] in (*_STRINGS, *_BYTES, pa.null()) or _holds_messages(named[0][1])):
        if schema.names.count(top := named[0][0][0]) > 1:
            raise CorpusError(f"it has several columns named {top!r}", "give each its own name", file=request.name)
        return named[0][0]
    missing = request.no_field(schema.names)
    is_there = named or field in schema.names
    problem = f"column {field!r} does not hold strings" if is_there else f"{missing.reason} ({missing.advice})"
    names = [(".".join(path), kind) for path, kind in leaves if advice.can_be_typed(".".join(path))]
    strings = [name for name, kind in names if _holds_messages(kind)]
    strings += [name for name, kind in names if kind in _STRINGS]
    error = WrongField(problem, advice.choose(strings), file=request.name)
    raise error.among(strings + [name for name, kind in names if kind in _BYTES], advice.choose([]))


def _decoded_size(array: pa.Array) -> int:
    """About the bytes that the values take as Python objects. Dictionaries and views hold a repeated value once."""
    kind = array.type
    if pa.types.is_dictionary(kind) and kind.value_type in (*_STRINGS[:2], *_BYTES[:2]):
        import pyarrow.compute as pc

        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if kind in (pa.string_view(), pa.binary_view()) and len(array):
        lengths = memoryview(array.buffers()[1])[16 * array.offset : 16 * (array.offset + len(array))].cast("i")[::4]
        return sum(map(abs, lengths))
    if pa.types.is_struct(kind):
        return sum(map(_decoded_size, array.flatten()))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _decoded_size(array.flatten())
    return array.nbytes


def _halved(table: pa.Table) -> Iterator[pa.Table]:
    size = sum(_decoded_size(chunk) for column in table.columns for chunk in column.chunks)
    if len(table) > 1 and (size > 4 * CHUNK or len(table) > 2 * MAX_RECORDS):
        yield from _halved(table.slice(0, len(table) // 2))
        yield from _halved(table.slice(len(table) // 2))
    else:
        yield table


def _tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Batches of any size, joined or split to a few megabytes of values at most."""
    held, size, rows = [], 0, 0
    for batch in batches:
        held.append(batch)
        size, rows = size + batch.get_total_buffer_size(), rows + len(batch)
        if size >= CHUNK or rows >= MAX_RECORDS:
            yield from _halved(pa.Table.from_batches(held))
            held, size, rows = [], 0, 0
    if rows:
        yield from _halved(pa.Table.from_batches(held))


def _value(scalar: pa.Scalar) -> Any:
    """What Python cannot hold, such as a bad byte or the year 10000, becomes text."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pa.StructScalar):
            return {field.name: _value(scalar[index]) for index, field in enumerate(scalar.type)}
        if isinstance(scalar, pa.ListScalar):
            values = list(map(_value, scalar.values))
            return [tuple(pair.values()) for pair in values] if isinstance(scalar, pa.MapScalar) else values
        if isinstance(scalar, pa.DictionaryScalar | pa.ExtensionScalar):
            return _value(scalar.value)
        if isinstance(scalar, pa.StringScalar):
            return scalar.as_buffer().to_pybytes().decode(errors="replace")
        return scalar.cast(pa.string()).as_py()


def _values(column: pa.ChunkedArray) -> list[Any]:
    if getattr(column.type, "unit", None) == "ns":  # Python has no type for nanoseconds.
        column = column.cast(pa.string())
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return list(map(_value, column))


def _rows(table: pa.Table) -> list[Fields]:
    names = table.column_names
    return [dict(zip(names, row)) for row in zip(*map(_values, table.columns))]


def _texts(column: pa.ChunkedArray, numbers: range, request: Request) -> list[Text]:
    if sum(map(_decoded_size, column.chunks)) > request.settings.max_record_size:
        for number, value in zip(numbers, column.cast(pa.large_binary())):
            request.check_size(value.as_buffer().size if value.is_valid else 0, f"row {number}")
    try:
        texts = column.to_pylist()
    except UnicodeDecodeError:
        # A string column keeps a leading BOM, whether or not a row nearby is bad.
        texts = [data and utf8(BOM + data) for data in column.cast(pa.large_binary()).to_pylist()]
    return [utf8(text) if type(text) is bytes else text for text in texts]


def _conversations(
    table: pa.Table, column: pa.ChunkedArray, path: tuple[str, ...], numbers: range, request: Request
) -> list[Text]:
    tools = _values(table.column(TOOLS)) if companions(table.schema, path) else [None] * len(table)
    texts: list[Text] = [
        conversation_of(messages, its, is_from_table=True) if messages else None
        for messages, its in zip(_values(column), tools)
    ]
    if sum(map(_decoded_size, column.chunks)) > request.settings.max_record_size:
        for number, text in zip(numbers, texts):
            request.check_size(len(text.encode()) if isinstance(text, str) else 0, f"row {number}")
    return texts


def read_batches(
    batches: Iterable[pa.RecordBatch], path: tuple[str, ...], request: Request, first: int = 1
) -> Iterator[Records]:
    """`path` is what `text_column` gave, and `first` the number of the first row."""
    for table in _tables(batches):
        numbers = range(first, first + len(table))
        first += len(table)
        if not path:
            rows = _rows(table)
            yield Records(numbers, list(map(every_string, rows)), rows if request.whole else None)
            continue
        column = table.column(path[0])
        for key in path[1:]:
            column = column.flatten()[column.type.get_field_index(key)]
        if _holds_messages(column.type):
            texts = _conversations(table, column, path, numbers, request)
        else:
            texts = _texts(column, numbers, request)
        fields = [_with_text(*pair, path) for pair in zip(_rows(table), texts)] if request.whole else None
        yield Records(numbers, texts, fields)


def _with_text(row: Fields, text: Text, path: tuple[str, ...]) -> Fields:
    """The row with its text as it was read, though the column may hold bytes."""
    if text and not isinstance(text, Conversation):
        parent = row
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = text
    return row
