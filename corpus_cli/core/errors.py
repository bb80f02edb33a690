"""The errors that users see. Each message names the thing and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches


class CorpusError(Exception):
    """The work cannot go on. The command line prints the message alone and exits with 1."""


class UsageError(CorpusError, ValueError):
    """A flag or an argument is wrong. The command line exits with 2."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The way out of a misspelling."""
    choices = sorted(choices)
    close = get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {some(choices, 20)}"


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest
