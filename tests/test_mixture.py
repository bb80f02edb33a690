"""Weights, phases, caps and plans."""

import random
from collections import Counter

import numpy as np
import pytest

from loader import Source, TokenLoader
from loader.order.mixture import BLOCK, Mixture
from loader.state import Plan
from tests.support import prepare, prose, stored_documents
from tests.test_token_loader import T, rows_of, stored_rows, three_workspaces


def source_of(row):
    text = "".join(map(chr, row))
    return "math" if any(map(str.isdigit, text)) else "code" if text.isupper() else "web"


def assert_no_source_repeats_or_skips(rows, spaces):
    """Each source's rows are those that it gives alone, in that order."""
    for name, root in spaces.items():
        own = [row for row in rows if source_of(row) == name]
        assert own == rows_of(TokenLoader({name: root}, T, 1, steps=len(own)))


@pytest.fixture(scope="module")
def spaces(tmp_path_factory):
    return three_workspaces(tmp_path_factory.mktemp("spaces"))


@pytest.mark.parametrize("seed", range(12))
def test_shares_are_within_one_row_of_the_weights_in_every_block(seed):
    rng = random.Random(seed)
    weights = {str(index): rng.uniform(0.1, 1) ** 3 for index in range(rng.randint(1, 9))}
    mixture = Mixture([Plan(0, [(0, weights)], {}, [])], lambda step: step, lambda *_: None)
    first = rng.randrange(10**6) * BLOCK
    sources, numbers = mixture.locate(np.arange(first, first + BLOCK))
    for index, name in enumerate(mixture.names):
        share, own = weights[name] / sum(weights.values()), sources == index
        assert abs(own.sum() - share * BLOCK) < 1
        assert np.abs(own.cumsum() - share * np.arange(1, BLOCK + 1)).max() < 3  # Spread evenly, too.
        assert np.array_equal(numbers[own], mixture.taken(first)[name] + np.arange(own.sum()))


def test_weights_are_exact_in_tokens_and_phases_change_them(spaces):
    sources = {name: Source(spaces[name], weight) for name, weight in (("web", 7), ("code", 3), ("math", 0))}
    rows = rows_of(TokenLoader(sources, T, 10, steps=60, phases={40: {"web": 0, "math": 2}, 20: {"web": 3}}))
    steps = [Counter(map(source_of, rows[start : start + 10])) for start in range(0, 600, 10)]
    assert steps == [{"web": 7, "code": 3}] * 20 + [{"web": 5, "code": 5}] * 20 + [{"code": 6, "math": 4}] * 20
    assert_no_source_repeats_or_skips(rows, spaces)
    backwards = dict(reversed(sources.items()))
    assert rows_of(TokenLoader(backwards, T, 10, steps=20)) == rows[:200]


@pytest.mark.parametrize(("unit", "packing"), [("tokens", "best_fit"), ("documents", "concat")])
def test_weights_hold_whatever_the_padding_and_the_documents_lengths(tmp_path, unit, packing):
    short = prepare(tmp_path / "short", [[f"{number:016}" for number in range(50)]])
    long = prepare(tmp_path / "long", [[f"{number:x>95}".replace("0", "o") for number in range(10)]])
    sources = {"short": Source(short, 0.25), "long": Source(long, 0.75)}
    loader = TokenLoader(sources, T, 4000, steps=1, packing=packing, weights_in=unit)
    tokens = Counter()
    for piece in loader.provenance(0):
        tokens[piece["source"]] += piece["tokens"]
    if unit == "documents":
        tokens = {name: tokens[name] / len(stored_documents(sources[name].path)[0]) for name in tokens}
    assert tokens["long"] / tokens["short"] == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize(("policy", "passes"), [({"on_exhausted": "stop"}, 1), ({"max_epochs": 3}, 3)])
