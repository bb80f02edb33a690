"""Text, tables and JSON as people save them give the clean file's documents, or advice that works."""

import csv
import io
import json
import random
import re
import shlex
from itertools import pairwise

import pyarrow as pa
import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import DedupSettings, DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.text import json_values, plain
from corpus_cli.core.text.documents import Reader, check_start
from corpus_cli.core.text.records import Request
from corpus_cli.core.workspace import Workspace
from corpus_cli.recipe import read_recipe
from corpus_cli.stages.build import Recipe, build
from tests.servers.base import Server
from tests.support import corpus, jsonl, prose, stored_documents, write_shards
from tests.test_formats import arrow, parquet, tar, zstd

CELLS = ['She said "wait", then; left.', "two\r\nlines\nhere", " Smörgåsbord, 雨\t日 ", "text", "1,5"]


@pytest.fixture
def read(tmp_path):
    """Each document by its number; with `whole`, its fields."""

    def read(data, name="a", whole=False, **settings):
        (tmp_path / "a").write_bytes(data.encode() if isinstance(data, str) else data)
        batches = Reader(Request(name, ReadSettings(**settings), whole)).read(tmp_path / "a")
        return {n: value for batch in batches for n, value in zip(batch.numbers, batch.fields or batch.texts)}

    return read


def table(header=("id", "text", "kind"), above=(), between=(), cells=CELLS, **dialect):
    buffer = io.StringIO()
    writer = csv.writer(buffer, **dialect)
    writer.writerows([*above, header])
    for index, cell in enumerate(cells):
        writer.writerows([[cell if name.strip().lower() == "text" else index for name in header], *between])
    return buffer.getvalue()


TABLES = {
    "plain.csv": table(),
    "excel.CSV": "\ufeff" + table(delimiter=";"),
    "declared.csv": "sep=|\r\n" + table(delimiter="|"),
    "tabs.tsv": table(dialect="excel-tab"),
    "tabs.csv": table(dialect="excel-tab"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "title.csv": table(above=[["Texts, spring; draft"], []]),
    "padded title.csv": table(above=[["Text", "", ""], ["", "", ""]], delimiter=";"),
    "wide title.csv": table(("id", "text"), above=[["Exported", "today"], []]),
    "capitals.csv": table(("ID", " Text ")),
    "empty rows.csv": table(above=[[]], between=[[], ["", "", ""]]),
    "index.csv": table(("", "text")),
    "one column.csv": table(("text",), above=[["Texts"]]),
    "one column with commas.csv": table(("text",), delimiter=";"),
    "joined.csv": table(cells=CELLS[:2]) + table(cells=CELLS[2:]),
    "https://host/a.csv?sig=REDACTED": table(),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_spreadsheets_save_it_gives_its_cells(read, name):
    assert read(TABLES[name], name) == dict(enumerate(CELLS, 1))


def test_any_table_that_the_csv_module_writes_reads_back(read):
    rng = random.Random(0)
    for _ in range(200):
        cells = ["x" + "".join(rng.choices('ab ,;\t|"\r\né', k=rng.randint(0, 9))) for _ in range(rng.randint(1, 6))]
        header = rng.choice([["text"], ["id", "text"], ["text", "id"], ["id", "text", "n"]])
        data = table(header, cells=cells, delimiter=rng.choice(",;\t"))
        assert list(read(data, "a.csv").values()) == cells, data


def test_a_tsv_without_quoting_keeps_its_quotes(read):
    assert read('id\ttext\n1\t"No," she said\n2\t"open\n3\tx\n', "a.tsv") == {1: '"No," she said', 2: '"open', 3: "x"}


def test_a_huge_cell_is_read_up_to_the_limit(read):
    data = table(cells=[cell := "word, word\n" * 300_000])
    assert read(zstd(data.encode()), "a.csv.zst") == {1: cell}
    with pytest.raises(CorpusError, match="--max-record-size"):
        read(data, "a.csv", max_record_size=2_000_000)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("id,text\n1,déjà\n".encode("latin-1"), "not valid UTF-8.*line 2"),
        ("id,text\n1,x\n".encode("utf-16"), "UTF-16"),
        ("id,text\n1,x\n2,one, two\n", "more cells than the header.*line 3"),
        ("id,text\n1,one\ntwo\n", "fewer cells than the header.*line 3"),
        ('id,text\n1,x\n2,"cut\nshort', "truncated.*line 3"),
        ('id,text\n1,"say "no" twice"\n', "line 2: a quote is out of place"),
        ("text,text\nx,y\n", "several columns"),
        ("id,kind,body\n1,text,x\n2,text,y\n", "no field 'text'"),
    ],
    ids=range(8),
)
def test_a_table_that_cannot_be_read_says_why(read, data, message):
    with pytest.raises(CorpusError, match=rf"^a\.csv.*{message}"):
        read(data, "a.csv")


@pytest.mark.parametrize(
    ("separator", "data", "documents"),
    [
        ("line", "\ufeffa\r\n\r\n b \nc", {1: "a", 3: " b ", 4: "c"}),
        ("blank-line", "\n\na\r\nb\r\n\r\n \t\r\n  c\n\n\n", {1: "a\r\nb", 2: "  c"}),
        ("<|endoftext|>", "a\r\n<|endoftext|>\r\nb<|endoftext|>c \n<|endoftext|>\n", {1: "a", 2: "b", 3: "c "}),
        (r"\n---\n", "a --- b\r\n---\r\nc\n---\nd", {1: "a --- b", 2: "c", 3: "d"}),
        ("\n\n\n", "a\n\nb\n\n\nc", {1: "a\n\nb", 2: "c"}),
        (r"\newpage", "a\n\\newpage\nb", {1: "a", 2: "b"}),
        (r"\x00", "one\0two", {1: "one", 2: "two"}),
        (".*", "a.b.*c", {1: "a.b", 2: "c"}),
        ("", "a\n\nb\n", {1: "a\n\nb\n"}),
    ],
)
def test_plain_text_is_split_at_the_separator(read, separator, data, documents):
    assert read(data, separator=separator) == documents


@pytest.mark.parametrize("separator", ["line", "blank-line", "<s>"])
def test_where_a_read_ends_changes_no_document(read, monkeypatch, separator):
    rng = random.Random(0)
    for _ in range(150):
        data = "".join(rng.choices(["é", "b", " ", "\n", "\r\n", "\r", "<s>", "<"], k=30))
        lines = io.StringIO(data, newline="").readlines()
        if separator == "blank-line":
            pieces = "".join(line if line.strip() else "\0" for line in lines).split("\0")
        else:
            pieces = lines if separator == "line" else data.split(separator)
        monkeypatch.setattr(plain, "CHUNK", rng.randint(1, 9))
        found = read(data, separator=separator).values()
        assert list(found) == [piece.strip("\r\n") for piece in pieces if piece.strip()], data


def test_a_text_of_any_size_can_be_split_but_not_taken_whole(read):
    data = "a line\n" * 1000
    assert len(read(data, separator="line", max_record_size=10)) == 1000
    for separator in (None, "blank-line"):
        with pytest.raises(CorpusError, match=r"--separator.*--max-record-size"):
            read(data, separator=separator, max_record_size=10)


def test_wrapped_records_are_read_one_at_a_time_and_a_cut_is_an_error(read, monkeypatch):
    texts = prose(0, 30, (3, 9))
    data = json.dumps({"about": {"data": ["no"]}, "data": [{"text": text, "n": [1]} for text in texts], "end": "]"})
    monkeypatch.setattr(json_values, "CHUNK", 7)
    assert list(read(data, text_field="data.text", max_record_size=200).values()) == texts
    for cut in range(40, len(data), 29):
        with pytest.raises(CorpusError, match="truncated"):
            read(data[:cut], text_field="data.text")


def test_a_list_in_a_line_of_jsonl_is_not_taken_for_wrapped_records(read):
    data = json.dumps({"text": ["x" * 70_000, "y"]}) + '\n{"text": "z"}\n'
    assert read(data, max_bad_fraction=0.5) == {2: "z"}
    with pytest.raises(CorpusError, match="is not a string"):
        read('{"text": []}\n', "a.jsonl")


