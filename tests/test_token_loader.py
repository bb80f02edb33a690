"""TokenLoader on prepared workspaces: the order, ranks, seeking, the validation split and the background thread."""

import gc
import hashlib
import json
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from loader import CorpusError, Source, TokenLoader
from tests.support import corpus, prepare, prose, stored_documents

T = 32


def three_workspaces(folder, **settings):
    """Each is written in characters of its own, so that a row shows its source."""
    spellings = {
        "web": str.lower,
        "code": str.upper,
        "math": lambda text: "".join(str(ord(letter) % 10) for letter in text),
    }
    return {
        name: prepare(folder / name, [list(map(spell, prose(s, size, (3, 20)))) for s in range(3)], **settings)
        for (name, spell), size in zip(spellings.items(), (40, 20, 8))
    }


def rows_of(batches):
    return [tuple(row) for batch in batches for row in batch["input_ids"].tolist()]


def stored_rows(root, split="train"):
    ids = [token for document in stored_documents(root, split) for token in document]
    return [tuple(ids[start : start + T]) for start in range(0, len(ids) - T, T)]


@pytest.fixture(scope="module")
def spaces(tmp_path_factory):
    return three_workspaces(tmp_path_factory.mktemp("spaces"), validation_fraction=0.25)


@pytest.fixture
def web(spaces):
    return spaces["web"]


def test_each_pass_serves_every_row_once_in_a_new_order(web):
    stored = stored_rows(web)
    rows = rows_of(TokenLoader(web, T, 3, steps=len(stored)))
    passes = [rows[start : start + len(stored)] for start in range(0, len(rows), len(stored))]
    assert [sorted(one) for one in passes] == [sorted(stored)] * 3
    assert len({tuple(one) for one in [*passes, stored, rows_of(TokenLoader(web, T, len(stored), 1, steps=1))]}) == 5


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize(("ranks", "micro"), [(1, 1), (2, 3), (3, None), (4, 1), (12, 1)])
def test_any_ranks_and_micro_batches_give_the_same_global_batches(spaces, packing, ranks, micro):
    sources = {"web": Source(spaces["web"], 2, max_epochs=1), "math": Source(spaces["math"], 1)}
    common = {"packing": packing, "position_ids": True, "skip": [(2, 4)], "phases": {5: {"math": 2}}}
    whole = list(TokenLoader(sources, T, 12, **common))
    loaders = [
        TokenLoader(sources, T, 12, rank=rank, world_size=ranks, micro_batch_size=micro, **common)
        for rank in range(ranks)
    ]
    shares = [list(loader) for loader in loaders]
    assert {*map(len, shares), *map(len, loaders)} == {len(whole) * loaders[0].accumulation_steps}
    assert len({json.dumps(loader.state_dict()) for loader in loaders}) == 1
    for key in ("input_ids", "labels", "position_ids"):
        joined = torch.cat([torch.cat([b[key] for b in share]).view(len(whole), -1, T) for share in shares], dim=1)
        assert torch.equal(joined, torch.stack([batch[key] for batch in whole]))


@pytest.mark.parametrize(
    ("packing", "version", "digest"),
    [
        ("concat", 1, "27f3574c49b5c1b7"),
        ("best_fit", 1, "315cfcbd2937bd49"),
        ("concat", 2, "a1ebb0f2feac91de"),
        ("best_fit", 2, "4c0a9bc4c1ac9506"),
    ],
)
def test_the_order_is_part_of_the_stored_format(tmp_path, packing, version, digest):
    """Saved states depend on these digests. Another order needs a new order version."""
    sources = {}
    for name, weight in (("a", 0.7), ("b", 0.3)):
        texts = [f"{name}{number} " * (1 + number * 7 % 19) for number in range(60)]
        sources[name] = Source(prepare(tmp_path / name, [texts[:25], texts[25:]]), weight)
    phases = {30: {"b": 0.9}} if version == 1 else {step: {"b": step / 37} for step in range(3, 50, 2)}
    rows = rows_of(TokenLoader(sources, T, 8, 42, packing=packing, steps=50, phases=phases, order_version=version))
    assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16] == digest


