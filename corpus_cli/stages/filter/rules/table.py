"""Every rule, as a limit on a column, and the choice of rules. It is light to import, since judging reads no text."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from corpus_cli.core.errors import UsageError, suggestion
from corpus_cli.core.filter_settings import FilterSettings

VERSION = 1  # Of the measures and the edits: raise it when either changes for any text.


class Rule(NamedTuple):
    """A document is removed if `column drops limit` holds."""

    name: str
    set: str
    column: str
    drops: Literal[">", "<"]
    limit: float

    def refuses(self, values: Any) -> Any:
        """For each of an array of values, whether the rule removes its document."""
        return values > self.limit if self.drops == ">" else values < self.limit


LANGUAGE_SCORE = "language_score"  # A rule of --language. It is off unless --set gives it a limit.
RULES = (
    Rule("empty", "gopher", "chars", "<", 1),
    Rule("dup_para_frac", "gopher", "dup_para_frac", ">", 0.3),
    Rule("dup_para_char_frac", "gopher", "dup_para_char_frac", ">", 0.2),
    Rule("dup_line_frac", "gopher", "dup_line_frac", ">", 0.3),
    Rule("dup_line_char_frac", "gopher", "dup_line_char_frac", ">", 0.2),
    Rule("top_2_gram", "gopher", "top_2_gram_frac", ">", 0.2),
    Rule("top_3_gram", "gopher", "top_3_gram_frac", ">", 0.18),
    Rule("top_4_gram", "gopher", "top_4_gram_frac", ">", 0.16),
    Rule("duplicated_5_n_grams", "gopher", "dup_5_gram_frac", ">", 0.15),
    Rule("duplicated_6_n_grams", "gopher", "dup_6_gram_frac", ">", 0.14),
    Rule("duplicated_7_n_grams", "gopher", "dup_7_gram_frac", ">", 0.13),
    Rule("duplicated_8_n_grams", "gopher", "dup_8_gram_frac", ">", 0.12),
    Rule("duplicated_9_n_grams", "gopher", "dup_9_gram_frac", ">", 0.11),
    Rule("duplicated_10_n_grams", "gopher", "dup_10_gram_frac", ">", 0.1),
    Rule("gopher_short_doc", "gopher", "content_words", "<", 50),
    Rule("gopher_long_doc", "gopher", "content_words", ">", 100_000),
    Rule("gopher_below_avg_threshold", "gopher", "mean_word_length", "<", 3),
    Rule("gopher_above_avg_threshold", "gopher", "mean_word_length", ">", 10),
    Rule("gopher_too_many_hashes", "gopher", "hash_ratio", ">", 0.1),
    Rule("gopher_too_many_ellipsis", "gopher", "ellipsis_ratio", ">", 0.1),
    Rule("gopher_too_many_bullets", "gopher", "bullet_line_frac", ">", 0.9),
    Rule("gopher_too_many_end_ellipsis", "gopher", "ellipsis_line_frac", ">", 0.3),
    Rule("gopher_below_alpha_threshold", "gopher", "alpha_word_frac", "<", 0.8),
    Rule("gopher_enough_stop_words", "gopher", "stop_words", "<", 2),
    Rule("lorem_ipsum", "c4", "lorem_ipsum_lines", ">", 0),
    Rule("curly_bracket", "c4", "curly_bracket_lines", ">", 0),
    Rule("too_few_sentences", "c4", "sentences", "<", 5),
    Rule("fineweb_empty", "fineweb", "kept_lines", "<", 1),
    Rule("line_punct_ratio", "fineweb", "line_punct_ratio", "<", 0.12),
    Rule("short_line_ratio", "fineweb", "short_line_ratio", ">", 0.67),
    Rule("char_dup_ratio", "fineweb", "char_dup_ratio", ">", 0.01),
    Rule("list_ratio", "fineweb", "list_ratio", ">", 0.3),
)
# What each name of `--rules` takes in.
SETS = {"gopher": ("gopher",), "c4": ("c4",), "fineweb": ("gopher", "c4", "fineweb")}
STOP_WORDS = ("and", "be", "have", "of", "that", "the", "to", "with")
# C4's edits in the order applied, with their settings. 0 is off.
LINE_RULES = {
    "too_long_word": 1000,
    "citation": 1,
    "no_terminal_punc": 1,
    "too_few_words": 3,
    "javascript": 1,
    "policy": 1,
}
SET_OF_RULE = {rule.name: rule.set for rule in RULES} | dict.fromkeys(LINE_RULES, "c4")
_SIZED_LINE_RULES = ("too_long_word", "too_few_words")
MAX_LINE_SETTING = 10**9


class Measuring(msgspec.Struct, frozen=True):
    """All that the measures and the edits depend on, besides the text."""

    families: tuple[str, ...] = ()
    stop_words: tuple[str, ...] = ()
    line_rules: tuple[tuple[str, int], ...] = ()  # Those that are on.
    version: int = VERSION

    @property
    def columns(self) -> tuple[str, ...]:
        """The names that `measure` gives, in order."""
        judged = dict.fromkeys(rule.column for rule in RULES if rule.set in self.families)
        return (*judged, *(f"cut_{name}" for name in LINE_RULES if "c4" in self.families))


class Chosen(NamedTuple):
    rules: tuple[Rule, ...]
    measuring: Measuring


def choose(
    sets: Iterable[str], overrides: Mapping[str, float | None] | None = None, stop_words: Iterable[str] | None = None
) -> Chosen:
    """The rules in force. `overrides` gives a rule another limit, or None to turn it off."""
    sets, overrides = tuple(sets), overrides or {}
    for name in sets:
        if name not in SETS:
            raise UsageError(f"there is no rule set {name!r}; {suggestion(name, SETS)}")
    families = tuple(family for family in SETS if any(family in SETS[name] for name in sets))
    for name, value in overrides.items():
        _check_override(name, value, families)

    limits = [(rule, overrides.get(rule.name, rule.limit)) for rule in RULES if rule.set in families]
    rules = tuple(rule._replace(limit=limit) for rule, limit in limits if limit is not None)
    settings = {**LINE_RULES, "no_terminal_punc": "fineweb" not in families, **overrides} if "c4" in families else {}
    line_rules = tuple((name, int(value)) for name in LINE_RULES if (value := settings.get(name)))
    return Chosen(rules, Measuring(families, _stop_words(stop_words, families), line_rules))


def text_rules(settings: FilterSettings) -> Chosen:
    limits = {name: limit for name, limit in settings.limits().items() if name != LANGUAGE_SCORE}
    return choose(settings.rules, limits, settings.stop_words or None)


def language_rule(settings: FilterSettings) -> Rule | None:
    least = settings.limits().get(LANGUAGE_SCORE)
    return None if least is None else Rule(LANGUAGE_SCORE, "language", "language_score", "<", least)


def _check_override(name: str, value: float | None, families: tuple[str, ...]) -> None:
    if name not in SET_OF_RULE:
        by_column = [rule.name for rule in RULES if rule.column == name]
        fix = f"that column is judged by {' and '.join(by_column)}" if by_column else suggestion(name, SET_OF_RULE)
        raise UsageError(f"there is no rule {name!r}; {fix}")
    if SET_OF_RULE[name] not in families:
        raise UsageError(f"the rule {name} belongs to a set that is not chosen; add {SET_OF_RULE[name]} to --rules")
    if value is None:
        return
    if not math.isfinite(value) or value < 0:
        raise UsageError(f"the rule {name} cannot have the limit {value}; give a number from 0 up, or off")
    if name in _SIZED_LINE_RULES:
        if value != int(value) or not 1 <= value <= MAX_LINE_SETTING:
            raise UsageError(f"the rule {name} takes a whole number from 1 to {MAX_LINE_SETTING:,}, or off")
    elif name in LINE_RULES and value not in (0, 1):
        raise UsageError(f"the rule {name} has no limit; give 1 to turn it on, or off")


def _stop_words(words: Iterable[str] | None, families: tuple[str, ...]) -> tuple[str, ...]:
    if words is None:
        return STOP_WORDS if "gopher" in families else ()
    if "gopher" not in families:
        raise UsageError("only Gopher's rules use stop words; add gopher to --rules")
    words = sorted(set(words))
    for word in words:
        if word.split() != [word]:
            raise UsageError(f"the stop word {word!r} is not one word; give each on its own, without spaces")
    if not words:
        raise UsageError("the list of stop words is empty; to do without them, turn gopher_enough_stop_words off")
    return tuple(words)