@pytest.mark.parametrize(
    ("name", "data", "settings", "fields"),
    [
        ("a.csv", b"Id;TEXT;;Id\n\xe9;x;y;z\n", {}, {"Id": "\ufffd", "text": "x", "column 3": "y", "Id 4": "z"}),
        ("a", arrow({"id": [1], "text": ["x"]}), {}, {"id": 1, "text": "x"}),
        ("a", '["x"]', {}, {"text": "x"}),
        ("a", '{\n"id": 1, "text": "x"}', {}, {"id": 1, "text": "x"}),
        ("a", '{"data": [{"id": 1, "text": "x"}]}', {"text_field": "data.text"}, {"id": 1, "text": "x"}),
        ("a", "x\n", {"separator": "line"}, {"text": "x"}),
    ],
    ids=range(6),
)
def test_each_format_gives_exports_its_fields(read, name, data, settings, fields):
    assert read(data, name, whole=True, **settings) == {1: fields}


ROWS = [
    {"id": index, "tags": ["a"], "none": None, "blank": " ", "it's text": text, "meta": {"body": text[:30], "n": 1.5}}
    for index, text in enumerate(prose(1, 40, (20, 30)))
]
BOTH = ["it's text", "meta.body"]
WRONG = {
    "a.jsonl": ("".join(json.dumps(row | {"rare": "x" * 999} if not row["id"] else row) + "\n" for row in ROWS), BOTH),
    "array.json": (json.dumps(ROWS), BOTH),
    "pretty.json": ("".join(json.dumps(row, indent=1) for row in ROWS), BOTH),
    "wrapped.json": (json.dumps({"rows": ROWS}), ["rows.it's text", "rows.meta.body"]),
    "wrapped pretty.json": (json.dumps({"a": {"b": ["x", "y"]}}, indent=1), ["a.b"]),
    "wrapped large.json": (json.dumps({"rows": ROWS * 20}), ["rows.it's text", "rows.meta.body"]),
    "a.parquet": (parquet(pa.Table.from_pylist(ROWS).append_column("image", [[b"\xff"] * 40])), BOTH),
    "a.arrow": (arrow(pa.Table.from_pylist(ROWS)), BOTH),
    "a.csv": ('Title\n\nid;price;Body Text;empty\n1;2,5;some words;\n2;3;"more\nwords";\n', ["Body Text"]),
    "a.tar": (tar((f"{row['id']}.json", json.dumps(row | {"tags": 1}).encode()) for row in ROWS), BOTH),
    "quoted key.jsonl": ('{"a\\"b": "x", "": "y", "n": [1]}\n' * 2, ['a"b']),
    "numbers.jsonl": ('{"id": 1, "tags": ["x"]}\n' * 2, []),
}


@pytest.mark.parametrize("field", ["text", "id.x", "tags"])
@pytest.mark.parametrize("name", WRONG)
def test_every_text_field_that_an_error_advises_gives_documents(read, name, field):
    data, expected = WRONG[name]
    with pytest.raises(CorpusError) as raised:
        read(data, name, text_field=field, max_record_size=100_000)
    words = shlex.split(str(raised.value).partition("; choose one with ")[2])
    advised = [value for flag, value in pairwise(words) if flag == "--text-field"]
    assert advised == expected
    for value in advised:
        assert read(data, name, text_field=value, max_record_size=100_000)


def test_a_wrong_field_inside_wrapped_records_is_advised_from_the_top(read):
    with pytest.raises(CorpusError, match=r"--text-field data\.body$"):
        read('{"data": [{"body": "x"}]}', text_field="data.text")


def test_the_start_of_a_shard_shows_a_wrong_field_and_nothing_further_is_read(tmp_path):
    path, lines = tmp_path / "a", jsonl(prose(0, 5, (2000, 2000)) * 50)
    path.write_bytes(zstd(lines) + b"damage at the end")
    check_start(path, Request("a", ReadSettings()))
    path.write_bytes(b"oops\n" + lines[: lines.index(b"\n") + 1] * 200)
    check_start(path, Request("a", ReadSettings()))
    path.write_bytes(zstd(b'{"body": "%b"}\n' % (b"x" * 20_000) * 5000) + b"damage at the end")
    with pytest.raises(CorpusError, match=re.escape("no field 'text'") + ".*--text-field body$"):
        check_start(path, Request("a", ReadSettings()))


