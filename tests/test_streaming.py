"""The order of a streamed source, and resuming it."""

import hashlib
import json
import os
import signal
import threading
from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from loader import CorpusError, Source
from loader.streamed import file_windows as streaming
from tests.streams import EOS, FORK, LENGTH, SHARDS, SPLIT, publish, row_ids, stream, take
from tests.support import prepare, prose, write_shards

STEPS = 300  # More than one pass.
forms = pytest.mark.parametrize("form", ["jsonl", "parquet"])
pytestmark = pytest.mark.filterwarnings("ignore:the windows of")


def cut(texts):
    ids = [id for text in texts for id in [*text.encode(), EOS]]
    return [tuple(ids[start : start + LENGTH + 1]) for start in range(0, len(ids) - LENGTH, LENGTH)]


def one_pass(cache, **options):
    loader = stream(Source(SPLIT, on_exhausted="stop"), cache, global_batch_size=1, order_version=1, **options)
    return [tuple(row) for row in take(loader)[:, 0].tolist()], loader.stats()


@forms
@pytest.mark.parametrize(("packing", "version"), [("concat", 1), ("concat", 2), ("best_fit", 2)])
def test_world_sizes_and_cold_warm_and_evicting_caches_give_the_same_batches(hub, tmp_path, form, packing, version):
    publish(hub, form=form)
    options = {"packing": packing, "block_size": 4000, "order_version": version}
    cold = take(stream(SPLIT, tmp_path / "cache", **options), STEPS)
    for ranks, cache, limit in [(2, "cache", None), (4, "cache", None), (1, "small", 110_000)]:
        loaders = [
            stream(SPLIT, tmp_path / cache, rank=rank, world_size=ranks, cache_limit=limit, **options)
            for rank in range(ranks)
        ]
        assert np.array_equal(np.concatenate([take(loader, STEPS) for loader in loaders], axis=1), cold)
        assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    small, roomy = (len(list(tmp_path.glob(f"{cache}/blocks/*/tokens.h5"))) for cache in ("small", "cache"))
    assert small < roomy


@pytest.mark.parametrize(
    ("form", "slow_start", "digest"),
    [
        ("jsonl", 1 << 24, "ba131049747b913c"),
        ("parquet", 1 << 24, "aeb49698c97ab866"),
        ("parquet", 1, "f928f0aa295ffa9d"),
    ],
)
def test_the_first_streamed_order_never_changes(hub, tmp_path, monkeypatch, form, slow_start, digest):
    assert streaming.SLOW_START == 1 << 24
    monkeypatch.setattr(streaming, "SLOW_START", slow_start)
    publish(hub, form=form)
    batches = take(stream(SPLIT, tmp_path, seed=7, block_size=1, shuffle_window=3, order_version=1), STEPS)
    assert hashlib.sha256(batches.astype("<u2").tobytes()).hexdigest()[:16] == digest


def test_each_seed_and_each_pass_has_its_own_order(hub, tmp_path):
    publish(hub, SHARDS[:1])
    count = len(cut(SHARDS[0]))
    passes = [
        rows.tolist()
        for seed in (0, 1)
        for rows in take(stream(SPLIT, tmp_path, seed=seed, global_batch_size=count), 2)
    ]
    assert all(sorted(map(tuple, rows)) == sorted(cut(SHARDS[0])) for rows in passes)
    assert len(set(map(str, passes))) == 4


def test_a_pass_of_the_first_order_loses_only_the_tail_of_each_window_and_counts_it(hub, tmp_path):
    publish(hub, SHARDS[:5])
    rows, stats = one_pass(tmp_path)
    deals = (cut(a + b) + cut(c + d) + cut(e) for a, b, c, d, e in permutations(SHARDS[:5]))
    assert Counter(rows) in map(Counter, deals)
    tokens = sum(len(text) + 1 for texts in SHARDS[:5] for text in texts)
    assert stats["tail_tokens"] == tokens - 3 - len(rows) * LENGTH < 3 * LENGTH


