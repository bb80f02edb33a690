"""The errors that users see. Each names the file, the place in it, the problem and the fix."""

import shlex
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self


@dataclass(frozen=True)
class Flag:
    """A setting that a message names. The command line and the loader spell it differently."""

    name: str
    value: str | None = None  # One to give it. `spell` then gets it as a second argument.


Words = str | Flag | tuple["Words", ...]


def as_flag(name: str, *values: str) -> str:
    return shlex.join(["--" + name.replace("_", "-"), *values])


def spelt(words: Words, spell: Callable[..., str] = as_flag) -> str:
    if isinstance(words, tuple):
        return "".join(spelt(part, spell) for part in words)
    if isinstance(words, Flag):
        return spell(words.name) if words.value is None else spell(words.name, words.value)
    return words


class CorpusError(Exception):
    """The work cannot go on. The command line prints the message alone and exits with 1.

    The message is "FILE, PLACE: PROBLEM; FIX", less the parts that are not given.
    """

    def __init__(self, problem: Words = "", fix: Words = "", *, file: object = "", place: str = "") -> None:
        self.problem, self.fix, self.file, self.place = problem, fix, str(file), place
        super().__init__(self._message())

    def _message(self) -> str:
        where = ", ".join(filter(None, (self.file, self.place)))
        what = "; ".join(filter(None, (spelt(self.problem), spelt(self.fix))))
        return f"{where}: {what}" if where else what

    def _with(self, **parts: Words) -> Self:
        error = copy(self)
        vars(error).update(parts)
        error.args = (error._message(),)
        return error

    def about(self, file: object) -> Self:
        """The same error, naming this file unless it names one already."""
        return self._with(file=self.file or str(file))

    def worded(self, spell: Callable[..., str]) -> Self:
        """The same error, with each flag as `spell` writes its name."""
        return self._with(problem=spelt(self.problem, spell), fix=spelt(self.fix, spell))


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
