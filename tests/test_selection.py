"""`Source(where=)` serves what a workspace of the chosen documents alone would."""

import json
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from msgspec.structs import replace

from corpus_cli import DownloadSettings, FilterSettings, TokenizeSettings, Workspace, download, filter, find, tokenize
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.settings import DedupSettings
from corpus_cli.stages.build import Recipe, build
from loader import CorpusError, Source, TokenLoader
from loader.selecting import selection
from loader.stored import packing
from tests.support import prepare, prose, write_shards
from tests.test_exclusion import MARKS, ROWS, T, same, served

RNG = random.Random(0)
RECORDS = [
    [
        {"text": text, "score": RNG.choice([None, 0, 1, 2, 3, 4]), "url": f"https://www.{RNG.choice('ab')}.org/"}
        for text in prose(shard, 40, (1, 9))
    ]
    for shard in range(4)
]
CONDITIONS = {
    "score >= 3": lambda shard, record: (record["score"] or 0) >= 3,
    "domain = 'a.org' AND bytes > 20": lambda shard, record: "a.org" in record["url"] and len(record["text"]) > 20,
    "text LIKE '%e%' OR score IS NULL": lambda shard, record: "e" in record["text"] or record["score"] is None,
    "shard IN ('1.jsonl', '3.jsonl')": lambda shard, record: shard % 2,
}


def made(folder, where=None):
    """A workspace with the subsets "web" and "code", of two shards each."""
    workspace = Workspace(folder / "data")
    for number, records in enumerate(RECORDS):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for subset, numbers in (("web", "01"), ("code", "23")):
        download(workspace, DownloadSettings(tuple(f"{folder}/{n}.jsonl" for n in numbers), dedup=False, subset=subset))
    if where:
        filter(workspace, FilterSettings(where=where))
    tokenize(workspace, TokenizeSettings("bytes", validation_fraction=0.25))
    return workspace.root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return made(tmp_path_factory.mktemp("selection"))


@pytest.fixture(scope="module")
def filtered(tmp_path_factory):
    return made(tmp_path_factory.mktemp("filtered"), "score IS DISTINCT FROM 4")


def alone(folder, accepts, shards=range(4)):
    texts = [[record["text"] for record in RECORDS[shard] if accepts(shard, record)] for shard in shards]
    return prepare(folder, [its for its in texts if its], validation_fraction=0.25)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("where", CONDITIONS)
def test_a_selection_gives_the_batches_of_a_workspace_of_its_documents(root, tmp_path, monkeypatch, where):
    expected, before = alone(tmp_path, CONDITIONS[where]), files_in(root)
    for options in ({}, MARKS, {"split": "validation"}, {"packing": "best_fit", **MARKS}):
        same(served(Source(root, where=where), **options), served(expected, **options))
    monkeypatch.setattr(packing, "GROUP", 7)  # So that the packing is cached too.
    options = {"packing": "best_fit", "cache_dir": tmp_path / "cache"}
    served(root, **options)
    same(served(Source(root, where=where), **options), served(expected, **options))
    assert files_in(root) == before


def test_tiers_of_a_filtered_workspace_mix_as_separate_workspaces_do(filtered, tmp_path):
    tiers = {"high": Source(filtered, 3, subset="web", where="score >= 2"), "low": Source(filtered, where="score < 2")}
    apart = {
        "high": Source(alone(tmp_path / "high", lambda _, record: record["score"] in (2, 3), range(2)), 3),
        "low": alone(tmp_path / "low", lambda _, record: record["score"] in (0, 1)),
    }
    for options in ({"weights_in": "documents"}, {"packing": "best_fit"}):
        same(served(tiers, **options), served(apart, **options))
        assert TokenLoader(tiers, T, ROWS, **options).plan(99) == TokenLoader(apart, T, ROWS, **options).plan(99)


def test_it_chooses_what_find_names_and_an_exclusion_reaches_every_tier(filtered):
    names = [found.document for found in find(Workspace(filtered), where="score >= 2")]
    sources = {"high": Source(filtered, where="score >= 2"), "top": Source(filtered, where="score = 3")}
    outside = next(find(Workspace(filtered), where="score = 0")).document
    stretches = []
    for split in ("train", "validation"):
        loader = TokenLoader(sources, 99, 99, split=split, packing="best_fit", exclude=[outside, *names[::2]])
        stretches += loader.provenance(0)
    assert {stretch["document"] for stretch in stretches} == set(names)
    assert all(stretch.get("excluded", False) == (stretch["document"] in names[::2]) for stretch in stretches)


def test_a_state_belongs_to_the_chosen_documents_and_not_to_the_spelling(root):
    loader = TokenLoader(Source(root, where="score >= 3"), T, ROWS)
    list(islice(loader, 5))
    resumed = TokenLoader(Source(root, where="SCORE > 2"), T, ROWS)
    resumed.load_state_dict(loader.state_dict())
    same(list(islice(resumed, 5)), list(islice(loader, 5)))
    for where in ("score >= 2", None):
        with pytest.raises(CorpusError, match="the selection of source 'data' has changed"):
            TokenLoader(Source(root, where=where), T, ROWS).load_state_dict(loader.state_dict(), remix=True)
    assert TokenLoader(Source(root, where="true"), T).state_dict() == TokenLoader(root, T).state_dict()


def test_many_that_start_together_index_once(root, tmp_path, monkeypatch):
    write, calls = selection._write, []
    monkeypatch.setattr(selection, "_write", lambda *given: (calls.append(1), time.sleep(0.2), write(*given)))
    with ThreadPoolExecutor(16) as pool:
        runs = list(pool.map(lambda _: served(Source(root, where="score > 1"), 3, cache_dir=tmp_path), range(16)))
    assert len(calls) == 1
    for run in runs:
        same(run, runs[0])


