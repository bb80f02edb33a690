"""A condition means the same in every shard, however the records' fields differ."""

import json
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli import CorpusError, DownloadSettings, FilterSettings, Workspace, download, export, filter, read_recipe
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.query import column_types
from tests.support import corpus
from tests.test_filter import downloaded, records


def kept(workspace, where, **steps):
    filter(workspace, FilterSettings(where=where, **steps))
    return "".join(record["text"] for record in records(workspace))


@pytest.mark.parametrize("in_one_shard", [False, True])
def test_fields_are_read_alike_in_one_shard_or_many(tmp_path, in_one_shard):
    rows = [
        {"text": "a", "Score": 5, "meta": {"Year": 2020, "n": 1, "note": 1}, "tags": [1], "j": '{"k": {"l": 1}}'},
        {"text": "b", "score": 5, "meta": {"year": 2020, "n": 2.5, "note": "x"}, "tags": ["x", "y"]},
    ]
    workspace = downloaded(tmp_path, *([rows] if in_one_shard else [[row] for row in rows]))
    for where, expected in {
        "score = 5 AND meta.year = 2020": "b",
        "field_Score = 5 AND meta.note = '1' AND len(tags) = 1": "a",
        "meta.n > 0.5": "ab",
        "text.upper() = 'A' AND (j->'k'->'l') = '1'": "a",
    }.items():
        assert kept(workspace, where) == expected, where


def test_a_functions_column_is_never_filled_in_from_a_field_of_its_name(tmp_path):
    workspace = downloaded(tmp_path, [{"text": "a", "score": 0}], [{"text": "b", "score": 9}])
    (code := tmp_path / "f.py").write_text(
        "def f(d):\n  if d.text == 'a': d['score'] = 5\ndef g(d): d['n'] = d['N'] = 1"
    )
    assert kept(workspace, "score > 3", python=(f"{code}:f",)) == "a"
    assert kept(workspace, "field_score = 9", python=(f"{code}:f",)) == "b"
    (_, path) = export(workspace, "jsonl", tmp_path / "measured", measures=True)
    assert json.loads(zstandard.open(path).read())["measure_score"] is None
    with pytest.raises(CorpusError, match="differ only in case"):
        kept(workspace, "n = 1", python=(f"{code}:g",))


def test_nan_passes_no_limit(tmp_path):
    scores = [float("nan"), 4.0]
    table = pa.table({"text": ["a", "b"], "score": scores, "meta": [{"score": score} for score in scores]})
    pq.write_table(table, path := tmp_path / "in.parquet")
    download(workspace := Workspace(tmp_path / "data"), DownloadSettings((path,), dedup=False))
    (code := tmp_path / "f.py").write_text("def f(d): d['own'] = float('nan' if d.text == 'a' else 4)")
    assert kept(workspace, "score > 3 OR meta.score > 3 OR own > 3", python=(f"{code}:f",)) == "b"


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("unnest(tags) = 'x'", "list_contains"),  # Two values for two documents, both from the second.
        ("json_serialize_plan('SELECT now()', optimize := true) LIKE '%7%'", "from run to run"),
    ],
)
def test_a_condition_reaches_neither_another_document_nor_the_clock(tmp_path, where, message):
    workspace = downloaded(tmp_path, [{"text": "a", "tags": []}, {"text": "b", "tags": ["x", "y"]}])
    with pytest.raises(CorpusError, match=message):
        kept(workspace, where)


def test_a_condition_typed_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(CorpusError, match="is not UTF-8"):
        kept(downloaded(tmp_path, ["a"]), os.fsdecode("text = 'café'".encode("latin-1")))


def test_a_tombstone_holds_no_secret_of_a_signed_url(tmp_path):
    workspace = downloaded(tmp_path, [{"text": "a", "url": "https://a.org/x?X-Amz-Signature=secret"}, "b"])
    assert kept(workspace, "url IS NULL") == "b"
    assert "https://a.org/x" in (table := workspace.filtered.read_text()) and "secret" not in table


def test_steps_for_a_misspelt_subset_are_refused(tmp_path):
    with pytest.raises(CorpusError, match="no subset 'defualt'"):
        filter(downloaded(tmp_path, ["a"]), Filters().for_subset("defualt", FilterSettings(mask_pii=True)))


def test_a_step_that_is_turned_off_takes_its_adjustments_along(tmp_path):
    workspace = downloaded(tmp_path, ["a"])
    steps = FilterSettings(language=("en",), rules=("gopher",), stop_words=("der",), set=("language_score=0.5",))
    filter(workspace, steps)
    flags = ("filter", "--dir", workspace.root, "--no-dedup")
    assert "did you mean" in corpus(*flags, "--set", "language_scor=default", status=2).stderr
    corpus(*flags, "--rules", "", "--language", "")
    assert records(workspace) == [{"text": "a"}]


def test_a_recipe_and_the_api_take_lists_as_the_flags_do(tmp_path):
    steps = 'rules = "c4,gopher"\nstop-words = ["der, die"]\nset = { no_terminal_punc = true, policy = false }'
    (recipe := tmp_path / "recipe.toml").write_text(f'download.sources = "a.jsonl"\n[filter]\n{steps}')
    read = read_recipe(recipe).filter.common
    assert (read.stop_words, read.limits()) == (("der", "die"), {"no_terminal_punc": 1, "policy": None})
    assert read == FilterSettings(rules=["c4,gopher"], stop_words=["der,die"], set=["no_terminal_punc=1,policy=off"])
    for wrong in ({"python": [len]}, {"mask_pii": "no"}, {"where": 3}, {"normalize": True}):
        with pytest.raises(CorpusError, match="must be"):
            FilterSettings(**wrong)


def test_true_in_a_recipe_turns_a_rule_on_with_its_usual_limit(tmp_path):
    steps = 'rules = "fineweb"\nset = { curly_bracket = true, too_long_word = true, gopher_short_doc = true }'
    (recipe := tmp_path / "recipe.toml").write_text(f'download.sources = "a.jsonl"\n[filter]\n{steps}')
    limits = read_recipe(recipe).filter.common.limits()
    assert limits == {"curly_bracket": 0, "too_long_word": 1000, "gopher_short_doc": 50}
    for name, words in (("language_score", "give it a number"), ("curly_braket", "did you mean 'curly_bracket'")):
        recipe.write_text(f'download.sources = "a.jsonl"\n[filter]\nlanguage = "en"\nset.{name} = true')
        with pytest.raises(CorpusError, match=words):
            read_recipe(recipe)


def test_any_values_fit_the_type_that_they_share():
    generator = random.Random(0)

    def value(depth=0):
        kind = generator.randrange(4 if depth < 3 else 1)
        if kind == 0:
            return generator.choice([None, True, 1, 2.5, "x", 2**60 + 1, 2**64 - 1])
        if kind == 1:
            return [value(depth + 1) for _ in range(generator.randrange(3))]
        return {key: value(depth + 1) for key in generator.sample("abA", generator.randint(1, 2))}

    for _ in range(500):
        shards = [[{"n": n, "odd": value()} for n in range(generator.randint(1, 3))] for _ in range(2)]
        own = list(map(column_types.type_of, shards))
        kind = column_types.unified(*own)
        for values, its in zip(shards, own):
            read = column_types.conformed(column_types.array(values, its), kind).to_pylist()
            assert [(row["n"], row["odd"] is None) for row in read] == [(v["n"], v["odd"] is None) for v in values]
