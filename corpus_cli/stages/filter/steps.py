"""From a filter's settings to its steps: every list, model and function found, checked and hashed."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from corpus_cli.core.block_lists import BlockListFile, describe_block_list
from corpus_cli.core.errors import Flag, UsageError
from corpus_cli.core.filter_settings import FilterSettings
from corpus_cli.core.query.sql import Expression, parse
from corpus_cli.core.settings import require
from corpus_cli.stages.filter import pii
from corpus_cli.stages.filter.classifiers import Classifier, describe_classifier
from corpus_cli.stages.filter.language import LanguageModel, describe_language_model
from corpus_cli.stages.filter.rules.table import LANGUAGE_SCORE, Measuring, Rule, language_rule, text_rules
from corpus_cli.stages.filter.user_code import UserFunction, describe_function

ANY_LANGUAGE = "any"


@dataclass(frozen=True)
class Reading:
    """The steps that need the text. What they give is stored, so a change to any other step reads none."""

    normalize: bool = False
    language_model: LanguageModel | None = None
    rules: Measuring = Measuring()  # noqa: RUF009
    functions: tuple[UserFunction, ...] = ()
    classifiers: tuple[Classifier, ...] = ()
    mask_pii: bool = False

    @property
    def identity(self) -> tuple[Any, ...]:
        return (
            self.normalize,
            self.language_model and self.language_model.sha256,
            self.rules if self.rules.families else None,
            [(function.sha256, function.name) for function in self.functions],
            [(classifier.name, classifier.sha256) for classifier in self.classifiers],
            self.mask_pii and pii.VERSION,
        )


@dataclass(frozen=True)
class Judging:
    """The steps that need only the stored columns, in the order applied."""

    block_lists: tuple[BlockListFile, ...] = ()
    languages: tuple[str, ...] = ()
    language_score: Rule | None = None
    rules: tuple[Rule, ...] = ()
    may_leave_empty: bool = False
    has_functions: bool = False
    condition: Expression | None = None

    @property
    def counts_stop_words(self) -> bool:
        return any(rule.column == "stop_words" for rule in self.rules)


@dataclass(frozen=True, eq=False)
class Steps:
    reading: Reading
    judging: Judging
    pinned: FilterSettings  # With absolute paths, and Hub models at their commits.
    hashed: FilterSettings  # With hashes in place of both, and in one spelling, so that equal steps hash alike.


def _language(settings: FilterSettings) -> tuple[Any, tuple[str, ...]]:
    """The model, if one is needed, and the languages to keep as it spells them. With none, all are kept."""
    if not (settings.language or settings.language_model):
        require(LANGUAGE_SCORE not in settings.limits(), ("the rule language_score needs ", Flag("language")))
        return None, ()
    model, rule = describe_language_model(settings.language_model), language_rule(settings)
    require(not rule or 0 <= rule.limit <= 1, "the rule language_score takes a number from 0 to 1, or off")
    keeps_all = not settings.language or ANY_LANGUAGE in settings.language
    return model, () if keeps_all else model.choose(settings.language)


def judging_of(settings: FilterSettings, lists: tuple[BlockListFile, ...], languages: tuple[str, ...]) -> Judging:
    """It opens no file, so it also serves for a manifest's steps, whose lists and models may be gone."""
    (rules, measuring), where = text_rules(settings), (settings.where or "").strip()
    return Judging(
        block_lists=lists,
        languages=languages,
        language_score=language_rule(settings),
        rules=rules,
        may_leave_empty="c4" in measuring.families,
        has_functions=bool(settings.python),
        condition=parse(where, "where") if where else None,
    )


def _classifiers(classifiers: tuple[Classifier, ...], place: Any) -> tuple[str, ...]:
    return tuple(f"{each.name}={place(each)}" + f":{each.label}" * bool(each.label) for each in classifiers)


def steps_of(settings: FilterSettings) -> Steps:
    """It runs none of the user's code, and reads no document."""
    model, languages = _language(settings)
    measuring = text_rules(settings).measuring
    lists = tuple(map(describe_block_list, settings.block_urls))
    functions = tuple(map(describe_function, settings.python))
    classifiers = tuple(map(describe_classifier, settings.classifier))
    if len({classifier.name.lower() for classifier in classifiers}) < len(classifiers):
        raise UsageError("two classifiers have one name", "give each its own")
    where = (settings.where or "").strip() or None
    spelt = partial(
        replace, settings, normalize=settings.normalize.lower() if settings.normalize else None, where=where
    )
    return Steps(
        Reading(bool(settings.normalize), model, measuring, functions, classifiers, settings.mask_pii),
        judging_of(settings, lists, languages),
        pinned=spelt(
            block_urls=tuple(each.path for each in lists),
            language_model=model.source if settings.language_model else None,
            python=tuple(f"{function.path}:{function.name}" for function in functions),
            classifier=_classifiers(classifiers, lambda each: each.files.source),
        ),
        hashed=spelt(
            block_urls=tuple(each.sha256 for each in lists),
            language=languages,
            language_model=model and model.sha256,
            rules=tuple(sorted(set(settings.rules))),
            set=tuple(
                f"{name}={'off' if limit is None else limit}" for name, limit in sorted(settings.limits().items())
            ),
            stop_words=tuple(sorted(set(settings.stop_words))),
            python=tuple(f"{function.sha256}:{function.name}" for function in functions),
            classifier=_classifiers(classifiers, lambda each: each.files.sha256),
        ),
    )
