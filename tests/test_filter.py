"""The filter stage: what it removes and edits reaches every later stage, and a new limit reads no text."""

import csv
import json
import random
import shutil
import unicodedata

import duckdb
import pytest
import zstandard

from corpus_cli import (
    CorpusError,
    DedupSettings,
    DownloadSettings,
    FilterSettings,
    Processes,
    ReadSettings,
    Threads,
    TokenizeSettings,
    Workspace,
    build,
    clear_filter,
    dedup,
    download,
    export,
    filter,
    pin,
    prune,
    read_recipe,
    recipe_of,
    status,
    tokenize,
    verify,
)
from tests.support import corpus, prose, stored_documents, summary

BYTES = TokenizeSettings("bytes")


def page(seed, sentences=12):
    """English enough for every rule."""
    halves = [text.rstrip(".") for text in prose(seed, 2 * sentences, (5, 8))]
    return "\n".join(f"So {left} with the {right} of it." for left, right in zip(halves[::2], halves[1::2]))


def write(folder, *shards):
    folder.mkdir(exist_ok=True)
    for index, records in enumerate(shards):
        lines = (json.dumps(record if isinstance(record, dict) else {"text": record}) + "\n" for record in records)
        (folder / f"{index}.jsonl").write_text("".join(lines))
    return folder


def downloaded(tmp_path, *shards, dedup=False, name="data"):
    download(workspace := Workspace(tmp_path / name), DownloadSettings((write(tmp_path / "in", *shards),), dedup=dedup))
    return workspace


def records(workspace):
    paths = export(workspace, "jsonl", workspace.root / "out")
    return [json.loads(line) for path in paths for line in zstandard.open(path).read().splitlines()]


def texts(workspace):
    """As exports give them, which must be as the token shards hold them."""
    exported = [record["text"] for record in records(workspace)]
    tokenize(workspace, BYTES)
    assert [bytes(ids[:-1]).decode() for ids in stored_documents(workspace.root)] == exported
    assert verify(workspace)
    return exported


def tombstones(workspace):
    with workspace.filtered.open(newline="") as table:
        return [tuple(row) for row in csv.reader(table)][1:]


def test_removals_name_their_rule_value_and_limit_and_edits_reach_tokens_and_exports(tmp_path):
    pages = [page(1), page(2, 2), f"Menu\n{page(3)}\nPlease turn on JavaScript now.", page(4) + "\nif (a) { b } c", " "]
    workspace = downloaded(tmp_path, [{"text": text, "id": n} for n, text in enumerate(pages)])
    done = filter(workspace, FilterSettings(rules=("fineweb",), set=("top_4_gram=off", "top_3_gram=1")))
    assert tombstones(workspace) == [
        ("0.jsonl:2", "gopher_short_doc", str(len(page(2, 2).split())), "50"),
        ("0.jsonl:4", "curly_bracket", "1", "0"),
    ]
    assert done.reasons == {"gopher_short_doc": 1, "curly_bracket": 1}
    assert texts(workspace) == [page(1), page(3)] and [record["id"] for record in records(workspace)] == [0, 2]
    ledger = status(workspace).ledger
    assert [ledger[name] for name in ("records", "blank", "documents", "filtered", "kept")] == [5, 1, 4, 2, 2]
    clear_filter(workspace)
    assert texts(workspace) == pages[:4] and "filter" not in status(workspace).stages


def test_a_new_limit_list_or_condition_reads_no_text_in_the_filter_or_in_dedup(tmp_path):
    pages = [{"text": "Menu\n" + page(n, 6 + n), "url": f"http://site{n}.example/a", "n": n} for n in range(8)]
    workspace, rules = downloaded(tmp_path, pages[:4], pages[4:], dedup=True), ("fineweb",)
    filter(workspace, FilterSettings(rules=rules))
    dedup(workspace)
    (tmp_path / "blocked.txt").write_text("site5.example\n")
    shutil.move(workspace.raw, tmp_path / "away")
    limits, where = ("too_few_sentences=8",), "n != 3 AND domain != 'site7.example'"
    done = filter(workspace, FilterSettings((tmp_path / "blocked.txt",), rules=rules, set=limits, where=where))
    assert (done.shards_measured, dedup(workspace).shards_signed) == (0, 0)
    assert done.reasons == {"too_few_sentences": 2, "where": 2, "blocked_url": 1}
    shutil.move(tmp_path / "away", workspace.raw)
    assert [record["n"] for record in records(workspace)] == [2, 4, 6]


