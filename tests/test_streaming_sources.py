"""What can be streamed, what is fetched for it, and what a fault does."""

import gzip
import hashlib
import io
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli.core.net import retry
from loader import CorpusError, Source
from tests.servers.base import Server
from tests.streams import SHARDS, SPLIT, parquet, publish, stream, take, wait_for
from tests.support import jsonl, prose, write_shards
from tests.test_tokenize import directly

FILES = {
    "0.jsonl": jsonl(SHARDS[0]),
    "1.jsonl.gz": gzip.compress(jsonl(SHARDS[1])),
    "2.jsonl.zst": zstandard.compress(jsonl(SHARDS[2])),
    "3.parquet": parquet(SHARDS[3]),
}
forms = pytest.mark.parametrize("form", ["jsonl", "parquet"])


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)


@pytest.fixture
def expected(tmp_path):
    write_shards(tmp_path / "plain", SHARDS[:4])
    return take(stream(tmp_path / "plain", tmp_path / "plain-cache"), 150)


@pytest.fixture
def web():
    def answer(exchange):
        server.requests += 1
        data = server.files[exchange.path[1:].partition("?")[0]]
        exchange.reply_file(data, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    with Server(answer) as server:
        server.files, server.requests = dict(FILES), 0
        server.urls = [f"{server.url}/{name}" for name in FILES]
        yield server


@pytest.mark.parametrize("kind", ["folder", "glob", "urls", "list", "remote list", "hub path"])
def test_every_kind_of_source_gives_the_same_batches(tmp_path, web, hub, expected, kind):
    (folder := tmp_path / "files").mkdir()
    for name, data in (FILES | {"README.md": b"About the data"}).items():
        (folder / name).write_bytes(data)
    hub.publish("org/text", FILES)
    web.files["urls.txt"] = "\n".join(web.urls).encode()
    (tmp_path / "urls.txt").write_bytes(web.files["urls.txt"])
    sources = {"folder": folder, "glob": f"{folder}/[0-9]*", "urls": web.urls, "list": tmp_path / "urls.txt"}
    sources |= {"remote list": f"{web.url}/urls.txt", "hub path": "hf://datasets/org/text"}
    for _ in ("cold", "warm"):  # The cache lies in the folder, and is no part of the source.
        asked = web.requests + len(hub.seen)
        assert np.array_equal(take(stream(Source(sources[kind]), folder / "cache"), 150), expected)
    assert web.requests + len(hub.seen) == asked


def test_an_s3_prefix_gives_the_same_batches(tmp_path, monkeypatch, expected):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "EC2_METADATA_DISABLED": "true"}
    settings |= {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    settings |= {"CONFIG_FILE": str(tmp_path / "none"), "SHARED_CREDENTIALS_FILE": str(tmp_path / "none")}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        store = s3fs.S3FileSystem()
        store.mkdir("streamed")
        store.pipe({f"streamed/text/{name}": data for name, data in FILES.items()})
        assert np.array_equal(take(stream("s3://streamed/text", tmp_path / "cache"), 150), expected)
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        server.stop()


def test_a_signed_url_leaves_no_secret_behind_and_resumes_when_signed_again(tmp_path, web, expected):
    def signed(secret):
        return stream(Source([f"{url}?Expires=1&Signature={secret}" for url in web.urls]), tmp_path / "cache")

    take(first := signed("firstSecret"), 10)
    (second := signed("secondSecret")).load_state_dict(first.state_dict())
    assert np.array_equal(take(second, 140), expected[10:])
    assert "Secret" not in str(second.state_dict())
    assert not any(b"Secret" in path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())


@forms
def test_a_warm_cache_works_offline(hub, tmp_path, monkeypatch, form):
    publish(hub, form=form)
    online = take(cold := stream(Source(SPLIT, max_epochs=1), tmp_path))
    hub.seen.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    warm = stream(Source(SPLIT, max_epochs=1), tmp_path)
    assert np.array_equal(take(warm), online)
    assert not hub.seen
    counts = [[loader.stats()[name] for name in ("cache_hits", "cache_misses")] for loader in (cold, warm)]
    assert counts == [[0, 8], [8, 0]]
    assert cold.stats()["bytes_fetched"] >= sum(map(len, hub.blobs.values())) > warm.stats()["bytes_fetched"] == 0
    with pytest.raises(CorpusError, match="HF_HUB_OFFLINE"):
        stream(SPLIT, tmp_path / "cold")


def test_parquet_is_fetched_by_ranges_of_the_text_column_that_are_needed(hub, tmp_path):
    texts = prose(0, 400)
    data = parquet(texts, 40, image=[random.Random(i).randbytes(3000) for i in range(len(texts))])
    hub.publish("org/text", {"train.parquet": data})
    footer, columns = pq.read_metadata(io.BytesIO(data)), set()
    for column in (footer.row_group(group).column(1) for group in range(10)):
        columns.add(f"bytes={column.data_page_offset}-{column.data_page_offset + column.total_compressed_size - 1}")
    for steps, groups in [(1, 2), (None, 10)]:
        take(stream(Source(SPLIT, max_epochs=1), tmp_path, block_size=25_000, prefetch=0, steps=steps))
        tail, rest_of_footer, *ranges = [seen.range for seen in hub.requests("cdn")]
        assert tail == f"bytes={len(data) - 65536}-{len(data) - 1}"
        assert rest_of_footer == f"bytes={len(data) - footer.serialized_size - 8}-{len(data) - 65537}"
        assert set(ranges) <= columns and len(ranges) == groups


def test_the_next_window_is_fetched_while_the_trainer_is_busy(hub, tmp_path):
    publish(hub, [prose(seed, 60) for seed in range(8)])
    next(feed := iter(stream(SPLIT, tmp_path, global_batch_size=1, block_size=50_000)))
    wait_for(lambda: len(list(tmp_path.glob("blocks/*/receipt.json"))) == 4)
    feed.close()
    assert len(hub.requests("cdn")) == 4


@forms
def test_passing_faults_are_retried(hub, tmp_path, form):
    publish(hub, form=form)
    sound, tries = take(stream(SPLIT, tmp_path / "sound"), 150), set()

    def refuse_each_at_first(exchange, kind):
        if (request := (exchange.path, exchange.headers["Range"])) not in tries:
            tries.add(request)
            exchange.reply(503)
            return True

    hub.interfere = refuse_each_at_first
    assert np.array_equal(take(stream(SPLIT, tmp_path / "cache"), 150), sound)


@pytest.mark.parametrize(("form", "fault"), [("jsonl", 503), ("jsonl", 404), ("jsonl", "noise"), ("parquet", 503)])
def test_a_lasting_fault_raises_and_the_run_goes_on_later_with_nothing_skipped(hub, tmp_path, form, fault):
    publish(hub, form=form)
    sound = take(stream(SPLIT, tmp_path / "sound"), 300)
    sha256, data = list(hub.blobs.items())[5]

    def spoil(exchange, kind):
        if sha256 in exchange.path and not (exchange.headers["Range"] or "").startswith("bytes=0-"):
            exchange.reply_file(data.replace(b"a", b"e")) if fault == "noise" else exchange.reply(fault)
            return True

    hub.interfere = spoil
    loader = stream(SPLIT, tmp_path / "cache", retries=1)
    with pytest.raises(CorpusError, match=rf"train-005\.{form}: .*{'sha256' if fault == 'noise' else fault}"):
        take(loader, 300)
    hub.interfere, step = None, loader.step
    assert np.array_equal(take(loader, 300 - step), sound[step:])


@pytest.mark.parametrize("name", ["0.jsonl", "3.parquet"])
def test_a_file_that_changes_on_its_server_stops_the_run(tmp_path, web, name):
    loader = stream(Source(web.urls), tmp_path)
    web.files[name] = FILES[name].replace(b" a", b" e")
    with pytest.raises(CorpusError, match=rf"{name}: the file has changed.*delete {tmp_path}/listings"):
        take(loader, 150)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"body": "text"}\n', r"it has 'body'\); choose one with Source\(text_field="),
        ("a.jsonl", jsonl(SHARDS[0]) + b"{oops\n", r"line 13(.|\n)*with Source\(max_bad_fraction="),
        ("a.jsonl.zst", FILES["2.jsonl.zst"][:-9], "truncated"),
        ("a.parquet", FILES["3.parquet"][:-9], "truncated"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl", jsonl(["short"]), "too short for one row"),
    ],
    ids=["field", "bad line", "cut zstd", "cut parquet", "pointer", "short"],
)
@pytest.mark.filterwarnings("ignore:the windows of")
def test_a_bad_file_is_named_with_the_way_out(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CorpusError, match=rf"{name}(.|\n)*{message}"):
        take(stream(tmp_path / name, tmp_path / "cache"), 1)


