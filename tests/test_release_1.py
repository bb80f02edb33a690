"""What the first release stored opens whole, and a fresh run still gives its hashes and batches."""

import json
import shutil
from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest
import zstandard

from loader import SlidingWindowDataset, TokenLoader, make_dataloader
from tests import release_1
from tests.support import corpus, summary

STORED = Path(release_1.__file__).parent
EXPECTED = json.loads((STORED / "expected.json").read_text())
HASHES = {name: stage["manifest_sha256"] for name, stage in EXPECTED["status"]["stages"].items()}


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED, tmp_path / "old")


def holds(found, expected):
    """Whether every key that the first release gave still has its value."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    return found == expected


def hashes(workspace):
    stages = summary("status", "--dir", workspace)["stages"]
    return {name: stages[name]["manifest_sha256"] for name in HASHES}


def test_its_workspace_is_current_and_answers_as_it_did(old):
    here = ("--dir", old / "workspace")
    assert holds(summary("status", *here), EXPECTED["status"])
    assert summary("verify", "--lock", old / "workspace.lock", *here)["ok"]
    assert summary("prune", "--dry-run", *here)["files"] == []
    for name, answer in EXPECTED["explain"].items():
        assert holds(summary("explain", name, *here), answer)


def test_its_workspace_needs_no_work_again(old):
    here, made = ("--dir", old / "workspace"), ("workspace/tokens/*.h5", "workspace/dedup/*/*.[mh]i[nt]*")
    before = {path: path.stat().st_ino for pattern in made for path in old.glob(pattern)}
    built = summary("build", old / "recipe.toml", "--lock", old / "workspace.lock", *here)
    assert (built["shards_tokenized"], built["manifest_sha256"]) == (0, HASHES["tokenize"])
    assert summary("dedup", "--threshold", 0.9, *here)["shards_signed"] == 0
    assert {path: path.stat().st_ino for pattern in made for path in old.glob(pattern)} == before != {}


def test_its_workspace_exports_the_same(old):
    corpus("export", "--format", "megatron", "--out", old / "ids", "--dir", old / "workspace")
    for path in (old / "megatron").iterdir():
        assert (old / "ids" / path.name).read_bytes() == path.read_bytes()
    files = summary("export", "--dir", old / "workspace")["files"]
    records = [json.loads(line) for path in files for line in zstandard.open(path).read().splitlines()]
    assert len(records) == len(EXPECTED["records"]) and all(map(holds, records, EXPECTED["records"]))


def test_its_lock_rebuilds_and_is_pinned_again_to_the_byte(old):
    corpus("build", "--lock", old / "workspace.lock", "--dir", old / "new")
    corpus("pin", old / "new.lock", "--dir", old / "new")
    assert (old / "new.lock").read_bytes() == (old / "workspace.lock").read_bytes()


def test_a_fresh_run_gives_its_hashes(old):
    corpus("build", old / "recipe.toml", "--dir", old / "new")
    corpus("restore", "a.jsonl:13", "c.parquet:19", "--dir", old / "new")
    corpus("tokenize", "--dir", old / "new")
    assert hashes(old / "new") == HASHES


@pytest.mark.parametrize("with_recipe", [False, True])
def test_its_lock_of_many_small_files_rebuilds(old, with_recipe):
    release_1.write_many_files(old / "many")
    (old / "many.toml").write_text('[download]\nsources = "many"\nno-dedup = true\n[tokenize]\ntokenizer = "bytes"')
    built = summary("build", *[old / "many.toml"] * with_recipe, "--lock", old / "many.lock", "--dir", old / "new")
    assert built["manifest_sha256"] == json.loads((old / "many.lock").read_text())["manifests"]["tokenize"]


@pytest.mark.parametrize("name", EXPECTED["loaders"])
def test_its_loader_states_go_on_with_the_same_batches(old, name):
    batches, expected = TokenLoader(**release_1.loaders(old)[name]), EXPECTED["loaders"][name]
    batches.load_state_dict(expected["state"])
    resaved = TokenLoader(**release_1.loaders(old)[name])
    resaved.load_state_dict(batches.state_dict())
    assert release_1.digest(batches) == release_1.digest(resaved) == expected["next"]


@pytest.mark.parametrize("name", ["prepared", "mixed"])
def test_a_fresh_run_with_constant_weights_gives_its_batches(old, name):
    assert release_1.digest(TokenLoader(**release_1.loaders(old)[name]), 37) == EXPECTED["loaders"][name]["first"]


def test_its_windows_come_in_the_same_order(old):
    batches = make_dataloader(SlidingWindowDataset(old / "workspace", 32, 5), 4, base_seed=1, epoch=2)
    assert release_1.digest(batches) == EXPECTED["windows"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    {
        "core.errors.UsageError": None,
        "core.settings.DedupSettings": "shingle_width threshold num_perm bands exact decontaminate",
        "core.settings.DownloadSettings": "sources read dedup limit allow_partial refresh resume_only cache_dir",
        "core.settings.ReadSettings": "text_field max_bad_fraction max_record_size",
        "core.settings.TokenizeSettings": "tokenizer eos_token bos_token validation_fraction engine",
        "core.tasks.Step": "name done total unit",
        "core.workspace.Workspace": "root lock",
        "executors.Processes": "workers",
        "executors.Ray": "root address workers",
        "executors.Threads": "workers",
        "recipe.read_recipe": "path",
        "stages.audit.explain": "workspace document",
        "stages.audit.restore": "workspace documents executor progress undo",
        "stages.build.Recipe": "download dedup tokenize",
        "stages.build.build": "workspace recipe executor progress download_executor",
        "stages.dedup.dedup": "workspace settings executor progress",
        "stages.download.download": "workspace settings executor progress",
        "stages.download.list_sources": "workspace settings executor progress",
        "stages.export.export": "workspace format out executor progress",
        "stages.prune.prune": "workspace files",
        "stages.prune.unnamed_files": "workspace",
        "stages.report.report": "workspace out executor progress",
        "stages.status.status": "workspace",
        "stages.tokenize.tokenize": "workspace settings executor progress",
        "stages.verify.pin": "workspace path",
        "stages.verify.verify": "workspace executor progress",
    }.items(),
)
def test_its_import_paths_take_the_same_arguments_first(name, arguments):
    module, _, member = f"corpus_cli.{name}".rpartition(".")
    found = getattr(import_module(module), member)
    assert not arguments or " ".join(signature(found).parameters).startswith(arguments)