@pytest.mark.parametrize("seed", range(4))
def test_dedup_after_a_filter_judges_as_if_the_filtered_documents_were_never_there(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("corpus_cli.stages.dedup.narrowing.PIECE", 7)
    rng, originals = random.Random(seed), prose(seed, 25, (40, 60))
    made = [{"text": rng.choice(originals) + " more" * rng.randrange(3), "ok": rng.random() < 0.6} for _ in range(90)]
    shards = [made[:40], [record | {"ok": False} for record in made[40:45]], made[45:]]
    (tmp_path / "exam.txt").write_text(originals[0])
    judging = DedupSettings(exact=seed % 2 == 1, decontaminate=(str(tmp_path / "exam.txt"),))
    filtered = downloaded(tmp_path, *shards, dedup=True)
    filter(filtered, FilterSettings(where="ok"))
    (tmp_path / "plain").mkdir()
    plain = downloaded(tmp_path / "plain", *([r if r["ok"] else " " for r in shard] for shard in shards), dedup=True)
    ours, its = dedup(filtered, judging).manifest, dedup(plain, judging).manifest
    assert (ours.tombstones.sha256, ours.documents) == (its.tombstones.sha256, its.documents) and its.removed
    assert texts(filtered) == texts(plain)


def test_an_edit_reaches_a_nested_field_and_moves_no_document_across_the_validation_split(tmp_path):
    made = [f"{text} cafe\u0301 someone@mail.com" if n % 2 else text for n, text in enumerate(prose(1, 60))]
    made += [f"Menu\n{page(n)}" for n in range(30)]
    workspace, held_out = downloaded(tmp_path, [{"text": text, "meta": {"copy": text}} for text in made]), []
    for settings in (FilterSettings(), FilterSettings(normalize="nfc", mask_pii=True), FilterSettings(rules=("c4",))):
        filter(workspace, settings)
        tokenize(workspace, TokenizeSettings("bytes", validation_fraction=0.4))
        kept = {record["text"][-60:] for record in records(workspace)}
        assert all(record["text"] == record["meta"]["copy"] for record in records(workspace))
        sides = {
            bytes(ids[:-1]).decode().removeprefix("Menu\n")[:40]
            for ids in stored_documents(workspace.root, "validation")
        }
        held_out.append(sides)
        if settings.mask_pii:
            assert not any("mail.com" in text or not unicodedata.is_normalized("NFC", text) for text in kept)
    assert held_out[0] == held_out[1] and held_out[2] == held_out[0] & {page(n)[:40] for n in range(30)} != set()


def test_a_document_that_the_edit_empties_is_removed_whatever_the_limits(tmp_path):
    workspace = downloaded(tmp_path, ["Home\nAbout", page(1)])
    assert filter(workspace, FilterSettings(rules=("c4",), set=("too_few_sentences=off",))).reasons == {"left_empty": 1}
    assert texts(workspace) == [page(1)]


FIELDS = [
    {"text": "one", "score": 3, "meta": {"year": 2001}, "tags": ["a"], "bytes": "mine", "odd": 1},
    {"text": "two two", "score": 1.5, "meta": {"year": 2020, "rare": True}, "url": "https://www.B.org/x", "odd": "x"},
    {"text": "three", "metadata": {"url": "http://c.org"}, "tags": ["a", "b"], "a.b": 1},
    {"text": "four", "domain": "law", "score": None, "Score": 9},
]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score >= 2", [0]),
        ("coalesce(score, 5) > 2 -- a comment", [0, 2, 3]),
        ("meta.year > 2010 OR meta.rare", [1]),
        ("domain IN ('b.org', 'c.org', 'law')", [1, 2, 3]),
        ("len(list_filter(tags, lambda tag: tag = 'b')) = 1", [2]),
        ("bytes > 4 AND subset = 'default'", [1, 2]),
        ("field_bytes = 'mine' OR \"a.b\" = 1", [0, 2]),
        ("odd = 'x' OR odd = '1'", [0, 1]),
        ("text LIKE 't%' AND shard != '1.jsonl'", [2]),
        ("true", [0, 1, 2, 3]),
    ],
)
def test_a_condition_sees_fields_that_differ_between_shards(tmp_path, where, kept):
    workspace = downloaded(tmp_path, FIELDS[:1], FIELDS[1:2], FIELDS[2:3], [" "], [{"text": "four", "domain": "law"}])
    filter(workspace, FilterSettings())
    filter(workspace, FilterSettings(where=where))
    assert records(workspace) == [{"text": "four", "domain": "law"} if n == 3 else FIELDS[n] for n in kept]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("scor > 1", "no column 'scor'; did you mean 'score'.*domain"),
        ("meta.yaer > 1", "yaer"),
        ("score", "not true or false"),
        ("score >", "not one SQL expression"),
        ("true) FROM read_text('secret') WHERE (true", "not one SQL expression"),
        ("true; SELECT 1", "not one SQL expression"),
        ("url IN (SELECT content FROM read_text('secret'))", "subquery"),
        ("random() < 0.5", "random"),
        ("current_date > DATE '2020-01-01'", "current_date"),
        ("ago(INTERVAL 1 DAY) IS NULL", "ago"),
        ("row_number() OVER () < 3", "window"),
        ("max(score) > 1", "an aggregate"),
    ],
)
def test_a_wrong_condition_is_refused_before_any_shard_is_measured(tmp_path, where, message):
    workspace = downloaded(tmp_path, FIELDS)
    with pytest.raises(CorpusError, match=message):
        filter(workspace, FilterSettings(where=where))
    assert not workspace.filter.exists() and "filter" not in status(workspace).stages


def test_the_measures_are_plain_parquet(tmp_path):
    workspace = downloaded(tmp_path, [{"text": page(n, n + 1), "n": n} for n in range(3)])
    [shard] = filter(workspace, FilterSettings(rules=("gopher",))).manifest.shards
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        rows = connection.read_parquet(str(workspace.root / shard.measures.path)).select("record, n, chars").fetchall()
    assert rows == [(n + 1, n, len(page(n, n + 1))) for n in range(3)]


CODE = """
import os

def check(document):
    if document.text == "bad" and not os.path.exists(__file__ + ".mended"):
        raise KeyError("oh")
    document.columns["size"] = len(document.text) if len(document.text) > 3 else 0.5
    document.text = document.text.upper()
    return 'no, "thanks"' if document.text == "DROP" else None
"""


def test_a_function_that_raises_names_the_document_loses_no_work_and_holds_up_later_stages(tmp_path):
    workspace = downloaded(tmp_path, ["good", "drop", "ti"], ["fine", "bad"])
    (tmp_path / "mine.py").write_text(CODE)
    settings = FilterSettings(python=(f"{tmp_path}/mine.py:check",), where="size > 1")
    with pytest.raises(CorpusError, match=r"1\.jsonl:2"):
        filter(workspace, FilterSettings(python=settings.python))
    with pytest.raises(CorpusError, match="did not finish"):
        tokenize(workspace, BYTES)
    assert prune(workspace) == []
    (tmp_path / "mine.py.mended").touch()
    done = filter(workspace, settings)
    assert (done.shards_measured, done.reasons) == (1, {"where": 2, 'no, "thanks"': 1})
    assert tombstones(workspace)[:2] == [
        ("0.jsonl:2", 'no, "thanks"', "", ""),
        ("0.jsonl:3", "where", "0.5", "size > 1"),
    ]
    assert texts(workspace) == ["GOOD", "FINE"]
    (tmp_path / "mine.py.mended").unlink()
    with pytest.raises(CorpusError, match="KeyError"):
        filter(workspace, FilterSettings(python=settings.python, mask_pii=True))
    with pytest.raises(CorpusError, match="did not finish"):
        records(workspace)
    assert filter(workspace).shards_measured == 0 and texts(workspace) == ["GOOD", "FINE"]