def test_each_format_serves_as_an_evaluation_set(tmp_path):
    texts = prose(2, 6, (30, 40))
    sets = {
        "headless.csv": f"{texts[0]},A\n".encode(),
        "b.arrow": arrow({"question": texts[1:2]}),
        "pretty.json": json.dumps({"q": texts[2]}, indent=1).encode(),
        "wrapped.json": json.dumps({"data": [{"q": texts[3]}]}).encode(),
        "strings.json": json.dumps(texts[4:5]).encode(),
    }
    for name, data in sets.items():
        (tmp_path / name).write_bytes(data)
    sources = tuple(map(str, write_shards(tmp_path / "in", [texts])))
    judging = DedupSettings(decontaminate=tuple(str(tmp_path / name) for name in sets))
    build(Workspace(tmp_path / "data"), Recipe(DownloadSettings(sources), judging, TokenizeSettings("bytes")))
    assert stored_documents(tmp_path / "data") == [[*texts[5].encode(), 256]]


@pytest.mark.filterwarnings("ignore")
def test_each_format_streams_and_a_state_remembers_the_separator(tmp_path):
    from loader import Source
    from tests.streams import stream, take

    files = {"a.txt": b"one\ntwo\n", "b.csv": b"id,text\n1,three\n", "c.arrow": arrow({"text": ["four"]})}
    files["d.json"] = b'[\n"five"\n]'
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)

    def loader(separator):
        source = Source([str(tmp_path / name) for name in files], max_epochs=1, separator=separator)
        return stream(source, tmp_path / "cache", context_length=23, global_batch_size=1, shuffle_window=4)

    [[row]] = take(split := loader("line"))
    found = bytes(10 if id == 256 else id for id in row.tolist()).split()
    assert sorted(found) == sorted(b"one two three four five".split())
    assert "separator" not in json.dumps(loader(None).state_dict())
    for saved, other in ((split, None), (loader(None), "line")):
        with pytest.raises(CorpusError, match="separator"):
            loader(other).load_state_dict(saved.state_dict())


def test_a_separator_is_remembered_until_it_is_turned_off_and_a_recipe_has_both_keys(tmp_path):
    def download(*flags):
        corpus("download", "urls.txt", "--no-dedup", "--base-url", server.url, *flags, cwd=tmp_path)
        return json.loads((tmp_path / "data/manifests/download.json").read_text())["settings"]

    (tmp_path / "urls.txt").write_text("a.txt\n")
    with Server(lambda exchange: exchange.reply(200, b"one\ntwo\n")) as server:
        assert download("--separator", "line")["separator"] == download()["separator"] == "line"
        assert "separator" not in download("--separator", "")
        recipe = f'[download]\nsources = "urls.txt"\nseparator = "line"\nbase-url = "{server.url}"\n'
        (tmp_path / "recipe.toml").write_text(recipe + 'no-dedup = true\n[tokenize]\ntokenizer = "bytes"')
        build(Workspace(tmp_path / "built"), read_recipe(tmp_path / "recipe.toml"))
    assert stored_documents(tmp_path / "built") == [[*b"one", 256], [*b"two", 256]]


@pytest.mark.parametrize("rows", [2, 3000])
@pytest.mark.parametrize("shape", ["columns", "index", "split", "wrapped"])
def test_no_field_is_advised_that_would_give_one_record_of_many(read, shape, rows):
    texts = {str(number): f"Text number {number} of the table." for number in range(rows)}
    by_id = {f"id{key}": {"text": text} for key, text in texts.items()}
    split = {"columns": ["id", "text"], "data": list(texts.items())}
    shapes = {"columns": {"text": texts}, "index": by_id, "split": split, "wrapped": {"version": 1, "data": by_id}}
    with pytest.raises(CorpusError, match="save it as JSONL") as raised:
        read(json.dumps(shapes[shape]), "a.json")
    assert "--text-field" not in str(raised.value)


def test_stray_quotes_never_join_the_rows_of_a_tsv(read):
    texts = ['"Hello there', "plain", 'she said bye"']
    data = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert list(read(data, "a.tsv").values()) == texts


def test_an_array_of_sources_is_no_data(read):
    with pytest.raises(CorpusError, match="a list of sources"):
        read(json.dumps(["en/part-0.jsonl", "https://host.example/a.jsonl"]), "a.json")
    assert len(read(json.dumps(["See a.txt", "https://host.example is down"]), "a.json")) == 2


def test_a_workbook_is_told_how_to_be_saved(read):
    with pytest.raises(CorpusError, match="save its sheet as CSV"):
        read(b"PK\x03\x04" + bytes(99), "a.xlsx")
