"""Every format is known by its content, and gives its documents or a clear error."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import struct
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.text.documents import Reader
from corpus_cli.core.text.records import Request
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.build import Recipe, build
from tests.support import corpus, jsonl, prose, stored_documents

TEXTS = [
    'She said "[no], {never}" \\ twice.\r\n\r\nWARC/1.0\n',
    " Smörgåsbord, 雨の日, नदी, نهر and 🦉 ",
    "a\u2028b\x85c\x0cd",
    "y",
    *prose(0, 3),
]
LINES = jsonl(TEXTS)


def zstd(data):
    return zstandard.ZstdCompressor(write_checksum=True).compress(data)


def long_window(data):
    """A frame that declares a window of 2 GiB, with one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(data) << 3 | 1).to_bytes(3, "little") + data


def parquet(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, **{"row_group_size": 3} | options)
    return buffer.getvalue()


def arrow(columns, new=pa.ipc.new_stream, **options):
    buffer, table = io.BytesIO(), pa.table(columns)
    with new(buffer, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=3)
    return buffer.getvalue()


def wet(texts, kind="conversion"):
    records = [("warcinfo", b"software: test\r\n")] + [(kind, text.encode()) for text in texts]
    head = "WARC/1.0\r\nWARC-Type: {}\r\nContent-Length: {}\r\n\r\n"
    return [head.format(kind, len(body)).encode() + body + b"\r\n\r\n" for kind, body in records]


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def samples(texts):
    for index, text in enumerate(texts):
        yield from {f"./v1.0/{index}.jpg": b"\xff\xd8", f"./v1.0/{index}.txt": text.encode()}.items()
        yield f"./v1.0/{index}.json", b'{"id": 1}'


CODECS = {"zstd": zstd, "gzip": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress}
FORMATS = {
    "jsonl": LINES,
    "windows": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")[:-4],
    "escapes and NaN": "".join(json.dumps({"n": float("nan"), "text": text}) + "\n" for text in TEXTS).encode(),
    **{name: pack(LINES[:50]) + pack(b"") + pack(LINES[50:]) for name, pack in CODECS.items()},
    "skippable frame": struct.pack("<II", 0x184D2A50, 3) + b"abc" + zstd(LINES),
    "long window": long_window(LINES),
    "packed twice": gzip.compress(zstd(LINES)),
    "array": json.dumps([{"tags": [1, {}], "text": text} for text in TEXTS], indent=1).encode(),
    "strings": json.dumps(TEXTS).encode(),
    "pretty": "\r\n".join(json.dumps({"tags": [{}], "text": text}, indent=2) for text in TEXTS).encode(),
    "objects on one line": LINES.replace(b"\n", b""),
    "runs of NUL": bytes(9) + LINES.replace(b"\n", b"\n" + bytes(99) + b"\n" + bytes(700), 3),
    "arrow stream": arrow({"id": range(len(TEXTS)), "text": TEXTS}),
    "arrow file": arrow({"text": pa.array(TEXTS, pa.string_view())}, pa.ipc.new_file, compression="zstd"),
    "arrow joined": zstd(arrow({"text": TEXTS[:2]}) + arrow({"text": pa.array(TEXTS[2:]).dictionary_encode()})),
    "parquet": parquet({"id": range(len(TEXTS) + 1), "text": [None, *TEXTS]}),
    "parquet dictionary": parquet({"text": pa.array(TEXTS).dictionary_encode()}),
    "parquet binary": parquet({"text": [text.encode() for text in TEXTS]}, compression="zstd"),
    "parquet packed": gzip.compress(parquet({"text": pa.array(TEXTS, pa.large_string())})),
    "wet": b"".join(map(gzip.compress, wet(TEXTS))),
    "tar": tar(samples(TEXTS)),
    "tars joined": tar(samples(TEXTS[:1])) + tar((f"{i}.txt", text.encode()) for i, text in enumerate(TEXTS[1:])),
    "tar of json": gzip.compress(tar((f"{i}.json", jsonl([text])) for i, text in enumerate(TEXTS))),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="shard", skipped=lambda *_: None, **settings):
        (tmp_path / "shard").write_bytes(data)
        reader = Reader(Request(name, ReadSettings(**settings)), skipped)
        return [text for batch in reader.read(tmp_path / "shard") for text in batch.texts]

    return read


@pytest.mark.parametrize("name", ["shard", "misnamed.jsonl.zst"])
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_known_by_its_content(read, kind, name):
    assert read(FORMATS[kind], name) == TEXTS


