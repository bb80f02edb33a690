"""Each export, read back by something that shares no code with it. benchmarks/check_exports.py adds the trainers."""

import datetime
import json
import resource
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from itertools import chain
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.settings import DownloadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.executors import Processes
from corpus_cli.stages.build import Recipe, build
from corpus_cli.stages.download import download
from corpus_cli.stages.export import export
from corpus_cli.stages.overriding import remove
from corpus_cli.stages.tokenize import tokenize
from tests.support import corpus, prepare, prose, stored_documents, write_shards

TEXTS = [*prose(1, 39), 'naïve 潮水 "quoted"\n\u2028two lines']
RECORDS = [{"id": i, "text": text, "meta": {"score": i / 4, "tags": ["a"] * (i % 3)}} for i, text in enumerate(TEXTS)]


def write_records(folder, shards):
    paths = [folder / f"in-{index}.jsonl" for index in range(len(shards))]
    for path, records in zip(paths, shards):
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return tuple(map(str, paths))


def fetched(folder, sources):
    download(workspace := Workspace(folder / "data"), DownloadSettings(tuple(map(str, sources)), dedup=False))
    return workspace


def read_jsonl(files):
    data = b"".join(zstandard.ZstdDecompressor().decompressobj().decompress(file.read_bytes()) for file in files)
    return list(map(json.loads, data.split(b"\n")[:-1]))


def read_parquet(files):
    table = duckdb.read_parquet(list(map(str, files)))
    return [dict(zip(table.columns, row)) for row in table.fetchall()]