def test_seek_goes_to_any_step_without_reading_the_steps_before(spaces):
    loader, whole = TokenLoader(spaces, T, 4), rows_of(TokenLoader(spaces, T, 4, steps=200))
    for step in (150, 3, 199, 0):
        loader.seek(step)
        assert (loader.step, rows_of(islice(loader, 1))) == (step, whole[4 * step : 4 * step + 4])
    stored = stored_rows(spaces["web"])
    loader = TokenLoader(spaces["web"], T, len(stored))
    loader.seek(10**12)
    assert sorted(rows_of(islice(loader, 1))) == sorted(stored)


def test_seeking_inside_a_loop_takes_effect_at_once(web):
    loader, seen = TokenLoader(web, T, 1, steps=20, device="cpu"), []
    for batch in loader:
        seen += rows_of([batch])
        if loader.step == 3:
            loader.seek(17)
    whole = rows_of(TokenLoader(web, T, 1, steps=20))
    assert seen == whole[:3] + whole[17:]


def test_skipped_steps_are_left_out_and_the_others_keep_their_rows(web):
    whole = rows_of(TokenLoader(web, T, 1, steps=30))
    loader = TokenLoader(web, T, 1, steps=30, skip=[(12, 15), range(2), (10, 13), (15, 16), (28, 99)])
    assert (loader.step, len(loader)) == (2, 20)
    assert rows_of(loader) == whole[2:10] + whole[16:28]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_provenance_names_the_record_behind_every_token(spaces, packing):
    loader = TokenLoader(spaces, T, 8, packing=packing, steps=10)
    one_rank = TokenLoader(spaces, T, 8, packing=packing, rank=1, world_size=2)
    for step, batch in enumerate(loader):
        assert one_rank.provenance(step) == loader.provenance(step)
        rest = batch["input_ids"].clone()
        for piece in loader.provenance(step):
            url, place = Path(piece["url"]), (piece["row"], slice(piece["start"], piece["start"] + piece["tokens"]))
            text = json.loads(url.read_text().splitlines()[piece["record"] - 1])["text"]
            assert "".join(map(chr, rest[place].tolist())) in text + chr(loader.eos_id)
            assert (piece["source"], piece["document"]) == (url.parts[-3], f"{url.name}:{piece['record']}")
            rest[place] = -1
        assert set(rest.flatten().tolist()) <= ({-1} if packing == "concat" else {-1, loader.eos_id})


def test_a_document_keeps_its_side_of_the_split_wherever_it_stands(tmp_path):
    texts = prose(0, 200, (3, 20))
    first = prepare(tmp_path / "a", [texts], validation_fraction=0.2)
    second = prepare(tmp_path / "b", [texts[:99:-1], texts[:100]], validation_fraction=0.2)
    train, held_out = stored_documents(first), stored_documents(first, "validation")
    assert sorted(held_out) == sorted(stored_documents(second, "validation"))
    assert sorted(bytes(ids[:-1]).decode() for ids in train + held_out) == sorted(texts)
    assert 20 < len(held_out) < 60
    with pytest.raises(ValueError, match="--validation-fraction"):
        TokenLoader(prepare(tmp_path / "c", [texts]), T, 4, split="validation")


