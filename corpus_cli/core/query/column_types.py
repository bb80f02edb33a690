"""One type for each stored column, whatever its values. Only the part whose values disagree becomes text.

So `meta.year` stays a number when `meta.note` is a number in one record and a string in the next.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import pyarrow as pa

from corpus_cli.core.query import arrow_types

MAX_DEPTH = 16
TEXT = pa.string()


def _whole(left: pa.DataType | None, right: pa.DataType | None) -> pa.DataType:
    """Text also for what is too wide or too deep for a column."""
    kind = arrow_types.merge_types([{"": left}, {"": right}])[""]
    return TEXT if kind is None else kind


def _struct(types: dict[str, pa.DataType]) -> pa.DataType:
    """Of `Year` and `year`, DuckDB gives the name to the first."""
    late = {name for name in types if name != name.lower() and name.lower() in types}
    return _whole(pa.struct(sorted(types.items(), key=lambda item: item[0] in late)), pa.null())


def unified(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(left) and pa.types.is_struct(right):
        return _struct(merged({field.name: field.type for field in side} for side in (left, right)))
    if pa.types.is_list(left) and pa.types.is_list(right):
        return pa.list_(unified(left.value_type, right.value_type))
    return _whole(left, right)


def merged(parts: Iterable[dict[Any, pa.DataType]]) -> dict[Any, pa.DataType]:
    types: dict[Any, pa.DataType] = {}
    for part in parts:
        types |= {name: unified(types.get(name, kind), kind) for name, kind in part.items()}
    return types


def type_of(values: list[Any], depth: int = 0) -> pa.DataType:
    if (kind := arrow_types.type_of(values)) is not None or depth > MAX_DEPTH:
        return _whole(kind, pa.null())
    present = [value for value in values if value is not None]
    if all(isinstance(value, list) for value in present):
        return _whole(pa.list_(type_of([item for value in present for item in value], depth + 1)), pa.null())
    if all(isinstance(value, dict) for value in present):
        keys = dict.fromkeys(key for value in present for key in value)
        if len(keys) <= arrow_types.MAX_LEAVES:
            return _struct({key: type_of([value.get(key) for value in present], depth + 1) for key in keys})
    return TEXT


def _fitted(value: Any, kind: pa.DataType) -> Any:
    """Where the type is text, strings stay as they are and other values become JSON."""
    if value is None or isinstance(value, str):
        return value
    if kind == TEXT:
        return msgspec.json.encode(value, enc_hook=str).decode()
    if isinstance(value, dict):
        return {key: _fitted(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fitted(item, kind.value_type) for item in value]
    if pa.types.is_floating(kind):
        return float(value)  # This rounds a decimal, or an integer too large for a float.
    return pa.scalar(value).cast(kind, safe=False).as_py()


def array(values: Any, kind: pa.DataType) -> pa.Array:
    """`kind` is the values' own type, or one that it was unified to."""
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError):
        plain = values if isinstance(values, list) else values.tolist()
        return pa.array([_fitted(value, kind) for value in plain], kind)


def conformed(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == kind:
        return column
    if kind == TEXT or pa.types.is_nested(kind):
        return array(column.to_pylist(), kind)
    return column.cast(kind, safe=False)