def test_bad_records_within_the_allowance_are_counted_and_warned_of(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(SHARDS[0]).replace(b'"text"', b'"body"') + b"{oops\n")
    source = Source(tmp_path / "a.jsonl", max_epochs=1, text_field="body", max_bad_fraction=0.1)
    with pytest.warns(UserWarning, match="has bad records"):
        take(loader := stream(source, tmp_path / "cache"))
    assert loader.stats()["bad_records"] == 1


@pytest.mark.tokenizers
@pytest.mark.filterwarnings("ignore:The engine is .* slow")
def test_both_engines_stream_the_ids_of_tokenizers_from_entries_of_their_own(tmp_path, gpt2):
    texts = [*prose(0, 20, (1, 6)), "naïve 👨‍👩‍👧 明天"]
    source = Source(write_shards(tmp_path / "raw", [texts])[0], max_epochs=1)
    ids = [id for document in directly(gpt2, texts, 50256) for id in document]
    for count, engine in enumerate(["tokenizers", "gigatoken"], 1):
        options = {"context_length": len(ids) - 1, "global_batch_size": 1, "tokenizer": gpt2, "engine": engine}
        assert take(stream(source, tmp_path / "cache", **options)).tolist() == [[ids]]
        assert len(list(tmp_path.glob("cache/blocks/*"))) == count


def test_a_folder_with_too_many_bad_files_is_refused_on_every_loop(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for number, text in enumerate(SHARDS[0]):
        (folder / f"{number}.txt").write_bytes(text.encode() + b"caf\xe9 " * (number < 3))
    batches = stream(folder, tmp_path / "cache", block_size=10**6)
    for _ in range(2):
        with pytest.raises(CorpusError, match="3 of about 12 records are bad"):
            take(batches, 1)


def test_what_commands_keep_in_a_cache_inside_the_source_is_no_data(tmp_path):
    write_shards(folder := tmp_path / "raw", SHARDS[:2])
    take(first := stream(folder, folder / "cache"), 1)
    (folder / "cache/hosts").mkdir()
    (folder / "cache/hosts/a.json").write_text('{"text": "not data"}')
    (second := stream(folder, folder / "cache")).load_state_dict(first.state_dict())
    assert np.array_equal(take(second, 5), take(first, 5))