def test_a_pass_of_the_first_order_over_parquet_takes_every_row_group_once(hub, tmp_path):
    publish(hub, form="parquet")
    rows, _ = one_pass(tmp_path, block_size=1, shuffle_window=1)
    assert Counter(rows) == Counter(row for texts in SHARDS for i in (0, 4, 8) for row in cut(texts[i : i + 4]))


@pytest.mark.parametrize("slow_start", [1, 1 << 24])
def test_best_fit_serves_every_document_whole(hub, tmp_path, monkeypatch, slow_start):
    monkeypatch.setattr(streaming, "SLOW_START", slow_start)
    shards = [prose(seed, 30, words=(1, 6)) for seed in range(5)] + [[]]
    publish(hub, shards, "parquet")
    source = Source(SPLIT, on_exhausted="stop")
    options = {"packing": "best_fit", "shift_labels": False, "block_size": 200, "shuffle_window": 4}
    options["order_version"] = 1
    served = []
    for batch in stream(source, tmp_path, global_batch_size=1, **options):
        served += "".join(chr(id) for id in batch["labels"][0].tolist() if id >= 0).split(chr(EOS))[:-1]
    assert Counter(served) == Counter(text for texts in shards for text in texts)


@forms
def test_a_killed_run_resumes_with_the_same_batches_on_other_ranks(hub, tmp_path, form):
    publish(hub, form=form)
    expected = take(stream(SPLIT, tmp_path / "unbroken", block_size=4000), STEPS)

    def train():
        loader = stream(SPLIT, tmp_path / "cache", block_size=4000, cache_limit=150_000)
        for _ in loader:
            if loader.step == 70:
                (tmp_path / "state").write_text(json.dumps(loader.state_dict()))
                os.kill(os.getpid(), signal.SIGKILL)

    (child := FORK.Process(target=train)).start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL
    for rank, cache in enumerate(["cache", "cold"]):
        loader = stream(SPLIT, tmp_path / cache, block_size=4000, rank=rank, world_size=2)
        loader.load_state_dict(json.loads((tmp_path / "state").read_text()))
        assert np.array_equal(take(loader, STEPS - 70), expected[70:, 2 * rank : 2 * rank + 2])


@pytest.mark.parametrize("on_exhausted", ["stop", "redistribute"])
def test_a_capped_mixture_resumes_from_every_step_and_on_every_rank(tmp_path, on_exhausted):
    write_shards(tmp_path / "raw", [prose(seed, 3, (10, 40)) for seed in range(5)])
    sources = {
        "raw": Source(tmp_path / "raw", 2, on_exhausted=on_exhausted, max_epochs=2),
        "ready": Source(prepare(tmp_path, SHARDS[:1])),
    }
    unbroken = stream(sources, tmp_path / "cache", steps=36)
    states, batches = zip(*((unbroken.state_dict(), row_ids(batch)) for batch in unbroken))
    assert (len(batches) < 36) == (on_exhausted == "stop")
    for step, state in enumerate(states, 1):
        loader = stream(sources, tmp_path / "cache", steps=36, rank=step % 4, world_size=4)
        loader.load_state_dict(state)
        assert take(loader).tolist() == [[batch[step % 4].tolist()] for batch in batches[step:]]


@pytest.mark.parametrize("prefetch", [0, 1])
def test_resuming_fetches_at_most_the_current_window_and_the_prefetch(hub, tmp_path, prefetch):
    publish(hub, [prose(seed, 60) for seed in range(12)])
    first = stream(SPLIT, tmp_path / "first", global_batch_size=16)
    take(first, 180)  # Into the third window.
    expected = take(first, 1)[0]
    take(earlier := stream(SPLIT, tmp_path / "first", global_batch_size=16), 180)
    hub.seen.clear()
    loader = stream(SPLIT, tmp_path / "second", global_batch_size=16, micro_batch_size=1, prefetch=prefetch)
    loader.load_state_dict(earlier.state_dict())
    assert np.array_equal(take(loader, 16)[:, 0], expected)
    assert 2 <= len({seen.path for seen in hub.requests("cdn")}) <= 1 + 2 * (1 + prefetch)  # One for the tail.


