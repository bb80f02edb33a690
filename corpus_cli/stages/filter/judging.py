"""From a shard's stored columns to its tombstones. The first step that refuses a document gives the reason."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpus_cli.core import block_lists
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import Stored
from corpus_cli.core.net.urls import public
from corpus_cli.core.query import view
from corpus_cli.core.query.sql import Evaluator, evaluator
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import stored_file
from corpus_cli.core.tasks import advance
from corpus_cli.stages.filter.rules.table import Rule
from corpus_cli.stages.filter.steps import Judging
from corpus_cli.stages.filter.tombstones import cell, one_line

MAX_REASONS = 1000
MIN_CHARS_FOR_STOP_WORDS = 500  # An English text of this length nearly always has two.
_URL = re.compile(r"https?://[^\s'\"]+")
Row = tuple[int, str, str, str]  # A record, and the reason, value and limit.


class Refusal(NamedTuple):
    """One step's verdicts on a batch. `rows` gives the reason, value and limit of the documents at some indices."""

    refuses: np.ndarray
    rows: Callable[[np.ndarray], list[tuple[str, str, str]]]


class Verdicts(NamedTuple):
    rows: Stored  # A scratch file.
    reasons: dict[str, int]
    tally: Counter[str]  # For advice: documents `without_url`, `long` ones that met the rules, and `foreign` long ones.


def _number(value: float) -> str:
    return str(int(value)) if float(value).is_integer() else repr(value)


def _by_rule(table: pa.Table, rule: Rule) -> Refusal:
    values, limit = table[rule.column].to_numpy(), _number(rule.limit)
    return Refusal(
        rule.refuses(values), lambda at: [(rule.name, _number(value), limit) for value in values[at].tolist()]
    )


def _by_list(table: pa.Table, index: Path, number: int) -> Refusal:
    found = table["url"].to_pylist()
    lines = block_lists.open_block_list(index).lines(found)
    limit = f"list {number} line {{}}".format
    return Refusal(lines > 0, lambda at: [("blocked_url", cell(public(found[i])), limit(lines[i])) for i in at])


def _by_language(table: pa.Table, languages: tuple[str, ...]) -> Refusal:
    column, limit = table["language"], cell(" ".join(languages))
    refuses = ~pc.is_in(column, pa.array(languages)).to_numpy()
    return Refusal(refuses, lambda at: [("language", cell(found), limit) for found in column.take(at).to_pylist()])


def _by_condition(table: pa.Table, condition: Evaluator, names: list[str], text: str) -> Refusal:
    limit = cell(text)
    shown = [name for name in names if table[name].type != pa.large_string()]  # All but the text.

    def rows(at: np.ndarray) -> list[tuple[str, str, str]]:
        values = zip(*(table[name].take(at).to_pylist() for name in shown)) if shown else [()] * len(at)
        return [("where", cell(_values(shown, row)), limit) for row in values]

    return Refusal(~condition.accepts(table.select(names), len(table)), rows)


def _values(names: list[str], values: tuple[Any, ...]) -> str:
    shown = ["null" if value is None else _URL.sub(lambda url: public(url[0]), str(value)) for value in values]
    return shown[0] if len(names) == 1 else " ".join(f"{name}={value}" for name, value in zip(names, shown))


def _first_refusals(refusals: Iterator[Refusal], stays: np.ndarray) -> dict[int, tuple[str, str, str]]:
    """Each document that `stays` and is refused, by its index. `stays` is brought up to date."""
    found: dict[int, tuple[str, str, str]] = {}
    for refuses, rows in refusals:
        stays[at := np.flatnonzero(refuses & stays)] = False
        found.update(zip(at.tolist(), rows(at)))
    return found


