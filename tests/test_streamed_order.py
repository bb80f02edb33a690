"""Order version 2 of a streamed source: blocks and windows by their text, whatever the files' sizes."""

import gc
import gzip
import hashlib
import io
import json
import os
import random
from collections import Counter
from itertools import accumulate

import numpy as np
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli.core.text import json_lines
from loader import CorpusError, Source
from loader.streamed import remote_file, strands, text_blocks
from tests import streamed_order, warcs
from tests.servers.base import Server
from tests.streams import EOS, SHARDS, SPLIT, parquet, publish, row_ids, stream, take
from tests.support import jsonl, prose, write_shards

FIRST_BLOCK = 500
PACKS = {"jsonl": bytes, "jsonl.gz": gzip.compress, "jsonl.zst": zstandard.compress}
WORDS = [*prose(0, 1, (300, 300))[0].split(), "naïve", "明天"]


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(strands, "FIRST_BLOCK", FIRST_BLOCK)
    monkeypatch.setattr(json_lines, "CHUNK", 700)  # So that a block begins far into its file's batches.


def made_up_file(rng, folder, number, documents):
    """Blank and bad records lie among the documents."""
    form = rng.choice([*PACKS, "parquet", "json"])
    texts = [" ".join(rng.choices(WORDS, k=rng.choice([1, 5, 20, 20, 90]))) for _ in range(documents)]
    records, groups = [rng.choice([text] * 12 + ["", 7]) for text in texts], []
    if form == "parquet":
        data = parquet([text if text != 7 else "" for text in records], rng.choice([2, 9, 1000]))
        footer = pq.read_metadata(io.BytesIO(data))
        parts = [footer.row_group(index) for index in range(footer.num_row_groups)]
        sizes = [part.column(0).total_uncompressed_size for part in parts]
        groups = list(zip(sizes, accumulate(part.num_rows for part in parts)))
    elif form == "json":
        data = json.dumps([{"text": text} for text in records]).encode()
    else:
        data = PACKS[form](jsonl(records))
    (folder / (name := f"{number:03}.{form}")).write_bytes(data)
    kept = [(record, text) for record, text in enumerate(records, 1) if text and text != 7]
    return streamed_order.File(name, len(data), kept, groups)


def made_up_run(seed, folder):
    rng = random.Random(seed)
    counts = rng.choice([[120], [1, 2] * 12, [3, 60, 1, 1, 2, 30, 1], [20] * 5])
    files = [made_up_file(rng, folder, number, count) for number, count in enumerate(counts)]
    source = Source([folder / file.name for file in files], max_epochs=2, max_bad_fraction=1)
    sizes = {"context_length": rng.choice([32, 64, 200]), "block_size": rng.choice([1500, 4000, 9000])}
    options = sizes | {"shuffle_window": rng.choice([1, 2, 4]), "seed": seed}
    passes = [
        streamed_order.windows(files, epoch, seed, *sizes.values(), options["shuffle_window"], FIRST_BLOCK)
        for epoch in (0, 1)
    ]
    return rng, source, options, passes


