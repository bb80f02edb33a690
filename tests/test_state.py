"""Saving a TokenLoader's place, and going on from it."""

import json
import random
import shutil
from collections import Counter
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful

from loader import CorpusError, Source, TokenLoader
from tests.test_mixture import assert_no_source_repeats_or_skips, source_of
from tests.test_token_loader import T, rows_of, three_workspaces


@pytest.fixture(scope="module")
def spaces(tmp_path_factory):
    return three_workspaces(tmp_path_factory.mktemp("spaces"))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("consumed", [0, 1, 4, 22, 160])
def test_a_state_holds_the_whole_steps_consumed_and_resumes_on_other_ranks(spaces, device, consumed):
    common = {"steps": 40, "packing": "best_fit", "phases": {9: {"web": 3}}}
    whole = rows_of(TokenLoader(spaces, T, 8, **common))
    loader = TokenLoader(spaces, T, 8, rank=1, world_size=2, micro_batch_size=1, device=device, **common)
    list(islice(iterator := iter(loader), consumed))
    state = saved(loader)
    iterator.close()
    assert state["step"] == consumed // 4 and len(json.dumps(state)) < 1000
    resumed = TokenLoader(spaces, T, 8, **common)
    resumed.load_state_dict(state)
    assert saved(resumed) == state
    assert rows_of(resumed) == whole[consumed // 4 * 8 :]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_new_loop_goes_on_from_the_micro_batch_where_the_last_one_stopped(spaces, device):
    loader = TokenLoader(spaces, T, 8, steps=12, micro_batch_size=2, skip=[(2, 5)], device=device)
    rows = [row for _ in range(13) for row in rows_of(islice(loader, 3))]
    assert rows == rows_of(TokenLoader(spaces, T, 8, steps=12, skip=[(2, 5)]))


def test_a_state_can_be_rolled_back_to_with_steps_skipped(spaces):
    loader = TokenLoader(spaces, T, 1)
    rows = rows_of(islice(loader, 5))
    state = saved(loader)
    rows += rows_of(islice(loader, 15))
    again = TokenLoader(spaces, T, 1, steps=20, skip=[(5, 12)])
    again.load_state_dict(state)
    assert (again.step, rows_of(again)) == (12, rows[12:])


def test_a_streamed_source_resumes_from_inside_the_step_after_a_skip(spaces, tmp_path):
    def loader():
        streaming = {"tokenizer": "bytes", "cache_dir": tmp_path, "shuffle_window": 1}
        source = spaces["web"].parent / "source"
        return TokenLoader(source, T, 4, steps=45, micro_batch_size=2, skip=[(1, 40)], **streaming)

    first, second = loader(), loader()
    list(islice(first, 3))
    second.load_state_dict(saved(first))
    assert rows_of(second) == rows_of(loader())[4:]


def test_a_state_follows_its_data_to_another_folder(spaces, tmp_path):
    loader = TokenLoader(spaces["web"], T, 4, steps=9)
    loader.seek(5)
    moved = TokenLoader(shutil.copytree(spaces["web"], tmp_path / "moved"), T, 4, steps=9)
    moved.load_state_dict(saved(loader))
    assert rows_of(moved) == rows_of(loader)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_saves_and_loads_the_loader(spaces, tmp_path):
    loader = TokenLoader({"web": spaces["web"]}, T, 4, steps=20)
    assert isinstance(loader, Stateful)
    loader.seek(7)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path / "first")

    remixed = TokenLoader(spaces, T, 4, steps=20)
    dcp.load({"loader": (state := remixed.state_dict())}, checkpoint_id=tmp_path / "first")
    remixed.load_state_dict(state, remix=True)
    list(islice(remixed, 3))
    dcp.save({"loader": remixed}, checkpoint_id=tmp_path / "second")

    resumed = TokenLoader(spaces, T, 4, steps=20)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path / "second")
    assert (resumed.step, rows_of(resumed)) == (10, rows_of(remixed))


@pytest.mark.parametrize("remix", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0, and is 1"),
        ({"context_length": 16}, "context_length was 32, and is 16"),
        ({"context_length": 32, "max_context_length": 64}, "max_context_length was 32, and is 64"),
        ({"packing": "best_fit"}, "packing was 'concat'"),
        ({"sources": {"data": "code"}}, "the data of source 'data' has changed .* exclude="),
        ({"sources": {"web": "web", "code": "code"}}, "knows 'web' as 'data'; keep that name"),
    ],
)
def test_a_state_from_another_run_is_refused_naming_what_changed(spaces, change, message, remix):
    first = TokenLoader(spaces["web"], T, 4)
    first.seek(3)
    arguments = {"sources": {"data": "web"}, "context_length": T, "global_batch_size": 4} | change
    loader = TokenLoader({name: spaces[data] for name, data in arguments.pop("sources").items()}, **arguments)
    before = saved(loader)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saved(first), remix=remix)
    assert saved(loader) == before


def test_what_is_not_a_state_is_refused(spaces):
    loader = TokenLoader(spaces, T, 4)
    for state in (None, {}, {"loader": saved(loader)}, saved(loader) | {"step": -1}, saved(loader) | {"plans": "["}):
        with pytest.raises(ValueError, match="not a TokenLoader state"):
            loader.load_state_dict(state)
    with pytest.raises(CorpusError, match="upgrade corpus"):
        loader.load_state_dict(saved(loader) | {"version": 99})


def test_a_new_mixture_must_be_asked_for_and_holds_from_the_saved_step(spaces):
    first = TokenLoader({"web": spaces["web"]}, T, 4)
    rows = rows_of(islice(first, 10))
    sources = {"web": spaces["web"], "code": Source(spaces["code"], 3)}
    second = TokenLoader(sources, T, 4, steps=20)
    with pytest.raises(ValueError, match=r"sources have changed from web to code, web .* remix=True"):
        second.load_state_dict(saved(first))
    second.load_state_dict(saved(first), remix=True)
    rows += rows_of(second)
    assert Counter(map(source_of, rows[40:])) == {"web": 10, "code": 30}
    with pytest.raises(ValueError, match="weights, phases or caps have changed"):
        TokenLoader(sources | {"code": spaces["code"]}, T, 4).load_state_dict(saved(second))
    third = TokenLoader(sources, T, 4, steps=20)
    third.load_state_dict(saved(second))
    third.seek(0)
    assert rows_of(third) == rows


@pytest.mark.filterwarnings("ignore:source .* is new to this run")
@pytest.mark.parametrize("seed", range(15))
def test_no_source_repeats_or_skips_a_row_however_often_it_is_remixed(spaces, seed):
    rng, rows, state = random.Random(seed), [], None
    policies = [{}, {}, {"max_epochs": 2}, {"on_exhausted": "redistribute"}]
    for _ in range(6):
        names = rng.sample(sorted(spaces), rng.randint(1, 3))
        sources = {name: Source(spaces[name], rng.randint(1, 9), **rng.choice(policies)) for name in names}
        loader = TokenLoader(sources, T, 5, phases={rng.randrange(60): {names[0]: rng.randint(1, 9)}})
        if state:
            loader.load_state_dict(state, remix=True)
        new = rows_of(islice(loader, rng.choice([0, 1, 7, 30])))
        assert set(map(source_of, new)) <= set(names)
        rows, state = rows + new, saved(loader)
    assert len(rows) == 5 * state["step"]
    assert_no_source_repeats_or_skips(rows, spaces)
