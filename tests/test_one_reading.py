"""A record reads the same in every stage, on any number of workers, whatever lies beside it."""

import json
import random
import re
import sys
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli import FilterSettings, download, report, show
from corpus_cli import filter as filter_stage
from corpus_cli.core.settings import DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.text import json_records
from corpus_cli.core.text.documents import Reader
from corpus_cli.core.text.records import Request
from corpus_cli.core.workspace import Workspace
from corpus_cli.executors import Processes
from corpus_cli.stages.audit import explain
from corpus_cli.stages.build import Recipe, build
from corpus_cli.stages.dedup.unquoting import unquote
from corpus_cli.stages.export import export
from tests.support import jsonl, prose, stored_documents

LIMIT = 500
LENIENT = (b"NaN", rb"\ud800", b"\xef\xbb\xbf")


def nested(depth, kind=0):
    return [b"[" * depth + b"1.5" + b"]" * depth, b'{"k":' * depth + b"1.5" + b"}" * depth][kind]


def odd_line(rng, text):
    """A record for the field meta.body, with a few oddities."""
    body = rng.choice([b'"%b"' % text.encode()] * 8 + [b"null", b"7", b"9" * 5000, b'"\xff"', b'" "', rb'"\ud800 x"'])
    earlier = rng.choice([b""] * 4 + [b'"body": "\xff", ', b'"body": 1, ', b'"body": "no", '])
    members = [b'"meta": ' + rng.choice([b'{%b"body": %b}' % (earlier, body)] * 8 + [b"{}", b"null", b"3"])]
    sides = [b'"meta.body": "flat %b"' % text[::-1].encode(), b'"n": NaN', b'"big": ' + b"7" * 5000, b'"e": 1e999']
    sides += [b'"bad": "\xe9"', b'"\xe9": 1', rb'"half": "\ud800"', b'"code": "\\\\\\"%b"' % (b"[{" * 600)]
    sides += [b'"deep": ' + nested(rng.choice([LIMIT - 1, LIMIT, 950, 990, 3000]), rng.randrange(2))] * 2
    members += rng.sample(sides[:-1], rng.randint(0, 2))
    rng.shuffle(members)
    return rng.choice([b"{%b}\n"] * 20 + [b"\xef\xbb\xbf{%b}\r\n", b"{%b,}\n"]) % b", ".join(members)


@contextmanager
def deep_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    yield
    sys.setrecursionlimit(limit)


def depth(value):
    level, count = [value], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        level, count = [x for item in level for x in (item.values() if isinstance(item, dict) else item)], count + 1
    return count


def plainly(line):
    """The line's document, by the rules in docs/inputs.md; None if it is skipped."""
    decoded = line.decode("utf-8-sig", "replace")
    try:
        with deep_stack():
            record = json.loads(decoded, parse_int=float)
    except ValueError:
        return None
    if depth(record) > LIMIT or ("\ufffd" in decoded and any(mark in line for mark in LENIENT)):
        return None
    text = record["meta"].get("body", 0) if isinstance(record["meta"], dict) else 0
    if not (text is None or isinstance(text, str)) or "\ufffd" in (text or ""):
        text = None if "\ufffd" in decoded else record.get("meta.body")
    return re.sub("[\ud800-\udfff]", "\ufffd", text) if text and text.strip() else None


def text_of(record):
    meta = json.loads(record["meta"]) if isinstance(record["meta"], str) else record["meta"]
    body = meta.get("body") if isinstance(meta, dict) else None
    return body if isinstance(body, str) and not body.isdigit() else record["meta.body"]


def read(path, field="text", skipped=lambda *_: None, **options):
    return list(Reader(Request("a", ReadSettings(field, 1.0), **options), skipped).read(path))


def test_a_line_reads_the_same_alone_in_every_way_of_reading(tmp_path):
    rng, path = random.Random(0), tmp_path / "a.jsonl"
    for text in prose(0, 500, (3, 6)):
        path.write_bytes(line := odd_line(rng, text))
        outcomes = []
        for options in ({}, {"whole": True}, {"unquote": unquote}):
            reasons = {}
            batches = read(path, "meta.body", reasons.__setitem__, **options)
            outcomes.append(([b.utf8.text.tobytes().decode() if b.utf8 else b.texts[0] for b in batches], reasons))
        assert outcomes[0] == outcomes[1] == outcomes[2], line
        assert outcomes[0][0] == list(filter(None, [plainly(line)])), line


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [1, 2])
def test_every_stage_sees_the_documents_that_a_plain_reader_sees(tmp_path, workers):
    from loader import Source
    from tests.streams import stream, take

    rng = random.Random(workers)
    lines = [odd_line(rng, text).replace(rb"\ud800 x", rb"\ud800 " + text.encode()) for text in prose(workers, 150)]
    lines.append(b'{"meta": {"body": "\xff", "body": "alone in its shard"}}\n')
    shards = [
        lines[:100],
        lines[100:150],
        lines[150:],
        lines[:20],
    ]  # The last holds copies, which tokenize leaves unread.
    (tmp_path / "in").mkdir()
    for index, shard in enumerate(shards):
        (tmp_path / f"in/{index}.jsonl").write_bytes(b"".join(shard))
    expected = list(filter(None, map(plainly, lines)))

    workspace, settings = Workspace(tmp_path / "data"), ReadSettings("meta.body", 1.0)
    recipe = Recipe(DownloadSettings((str(tmp_path / "in"),), settings), tokenize=TokenizeSettings("bytes"))
    build(workspace, recipe, *[Processes(2)] * (workers - 1))
    assert [bytes(ids[:-1]).decode() for ids in stored_documents(workspace.root)] == expected

    exported = [zstandard.open(path).read() for path in export(workspace, "jsonl", tmp_path / "jsonl")]
    assert [text_of(json.loads(line)) for line in b"".join(exported).splitlines()] == expected
    tables = [pq.read_table(path) for path in export(workspace, "parquet", tmp_path / "parquet")]
    assert [text_of(row) for table in tables for row in table.to_pylist()] == expected

    for number in range(1, 20):
        assert (explain(workspace, f"0.jsonl:{number}").verdict == "kept") == bool(plainly(lines[number - 1]))

    ids = [id for text in filter(None, map(plainly, shards[1])) for id in (*text.encode(), 256)]
    source = Source(tmp_path / "in/1.jsonl", max_epochs=1, text_field="meta.body", max_bad_fraction=1)
    [[row]] = take(stream(source, tmp_path / "cache", context_length=len(ids) - 1, global_batch_size=1))
    assert sorted(row.tolist()) == sorted(ids)