@pytest.mark.filterwarnings("ignore:.* has bad records")
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_files_gives_the_plain_order_and_resumes_anywhere_on_any_ranks(tmp_path, seed):
    rng, source, options, passes = made_up_run(seed, tmp_path)
    length = options["context_length"]
    rows = [row for epoch in (0, 1) for row in streamed_order.concat_rows(passes[epoch], epoch, seed, length)]
    expected = np.array([[id for id, _ in row] for row in rows])[: len(rows) // 4 * 4].reshape(-1, 4, length + 1)
    unbroken = stream(source, tmp_path / "cache", **options)
    states, batches = zip(*((json.dumps(unbroken.state_dict()), row_ids(batch)) for batch in unbroken))
    assert np.array_equal(batches, expected)
    tokens = sum(streamed_order.size_of(window) + len(window) for window in passes[0])
    assert len(rows) == 2 * ((tokens - 1) // length)  # As many as the same text gives when it is prepared.
    for step in rng.sample(range(1, len(batches)), 2):
        ranks, stop = rng.choice([1, 2, 4]), min(len(batches), step + len(batches) // 5)
        rank, limit = rng.randrange(ranks), rng.choice([None, "2MiB"])
        loader = stream(source, tmp_path / f"cold-{step}", rank=rank, world_size=ranks, cache_limit=limit, **options)
        loader.load_state_dict(json.loads(states[step - 1]))
        assert np.array_equal(take(loader, stop - step), np.split(expected[step:stop], ranks, axis=1)[rank])
        assert json.dumps(loader.state_dict()) == states[stop - 1]
        pieces = unbroken.provenance(step)
        named = [piece["document"] for piece in pieces for _ in range(piece["tokens"])]
        assert named == [document for row in rows[4 * step : 4 * step + 4] for _, document in row[:-1]]


@pytest.mark.filterwarnings("ignore:.* has bad records")
@pytest.mark.parametrize("seed", range(12, 16))
def test_best_fit_serves_each_token_of_each_window_once(tmp_path, seed):
    _, source, options, passes = made_up_run(seed, tmp_path)
    loader = stream(source, tmp_path / "cache", packing="best_fit", shift_labels=False, global_batch_size=1, **options)
    labels = [id for batch in loader for id in batch["labels"][0].tolist() if id >= 0]
    for documents in passes[0] + passes[1]:
        ids = [id for *_, text in documents for id in (*text.encode(), EOS)]
        assert Counter(labels[: len(ids)]) == Counter(ids)
        del labels[: len(ids)]
    assert not labels


@pytest.mark.parametrize(
    ("form", "block_size", "digest"),
    [("jsonl", 3000, "42c0d7118d97f124"), ("jsonl", 40_000, "d31b20342a12a725"), ("parquet", 3000, "c9dfb100da30dfb8")],
)
def test_the_order_never_changes(hub, tmp_path, monkeypatch, form, block_size, digest):
    publish(hub, form=form)
    batches = take(stream(SPLIT, tmp_path, seed=7, block_size=block_size, shuffle_window=3), 300)
    assert hashlib.sha256(batches.astype("<u2").tobytes()).hexdigest()[:16] == digest
    monkeypatch.undo()
    assert (strands.FIRST_BLOCK, strands.MAX_BUNDLE) == (512 * 1024, 4096)


@pytest.mark.parametrize(("length", "block_size"), [(128, "32MiB"), (128, 4000)])
def test_a_folder_of_many_small_files_loses_under_half_a_percent(tmp_path, length, block_size):
    texts = prose(0, 400, (5, 20))
    write_shards(tmp_path / "raw", [[text] for text in texts])
    options = {"context_length": length, "global_batch_size": 1, "block_size": block_size, "shuffle_window": 4}
    rows = take(loader := stream(Source(tmp_path / "raw", max_epochs=1), tmp_path / "cache", **options))
    tokens = sum(len(text) + 1 for text in texts)
    assert loader.stats()["tail_tokens"] == tokens - 1 - len(rows) * length < tokens / 200


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(text_blocks, "MAX_WHOLE", 10_000)
    monkeypatch.setattr(remote_file, "PIECE", 8000)

    def answer(exchange):
        if server.has_ranges:
            exchange.reply_file(server.data, {"ETag": '"one"'})
        else:
            exchange.reply(200, server.data, {"ETag": '"one"'})

    with Server(answer) as server:
        server.has_ranges = True
        yield server


@pytest.fixture(scope="module")
def large():
    return prose(0, 1000)


@pytest.mark.parametrize("form", [*PACKS, "one row group"])
def test_a_large_file_is_neither_fetched_nor_tokenized_whole_for_its_first_batch(tmp_path, web, large, form):
    web.data = PACKS[form](jsonl(large)) if form in PACKS else parquet(large, len(large))
    name = f"a.{form if form in PACKS else 'parquet'}"
    loader = stream(f"{web.url}/{name}", tmp_path, block_size="32MiB", prefetch=0, steps=1)
    assert len(take(loader)) == 1
    assert sum(path.stat().st_size for path in tmp_path.glob("blocks/*/tokens.h5")) < 50_000
    assert form not in PACKS or loader.stats()["bytes_fetched"] < len(web.data) / 2


@pytest.mark.parametrize(("form", "has_ranges"), [("jsonl", True), ("jsonl.zst", True), ("jsonl.gz", False)])
def test_a_remote_file_is_fetched_once_in_a_pass_and_a_resume_builds_one_window(tmp_path, web, large, form, has_ranges):
    web.data, web.has_ranges = PACKS[form](jsonl(large[:400])), has_ranges
    (tmp_path / f"a.{form}").write_bytes(web.data)
    options = {"block_size": 20_000, "context_length": 256, "prefetch": 0}
    expected = take(stream(Source(tmp_path / f"a.{form}", max_epochs=1), tmp_path / "local", **options))
    source, step = Source(f"{web.url}/a.{form}", max_epochs=1), len(expected) * 9 // 10
    first = stream(source, tmp_path / "first", **options)
    assert np.array_equal(take(first), expected)
    assert first.stats()["bytes_fetched"] == len(web.data)
    first.seek(step)
    (resumed := stream(source, tmp_path / "second", steps=step + 1, **options)).load_state_dict(first.state_dict())
    assert np.array_equal(take(resumed), expected[step:][:1])
    assert len(list(tmp_path.glob("second/blocks/*/tokens.h5"))) <= 3
    assert form != "jsonl" or resumed.stats()["bytes_fetched"] < len(web.data) * 0.7


def test_a_large_remote_file_with_the_wrong_hash_stops_the_run_before_its_end(tmp_path, web, large):
    web.data = jsonl(large[:200])
    (tmp_path / "urls.txt").write_text(f"{web.url}/a.jsonl {hashlib.sha256(b'other').hexdigest()}\n")
    for _ in ("read from its start", "resumed near its end"):
        with pytest.raises(CorpusError, match=r"a\.jsonl: its sha256 is .* earlier blocks may have been served"):
            take(stream(Source(tmp_path / "urls.txt", max_epochs=1), tmp_path / "cache"))


@pytest.mark.filterwarnings("ignore:.* has bad records")
@pytest.mark.parametrize("bad", [3, 9])
def test_bad_records_count_over_their_whole_file_even_after_a_resume(tmp_path, bad):
    (tmp_path / "a.jsonl").write_bytes(jsonl([7] * bad + prose(0, 400, (5, 9))))
    source = Source(tmp_path / "a.jsonl", max_epochs=1)
    take(first := stream(source, tmp_path / "first", block_size=2000, prefetch=0, steps=30))
    (resumed := stream(source, tmp_path / "second", block_size=2000)).load_state_dict(first.state_dict())
    if bad < 4:
        assert len(take(resumed)) > 30
    else:
        with pytest.raises(CorpusError, match=r"a\.jsonl: 9 of 409 records are bad.*Source\(max_bad_fraction="):
            take(resumed)


def test_a_warc_resumes_exactly_and_its_records_without_text_are_not_bad(tmp_path):
    statuses = ["200 OK", "404 Not Found"] * 8
    pages = [
        warcs.response(f"https://a.example/{n}", warcs.page(warcs.paragraphs(n)), s) for n, s in enumerate(statuses)
    ]
    (tmp_path / "a.warc").write_bytes(warcs.warc(pages, compress=False))
    source, options = Source(tmp_path / "a.warc", max_epochs=1), {"block_size": 1000, "shuffle_window": 1}
    expected = take(first := stream(source, tmp_path / "first", **options))
    first.seek(step := len(expected) * 2 // 3)
    (resumed := stream(source, tmp_path / "second", **options)).load_state_dict(first.state_dict())
    assert np.array_equal(take(resumed), expected[step:]) and step and not first.stats()["bad_records"]


def test_a_long_file_holds_no_more_files_open_with_each_block(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(prose(0, 60, (150, 160))))
    loader = stream(Source(tmp_path / "a.jsonl", max_epochs=1), tmp_path / "cache", block_size=1000, prefetch=0)
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    assert max(len(os.listdir("/dev/fd")) for _ in loader) < before + 30


def test_later_passes_and_other_seeds_find_their_blocks_in_the_cache(tmp_path):
    write_shards(tmp_path / "raw", SHARDS)
    take(stream(Source(tmp_path / "raw", max_epochs=1), tmp_path / "cache", block_size=2000))
    take(again := stream(Source(tmp_path / "raw", max_epochs=2), tmp_path / "cache", block_size=2000))
    take(other := stream(Source(tmp_path / "raw", max_epochs=1), tmp_path / "cache", block_size=2000, seed=1))
    assert again.stats()["cache_misses"] == 0 and other.stats()["cache_misses"] <= 8 < other.stats()["cache_hits"]


def test_a_source_that_has_begun_keeps_its_windows_when_a_remix_changes_the_order_version(tmp_path):
    write_shards(tmp_path / "raw", SHARDS)
    take(old := stream(tmp_path / "raw", tmp_path / "cache", order_version=1), 40)
    (new := stream(tmp_path / "raw", tmp_path / "cache", order_version=2)).load_state_dict(old.state_dict(), remix=True)
    assert np.array_equal(take(new, 100), take(old, 100))


def test_files_of_one_name_in_several_folders_have_the_names_that_download_gives(tmp_path):
    for folder, texts in zip("ab", SHARDS):
        write_shards(tmp_path / "raw" / folder, [texts[:1]])
    take(loader := stream(tmp_path / "raw", tmp_path / "cache", context_length=16, global_batch_size=500), 1)
    assert {piece["document"] for piece in loader.provenance(0)} == {"part-000.jsonl:1", "part-000~2.jsonl:1"}
