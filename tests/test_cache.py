"""The block cache: its limit, its locks, and what a crash leaves in it."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
import zstandard

from corpus_cli.core.files import locked
from loader import CorpusError, Source
from loader.streamed import cache, text_blocks, warming
from loader.streamed.cache import Cache, CacheEntry
from tests.crowd import crowd
from tests.streams import FORK, SHARDS, SPLIT, publish, row_ids, stream, take, wait_for
from tests.support import prose, write_shards

ONE_WINDOW = 140_000  # Room for one window of SHARDS with the block that it carries, and not for two.


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(cache, "GRACE", 0.05)
    monkeypatch.setattr(warming, "WATCH_EVERY", 0.02)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(text_blocks, "PATIENCE", 0.05)


def on_disk(folder):
    total = 0
    with locked(folder / "locks/room"):  # So that no file is counted with the one that takes its place.
        for parent, _, names in os.walk(folder / "blocks"):
            for name in names:
                with suppress(FileNotFoundError):
                    total += os.path.getsize(f"{parent}/{name}")
    return total


def entry(digit):
    """An entry of 1,000 bytes."""

    def build(folder, claim):
        claim(1000)
        (folder / "data").write_bytes(bytes(1000))

    return CacheEntry(str(digit) * 32, lambda folder: (folder / "data").exists() or None, build)


def use(store, *digits):
    for digit in digits:
        with ExitStack() as stack:
            store.hold([entry(digit)], stack)
    return sorted(int(path.parent.name[0]) for path in store.folder.glob("blocks/*/data"))


def test_the_least_recently_used_entry_goes_first(tmp_path):
    assert use(Cache(tmp_path, 3500), 1, 2, 3, 1, 4, 5) == [1, 4, 5]


def test_a_full_cache_keeps_its_limit_without_looking_at_every_entry_for_each_new_one(tmp_path, monkeypatch):
    looks, size = [], cache._size
    monkeypatch.setattr(cache, "_size", lambda folder: looks.append(folder) or size(folder))
    stores = [Cache(tmp_path, 100_000), Cache(tmp_path, 100_000)]
    for number in range(250):
        with ExitStack() as stack:
            stores[number % 2].hold([entry(0)._replace(key=f"{number:032x}")], stack)
        assert 1000 * len(os.listdir(tmp_path / "blocks")) <= 100_000
    assert len(os.listdir(tmp_path / "blocks")) > 90 and len(looks) < 250 * 25  # And not 80 for each.


def test_an_entry_in_use_is_never_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_WAIT_FOR_ROOM", 0.1)
    with ExitStack() as stack:
        Cache(tmp_path, 2500).hold([entry(1)], stack)
        assert use(Cache(tmp_path, 2500), 2, 3, 4) == [1, 4]
        with pytest.raises(CorpusError, match="full of blocks that other processes use; raise cache_limit"):
            use(Cache(tmp_path, 1500), 5)
        assert use(Cache(tmp_path, 1500)) == [1]


def test_a_users_files_are_never_evicted(tmp_path):
    own = write_shards(tmp_path / "blocks" / "mine", SHARDS) + write_shards(tmp_path / "blocks", SHARDS[:1])
    paths, before = write_shards(tmp_path / "raw", SHARDS), [path.read_bytes() for path in own]
    take(stream(tmp_path / "raw", tmp_path, cache_limit=ONE_WINDOW), 300)
    assert len(list(tmp_path.glob("blocks/*/tokens.h5"))) < len(SHARDS)
    assert [path.read_bytes() for path in own] == before
    assert [path.read_bytes() for path in paths] == before[:-1]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_limit_too_small_for_a_window_is_refused_at_the_start(hub, tmp_path, form):
    publish(hub, [prose(0, 200)], form)
    with pytest.raises(CorpusError, match=r"cache_limit is 100\.0 KiB, too small for one window"):
        stream(SPLIT, tmp_path, cache_limit="100KiB", block_size=20_000, shuffle_window=4)
    assert not hub.requests("cdn")


def test_a_window_far_larger_than_its_files_suggest_is_refused_when_it_is_met(tmp_path):
    (tmp_path / "a.jsonl.zst").write_bytes(zstandard.compress(b'{"text": "again and again"}\n' * 10_000))
    with pytest.raises(CorpusError, match="too small for one window"):
        take(stream(tmp_path / "a.jsonl.zst", tmp_path / "cache", cache_limit=ONE_WINDOW, order_version=1), 1)
    # Order 2 cuts its blocks by their text.
    assert len(take(stream(tmp_path / "a.jsonl.zst", tmp_path / "cache", cache_limit=ONE_WINDOW), 1))


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("form", "limit", "order"), [("jsonl", 92_000, 2), ("parquet", 56_000, 1), ("parquet", 102_000, 2)]
)
def test_ranks_in_lockstep_stay_within_a_tight_limit_and_never_deadlock(hub, tmp_path, monkeypatch, form, limit, order):
    """The first rank has read ahead into another window, and rests there, before the others begin."""
    monkeypatch.setattr(cache, "MAX_WAIT_FOR_ROOM", 60)
    publish(hub, form=form)
    folder, steps, options = tmp_path / "cache", 140, {"block_size": 4000, "order_version": order}
    expected, barrier = take(stream(SPLIT, tmp_path / "roomy", **options), steps), threading.Barrier(4)
    loaders = [stream(SPLIT, folder, cache_limit=limit, rank=r, world_size=4, **options) for r in range(4)]

    def train(loader):
        if loader.rank:
            wait_for(lambda: loaders[0].stats()["cache_misses"] >= 8)
        try:
            with closing(iter(loader)) as feed:
                return [row_ids(batch) for _, batch in zip(range(steps), feed) if barrier.wait(90) >= 0]
        except threading.BrokenBarrierError:
            return []
        except BaseException:
            barrier.abort()  # So that the test fails at once, and with this error.
            raise

    with ThreadPoolExecutor(4) as pool:
        runs, sizes = [pool.submit(train, loader) for loader in loaders], []
        wait_for(lambda: sizes.append(on_disk(folder)) or all(run.done() for run in runs))
    assert np.array_equal(np.concatenate([run.result() for run in runs], axis=1), expected)
    assert limit / 3 < max(sizes) <= limit


@pytest.mark.parametrize("limit", [ONE_WINDOW, 2 * ONE_WINDOW])
def test_an_evicting_cache_fetches_each_block_once_in_a_pass(hub, tmp_path, limit):
    publish(hub)
    take(stream(Source(SPLIT, max_epochs=1), tmp_path, cache_limit=limit))
    assert len(hub.requests("cdn")) == len(SHARDS)


def test_a_block_whose_builder_was_killed_is_built_again(hub, tmp_path):
    publish(hub)
    expected, released = take(stream(SPLIT, tmp_path / "sound"), 300), threading.Event()

    def stall_halfway(exchange, kind):
        if kind == "cdn":
            data = hub.blobs[exchange.path[1:65]]
            exchange.reply(200, data[:4000], {"Content-Length": len(data)})
            return released.wait(120)

    hub.interfere = stall_halfway
    (child := FORK.Process(target=lambda: take(stream(SPLIT, tmp_path / "cache"), 1))).start()
    wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob("cache/blocks/*/raw.partial")))
    child.kill()
    child.join()
    hub.interfere = None
    released.set()
    assert np.array_equal(take(stream(SPLIT, tmp_path / "cache"), 300), expected)
    left = {path.name for path in tmp_path.glob("cache/blocks/*/*") if path.is_file()}
    assert left == {"tokens.h5", "receipt.json"}


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def move_the_ids(data):
    receipt = json.loads(data)
    receipt["file"]["layout"]["tokens"] += 2
    return json.dumps(receipt).encode()


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("blocks/*/tokens.h5", lambda data: flip(data, 5000)),
        ("blocks/*/tokens.h5", lambda data: flip(data, len(data) - 8)),
        ("blocks/*/tokens.h5", lambda data: data[:6000]),
        ("blocks/*/receipt.json", lambda data: data[:50]),
        ("blocks/*/receipt.json", move_the_ids),
        ("blocks/*/footer", lambda data: flip(data, 100)),
        ("listings/*.json", lambda data: data[: len(data) // 2]),
    ],
    ids=["id", "index", "cut", "receipt", "layout", "footer", "listing"],
)
def test_a_corrupt_entry_is_built_again(hub, tmp_path, pattern, damage):
    publish(hub, SHARDS[:2], "parquet")
    expected = take(stream(SPLIT, tmp_path), 70)
    sound = {path: path.read_bytes() for path in tmp_path.glob(pattern)}
    for path, data in sound.items():
        path.write_bytes(damage(data))
    assert np.array_equal(take(stream(SPLIT, tmp_path), 70), expected)
    assert sound and all(path.read_bytes() == data for path, data in sound.items())


def test_a_crowd_on_one_cache_asks_and_fetches_no_more_than_one_process():
    one, many, same_batches = crowd(16, delay=0.01)
    assert one.api_calls and one.fetches
    assert (many.api_calls, many.fetches, many.duplicate_fetches, many.failures) == (one.api_calls, one.fetches, 0, 0)
    assert same_batches