@pytest.mark.parametrize("kind", range(2))
def test_the_limit_on_nesting_does_not_depend_on_the_callers_stack(tmp_path, kind):
    depths = [LIMIT - 1, LIMIT, 900, 100_000]
    (tmp_path / "a").write_bytes(b"".join(b'{"text": "x", "d": %b}\n' % nested(depth, kind) for depth in depths))

    def from_below(frames):
        return from_below(frames - 1) if frames else read(tmp_path / "a", skipped=reasons.__setitem__, whole=True)

    for frames in (0, 300):
        reasons = {}
        assert [list(batch.numbers) for batch in from_below(frames)] == [[1]]
        assert reasons == dict.fromkeys([2, 3, 4], "nested too deeply")


@pytest.mark.parametrize("kind", range(2))
def test_the_deepest_record_is_reported_edited_shown_and_exported(tmp_path, kind):
    (tmp_path / "a.jsonl").write_bytes(
        b'{"text": "x me@gmail.com", "d": %b}\n{"text": "z"}\n' % nested(LIMIT - 1, kind)
    )
    download(workspace := Workspace(tmp_path / "data"), DownloadSettings((str(tmp_path / "a.jsonl"),), dedup=False))
    assert report(workspace).exists()
    assert list(filter_stage(workspace, FilterSettings(where="d LIKE '%1.5%'", mask_pii=True)).reasons.values()) == [1]
    [record] = map(json.loads, zstandard.open(export(workspace, "jsonl", tmp_path / "out")[0]).read().splitlines())
    assert depth(record) == LIMIT and "gmail" not in record["text"]
    assert show(workspace, "a.jsonl:1").text == record["text"]


def test_side_fields_that_python_cannot_hold_become_text(tmp_path):
    (tmp_path / "a").write_bytes(b'{"text": "x", "n": %b, "s": "\xe9"}' % (b"7" * 5000))
    assert read(tmp_path / "a", whole=True)[0].fields == [{"text": "x", "n": "7" * 5000, "s": "\ufffd"}]

    broken = pa.array([b"\xe9", b"fine"]).view(pa.string())
    times = pa.StructArray.from_arrays([pa.array([3_000_000, 0], pa.date32())], ["day"])
    columns = {
        "m": [{"b": b"x"}, {"b": b"y"}],
        "s": broken,
        "l": pa.ListArray.from_arrays([0, 2, 2], broken),
        "t": times,
    }
    pq.write_table(pa.table(columns), tmp_path / "a")
    first, second = read(tmp_path / "a", "m.b", whole=True)[0].fields
    assert first == {"m": {"b": "x"}, "s": "\ufffd", "l": ["\ufffd", "fine"], "t": {"day": "10183-09-21"}}
    assert second["s"] == "fine"


def test_a_bad_row_does_not_change_the_rows_beside_it(tmp_path):
    pq.write_table(pa.table({"text": pa.array([b"\xef\xbb\xbfx", b"\xe9"]).view(pa.string())}), tmp_path / "a")
    assert read(tmp_path / "a")[0].texts == ["\ufeffx"]


@pytest.mark.parametrize("shape", ["repeated", "dictionary", "skewed", "side column"])
def test_parquet_batches_stay_small_whatever_the_mean_row(tmp_path, shape):
    large = "word " * 100_000
    columns = {
        "repeated": lambda: {"text": [large] * 100},
        "dictionary": lambda: {"text": pa.DictionaryArray.from_arrays([0] * 100, [large])},
        "skewed": lambda: {"text": ["x"] * 20_000 + [f"{index} {large}" for index in range(100)]},
        "side column": lambda: {"text": ["x"] * 100, "html": [large] * 100},
    }[shape]()
    pq.write_table(table := pa.table(columns), tmp_path / "a", compression="zstd")
    rows = 0
    for batch in Reader(Request("a", ReadSettings(), whole=True)).read(tmp_path / "a"):
        assert sum(len(value) for row in batch.fields for value in row.values()) < 5 << 20
        assert batch.texts == table["text"].slice(rows, len(batch.texts)).to_pylist()
        rows += len(batch.texts)
    assert rows == len(table)


def test_blank_lines_are_never_parsed(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(jsonl(["x"]) + b"\n \r\n" * 300_000 + jsonl(["y"]))
    monkeypatch.delattr(json_records.JsonParser, "text")  # The slow way, one record at a time.
    assert [(list(b.numbers), b.texts) for b in read(tmp_path / "a")] == [([1], ["x"]), ([600_002], ["y"])]
