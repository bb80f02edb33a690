"""A pushed workspace, and a local one under verify=True, give the batches of the plain folder or an error."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import corpus_cli as api
from corpus_cli import CorpusError, TokenizeSettings, Workspace, push
from corpus_cli.core.net import retry
from corpus_cli.core.net.small_ranges import SmallRanges
from corpus_cli.core.settings import Network
from corpus_cli.core.token_files import token_writer
from loader import SlidingWindowDataset, Source, TokenLoader
from loader.remote import fetcher
from loader.stored import maps
from tests.pushing import flip, full_workspace, writable_hub  # noqa: F401
from tests.servers import nginx
from tests.servers.base import Server
from tests.servers.buckets import Gcs, gcs_environment, moto_s3
from tests.support import jsonl, prepare, prose
from tests.test_loader_masks import conversations

MARKS = dict.fromkeys(("position_ids", "document_ids", "cu_seqlens", "mask_across_documents"), True)
SIZES = {"context_length": 96, "global_batch_size": 4, "steps": 6}


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(fetcher, "THREADS", 4)
    monkeypatch.setattr("loader.feed.REMOTE_LOOKAHEAD", 16)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return full_workspace(tmp_path_factory.mktemp("remote"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Enough of it that a few rows are a small part."""
    return prepare(tmp_path_factory.mktemp("large"), [prose(seed, 700) for seed in range(2)])


@pytest.fixture(scope="module")
def s3(local):
    with moto_s3() as client:
        client.create_bucket(Bucket="training")
        push(Workspace(local), "s3://training/data")
        yield client


class Folder(Server):
    """Serves a folder. `interfere(exchange, data)` may answer a request itself, and then returns True."""

    def __init__(self, root):
        super().__init__(self._answer)
        self.root, self.seen, self.interfere = root, [], lambda *_: None

    def _answer(self, exchange):
        if not (path := self.root / exchange.path[1:]).is_file():
            return exchange.reply(404)
        data = path.read_bytes()
        self.seen.append((path.suffix, exchange.span(len(data))))
        return self.interfere(exchange, data) or exchange.reply_file(data)


def listed(batches):
    return [{name: torch.as_tensor(value).tolist() for name, value in batch.items()} for batch in batches]


def run(source, **options):
    loader = TokenLoader(source, **(SIZES | options))
    return listed(loader), loader.state_dict(), loader.provenance(1, text=True)


def cases(place):
    mixture = {"a": Source(place, 0.7, subset="web", where="score >= 2"), "b": Source(place, 0.3, subset="code")}
    excluded = [f"web-0.jsonl:{record}" for record in range(1, 41, 5)]
    yield place, {"exclude": excluded, **MARKS}
    yield mixture, {"packing": "best_fit", "rank": 1, "world_size": 2, **MARKS}
    yield place, {"split": "validation"}


def assert_same_runs(place, local, **options):
    for (source, own), (folder, _) in zip(cases(place), cases(local)):
        assert run(source, **own, **options) == run(folder, **own)


@pytest.mark.skipif(not nginx.NGINX, reason=nginx.ABSENT)
def test_nginx_gives_the_batches_states_and_provenance_of_the_folder(local, tmp_path):
    with nginx.nginx(local.parent) as url:
        assert_same_runs(f"{url}/data/", local, cache_dir=tmp_path)
        first, second = TokenLoader(local, **SIZES), TokenLoader(f"{url}/data", **SIZES, cache_dir=tmp_path)
        list(islice(first, 2))
        second.load_state_dict(first.state_dict())
        assert listed(second) == listed(first) != []
    assert not list(tmp_path.rglob("*.h5"))


def test_s3_gives_the_same_and_refuses_an_object_that_has_changed(local, s3, tmp_path):
    assert_same_runs("s3://training/data", local, cache_dir=tmp_path)
    push(Workspace(local), "s3://training/changed")
    path = Workspace(local).tokenized().files("validation")[0].path
    for data in ((local / path).read_bytes().swapcase(), b"short"):
        loader = TokenLoader("s3://training/changed", **SIZES, split="validation", cache_dir=tmp_path)
        s3.put_object(Bucket="training", Key=f"changed/{path}", Body=data)
        with pytest.raises(CorpusError, match=f"s3://training/changed/{path} has changed"):
            next(iter(loader))