@dataclass(frozen=True)
class Judge:
    judging: Judging
    schema: pa.Schema  # Of all the columns that the shards with these steps have.

    def wanted(self) -> pa.Schema:
        judging = self.judging
        names = [rule.column for rule in (*judging.rules, judging.language_score) if rule]
        names += ["url"] * bool(judging.block_lists) + ["language"] * bool(judging.languages)
        names += ["left_empty", "python_reason", "stop_words", "chars"]
        names += judging.condition.columns(self.schema).names if judging.condition else []
        return pa.schema([self.schema.field(name) for name in dict.fromkeys(names) if name in self.schema.names])

    def _before_rules(self, table: pa.Table, root: Path) -> Iterator[Refusal]:
        for number, block_list in enumerate(self.judging.block_lists, 1):
            yield _by_list(table, block_lists.index_path(root, block_list.sha256), number)
        if self.judging.languages:
            yield _by_language(table, self.judging.languages)
        if self.judging.language_score:
            yield _by_rule(table, self.judging.language_score)

    def _from_rules_on(self, table: pa.Table, condition: Evaluator | None) -> Iterator[Refusal]:
        yield from map(partial(_by_rule, table), self.judging.rules)
        if self.judging.may_leave_empty:
            yield Refusal(table["left_empty"].to_numpy(), lambda at: [("left_empty", "0", "1")] * len(at))
        if self.judging.has_functions:
            given = table["python_reason"]
            yield Refusal(
                given.is_valid().to_numpy(), lambda at: [(one_line(why), "", "") for why in given.take(at).to_pylist()]
            )
        if condition and (expression := self.judging.condition):
            yield _by_condition(table, condition, expression.columns(self.schema).names, expression.text)

    def every_refusal(self, root: Path, row: pa.Table) -> list[tuple[str, str, str]]:
        """The reason, value and limit of each step that refuses one document. The last two are cells of a CSV line."""
        with evaluator(self.judging.condition) if self.judging.condition else nullcontext() as condition:
            refusals = [*self._before_rules(row, root), *self._from_rules_on(row, condition)]
        return [found for refuses, rows in refusals for found in rows(np.flatnonzero(refuses))]

    def _rows(self, shard: Shard, table: pa.Table, condition: Evaluator | None, tally: Counter[str]) -> list[Row]:
        stays = np.ones(len(table), bool)
        found = _first_refusals(self._before_rules(table, shard.root), stays)
        if self.judging.counts_stop_words:
            counts = table["stop_words"].to_numpy()[stays & (table["chars"].to_numpy() >= MIN_CHARS_FOR_STOP_WORDS)]
            tally.update(long=len(counts), foreign=int((counts < 2).sum()))
        if self.judging.block_lists:
            tally.update(without_url=table["url"].null_count)
        try:
            found |= _first_refusals(self._from_rules_on(table, condition), stays)
        except CorpusError as error:
            raise error.about(shard.raw.source) from None
        records = table["record"].to_pylist()
        return [(records[index], *found[index]) for index in sorted(found)]

    def __call__(self, shard: Shard, scratch: Path) -> Verdicts:
        reasons: Counter[str] = Counter()
        tally: Counter[str] = Counter()
        expression, name = self.judging.condition, shard.raw.name
        with (
            stored_file(shard.root, scratch) as file,
            evaluator(expression) if expression else nullcontext() as condition,
        ):
            for table in view.tables(shard, self.wanted()):
                rows = self._rows(shard, table, condition, tally)
                cells = {reason: cell(reason) for reason in {row[1] for row in rows}}
                file.write(
                    "".join(f"{name}:{n},{cells[why]},{value},{limit}\n" for n, why, value, limit in rows).encode()
                )
                reasons.update(reason for _, reason, _, _ in rows)
                advance(len(table))
        if len(reasons) > MAX_REASONS:
            fix = "return one short reason for each rule, and put details in document.columns"
            raise CorpusError(f"the function gives over {MAX_REASONS} different reasons", fix, file=shard.raw.source)
        return Verdicts(file.stored, dict(sorted(reasons.items())), tally)