def test_a_cap_ends_the_run_at_the_last_whole_step(spaces, policy, passes):
    loader = TokenLoader({"web": spaces["web"], "math": Source(spaces["math"], **policy)}, T, 4)
    steps = passes * len(stored_rows(spaces["math"])) // 2
    assert len(loader) == steps
    assert rows_of(loader) == rows_of(TokenLoader({name: spaces[name] for name in ("web", "math")}, T, 4, steps=steps))
    with pytest.raises(ValueError, match=f"ends after {steps} steps"):
        loader.seek(steps + 1)


def test_a_spent_source_shares_out_its_weight_until_none_is_left(spaces):
    caps = {"web": (3, 2), "code": (1, 2), "math": (4, 1)}
    sources = {
        name: Source(spaces[name], weight, on_exhausted="redistribute", max_epochs=passes)
        for name, (weight, passes) in caps.items()
    }
    rows = rows_of(TokenLoader(sources, T, 1, phases={200: {"math": 9}}))
    assert sorted(rows) == sorted(row for name in caps for row in stored_rows(spaces[name]) * caps[name][1])
    assert_no_source_repeats_or_skips(rows, spaces)
    names = list(map(source_of, rows))
    after = len(names) - names[::-1].index("math") + 2
    assert Counter(names[after : after + 100]) == {"web": 75, "code": 25}


@pytest.mark.parametrize("seed", range(15))
def test_the_plan_says_what_a_run_then_reads(spaces, seed):
    rng = random.Random(seed)
    policies = [{}, {"max_epochs": 3}, {"on_exhausted": "stop"}, {"on_exhausted": "redistribute", "max_epochs": 2}]
    sources = {name: Source(root, rng.randint(1, 5), **rng.choice(policies)) for name, root in spaces.items()}
    size = rng.choice([1, 4, 7])
    loader = TokenLoader(sources, T, size, steps=150, phases={rng.randrange(40): {"web": rng.randint(0, 9)}})
    plan, rows = loader.plan(), rows_of(loader)
    assert_no_source_repeats_or_skips(rows, spaces)
    for name, source in sources.items():
        steps = [place // size for place, row in enumerate(rows) if source_of(row) == name]
        per_pass, found = len(stored_rows(spaces[name])), plan[name]
        assert (found["rows"], found["tokens"], found["passes"]) == (len(steps), len(steps) * T, len(steps) / per_pass)
        for key, limit in (("runs_out_at", per_pass), ("capped_at", per_pass * (source.epochs or 10**6))):
            # A source may also run out in the step that the run cannot complete.
            assert found[key] in ([steps[limit - 1]] if limit <= len(steps) else [None, len(loader)])
    if len(loader) < 150:
        assert any(found["capped_at"] is not None for found in plan.values())


def test_an_endless_loader_has_no_length_and_plans_any_number_of_steps(spaces):
    loader = TokenLoader(spaces, T, 6)
    assert loader.plan(10**12)["code"]["tokens"] == 2 * 10**12 * T
    with pytest.raises(TypeError, match="steps="):
        len(loader)
    with pytest.raises(ValueError, match=r"plan\(steps\)"):
        loader.plan()


def test_a_weight_too_small_to_be_served_is_refused(spaces):
    with pytest.raises(ValueError, match="'math' is under 1 row in 60,000"):
        TokenLoader({"web": spaces["web"], "math": Source(spaces["math"], 1e-7)}, T, 4)


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "0.5"])
def test_a_weight_must_be_a_finite_number(weight):
    with pytest.raises(ValueError, match="weight must be 0 or more"):
        Source("data", weight)


@pytest.mark.tokenizers
def test_sources_with_different_tokenizers_are_refused(spaces, tmp_path, gpt2):
    other = prepare(tmp_path, [prose(0, 5)], tokenizer=gpt2)
    with pytest.raises(ValueError, match=r"tokenizers differ: source 'other' .* source 'web'"):
        TokenLoader({"web": spaces["web"], "other": other}, T, 4)
    with pytest.raises(ValueError, match="leave out tokenizer="):
        TokenLoader(other, T, 4, tokenizer="bytes", cache_dir=tmp_path)
    with pytest.raises(ValueError, match="the tokenizer has changed"):
        TokenLoader(other, T, 4).load_state_dict(TokenLoader(spaces["web"], T, 4).state_dict())