def read_megatron(prefix):
    """The layout that megatron.core.datasets.indexed_dataset reads."""
    index, ids = prefix.with_suffix(".idx").read_bytes(), prefix.with_suffix(".bin").read_bytes()
    magic, version, code, count, borders = struct.unpack_from("<9sQBQQ", index)
    numbers = struct.unpack(f"<{count}i{count}q{borders}q", index[34:])
    assert (magic, version, numbers[2 * count :]) == (b"MMIDIDX\0\0", 1, tuple(range(count + 1)))
    kind = {8: "H", 4: "i"}[code]
    return [list(struct.unpack_from(f"<{numbers[i]}{kind}", ids, numbers[count + i])) for i in range(count)]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Twelve shards, so that names must sort as numbers do. One holds only copies, and one is empty."""
    folder = tmp_path_factory.mktemp("exports")
    shards = [RECORDS[start : start + 5] for start in range(0, 40, 4)]
    shards[3:3] = [RECORDS[:2], []]
    plan = Recipe(DownloadSettings(write_records(folder, shards)), tokenize=TokenizeSettings("bytes", None, None, 0.2))
    build(workspace := Workspace(folder / "data"), plan)
    return workspace


@pytest.mark.parametrize(("format", "read"), [("jsonl", read_jsonl), ("parquet", read_parquet)])
def test_kept_records_come_back_whole_and_in_order(workspace, tmp_path, format, read):
    files = export(workspace, format, tmp_path / "one")
    assert files == sorted((tmp_path / "one").iterdir())
    assert read(files) == RECORDS
    again = export(workspace, format, tmp_path / "two", Processes(2))
    assert list(map(Path.read_bytes, again)) == list(map(Path.read_bytes, files))


def test_megatron_and_nanogpt_hold_each_splits_ids(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("corpus_cli.stages.export.ids.PIECE", 2)
    export(workspace, "megatron", tmp_path / "megatron")
    export(workspace, "nanogpt", tmp_path / "nanogpt")
    train, validation = (read_megatron(tmp_path / "megatron" / split) for split in ("train", "validation"))
    assert validation and sorted(train + validation) == sorted([*text.encode(), 256] for text in TEXTS)
    for split, name, documents in (("train", "train.bin", train), ("validation", "val.bin", validation)):
        assert documents == stored_documents(workspace.root, split)
        assert np.fromfile(tmp_path / "nanogpt" / name, np.uint16).tolist() == list(chain(*documents))


@pytest.mark.tokenizers
def test_ids_over_16_bits_go_to_megatron_whole_and_not_to_nanogpt(tmp_path):
    vocabulary = {"<eos>": 0} | {f"w{i}": i for i in range(1, 70_000)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w1"}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    workspace = Workspace(prepare(tmp_path, [["w69999 w2"], ["w65536"]], tokenizer=str(path), eos_token="<eos>"))
    export(workspace, "megatron", tmp_path / "out")
    assert read_megatron(tmp_path / "out/train") == [[69999, 2, 0], [65536, 0]]
    with pytest.raises(CorpusError, match="16-bit"):
        export(workspace, "nanogpt", tmp_path / "other")


@pytest.mark.parametrize("format", ["megatron", "nanogpt"])
def test_an_empty_split_is_told_of_and_gets_no_file(tmp_path, format):
    told, workspace = [], Workspace(prepare(tmp_path, [TEXTS[:2]], validation_fraction=1e-9))
    assert {file.stem for file in export(workspace, format, tmp_path / "out", progress=told.append)} == {"train"}
    assert any("no validation file" in str(event) for event in told)


def test_damaged_ids_are_not_exported(tmp_path):
    workspace = Workspace(prepare(tmp_path, [TEXTS]))
    with next(workspace.tokens.glob("*.h5")).open("r+b") as file:
        file.seek(5000)
        file.write(b"\xff")
    with pytest.raises(CorpusError, match="has changed"):
        export(workspace, "megatron", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    "values", [[1, "one"], [1.5, True], [{"a": [1.5]}, {"a": [False]}], [2**70, 1], [{}, {}], [["a"], "a"]]
)
def test_a_field_that_fits_no_one_parquet_type_is_kept_as_json(tmp_path, values, apart):
    records = [{"text": "words", "odd": value} for value in values]
    workspace = fetched(tmp_path, write_records(tmp_path, [records[:1], records[1:]] if apart else [records]))
    rows = read_parquet(export(workspace, "parquet", tmp_path / "out"))
    assert [row["odd"] for row in rows] == [json.dumps(value, separators=(",", ":")) for value in values]


def test_shards_with_different_fields_get_one_schema(tmp_path):
    shards = [[{"text": "a", "n": 1, "late": None}], [{"text": "b", "n": 0.5, "late": "x", "new": [1]}]]
    files = export(fetched(tmp_path, write_records(tmp_path, shards)), "parquet", tmp_path / "out")
    assert pq.read_schema(files[0]) == pq.read_schema(files[1])
    assert read_parquet(files) == [shards[0][0] | {"new": None}, *shards[1]]


def test_typed_parquet_columns_keep_their_values(tmp_path):
    row = {"text": "a", "day": datetime.date(2020, 2, 29), "price": Decimal("1.50"), "blob": b"\xff", "n": 2**62}
    row["seen"] = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    workspace = fetched(tmp_path, [tmp_path / "in.parquet"])
    assert read_parquet(export(workspace, "parquet", tmp_path / "parquet")) == [row]
    as_json = {"day": "2020-02-29", "price": "1.50", "blob": "/w==", "seen": "2020-01-02T03:04:05.000006"}
    assert read_jsonl(export(workspace, "jsonl", tmp_path / "jsonl")) == [row | as_json]


def test_a_time_in_nanoseconds_is_exported_whole(tmp_path):
    seen = pa.array([1_600_000_000_123_456_789], pa.timestamp("ns"))
    pq.write_table(pa.table({"text": ["a"], "seen": seen}), tmp_path / "in.parquet")
    [row] = read_jsonl(export(fetched(tmp_path, [tmp_path / "in.parquet"]), "jsonl", tmp_path / "out"))
    assert row["seen"].endswith("12:26:40.123456789")


def test_removing_the_first_record_leaves_most_of_a_parquet_file_as_it_was(tmp_path):
    rng, files = np.random.default_rng(0), []
    texts = [rng.bytes(500).hex() for _ in range(12_000)]
    for name, kept in (("before", texts), ("after", texts[1:])):
        workspace = fetched(tmp_path / name, write_shards(tmp_path / name, [kept]))
        files += export(workspace, "parquet", tmp_path / name / "out")
    before, after = map(Path.read_bytes, files)
    shared = [after[start : start + 4096] in before for start in range(0, len(after), len(after) // 50)]
    assert sum(shared) > 0.7 * len(shared)


def test_an_export_never_mixes_with_another(workspace, tmp_path):
    (tmp_path / "part-00099.parquet").touch()
    with pytest.raises(CorpusError, match="part-00099"):
        export(workspace, "parquet", tmp_path)
    with pytest.raises(UsageError, match="did you mean 'megatron'"):
        export(workspace, "megatorn", tmp_path)


def test_an_export_never_overwrites_a_source(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "alias").symlink_to(tmp_path / "out")
    pq.write_table(pa.table({"text": ["mine"]}), source := tmp_path / "alias/part-00001.parquet")
    workspace = fetched(tmp_path, [*write_shards(tmp_path, [TEXTS]), source])
    with pytest.raises(CorpusError, match="own sources"):
        export(workspace, "parquet", tmp_path / "out")
    download(workspace, DownloadSettings(write_records(tmp_path, [RECORDS[:1]] * 2), dedup=False, subset="other"))
    with pytest.raises(CorpusError, match="own sources"):
        export(workspace, "parquet", tmp_path / "out", subset="other")


@pytest.mark.parametrize("format", ["parquet", "nanogpt"])
def test_a_subset_that_now_keeps_nothing_does_not_pass_with_its_last_export(tmp_path, format):
    first, second = write_records(tmp_path, [RECORDS[:3], RECORDS[3:4]])
    workspace, out = fetched(tmp_path, [first]), tmp_path / "out"
    download(workspace, DownloadSettings((second,), dedup=False, subset="gone"))
    tokenize(workspace, TokenizeSettings("bytes"))
    export(workspace, format, out)
    remove(workspace, "in-1.jsonl:1")
    tokenize(workspace, TokenizeSettings("bytes"))
    with pytest.raises(CorpusError, match="would pass for part of this export"):
        export(workspace, format, out)
    assert {path.parent.name for path in export(workspace, format, tmp_path / "new")} == {"default"}


@pytest.fixture(scope="module")
def bulky(tmp_path_factory):
    """3 MB that hardly compress, so that a Parquet column has several pages."""
    rng = np.random.default_rng(0)
    return Workspace(prepare(tmp_path_factory.mktemp("bulky"), [[rng.bytes(500).hex() for _ in range(3000)]]))


@pytest.mark.parametrize(
    ("format", "room"), [("parquet", 2), ("parquet", 300_000), ("parquet", -1), ("jsonl", 300_000), ("megatron", -1)]
)
def test_a_full_disk_stops_an_export_with_a_message_and_leaves_the_last_one(bulky, tmp_path, format, room):
    before = {path: path.read_bytes() for path in export(bulky, format, tmp_path)}
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, [room % max(map(len, before.values()))] * 2)
    done = corpus("export", "--dir", bulky.root, "--format", format, "--out", tmp_path, status=1, preexec_fn=limit)
    assert f"Error: {tmp_path}" in done.stderr and "The disk is full" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_parquet_file_of_many_row_groups_holds_them_all(bulky, tmp_path, monkeypatch):
    whole = read_parquet(export(bulky, "parquet", tmp_path / "one"))
    monkeypatch.setattr("corpus_cli.stages.export.parquet.ROW_GROUP_BYTES", 1)
    [file] = export(bulky, "parquet", tmp_path / "many")
    assert pq.read_metadata(file).num_row_groups > 2 and read_parquet([file]) == whole and len(whole) == 3000


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("formats", [["jsonl"] * 3, ["parquet", "jsonl"], ["megatron"] * 2], ids=" ".join)
def test_exports_at_once_all_end_whole(bulky, tmp_path, formats, apart):
    expected = [list(map(Path.read_bytes, export(bulky, format, tmp_path / "alone"))) for format in formats]
    folders, others = [tmp_path / f"out-{i * apart}" for i in range(len(formats))], []

    def start_the_others(step):
        """While the first has a file half written, each of them runs until it ends or waits."""
        if getattr(step, "name", "") == "export" and step.done and not others:
            for format, folder in zip(formats[1:], folders[1:]):
                halted = threading.Event()
                others.append(pool.submit(export, bulky, format, folder, progress=partial(note_waiting, halted)))
                others[-1].add_done_callback(lambda _, halted=halted: halted.set())
                assert halted.wait(60)

    def note_waiting(halted, event):
        if "waiting" in str(event):
            assert not apart
            halted.set()

    with ThreadPoolExecutor(2) as pool:
        written = [export(bulky, formats[0], folders[0], progress=start_the_others)]
        written += [other.result() for other in others]
    assert [list(map(Path.read_bytes, files)) for files in written] == expected
    assert set(tmp_path.glob("out-*/*")) == set(chain(*written))