@pytest.mark.tokenizers
def test_the_same_documents_in_every_format_give_the_same_ids(tmp_path, gpt2):
    from tokenizers import Tokenizer

    (tmp_path / "in").mkdir()
    for index, data in enumerate([*FORMATS.values(), *(text.encode() for text in TEXTS)]):
        (tmp_path / f"in/{index:02}.{'json' if index < len(FORMATS) else 'txt'}").write_bytes(data)
    recipe = Recipe(DownloadSettings((str(tmp_path / "in"),), dedup=False), tokenize=TokenizeSettings(gpt2))
    build(Workspace(tmp_path / "data"), recipe)
    tokenizer = Tokenizer.from_file(f"{gpt2}/tokenizer.json")
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    expected = [[*tokenizer.encode(text).ids, 50256] for text in TEXTS]
    assert stored_documents(tmp_path / "data") == expected * (len(FORMATS) + 1)


@pytest.mark.parametrize("kind", [*CODECS, "array", "parquet", "tar", "wet", "arrow stream", "arrow file"])
def test_a_file_that_is_cut_anywhere_never_loses_documents_in_silence(read, kind):
    data = CODECS[kind](LINES) if kind in CODECS else b"".join(wet(TEXTS)) if kind == "wet" else FORMATS[kind]
    end = len(data.rstrip(b"\0\r\n"))
    cuts = {*random.Random(0).sample(range(12, end), 150), *range(512, end, 512), *range(end - 12, end)}
    if kind == "wet":  # Nothing marks its end, so a cut between records cannot be seen.
        cuts -= {len(b"".join(wet(TEXTS)[:count])) - back for count in range(len(TEXTS) + 1) for back in range(5)}
    for cut in cuts:
        with pytest.raises(CorpusError, match=r"shard\S*( it)? is (truncated|damaged)"):
            read(data[:cut], f"shard.{kind.split()[0]}")


