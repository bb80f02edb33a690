"""Choosing text rules and their limits."""

import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from corpus_cli.core.errors import UsageError
from corpus_cli.stages.filter.rules.table import LINE_RULES, RULES, Measuring, choose

FINEWEB = choose(["fineweb"])


def test_fineweb_is_all_the_rules_and_its_settings_win():
    assert FINEWEB.rules == RULES
    assert choose(["c4", "fineweb", "gopher"]) == FINEWEB
    assert choose(["c4", "gopher"]) == choose(["gopher", "c4"])
    assert "no_terminal_punc" in dict(choose(["c4"]).measuring.line_rules)
    assert "no_terminal_punc" not in dict(FINEWEB.measuring.line_rules)
    assert choose([]) == ((), Measuring())


def test_no_two_rules_share_a_name():
    names = [*(rule.name for rule in RULES), *LINE_RULES]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("limit", [0, 0.5, None])
def test_a_limit_changes_its_rule_and_nothing_that_is_measured(limit):
    for rule in RULES:
        rules, measuring = choose(["fineweb"], {rule.name: limit})
        assert measuring == FINEWEB.measuring
        assert [r for r in rules if r.name != rule.name] == [r for r in RULES if r != rule]
        assert [r.limit for r in rules if r.name == rule.name] == ([] if limit is None else [limit])


def test_line_rules_and_stop_words_change_what_is_measured():
    changes = [{"too_few_words": 5.0}, {"no_terminal_punc": 1}, *({name: None} for name in set(LINE_RULES))]
    measurings = [choose(["fineweb"], change).measuring for change in changes]
    measurings.append(choose(["fineweb"], {}, ("der", "und")).measuring)
    assert len(set(measurings)) == len(measurings)
    assert choose(["fineweb"], {}, ("und", "der", "und")).measuring == measurings[-1]
    assert [msgspec.json.decode(msgspec.json.encode(each), type=Measuring) for each in measurings] == measurings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["finweb"],), "did you mean 'fineweb'"),
        ((["gopher"], {"gopher_short_docs": 3}), "did you mean 'gopher_short_doc'"),
        ((["gopher"], {"content_words": 3}), "judged by gopher_short_doc and gopher_long_doc"),
        ((["gopher"], {"policy": None}), "add c4 to --rules"),
        ((["gopher"], {"top_2_gram": float("nan")}), "a number from 0 up"),
        ((["c4"], {"too_few_words": 2.5}), "a whole number"),
        ((["c4"], {"too_long_word": 1e30}), "a whole number"),
        ((["c4"], {"policy": 0.5}), "has no limit"),
        ((["c4"], {}, ("der",)), "add gopher to --rules"),
        ((["gopher"], {}, ("der die",)), "not one word"),
        ((["gopher"], {}, ()), "turn gopher_enough_stop_words off"),
    ],
)
def test_a_wrong_choice_names_the_way_out(arguments, message):
    with pytest.raises(UsageError, match=message):
        choose(*arguments)


def test_choosing_imports_neither_numpy_nor_numba():
    script = "import sys, corpus_cli.stages.filter.rules.table; print(*{'numpy', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_the_manual_lists_every_rule_with_its_column_and_limit():
    manual = (Path(__file__).parents[1] / "docs/rules.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| ([<>]) ([\d.,]+) \|", manual, re.MULTILINE)
    listed = [(name, column, drops, float(limit.replace(",", ""))) for name, column, drops, limit in rows]
    assert listed == [(rule.name, rule.column, rule.drops, rule.limit) for rule in RULES]
    assert all(f"| `{name}` |" in manual for name in LINE_RULES)