RECIPE = """
[filter]
rules = "fineweb"
block-urls = "blocked.txt"
python = "mine.py:check"
set = {too_few_sentences = 7, list_ratio = "off"}
[subsets.web]
sources = "in"
[subsets.code]
sources = "code"
[subsets.code.filter]
mask-pii = true
[tokenize]
tokenizer = "bytes"
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    pages = [{"text": page(n, 5 + n), "url": f"http://s{n}.example"} for n in range(6)]
    write(folder / "in", pages[:3], pages[3:] + pages[2:3])
    write(folder / "code", ["int a() { return 1; } // by someone@mail.com"])
    for name, text in {"recipe.toml": RECIPE, "blocked.txt": "s4.example", "mine.py": CODE}.items():
        (folder / name).write_text(text)
    build(workspace := Workspace(folder / "data"), read_recipe(folder / "recipe.toml"))
    pin(workspace, folder / "data.lock")
    return folder


def test_a_subsets_own_filter_replaces_the_common_one(project):
    found = status(Workspace(project / "data")).subsets
    assert [[found[name][line] for line in ("filtered", "duplicates", "kept")] for name in found] == [
        [3, 1, 3],
        [0, 0, 1],
    ]
    assert "mail.com" not in (code := records(Workspace(project / "data"))[-1]["text"]) and code.startswith("int a() {")


def test_workers_and_places_change_no_hash(project):
    moved, before = shutil.copytree(project, project.with_name("moved")), status(Workspace(project / "data"))
    for executor in (Processes(2), Threads(3)):
        build(workspace := Workspace(moved / type(executor).__name__), read_recipe(moved / "recipe.toml"), executor)
        assert status(workspace) == before


def test_a_lock_runs_only_code_that_is_named_and_is_the_code_that_was_pinned(project):
    moved = project.rename(project.with_name("moved"))
    locked = Workspace(moved / "new", moved / "data.lock")
    with pytest.raises(CorpusError, match=r"--python .*moved/mine\.py:check"):
        recipe_of(locked.lock)
    assert "have not named" in corpus("download", "--lock", moved / "data.lock", "--dir", locked.root, status=2).stderr
    recipe = recipe_of(locked.lock, [f"{moved}/mine.py:check"])
    assert build(locked, recipe).manifest.sha256 == locked.lock.manifests["tokenize"]
    for name, more in (("mine.py", "\nopen(__file__ + '.ran', 'w')"), ("blocked.txt", "\nother.example")):
        before = (moved / name).read_text()
        (moved / name).write_text(before + more)
        with pytest.raises(CorpusError, match=f"filter differs from the lock: .* is not .*{name}.* as it was"):
            build(locked, recipe)
        (moved / name).write_text(before)
    assert not (moved / "mine.py.ran").exists()


@pytest.mark.parametrize("pattern", ["filter/text/*.zst", "filter/measures/*.parquet", "manifests/filtered.csv"])
def test_a_damaged_file_is_named_and_a_build_mends_it(project, pattern):
    workspace = Workspace(project / "data")
    before, path = status(workspace), max(workspace.root.glob(pattern), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(CorpusError, match=f"{path.name}.*corpus filter"):
        verify(workspace)
    build(workspace, read_recipe(project / "recipe.toml"))
    assert prune(workspace) == [] and verify(workspace) and status(workspace) == before


def test_the_command_keeps_its_steps_goes_on_to_dedup_and_follows_a_new_download(tmp_path):
    here, german = ("--dir", tmp_path / "data"), page(5).replace("with the", "mit der").replace("of it", "von ihm")
    workspace = downloaded(tmp_path, [page(1), page(1), page(2, 6), german])
    first = corpus("filter", "--rules", "fineweb", "--set", "too_few_sentences=7", "--json", *here)
    found = json.loads(first.stdout)
    assert [found[key] for key in ("documents", "kept", "removed", "shards_measured")] == [4, 2, 2, 1]
    assert found["dedup"]["kept"] == 1 and "rules are for English" in first.stderr
    second = summary("filter", "--set", "gopher_enough_stop_words=off", "--no-dedup", *here)
    assert (second["reasons"], second["shards_measured"]) == ({"too_few_sentences": 1}, 0)
    assert texts(workspace) == [page(1), page(1), german]
    write(tmp_path / "in", [page(1), page(1), page(2, 6), german], [page(3, 6)])
    third = summary("download", tmp_path / "in", *here)
    assert (third["filter"]["removed"], third["filter"]["shards_measured"], third["dedup"]["kept"]) == (2, 1, 2)
    assert summary("filter", "--clear", *here)["dedup"]["kept"] == 4


def test_the_text_has_the_name_of_its_field_too_and_a_field_that_equals_it_stays(tmp_path):
    made = [{"body": "same", "title": "same"}, {"body": "long text", "title": "t"}, {"body": "no", "title": "t"}]
    download(
        workspace := Workspace(tmp_path / "data"),
        DownloadSettings((write(tmp_path / "in", made),), ReadSettings("body"), False),
    )
    filter(workspace, FilterSettings(where="title = 'same' OR length(body) > 5"))
    assert records(workspace) == made[:2] and tombstones(workspace)[0][2] == "t"