@pytest.mark.parametrize("kind", [*CODECS, "parquet"])
def test_a_flipped_bit_under_a_checksum_is_an_error(read, kind):
    if kind in CODECS:
        data = bytearray(CODECS[kind](LINES) * 2)
        data[len(data) * 3 // 4] ^= 4
    else:
        data = bytearray(parquet({"text": TEXTS}, compression="none", write_page_checksum=True))
        data[data.index(b"twice")] ^= 4
    with pytest.raises(CorpusError, match=r"shard: it is (truncated|damaged)"):
        read(data)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"id": 1, "body": "x"}\n', "'body'.*--text-field"),
        ("a.parquet", parquet({"body": ["x"]}), "'body'.*--text-field"),
        ("a.parquet", parquet({"text": [1]}), "does not hold strings"),
        ("a.tar", tar([(f"{i}.{kind}", b"x") for i in "01" for kind in ("jpg", "cap")]), "'cap'.*--text-field"),
        ("a.tar", tar([("a.txt", b"x"), ("a.txt", b"y")]), "twice"),
        ("a.jsonl", jsonl(["x"]) + '{"text": "é"}\n'.encode("latin-1"), "line 2: .*UTF-8"),
        ("a.txt", "déjà".encode("latin-1"), "UTF-8"),
        ("a.jsonl", LINES.decode().encode("utf-16"), "UTF-16"),
        ("a.jsonl", LINES[:-9], "truncated.*line 7"),
        ("a.json", b'[{"text": "x"}]\n[{"text": "y"}]', "goes on after"),
        ("a.jsonl.zst", b"\n<!-- proxy -->\n<html><body>Log in", "HTML"),
        ("a.jsonl", b'<?xml version="1.0"?>\n<Error>Denied</Error>', "HTML"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS"),
        ("a.parquet", b"Not Found", "damaged"),
        ("a.wat", b"".join(wet(["{}"], "metadata")), "WET files"),
        ("a.arrow", arrow({"text": [1]}), "does not hold strings"),
        ("a.txt", b"one\0two", "NUL bytes"),
        ("a.arrow", b"Not Found", "damaged"),
        ("a.json", b'{\n"text": "x"}\n{\n"text" "y"}', "record 2: .*not valid JSON"),
        ("a.json", b'{\n"text": "x"}\noops', "record 2: .*not valid JSON"),
        ("a.jsonl", LINES + bytes(99), "line 8: not valid JSON"),
        ("a.txt", gzip.compress(b"https://127.0.0.1/a.json.gz\nhttps://127.0.0.1/b.json.gz"), "list of sources"),
        ("paths", b"crawl/1/a.wet.gz\r\ncrawl/1/b.wet.gz\r\n", "list of sources.*--base-url"),
        ("a.lst", b"/data/en/part-0\n/data/en/part-1\n", "list of sources"),
        ("get.sh", b"wget http://127.0.0.1/a\nwget http://127.0.0.1/b\n", "list of sources"),
        ("a", b"PK\x03\x04....", "not a zip"),
        ("a.list", b"# shards\nhttp://127.0.0.1/a\ns3://bucket/b\n", r"list of sources.*\.txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_the_way_out(read, name, data, message):
    with pytest.raises(CorpusError, match=f"(?s)^{name}.*{message}"):
        read(data, name)


@pytest.mark.parametrize(
    "data",
    [
        b'{"text": "no", "a": {"b": "x"}}\n{"a": null}\n{"a": {"b": null}}\n{"a.b": "y"}\n',
        b'[{"a": {"b": "x"}}, {"a": {"b": "y"}}]',
        parquet({"a": [{"c": 1, "b": "x"}, None, {"c": 2, "b": None}, {"c": 3, "b": "y"}]}),
        parquet({"a.b": ["x", "y"]}),
        arrow({"a": [{"c": 1, "b": "x"}, None, {"c": 3, "b": "y"}]}),
        b'{"b": "no", "c": [{"a": []}], "a": [{"b": "x"}, {"b": "y"}], "d": 1}\n',
        b'{\n "a": {"b": ["x", null, "y"]}\n}',
        tar([("0.json", b'{"a": {"b": "x"}}'), ("0.txt", b"no"), ("1.a.b", b"y")]),
    ],
    ids=range(8),
)
def test_a_dotted_field_reaches_into_records(read, data):
    assert read(data, text_field="a.b") == ["x", "y"]


def test_a_lone_surrogate_becomes_the_replacement_character(read):
    assert read(rb'{"text": "a\ud83e b\udd89 \ud83e\udd89"}') == ["a\ufffd b\ufffd 🦉"]


@pytest.mark.parametrize(
    "data",
    [b"", zstd(b""), b"[]", parquet({"text": pa.array([], pa.string())}), parquet({"text": [None]})],
    ids=range(5),
)
def test_a_shard_may_hold_no_documents(read, data):
    assert read(data) == []


def test_one_record_in_a_hundred_may_be_bad_and_blank_ones_do_not_count(read):
    skipped, odd = {}, b'{"text": null}\n{"text": " \\n"}\n{"text": 1}\n'
    assert read(odd + jsonl(["x"] * 97), skipped=skipped.__setitem__) == ["x"] * 97
    assert skipped == {1: "blank", 2: "blank", 3: "field 'text' is not a string"}
    with pytest.raises(CorpusError, match=r"1 of 99 records are bad.* line 3: .*--max-bad-fraction"):
        read(odd + jsonl(["x"] * 96))
    assert read(odd + b"oops\n" + jsonl(["x"]), max_bad_fraction=0.4) == ["x"]


@pytest.mark.parametrize("kind", ["jsonl", "array", "pretty", "parquet", "arrow", "wet", "tar", "text"])
def test_a_record_over_the_limit_is_refused(read, kind):
    texts = ["x", "y" * 5000]
    data = {
        "jsonl": zstd(jsonl(texts)),
        "array": json.dumps([{"text": text} for text in texts]).encode(),
        "pretty": "".join(json.dumps({"text": text}, indent=1) for text in texts).encode(),
        "parquet": parquet({"text": texts}),
        "arrow": arrow({"text": texts}),
        "wet": b"".join(wet(texts)),
        "tar": tar(samples(texts)),
        "text": texts[1].encode(),
    }[kind]
    assert read(data, max_record_size=5100)[-1] == texts[1]
    with pytest.raises(CorpusError, match="--max-record-size"):
        read(data, max_record_size=4999)


def test_the_command_lists_each_skipped_record_and_exports_the_rest(tmp_path):
    texts = ["ox", "elk", "🦉🦉", "🌧🌧", "कमल नदी", "कमाल नाद"]
    lines = [json.dumps({"body": text}) for text in texts]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, "{oops}", '{"body": ""}']))
    corpus("download", "a.jsonl", "--text-field", "body", "--max-bad-fraction", 0.2, cwd=tmp_path)
    skipped = list(csv.reader((tmp_path / "data/manifests/skipped.csv").read_text().splitlines()[1:]))
    assert skipped == [["a.jsonl", "7", "not valid JSON"], ["a.jsonl", "8", "blank"]]
    corpus("export", "--out", "out", cwd=tmp_path)
    [exported] = tmp_path.glob("out/*.zst")
    with zstandard.open(exported, "rt", encoding="utf-8") as file:
        assert [json.loads(line)["body"] for line in file] == texts
