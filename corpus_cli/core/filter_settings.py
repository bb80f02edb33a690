"""The settings of the filter: one set for the whole workspace, and any subset's own."""

import os
import re
from collections.abc import Callable, Iterable

from msgspec.structs import force_setattr, replace

from corpus_cli.core.errors import Flag, UsageError
from corpus_cli.core.settings import Settings, check_subset_name, require, require_choice

MAX_CONDITION = 100_000  # Characters.
_LISTS = ("block_urls", "language", "rules", "set", "stop_words", "python", "classifier")
_SEPARATORS = {"language": ",", "rules": ",", "stop_words": ",", "set": r",(?=\s*\w+\s*=)"}


def listed(name: str, values: Iterable[str]) -> tuple[str, ...]:
    """The items of a setting, where one string may hold several, as in "en,de"."""
    if name not in _SEPARATORS:
        return tuple(values)
    return tuple(filter(None, (part.strip() for value in values for part in re.split(_SEPARATORS[name], value))))


class FilterSettings(Settings, frozen=True):
    """The steps of a filter, in the order applied. Each is off by default.

    Args:
        block_urls: Files of domains, hosts or URL prefixes, one on each line.
        normalize: "nfc" brings the text to that Unicode form.
        language: The languages to keep, such as `("en", "de")`. `("any",)` keeps all, and only adds the columns.
        language_model: A fastText file or Hub name, in place of the bundled model.
        rules: Rule sets: "gopher", "c4" or "fineweb".
        set: Changes to single rules, such as `("gopher_short_doc=30", "curly_bracket=off")`.
        stop_words: The words that Gopher's rule looks for, in place of the English ones.
        python: Functions of a `Document`, each as "FILE.py:FUNCTION".
        classifier: Columns to add, each as "NAME=MODEL".
        where: A DuckDB condition on the fields and measures. What it does not accept is removed.
        mask_pii: Replace e-mail addresses and public IP addresses.
    """

    block_urls: tuple[str, ...] = ()
    normalize: str | None = None
    language: tuple[str, ...] = ()
    language_model: str | None = None
    rules: tuple[str, ...] = ()
    set: tuple[str, ...] = ()
    stop_words: tuple[str, ...] = ()
    python: tuple[str, ...] = ()
    classifier: tuple[str, ...] = ()
    where: str | None = None
    mask_pii: bool = False

    def __post_init__(self) -> None:
        for name in _LISTS:
            values = getattr(self, name)
            is_list = isinstance(values, tuple | list) and all(isinstance(one, str | os.PathLike) for one in values)
            require(is_list, f"{name} must be a tuple of strings" + ', such as ("clean.py:keep",)' * (name == "python"))
            force_setattr(self, name, listed(name, map(os.fspath, values)))
        if isinstance(self.language_model, os.PathLike):
            force_setattr(self, "language_model", os.fspath(self.language_model))
        for name in ("normalize", "language_model", "where"):
            require(isinstance(getattr(self, name), str | None), f"{name} must be a string or None")
        require(isinstance(self.mask_pii, bool), "mask_pii must be True or False")
        if self.normalize:
            require_choice("--normalize", self.normalize.lower(), ("nfc",))
        require(len(self.where or "") <= MAX_CONDITION, f"--where may have at most {MAX_CONDITION:,} characters")
        self.limits()

    def limits(self) -> dict[str, float | None]:
        """What `set` says: each rule's limit, or None where it is off."""
        limits: dict[str, float | None] = {}
        for typed in self.set:
            name, _, value = map(str.strip, typed.partition("="))
            try:
                limits[name] = None if value.lower() == "off" else float(value)
            except ValueError:
                fix = "write RULE=NUMBER or RULE=off, as in gopher_short_doc=30"
                raise UsageError((Flag("set"), f" cannot be {typed!r}"), fix) from None
        return limits

    def with_places(self, move: Callable[[str], str]) -> "FilterSettings":
        """The same with each file or model as `move` spells it."""

        def moved(typed: str, suffix_mark: str) -> str:
            place, mark, suffix = typed.rpartition(suffix_mark)
            return move(place) + mark + suffix if place and "/" not in suffix else move(typed)

        classifiers = (typed.partition("=") for typed in self.classifier)
        return replace(
            self,
            block_urls=tuple(map(move, self.block_urls)),
            language_model=self.language_model and move(self.language_model),
            python=tuple(moved(typed, ":") for typed in self.python),
            classifier=tuple(name + mark + (model and moved(model, ":")) for name, mark, model in classifiers),
        )


class SubsetFilter(Settings, frozen=True):
    subset: str
    settings: FilterSettings

    def __post_init__(self) -> None:
        check_subset_name(self.subset)


class Filters(Settings, frozen=True):
    """The filters of a workspace.

    Args:
        common: Serves the subsets that have none of their own.
        subsets: Pairs of a subset and its own settings, as `for_subset` adds them.
    """

    common: FilterSettings | None = None
    subsets: tuple[SubsetFilter, ...] = ()

    def own(self, subset: str | None) -> FilterSettings | None:
        """A subset's own settings, or for None the common ones."""
        if subset is None:
            return self.common
        return next((entry.settings for entry in self.subsets if entry.subset == subset), None)

    def of(self, subset: str) -> FilterSettings:
        return self.own(subset) or self.common or FilterSettings()

    def for_subset(self, subset: str | None, settings: FilterSettings | None) -> "Filters":
        """The same with a subset's own settings, or for None the common ones, replaced."""
        if subset is None:
            return replace(self, common=settings)
        entries = [entry for entry in self.subsets if entry.subset != subset]
        entries += [SubsetFilter(subset, settings)] if settings else []
        return replace(self, subsets=tuple(sorted(entries, key=lambda entry: entry.subset)))

    @property
    def each(self) -> list[FilterSettings]:
        return [*filter(None, [self.common]), *(entry.settings for entry in self.subsets)]

    def mapped(self, change: Callable[[FilterSettings], FilterSettings]) -> "Filters":
        entries = tuple(replace(entry, settings=change(entry.settings)) for entry in self.subsets)
        return Filters(self.common and change(self.common), entries)