@pytest.mark.parametrize("name", ["borders", "starts", "index.json"])
def test_a_damaged_index_is_made_again(root, tmp_path, name):
    source = Source(root, where="score > 1")
    expected = served(source, cache_dir=tmp_path)
    [path] = tmp_path.glob(f"selections/*/{name}")
    data = bytearray(path.read_bytes())
    data[len(data) // 16 * 8] ^= 1
    path.write_bytes(data)
    same(served(source, cache_dir=tmp_path), expected)


def test_only_the_making_of_an_index_imports_sql_and_a_plain_run_imports_no_selecting(root, tmp_path):
    served(Source(root, where="score > 1"), cache_dir=tmp_path)
    before = files_in(tmp_path)
    script = """
import sys
from loader import Source, TokenLoader
for where, unwanted in ((None, ("loader.selecting", "corpus_cli.core.query")), ("score > 1", ("duckdb", "pyarrow"))):
    next(iter(TokenLoader(Source(sys.argv[1], where=where), 8, 2, cache_dir=sys.argv[2], position_ids=True)))
    assert not [name for name in sys.modules if name.startswith(unwanted)]
"""
    subprocess.run([sys.executable, "-c", script, root, tmp_path], check=True)
    assert files_in(tmp_path) == before


def test_the_columns_that_find_stored_serve_without_the_raw_shards(root, tmp_path):
    copy, source = shutil.copytree(root, tmp_path / "copy"), Source(tmp_path / "copy", where="score > 1")
    list(find(Workspace(copy), where="true"))
    for path in (copy / "raw").iterdir():
        path.unlink()
    same(served(source, cache_dir=tmp_path / "a"), served(Source(root, where="score > 1")))
    shutil.rmtree(copy / "filter")
    with pytest.raises(CorpusError, match="its raw text is not here; run `corpus stats`"):
        served(source, cache_dir=tmp_path / "b")


def test_columns_of_other_documents_than_the_tokens_are_refused(tmp_path):
    root = made(tmp_path, "true")
    served(source := Source(root, where="score > 1"))
    (tmp_path / "new").mkdir()
    for name in ("0.jsonl", "1.jsonl"):
        (tmp_path / "new" / name).write_text("".join(json.dumps(record) + "\n" for record in RECORDS[3]))
    download(Workspace(root), DownloadSettings((str(tmp_path / "new"),), dedup=False, subset="web"))
    with pytest.warns(UserWarning, match="has changed since it was tokenized"):
        with pytest.raises(CorpusError, match=r"where= needs the stages before tokenize.*run `corpus filter`"):
            served(source)
        filter(Workspace(root), FilterSettings(where="true"))
        with pytest.raises(CorpusError, match=r"0\.jsonl has changed since it was tokenized"):
            served(source)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("scor > 1", r"Source\(where=\.\.\.\) 'scor > 1' names no column 'scor'; did you mean 'score'"),
        ("score >", "is not one SQL expression"),
        ("random() < 0.5", "may differ from run to run"),
        ("score", "not true or false"),
        ("score > 9", "accepts no document of the train split"),
        (" ", "where must be a condition"),
        (len, "where must be a condition"),
    ],
)
def test_a_wrong_condition_is_refused(root, where, message):
    with pytest.raises(CorpusError, match=message):
        served(Source(root, where=where))


def test_a_raw_source_takes_no_condition(root):
    with pytest.raises(CorpusError, match="where= chooses from a workspace"):
        served(Source(root.parent / "0.jsonl", where="true"), tokenizer="bytes")


@pytest.mark.parametrize("discard_raw", [False, True])
def test_the_text_and_its_size_are_those_that_were_tokenized(tmp_path, discard_raw):
    texts, repeated = prose(9, 12, (20, 30)), prose(8, 1, (14, 14))[0]
    paths = write_shards(tmp_path / "in", [["x", *(f"{text}\n{repeated}" for text in texts[s::2])] for s in range(2)])
    settings = DownloadSettings(tuple(map(str, paths)), discard_raw=discard_raw)
    recipe = Recipe(settings, filter=Filters(FilterSettings(where="bytes > 1")), dedup=DedupSettings(passages=True))
    build(workspace := Workspace(tmp_path / "data"), replace(recipe, tokenize=TokenizeSettings("bytes")))
    middle = sorted(map(len, texts))[6]
    for where, count in ((f"text LIKE '%{repeated}%'", [1]), (f"bytes <= {middle + 1}", range(6, 9))):
        loader = TokenLoader(Source(workspace.root, where=where), 999, 12, packing="best_fit")
        names = {stretch["document"] for stretch in loader.provenance(0)}
        assert names == {found.document for found in find(workspace, where=where)}
        assert len(names) in count


@pytest.mark.parametrize("packing_", ["concat", "best_fit"])
def test_steps_of_finds_a_chosen_document_and_no_other(root, monkeypatch, packing_):
    monkeypatch.setattr(packing, "GROUP", 5)
    loader = TokenLoader(Source(root, where="score >= 2"), T, 32, packing=packing_)
    held = [{stretch["document"] for stretch in loader.provenance(step)} for step in range(9)]
    for name in (f"{shard}.jsonl:{record}" for shard in (0, 3) for record in range(1, 41)):
        assert loader.steps_of(name, 9) == [step for step, names in enumerate(held) if name in names]
