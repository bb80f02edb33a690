"""Which text field to advise when the one given is not there."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from corpus_cli.core.chat.conversation import is_message
from corpus_cli.core.errors import Flag, Words
from corpus_cli.core.text.records import EVERY_FIELD, every_string

MAX_CANDIDATES = 12  # Each is tried on the first records.
MAX_ADVISED = 4
MAX_KEYS = 8  # In a dotted name.
MAX_COLUMNS = 100  # An object of more strings maps ids to texts.
AS_RECORDS = (
    "it holds its records in one object, and not in an array, so save it as JSONL, as pandas does with "
    "to_json(orient='records', lines=True)"
)


def _strings(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    if isinstance(value, str):
        yield ".".join(path), len(value)
    elif isinstance(value, list) and value and not isinstance(value[0], list):
        if is_message(value[0]):
            yield ".".join(path), len(every_string(value))
        yield from _strings(value[0], path)  # The list may hold a whole file's records.
    elif isinstance(value, dict) and len(path) < MAX_KEYS:
        for key, inner in value.items():
            yield from _strings(inner, (*path, key))


def candidates(records: Iterable[object]) -> list[str]:
    """The dotted names of these records' strings, from the most text to the least."""
    sizes: Counter[str] = Counter()
    for record in records:
        for name, size in _strings(record, ()):
            sizes[name] += size
    return [name for name, _ in sizes.most_common()]


def is_whole_table(value: object, depth: int = 0) -> bool:
    """Whether one object holds many records, but in no array, as pandas writes them unless it is told otherwise.

    A text field would then give one of the records, or the names of the columns, and lose the rest.
    """
    if not isinstance(value, dict) or depth == MAX_KEYS:
        return False
    inner = list(value.values())
    if "columns" in value and isinstance(rows := value.get("data"), list) and rows and isinstance(rows[0], list):
        return True
    if len(inner) > 1 and all(isinstance(one, dict) and one.keys() == inner[0].keys() for one in inner):
        return not any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in inner[0].values())
    if all(isinstance(one, str) for one in inner):
        return len(inner) > MAX_COLUMNS or (len(inner) > 1 and all(map(str.isdecimal, value)))
    return any(is_whole_table(one, depth + 1) for one in inner)


def can_be_typed(name: str) -> bool:
    return name.isprintable() and all(name.split(".")) and name != EVERY_FIELD and len(name) <= 200


def choose(names: Sequence[str]) -> Words:
    if not names:
        return "no field holds text in enough of its records, so check that this is the file you meant"
    first, *others = (Flag("text_field", name) for name in names[:MAX_ADVISED])
    return "choose one with ", first, *((" or ", other) for other in others)