@pytest.mark.parametrize("drop_last", [False, True])
def test_validation_is_one_ordered_pass_of_equal_length_on_every_rank(spaces, drop_last):
    stored = [row for name in sorted(spaces) for row in stored_rows(spaces[name], "validation")]
    assert len(stored) % 48
    common = {"split": "validation", "drop_last": drop_last, "world_size": 4, "cu_seqlens": True}
    shares = [TokenLoader(spaces, T, 48, rank=rank, **common) for rank in range(4)]
    for _ in range(2):
        batches = [batch for step in zip(*shares, strict=True) for batch in step]
        real = len(stored) // 48 * 48 if drop_last else len(stored)
        assert len(batches) == 4 * len(shares[0]) == 4 * -(-real // 48)
        assert rows_of(batches)[:real] == stored[:real]
        labels = torch.cat([batch["labels"] for batch in batches])
        assert (labels[:real] >= 0).all() and (labels[real:] == -100).all()


def test_an_abandoned_iterator_does_not_disturb_the_next_validation_pass(web):
    loader = TokenLoader(web, T, 1, split="validation")
    next(peek := iter(loader))
    whole = iter(loader)
    seen = rows_of(islice(whole, 3))
    del peek
    assert seen + rows_of(whole) == stored_rows(web, "validation")


def test_a_lock_admits_only_its_own_data(spaces, tmp_path):
    corpus("pin", lock := tmp_path / "web.lock", "--dir", spaces["web"])
    assert len(TokenLoader(spaces["web"], T, 4, steps=3, lock=lock)) == 3
    with pytest.raises(CorpusError, match="lock"):
        TokenLoader(spaces | {"code": Source(spaces["code"], lock=lock)}, T, 4)


def test_a_device_changes_no_batch(spaces):
    plain, ahead = (TokenLoader(spaces, T, 4, steps=300, cu_seqlens=True, device=device) for device in (None, "cpu"))
    for expected, batch in zip(plain, ahead, strict=True):
        assert batch.keys() == expected.keys() and all(np.array_equal(batch[key], expected[key]) for key in batch)
    assert ahead.stats()["batches"] == 300


@pytest.mark.parametrize("ending", ["end", "break", "close", "forget"])
def test_the_background_thread_ends_with_the_loop(web, ending):
    before = set(threading.enumerate())
    loader = TokenLoader(web, T, 4, steps=1000, device="cpu")
    next(iterator := iter(loader))
    (thread,) = set(threading.enumerate()) - before
    if ending == "end":
        list(iterator)
    elif ending == "break":
        del iterator
    elif ending == "close":
        loader.close()
    else:
        del loader, iterator
        gc.collect()
    assert not thread.is_alive()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_error_reaches_the_caller_in_its_turn_and_loses_no_batch(tmp_path, device):
    sources = {name: Source(prepare(tmp_path / name, [prose(0, 5)]), weight) for name, weight in (("a", 1), ("b", 0))}
    whole = rows_of(TokenLoader(sources, T, 2, steps=9, phases={5: {"b": 1}}))
    loader, seen = TokenLoader(sources, T, 2, steps=9, phases={5: {"b": 1}}, device=device), []
    before = set(threading.enumerate())
    (shard,) = (tmp_path / "b/data/tokens").glob("*.h5")
    shard.rename(tmp_path / "away")
    with pytest.raises(CorpusError, match=f"{shard.name} is missing"):
        for batch in loader:
            seen.append(batch)
    assert seen and set(threading.enumerate()) <= before
    (tmp_path / "away").rename(shard)
    assert rows_of([*seen, *loader]) == whole


def test_a_script_that_stops_in_mid_loop_exits_cleanly_having_imported_nothing_heavy(web):
    script = f"""
import sys, loader
assert "torch" not in sys.modules
next(batches := iter(loader.TokenLoader({str(web)!r}, 32, 4, device="cpu")))
print(sorted(sys.modules.keys() & {{"typer", "rich", "numba", "requests", "pyarrow"}}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"context_length": 0}, "context_length must be a whole number"),
        ({"context_length": 10**6}, "too short for one row"),
        ({"world_size": 3, "rank": 0}, "world_size 3 must divide"),
        ({"world_size": 2}, "give rank="),
        ({"world_size": 2, "rank": 2}, "rank must be under"),
        ({"micro_batch_size": 3}, "micro_batch_size 3 must divide"),
        ({"packing": "bestfit"}, "did you mean 'best_fit'"),
        ({"skip": (3, 5)}, "skip must list ranges"),
        ({"skip": [(5, 3)]}, "skip must list ranges"),
        ({"phases": {3: 0.5}}, "phases must map"),
        ({"phases": {3: {"dat": 1}}}, "did you mean 'data'"),
        ({"phases": {3: {"data": 0}}}, "every weight is 0 from step 3"),
        ({"phases": {3: {"data": 10**400}}}, "must be 0 or more, up to"),
        ({"global_batch_size": 2**64}, "global_batch_size must be at most"),
        ({"global_batch_size": 2**27, "cu_seqlens": True}, "cu_seqlens is int32"),
        ({"order_version": 3}, "order_version must be at most 2"),
        ({"retries": -1}, "^retries= cannot be negative"),
        ({"eos_token": "</s>"}, "go with tokenizer="),
        ({"sources": "no/such/folder"}, "no workspace, file or folder at no/such/folder"),
        ({"sources": ["a", "b"]}, "name the sources"),
        ({"sources": {"a": ("a", 0.5)}}, "a source must be a path"),
        ({"sources": ""}, "a source must be a path"),
    ],
)
def test_a_wrong_argument_is_named(web, arguments, message):
    with pytest.raises(ValueError, match=message):
        TokenLoader(**{"sources": web, "context_length": T, "global_batch_size": 8} | arguments)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_views_hold_the_same_batches_as_copies(web, packing):
    copies, views = (TokenLoader(web, T, 4, packing=packing, steps=30, contiguous=flag) for flag in (True, False))
    for copy, view in zip(copies, views, strict=True):
        assert all(torch.equal(copy[name], view[name]) for name in ("input_ids", "labels"))
        copy["labels"].view(-1).fill_(-100)
        assert torch.equal(copy["input_ids"], view["input_ids"])


def test_very_long_rows_are_the_stored_ones(tmp_path):
    root, length = prepare(tmp_path, [prose(seed, 100) for seed in range(2)]), 20_000
    ids = [token for document in stored_documents(root) for token in document]
    expected = [tuple(ids[start : start + length]) for start in range(0, len(ids) - length, length)]
    assert sorted(rows_of(TokenLoader(root, length, 1, steps=len(expected)))) == sorted(expected) != []


def test_a_step_whose_rows_cannot_be_numbered_is_refused_and_the_last_that_can_is_served(web):
    stored = stored_rows(web)
    loader, last = TokenLoader(web, T, len(stored)), (2**63 - 1) // len(stored) - 1
    loader.seek(last)
    batches = iter(loader)
    assert sorted(rows_of([next(batches)])) == sorted(stored)
    for call in (
        lambda: next(batches),
        lambda: loader.seek(2**60),
        lambda: loader.provenance(last + 1),
        lambda: loader.plan(2**64),
        lambda: loader.load_state_dict(loader.state_dict() | {"step": 2**60}),
        lambda: next(iter(TokenLoader(web, T, 512, skip=[(0, 2**55)]))),
    ):
        with pytest.raises(ValueError, match="is too far"):
            call()


def test_limits_that_no_run_reaches_change_nothing(spaces):
    sources = spaces | {"web": Source(spaces["web"], max_epochs=10**30, on_exhausted="redistribute")}
    far = {"steps": 10**30, "phases": {2**62: {"web": 5}, 10**25: {"web": 0}}, "skip": [(2**70, 2**80)]}
    assert rows_of(islice(TokenLoader(sources, T, 4, **far), 30)) == rows_of(TokenLoader(spaces, T, 4, steps=30))


@pytest.mark.parametrize("steps", [None, 5])
@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"shuffle": True}, {"num_workers": 1}])
def test_a_dataloader_around_it_is_told_to_go(web, steps, options):
    with pytest.raises((TypeError, ValueError), match="loop over it, with no DataLoader"):
        next(iter(torch.utils.data.DataLoader(TokenLoader(web, T, 4, steps=steps), **options)))