def test_a_resume_reads_the_pinned_commit_after_main_has_moved(hub, tmp_path):
    commit = publish(hub)
    take(first := stream(SPLIT, tmp_path / "then"), 50)
    state, expected = first.state_dict(), take(first, 100)
    assert commit in json.dumps(state)
    publish(hub, [prose(99, 40)])
    loader = stream(SPLIT, tmp_path / "now")
    loader.load_state_dict(state)
    assert np.array_equal(take(loader, 100), expected)
    assert loader.state_dict() == first.state_dict()


@pytest.mark.parametrize("change", [{"block_size": 5000}, {"shuffle_window": 3}, {"seed": 1}, {}])
def test_a_state_is_refused_where_the_order_would_differ(tmp_path, change):
    write_shards(tmp_path / "raw", SHARDS)
    take(first := stream(tmp_path / "raw", tmp_path / "cache"), 3)
    if not change:
        write_shards(tmp_path / "raw", [prose(99, 12)])
    with pytest.raises(CorpusError, match=f"{next(iter(change), 'data')} was"):
        stream(tmp_path / "raw", tmp_path / "cache", **change).load_state_dict(first.state_dict())


def test_raw_and_prepared_sources_mix_in_exact_shares_of_tokens(hub, tmp_path):
    publish(hub)
    capitals = prepare(tmp_path, [[text.upper() for text in SHARDS[0]]])
    sources = {"raw": Source(SPLIT, 0.7), "ready": Source(capitals, 0.3)}
    batches = take(stream(sources, tmp_path / "cache", tokenizer=None, global_batch_size=10), 200)
    is_raw = ((batches >= ord("a")) & (batches <= ord("z"))).any(axis=2)
    assert set(is_raw.sum(axis=1)) == {7}
    alone = take(stream({"raw": SPLIT}, tmp_path / "cache", global_batch_size=7), 200)
    assert np.array_equal(batches[is_raw].reshape(alone.shape), alone)


def test_a_cap_ends_a_raw_source_after_that_many_passes(hub, tmp_path):
    publish(hub, SHARDS[:3])
    rows = take(stream(Source(SPLIT, max_epochs=2), tmp_path, global_batch_size=1, shuffle_window=1, order_version=1))[
        :, 0
    ]
    assert Counter(map(tuple, rows.tolist())) == Counter(2 * [row for texts in SHARDS[:3] for row in cut(texts)])


def test_a_stream_seeks_and_explains_only_the_steps_that_it_has_seen(hub, tmp_path):
    publish(hub, form="parquet")
    loader = stream(SPLIT, tmp_path, block_size=1)
    batches = take(loader, 100)
    for piece in loader.provenance(40):
        text = SHARDS[int(piece["url"][-11:-8])][piece["record"] - 1] + chr(EOS)
        assert "".join(map(chr, batches[40, piece["row"], piece["start"] :][: piece["tokens"]])) in text
    loader.seek(10)
    assert np.array_equal(take(loader, 90), batches[10:])
    with pytest.raises(CorpusError, match="has not seen that step"):
        loader.seek(100_000)


@pytest.mark.parametrize("ending", ["break", "end", "close", "error"])
def test_no_thread_is_left_behind(tmp_path, ending):
    paths = write_shards(tmp_path / "raw", SHARDS)
    if ending == "error":
        paths[3].write_text("not JSON\n")
    before = set(threading.enumerate())
    loader = stream(tmp_path / "raw", tmp_path / "cache", steps=STEPS, cache_limit="1MiB")
    if ending == "error":
        with pytest.raises(CorpusError, match="part-003"):
            list(loader)
    elif ending == "close":
        next(feed := iter(loader))
        assert feed and set(threading.enumerate()) > before
        loader.close()
    else:
        for _ in loader:
            if ending == "break":
                break
    assert set(threading.enumerate()) <= before
