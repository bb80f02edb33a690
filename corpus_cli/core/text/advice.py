"""Which text field to advise when the one given is not there."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from corpus_cli.core.errors import Flag, Words
from corpus_cli.core.text.records import EVERY_FIELD

MAX_CANDIDATES = 12  # Each is tried on the first records.
MAX_ADVISED = 4
MAX_KEYS = 8  # In a dotted name.


def _strings(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    if isinstance(value, str):
        yield ".".join(path), len(value)
    elif isinstance(value, list) and value and not isinstance(value[0], list):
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


def can_be_typed(name: str) -> bool:
    return name.isprintable() and all(name.split(".")) and name != EVERY_FIELD and len(name) <= 200


def choose(names: Sequence[str]) -> Words:
    if not names:
        return "no field holds text in enough of its records, so check that this is the file you meant"
    first, *others = (Flag("text_field", name) for name in names[:MAX_ADVISED])
    return "choose one with ", first, *((" or ", other) for other in others)
