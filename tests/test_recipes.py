import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from corpus_cli.cli import make_app
from corpus_cli.core.errors import UsageError
from corpus_cli.core.net.lists import read_entries
from corpus_cli.core.settings import DedupSettings, DownloadSettings, Network, ReadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.recipe import read_recipe
from corpus_cli.stages.build import Recipe, build
from tests.support import jsonl, prose, stored_documents, write_shards

ROOT = Path(__file__).parents[1]
START = '[download]\nsources = ["a.jsonl"]\n'
FULL = """
[download]
sources = ["lists/urls.txt", "https://host.example/a.jsonl"]
no-dedup = true
text-field = "meta.body"
max_bad_fraction = 0
max-record-size = "1MiB"
limit = 3
cache-dir = "../cache"
resume-only = true
refresh = true
allow-partial = true
separator = "line"
include = ["*.py"]
exclude = "tests"
base-url = "https://host.example/"
extract-html = true
extractor = "trafilatura"
discard-raw = true
patience = 60
retries = 1
timeout = 5
[dedup]
shingle-width = 3
threshold = 1
num-perm = 64
bands = 16
exact = true
decontaminate = "exam.jsonl"
passages = true
passage-width = 9
within-subsets = true
keep-symbols = true
decontaminate-width = 8
memory = "1GB"
[tokenize]
tokenizer = "words"
eos-token = "</s>"
bos-token = "<s>"
validation-fraction = 0.25
engine = "gigatoken"
chat-template = "rag"
"""


def read(folder, text, encoding="utf-8"):
    (folder / "recipe.toml").write_bytes(text.encode(encoding))
    return read_recipe(folder / "recipe.toml")


@pytest.mark.parametrize("text", [FULL, "\ufeff" + FULL.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_every_key_reaches_its_setting_and_paths_lead_from_the_recipe(tmp_path, text):
    (tmp_path / "words").mkdir()
    sources = (f"{tmp_path}/lists/urls.txt", "https://host.example/a.jsonl")
    reading, cache = (
        ReadSettings("meta.body", 0, 2**20, "line", ("*.py",), ("tests",), True, "trafilatura"),
        f"{tmp_path}/../cache",
    )
    assert read(tmp_path, text) == Recipe(
        DownloadSettings(
            sources,
            reading,
            False,
            3,
            True,
            True,
            True,
            cache,
            Network(1, 5, patience=60),
            base_url="https://host.example/",
            discard_raw=True,
        ),
        DedupSettings(3, 1, 64, 16, True, (f"{tmp_path}/exam.jsonl",), 8, 10**9, True, 9, True, True),
        TokenizeSettings(f"{tmp_path}/words", "</s>", "<s>", 0.25, "gigatoken", "rag"),
    )


@pytest.mark.parametrize("stage", ["download", "dedup", "tokenize"])
def test_keys_match_the_flags(stage):
    of_one_run = {"dir", "json", "workers", "executor", "ray-address", "lock", "dry-run", "no-decontaminate"}
    of_one_run |= {"subset", "clear"}  # A recipe has a table for each subset.
    options = get_command(make_app(stage)).commands[stage].params
    flags = {option.opts[0].removeprefix("--") for option in options} - of_one_run
    flags = {flag for flag in flags if not flag.startswith("slurm-")}
    table = FULL.partition(f"[{stage}]\n")[2].partition("\n[")[0]
    assert {key.replace("_", "-") for key in re.findall(r"^(\S+) =", table, re.MULTILINE)} == flags


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (START + "[dedup]\nshingle-widht = 3", "did you mean 'shingle-width'"),
        (START + "[dedup]\nnum_prem = 3", "did you mean 'num_perm'"),
        (START + "[tokenise]", "did you mean 'tokenize'"),
        (START + "threshold = 0.5", "belongs under [dedup]"),
        ('sources = ["a"]', "belongs under [download]"),
        (START + "workers = 4", "`corpus build` as --workers"),
        (START + "[dedup]\nnum-perm = 64\nnum_perm = 32", "twice"),
        (START + "[dedup]\nthreshold = 80", "0.8 means 80%"),
        (START + '[dedup]\nbands = "8"', "bands: Expected `int`"),
        (START + '[tokenize]\nvalidation-fraction = "0.25"', "got `str`; write a number, without quotes"),
        (START + 'limit = "3"', "write a number, without quotes"),
        (START + '[dedup]\nexact = "true"', "write true or false, without quotes"),
        (START + '[dedup]\nmemory = "lots"', "not a size"),
        (START + 'no-dedup = "no"', "true or false"),
        (START + "limit =\u00a03", r"line 3, column 8): 'limit =\xa03'"),
        ("[[download]]", "must be a table"),
        ('[download]\nsources = ["a", ""]', "a path is empty"),
        ("", "no sources"),
    ],
)
def test_a_faulty_recipe_is_named_with_the_way_out(tmp_path, text, words):
    with pytest.raises(UsageError, match=f"recipe.toml.*{re.escape(words)}"):
        read(tmp_path, text)


def test_a_recipe_in_utf16_asks_for_utf8(tmp_path):
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read(tmp_path, START, "utf-16")


def test_a_build_redoes_only_what_the_recipe_changed(tmp_path):
    def run(more=""):
        """The number of new files in raw/, dedup/ and tokens/."""
        kinds = ("raw/*.jsonl", "dedup/*/*.minhash", "tokens/*.h5")
        before = {(path, path.stat().st_ino) for kind in kinds for path in root.glob(kind)}
        build(Workspace(root), read(tmp_path, '[download]\nsources = "in"\n[tokenize]\ntokenizer = "bytes"\n' + more))
        return [len({(path, path.stat().st_ino) for path in root.glob(kind)} - before) for kind in kinds]

    root, texts = tmp_path / "data", prose(1, 9)
    write_shards(tmp_path / "in", [texts[:3], texts[3:6]])
    assert [run(), run()] == [[2, 2, 2], [0, 0, 0]]
    (tmp_path / "in/part-002.jsonl").write_bytes(jsonl(texts[5:]))
    assert run() == [1, 1, 1]
    assert run("[dedup]\nthreshold = 0.9") == [0, 0, 0]
    assert run("[dedup]\nshingle-width = 4") == [0, 3, 0]
    assert run('bos-token = "<bos>"') == [0, 0, 3]
    assert stored_documents(root) == [[257, *text.encode(), 256] for text in texts]


def test_the_fineweb_recipe_takes_its_sample_from_a_hub_laid_out_alike(hub, tmp_path):
    plan = read_recipe(ROOT / "configs/fineweb-edu.toml")
    assert len(read_entries(plan.download.sources, Network())) == 1
    paths = {"default": "data/*/*", "sample-10BT": "sample/10BT/*"}
    configs = [{"config_name": name, "data_files": [{"split": "train", "path": path}]} for name, path in paths.items()]
    names = ["data/a/0.jsonl", *(f"sample/10BT/{i}.jsonl" for i in range(3))]
    files = {name: jsonl(prose(seed, 2)) for seed, name in enumerate(names)}
    hub.publish("HuggingFaceFW/fineweb-edu", files, card={"configs": configs})
    built = build(Workspace(tmp_path), Recipe(plan.download, plan.dedup, TokenizeSettings("bytes")))
    assert [shard.source.split("/", 5)[5] for shard in built.manifest.shards] == names[1:3]


def test_the_python_example_in_the_manual_runs(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    os.symlink(ROOT / "examples", tmp_path / "examples")
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == re.findall(r"# Prints: (.*)", example), done.stderr
    assert len(stored_documents(tmp_path / "data")) == 18
