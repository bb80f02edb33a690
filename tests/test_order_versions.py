"""Rounding across changes of weights, against a plain reference."""

import json
import random
from collections import Counter
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

from loader import CorpusError, Source, TokenLoader
from loader.order.mixture import Mixture
from loader.state import Plan
from tests.test_mixture import assert_no_source_repeats_or_skips, source_of
from tests.test_token_loader import T, rows_of, three_workspaces


@pytest.fixture(scope="module")
def spaces(tmp_path_factory):
    return three_workspaces(tmp_path_factory.mktemp("spaces"))


def ramp(steps):
    return {step: {"web": 0.9 - 0.8 * step / steps, "code": 0.1 + 0.8 * step / steps} for step in range(steps)}


def ramped(spaces, steps, size=32, **options):
    sources = spaces | {"math": Source(spaces["math"], 0.01)}
    return TokenLoader(sources, T, size, steps=steps, phases=ramp(steps), **options)


def test_a_small_source_gets_its_share_when_the_weights_change_at_every_step(spaces):
    assert ramped(spaces, 1000).plan()["math"]["rows"] == 317
    assert ramped(spaces, 1000, order_version=1).plan()["math"]["rows"] == 0
    rows = rows_of(ramped(spaces, 100))
    assert Counter(map(source_of, rows))["math"] == 32
    assert_no_source_repeats_or_skips(rows, spaces)


def test_rounding_is_carried_across_remixes_and_past_a_spent_source(spaces):
    state, rows = None, []
    for step in range(150):
        weights = {"web": Source(spaces["web"], 1 + step % 2), "code": Source(spaces["code"], 0.05 + step % 2 * 0.05)}
        loader = TokenLoader(weights | {"math": Source(spaces["math"], 9, on_exhausted="redistribute")}, T, 4)
        if state:
            loader.load_state_dict(state, remix=True)
        rows += rows_of(islice(loader, 1))
        state = loader.state_dict()
    counts = Counter(map(source_of, rows))
    assert counts["code"] == pytest.approx(counts["web"] / 20, abs=1.5)
    assert_no_source_repeats_or_skips(rows, spaces)


@pytest.mark.parametrize("seed", range(20))
def test_no_source_strays_from_its_weights_however_they_change(seed):
    rng = random.Random(seed)
    names, size, steps = "abcdef"[: rng.randint(2, 6)], rng.choice([1, 3, 32]), 300
    phases = [
        (step, {name: rng.choice([0, 1, 1, 2, 50, rng.uniform(0.1, 9)]) for name in names} | {rng.choice(names): 3})
        for step in [0, *sorted(rng.sample(range(1, steps), rng.choice([5, 250])))]
    ]
    mixture = Mixture([Plan(0, phases, {}, [], 2)], lambda step: step * size, lambda *_: None)
    sources, numbers = mixture.locate(np.arange(steps * size))
    weights = np.array([[max(p for p in phases if p[0] <= s)[1][name] for name in names] for s in range(steps)])
    wanted = (weights / weights.sum(axis=1, keepdims=True)).repeat(size, axis=0)
    for index, name in enumerate(names):
        own, row = sources == index, rng.randrange(steps * size)
        assert np.abs(own.cumsum() - wanted[:, index].cumsum()).max() < 2.5 and wanted[own, index].all()
        assert np.array_equal(numbers[own], np.arange(own.sum())) and mixture.taken(row)[name] == own[:row].sum()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("seed", range(10))
def test_with_constant_weights_both_versions_serve_rows_as_they_fall_due(seed, version):
    rng = random.Random(seed)
    shares = dict(zip("abcd", rng.choice([(1, 3, 3, 5), (2, 2, 1, 1), (1, 5, 9, 15), (1, 1, 1, 1)])))
    caps, expected = {"a": rng.randint(1, 40), "b": rng.randint(1, 40)}, []
    mixture = Mixture(
        [Plan(0, [(0, shares)], dict.fromkeys(caps, 1), [], version)], lambda step: step * 7, lambda name, _: caps[name]
    )
    active = dict(shares)
    while len(expected) < 500:
        due = sorted((Fraction(2 * k + 1, 2 * share), name) for name, share in active.items() for k in range(500))
        for _, name in due[:500]:
            if expected.count(name) == caps.get(name):
                del active[name]
                break
            expected.append(name)
    sources, _ = mixture.locate(np.arange(500))
    assert [mixture.names[index] for index in sources] == expected[:500]


@pytest.mark.parametrize("version", [1, 2])
def test_a_resumed_run_keeps_the_order_of_its_state(spaces, version):
    whole, first, resumed = (ramped(spaces, 40, order_version=v) for v in (version, version, None))
    first.seek(9)
    resumed.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    assert (resumed.state_dict(), state["version"]) == (state, version)
    assert rows_of(resumed) == rows_of(whole)[9 * 32 :]
    # A distributed checkpoint loads only into the keys that it was saved with.
    assert state.keys() == ramped(spaces, 40, order_version=3 - version).state_dict().keys()


def test_a_run_changes_its_order_version_only_on_a_remix(spaces):
    first, second = (ramped(spaces, 100, order_version=version) for version in (1, 2))
    rows = rows_of(islice(first, 50))
    with pytest.raises(ValueError, match=r"order_version has changed from 1 to 2 .* remix=True"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), remix=True)
    rows += rows_of(second)
    assert Counter(map(source_of, rows))["math"] == 16  # What the first half was short of does not come in a burst.
    assert_no_source_repeats_or_skips(rows, spaces)


@pytest.mark.parametrize(
    ("key", "old", "new"), [("plans", 'version":2', 'version":3'), ("sources", 'cut":"text"', 'cut":"x"')]
)
def test_a_state_with_an_order_of_a_later_release_is_refused(spaces, tmp_path, key, old, new):
    loader = TokenLoader(spaces["web"].parent / "source", T, 4, tokenizer="bytes", cache_dir=tmp_path)
    state = loader.state_dict()
    with pytest.raises(CorpusError, match="upgrade corpus"):
        loader.load_state_dict(state | {key: state[key].replace(old, new)})