def test_a_prefix_of_raw_text_still_streams_and_an_unfinished_push_does_not(s3, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(text := jsonl(prose(0, 30)))
    options = SIZES | {"tokenizer": "bytes", "cache_dir": tmp_path / "cache"}
    with pytest.raises(CorpusError, match="no such bucket or object"):
        TokenLoader("s3://training/raw", **options)
    s3.put_object(Bucket="training", Key="raw/manifests/push.unfinished", Body=b"{}")
    with pytest.raises(CorpusError, match="push to s3://training/raw has not finished"):
        TokenLoader("s3://training/raw", **options)
    s3.delete_object(Bucket="training", Key="raw/manifests/push.unfinished")
    s3.put_object(Bucket="training", Key="raw/a.jsonl", Body=text)
    assert listed(TokenLoader("s3://training/raw", **options)) == listed(TokenLoader(tmp_path / "a.jsonl", **options))
    with pytest.raises(CorpusError, match=r"no pushed workspace.*a raw source needs a tokenizer"):
        TokenLoader("s3://training/raw", **SIZES)


def test_gcs_gives_the_same(local):
    script = f"""
import json, loader
print(json.dumps([batch["labels"].tolist() for batch in loader.TokenLoader("gs://bucket/data", **{SIZES})]))
"""
    with Gcs() as server:
        server.objects |= {f"data/{p.relative_to(local)}": p.read_bytes() for p in local.rglob("*") if p.is_file()}
        env = os.environ | gcs_environment(server.url)
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "corpus" in server.readers  # The rows did not go through gcsfs, which is too slow for them.
    assert json.loads(done.stdout) == [batch["labels"] for batch in run(local)[0]]


def test_the_hub_is_pulled_into_the_cache_once_and_then_serves_offline(
    local,
    writable_hub,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    push(Workspace(local), url := "hf://org/tokens")
    web = run(Source(url, subset="web"), cache_dir=tmp_path)
    assert web == run(Source(local, subset="web")) and len(list(tmp_path.rglob("*.h5"))) == 2
    assert_same_runs("hf://datasets/org/tokens", local, cache_dir=tmp_path)
    writable_hub.seen.clear()
    assert run(Source(url, subset="web"), cache_dir=tmp_path) == web
    assert {seen.path.rpartition("/")[2] for seen in writable_hub.requests("resolve")} == {"tokenize.json"}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.warns(UserWarning, match="found there last"):
        assert run(Source(url, subset="web"), cache_dir=tmp_path) == web


def test_a_warm_cache_of_raw_text_from_before_the_notes_still_works_offline(hub, tmp_path, monkeypatch):
    hub.publish("org/text", {"data/a.jsonl": jsonl(prose(0, 30))})
    options = SIZES | {"tokenizer": "bytes", "cache_dir": tmp_path}
    expected = listed(TokenLoader("hf://datasets/org/text/data", **options))
    shutil.rmtree(tmp_path / "pushed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert listed(TokenLoader("hf://datasets/org/text/data", **options)) == expected != []


@pytest.mark.parametrize("with_masks", [True, False])
def test_conversations_keep_their_masks_and_borders(tmp_path, with_masks):
    root = conversations(tmp_path, with_masks)
    push(Workspace(root), tmp_path / "there")
    with Folder(tmp_path / "there") as server:
        for packing in ("concat", "best_fit"):
            options = {"packing": packing, "context_length": 24, **MARKS}
            assert run(server.url, **options) == run(root, **options, verify=True) == run(root, **options)


@pytest.mark.parametrize("seed", range(6))
def test_borders_are_those_of_the_offsets_wherever_an_eos_stands(tmp_path, seed):
    """Documents of one id to several blocks, in 16 and 32 bits, with the EOS inside them or missing at their ends."""
    workspace, rng = Workspace(prepare(tmp_path, [["x"]])), np.random.default_rng(seed)
    manifest = workspace.tokenized()
    vocabulary = replace(manifest.vocabulary, size=[258, 70_000][seed % 2])
    documents = [rng.integers(0, 257, rng.choice([1, 7, 255, 511, 2000])) for _ in range(60)]
    masks = [np.array([0, 1]) if seed > 2 and rng.random() < 0.5 else None for _ in documents]
    with token_writer(workspace.tokens / "own.h5", vocabulary) as writer:
        writer.add(documents, list(range(1, 61)), masks)
        shard = replace(manifest.shards[0], train=writer.finish("tokens/own.h5"))
    workspace.publish(replace(manifest, vocabulary=vocabulary, shards=[shard]))
    plain, checked = (TokenLoader(workspace.root, 256, 16, steps=7, verify=on, **MARKS) for on in (False, True))
    assert listed(checked) == listed(plain) and checked.provenance(3) == plain.provenance(3)


def test_where_works_on_an_unfiltered_workspace_once_its_columns_are_pushed(tmp_path):
    workspace, there = Workspace(prepare(tmp_path, [prose(0, 60)])), tmp_path / "there"
    push(workspace, there)
    with Folder(there) as server:
        with pytest.raises(CorpusError, match=r"`corpus stats`.*`corpus push` it again"):
            run(Source(server.url, where="bytes > 500"))
        api.stats(workspace, "subset")
        push(workspace, there)
        assert run(Source(server.url, where="bytes > 500")) == run(Source(workspace.root, where="bytes > 500"))
        api.pull(copy := Workspace(tmp_path / "copy"), server.url)
    assert api.prune(copy) == []
    assert run(Source(copy.root, where="bytes > 400")) == run(Source(workspace.root, where="bytes > 400"))


def test_ranks_together_fetch_no_more_than_one_would(large):
    def fetched(world_size):
        server.seen.clear()
        sizes = {"context_length": 2048, "global_batch_size": 8, "steps": 4, "world_size": world_size, **MARKS}
        loaders = [TokenLoader(server.url, rank=rank, **sizes) for rank in range(world_size)]
        assert sum(len(list(loader)) for loader in loaders) == 4 * world_size
        sent = sum(span[1] - span[0] for _, span in server.seen if span) - world_size  # Each one's test of ranges.
        assert sent == sum(loader.stats()["bytes_fetched"] for loader in loaders)
        return sent

    with Folder(large) as server:
        assert 32 * 4096 < fetched(4) <= 1.02 * fetched(1) < 1.4 * 32 * 4096


def test_one_rank_fetches_the_offsets_that_exclude_needs_and_a_damaged_copy_is_not_used(large, tmp_path):
    shard = Workspace(large).tokenized().shards[0].name
    options = SIZES | {"exclude": [f"{shard}:{n}" for n in range(1, 700, 2)], "cache_dir": tmp_path}
    with Folder(large) as server:
        first, second = (TokenLoader(server.url, **options).stats()["bytes_fetched"] for _ in range(2))
        assert first > 10_000 and second == 0
        [kept] = tmp_path.rglob("*.index")
        flip(kept, 9)
        mended = TokenLoader(server.url, **options)
        assert mended.stats()["bytes_fetched"] == first and listed(mended) == listed(TokenLoader(large, **options))


def test_excluding_a_removed_duplicate_warns_as_it_does_in_the_folder(local, tmp_path):
    with Folder(local) as server, pytest.warns(UserWarning, match="web-0.jsonl:41, were left out"):
        TokenLoader(server.url, **SIZES, exclude=["web-0.jsonl:41"], cache_dir=tmp_path)


def test_keys_in_a_bucket_s_url_are_refused_at_once_and_not_shown(local, s3, caplog):
    url = "s3://me:secret@training/data"
    with pytest.raises(CorpusError, match="takes no keys") as pushing:
        push(Workspace(local), url, network=Network(retries=1))
    with pytest.raises(CorpusError, match="no name for a bucket") as reading:
        TokenLoader(url, **SIZES, tokenizer="bytes", retries=1)
    assert "secret" not in f"{pushing.value} {reading.value} {caplog.text}"


def test_a_new_subset_does_not_spoil_a_pulled_workspace(local, tmp_path):
    api.pull(pulled := Workspace(tmp_path / "pulled"), local)
    with pytest.raises(CorpusError, match="holds tokens alone, and not the text of code, web"):
        api.download(pulled, api.DownloadSettings((str(local.parent / "web-0.jsonl"),), subset="more"))
    assert api.verify(pulled) and not pulled.raw.exists()
    api.download(pulled)
    assert api.status(pulled).stages == api.status(Workspace(local)).stages


def test_a_request_on_an_open_connection_is_the_same_as_the_first(large):
    """A store signs the host and the target, and a server may want a password."""
    seen, path = [], Workspace(large).tokenized().files("train")[0].path
    data = (large / path).read_bytes()
    with Folder(large) as server, closing(SmallRanges(Network(retries=0), 1, int)) as ranges:
        server.interfere = lambda it, _: seen.append((it.client_address, it.path, sorted(it.headers.items())))
        for _ in range(3):
            assert ranges.read(f"{server.url.replace('//', '//me:pw@')}/{path}", len(data), 5, 10**5) == data[5 : 10**5]
    assert seen == seen[:1] * 3 and "Authorization" in dict(seen[0][2])


def test_the_sources_of_a_mixture_do_not_wait_for_one_another(local, monkeypatch):
    monkeypatch.setattr(fetcher, "THREADS", 32)
    asked, both, met = set(), threading.Event(), []

    def interfere(exchange, _):
        asked.add(exchange.path.split("/")[1])
        if len(asked) == 2:
            both.set()
        met.append(both.wait(1))

    options = SIZES | MARKS | {"steps": 2}
    with Folder(local.parent) as server:
        (local.parent / "again").symlink_to(local)
        loader = TokenLoader({"a": f"{server.url}/data", "b": f"{server.url}/again"}, **options)
        server.interfere = interfere
        assert listed(loader) == listed(TokenLoader({"a": local, "b": local}, **options)) and all(met)


@pytest.mark.parametrize("seed", range(3))
def test_faults_change_no_batch(large, seed):
    rng, met = random.Random(seed), set()

    def interfere(exchange, data):
        span = exchange.span(len(data))
        if not span or span == (1, 2) or rng.random() < 0.7 or len(met) > 14:
            return False
        (start, stop), fault = span, rng.choice(["500", "503", "429", "hang up", "drop", "flip", "whole", "short"])
        met.add((fault, span))
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}", "Content-Length": stop - start}
        exchange.close_connection = fault in ("hang up", "drop")
        if fault.isdigit():
            exchange.reply(int(fault))
        elif fault == "drop":
            exchange.reply(206, data[start : stop - 3], headers)
        elif fault == "flip" and not any(seen == "flip" and its != span for seen, its in met):
            exchange.reply(206, bytes([data[start] ^ 1]) + data[start + 1 : stop], headers)
        elif fault == "short":
            exchange.reply(206, data[start : start + 5], {"Content-Range": f"bytes {start}-{start + 4}/{len(data)}"})
        elif fault != "hang up":
            exchange.reply(200, data)
        return True

    with Folder(large) as server:
        server.interfere = interfere
        assert run(server.url, seed=seed, **MARKS) == run(large, seed=seed, **MARKS) and len(met) > 10


@pytest.mark.skipif(not nginx.NGINX, reason=nginx.ABSENT)
def test_a_shard_that_is_swapped_with_its_checksums_is_an_error_after_right_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("loader.feed.TOKENS_AHEAD", 1)
    texts = prose(0, 100)
    ours, other = (prepare(tmp_path / name, [its]) for name, its in (("a", texts), ("b", list(map(str.upper, texts)))))
    expected, served = listed(TokenLoader(ours, 96, 4, steps=99)), []
    with nginx.nginx(ours) as url, pytest.raises(CorpusError, match=r"\.h5 has changed or is damaged"):
        for step, batch in enumerate(TokenLoader(url, 96, 4, steps=99)):
            served += listed([batch])
            for pattern in ("*.h5", "*.sums") if step == 2 else ():
                next((other / "tokens").glob(pattern)).replace(next((ours / "tokens").glob(pattern)))
    assert len(served) > 2 and served == expected[: len(served)]


def test_a_run_goes_on_through_a_later_push_and_resumes_by_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("loader.feed.TOKENS_AHEAD", 1)
    workspace, there = Workspace(prepare(tmp_path, [prose(0, 40)])), tmp_path / "there"
    expected = listed(TokenLoader(workspace.root, 96, 4, steps=30))
    api.pin(workspace, lock := tmp_path / "a.lock")
    push(workspace, there)
    with Folder(there) as server:
        batches = iter(loader := TokenLoader(server.url, 96, 4, steps=30))
        served, state = listed(islice(batches, 2)), loader.state_dict()
        api.tokenize(workspace, TokenizeSettings("bytes", bos_token="<bos>"))
        push(workspace, there)
        assert served + listed(batches) == expected
        with pytest.raises(CorpusError, match="from another run"):
            TokenLoader(server.url, 96, 4, steps=30).load_state_dict(state)
        (resumed := TokenLoader(server.url, 96, 4, steps=30, lock=lock)).load_state_dict(state)
        assert listed(resumed) == expected[2:]


def test_a_server_without_ranges_or_checksums_is_refused_on_opening(local):
    with Folder(local) as server:
        server.interfere = lambda exchange, data: exchange.reply(200, data) or True
        with pytest.raises(CorpusError, match=r"does not serve ranges.*corpus pull"):
            TokenLoader(server.url, **SIZES)
        server.interfere = lambda exchange, _: exchange.path.endswith(".sums") and (exchange.reply(404) or True)
        with pytest.raises(CorpusError, match=r"checksums are not to be had.*corpus tokenize") as error:
            TokenLoader(server.url.replace("//", "//me:secret@"), **SIZES)
        assert "secret" not in str(error.value)
        with pytest.raises(CorpusError, match="corpus pull"):
            SlidingWindowDataset(server.url)


def test_closing_ends_the_threads_even_while_the_server_is_down(large):
    before = set(threading.enumerate())
    with Folder(large) as server:
        loader = TokenLoader(server.url, 96, 4)
        server.interfere = lambda exchange, _: len(server.seen) > 30 and (exchange.reply(500) or True)
        next(batches := iter(loader))
        batches.close()
        for _ in range(200):
            if not (left := [t for t in set(threading.enumerate()) - before if t.name.startswith("corpus-")]):
                break
            time.sleep(0.05)
    assert not left


def test_verify_catches_any_flipped_bit_that_is_served(tmp_path, monkeypatch):
    root, rng = conversations(tmp_path, True), random.Random(0)
    options = {"context_length": 16, "global_batch_size": 8, "steps": 40, "split": "train", "verify": True, **MARKS}
    expected = listed(TokenLoader(root, **options | {"verify": False}))
    assert listed(TokenLoader(root, **options)) == expected
    file = Workspace(root).tokenized().files("train")[0]
    layout = file.layout
    arrays = {layout.tokens: 2 * file.token_count, layout.offsets: 8 * 31, layout.mask: 16 * file.mask.ranges}
    for number in range(45):
        start, size = list(arrays.items())[number % 3]
        monkeypatch.setattr(maps, "MAX_MAPS", 10**5 * (number % 2))
        flip(root / file.path, *(bit := (start + rng.randrange(size), rng.randrange(8))))
        served = []
        with pytest.raises(CorpusError, match=rf"{file.path} is damaged.*corpus tokenize"):
            for batch in TokenLoader(root, **options, packing=rng.choice(["concat"] * 4 + ["best_fit"] * (number % 3))):
                served += listed([batch])
        assert served == expected[: len(served)]
        flip(root / file.path, *bit)


def test_verify_sees_a_flip_in_the_middle_of_a_run_and_mends_its_own_checksums(large, tmp_path, monkeypatch):
    root, sizes = shutil.copytree(large, tmp_path / "data"), {"context_length": 4096, "global_batch_size": 8}
    options, expected = (
        sizes | {"verify": True, "cache_dir": tmp_path / "cache"},
        listed(TokenLoader(large, **sizes, steps=30)),
    )
    first, second = sorted(root.glob("tokens/*.sums"))
    sound = first.read_bytes(), second.read_bytes()
    first.write_bytes(sound[0][:100] + bytes(len(sound[0]) - 100))
    second.unlink()
    second.mkdir()  # As good as a workspace that cannot be written, whoever runs the test.
    loader = TokenLoader(root, **options)
    batches = iter(loader)
    assert listed(islice(batches, 30)) == expected
    assert first.read_bytes() == sound[0] and next(tmp_path.glob("cache/checksums/*.sums")).read_bytes() == sound[1]
    flip(first.with_suffix(""), 500_000)
    with pytest.raises(CorpusError, match="is damaged"):
        list(islice(batches, 200))
