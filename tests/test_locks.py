import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.lock import read_lock, write_lock
from corpus_cli.core.settings import DedupSettings, DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.audit import restore
from corpus_cli.stages.build import Recipe, build, recipe_of
from corpus_cli.stages.download import download
from corpus_cli.stages.status import status
from corpus_cli.stages.verify import pin, verify
from loader import SlidingWindowDataset, Source, TokenLoader
from tests.servers.base import Server
from tests.support import corpus, jsonl, prose, stored_documents, summary, write_shards

ROOT = Path(__file__).parents[1]
TEXTS = prose(1, 30)
SHARDS = [TEXTS[:20], TEXTS[15:]]
BYTES = TokenizeSettings("bytes")
READERS = {
    "verify": lambda root, lock: verify(Workspace(root, lock)),
    "dataset": lambda root, lock: len(SlidingWindowDataset(root, 8, lock=lock)),
    "loader": lambda root, lock: next(iter(TokenLoader(root, 8, 2, lock=lock))),
    "mixture": lambda root, lock: next(iter(TokenLoader({"a": Source(root, lock=lock)}, 8, 2))),
}
CHANGES = {
    "fewer shards": lambda plan: replace(plan, download=replace(plan.download, limit=1)),
    "another order": lambda plan: replace(plan, download=replace(plan.download, sources=plan.download.sources[::-1])),
    "reading": lambda plan: replace(plan, download=replace(plan.download, read=ReadSettings(max_bad_fraction=0.5))),
    "no dedup": lambda plan: replace(plan, download=replace(plan.download, dedup=False)),
    "threshold": lambda plan: replace(plan, dedup=DedupSettings(threshold=0.9)),
    "validation": lambda plan: replace(plan, tokenize=replace(BYTES, validation_fraction=0.1)),
    "bos": lambda plan: replace(plan, tokenize=replace(BYTES, bos_token="<bos>")),
}


def hashes(root):
    return {name: stage.manifest_sha256 for name, stage in status(Workspace(root)).stages.items()}


def rebuild(root, lock):
    workspace = Workspace(root, lock)
    build(workspace, recipe_of(workspace.lock))
    return root


def pinned(folder, plan):
    build(Workspace(folder / "data"), plan)
    pin(Workspace(folder / "data"), folder / "set.lock")
    return folder / "set.lock"


@pytest.fixture
def plan(tmp_path):
    return Recipe(DownloadSettings(tuple(map(str, write_shards(tmp_path / "source", SHARDS)))), tokenize=BYTES)


@pytest.fixture
def lock(tmp_path, plan):
    return pinned(tmp_path, plan)


@pytest.mark.tokenizers
def test_the_demo_rebuilds_to_its_lock_from_nothing_and_from_a_moved_checkout(tmp_path):
    locked = json.loads((ROOT / "manifests/demo.lock").read_text())["manifests"]
    assert hashes(rebuild(tmp_path / "empty", ROOT / "manifests/demo.lock")) == locked

    moved = tmp_path / "a moved [copy]"
    for folder in ("configs", "manifests", "examples"):
        shutil.copytree(ROOT / folder, moved / folder)
    built = summary("build", "configs/demo.toml", "--lock", "manifests/demo.lock", cwd=moved)
    assert built["manifest_sha256"] == locked["tokenize"]
    assert all(shard.source.startswith(str(moved)) for shard in Workspace(moved / "data").downloaded().shards)
    corpus("pin", "manifests/demo.lock", cwd=moved)
    assert (moved / "manifests/demo.lock").read_bytes() == (ROOT / "manifests/demo.lock").read_bytes()

    shown = subprocess.run([sys.executable, "examples/demo.py"], cwd=moved, capture_output=True, text=True, check=True)
    sample = "".join(path.read_text() for path in (moved / "examples/sample").glob("*.jsonl"))
    words = shown.stdout.splitlines()[-1].split()
    assert "(4, 24)" in shown.stdout
    assert any(" ".join(words[i : i + 4]) in sample for i in range(len(words) - 3))


def test_the_demo_removes_copies_and_keeps_pages_that_only_share_boilerplate(tmp_path):
    root = rebuild(tmp_path, ROOT / "manifests/demo.lock")
    urls = {
        f"{path.name}:{number}": json.loads(line)["url"]
        for path in (ROOT / "examples/sample").glob("*.jsonl")
        for number, line in enumerate(path.read_bytes().splitlines(), 1)
    }
    gone = {row.partition(",")[0] for row in (root / "manifests/tombstones.csv").read_text().splitlines()[1:]}
    assert gone == {name for name, url in urls.items() if "?" in url or not ("essays" in url or "almanac" in url)}


def test_a_lock_alone_rebuilds_the_same_ids_after_the_hub_has_moved_on(hub, tmp_path):
    commit = hub.publish("org/set", {f"train-{i}.jsonl": jsonl(texts) for i, texts in enumerate(SHARDS)})
    (tmp_path / "exam.jsonl").write_bytes(jsonl(TEXTS[:1]))
    judging = DedupSettings(exact=True, decontaminate=(str(tmp_path / "exam.jsonl"),))
    plan = Recipe(DownloadSettings(("hf://org/set/train",)), judging, replace(BYTES, bos_token="<bos>"))
    build(Workspace(tmp_path / "data"), plan)
    restore(Workspace(tmp_path / "data"), ["train-1.jsonl:1"])
    lock = pinned(tmp_path, plan)
    assert commit in lock.read_text() and str(tmp_path) not in lock.read_text()

    hub.publish("org/set", {"train-0.jsonl": jsonl(prose(2, 5))})
    assert stored_documents(rebuild(tmp_path / "by lock", lock)) == stored_documents(tmp_path / "data")
    build(Workspace(tmp_path / "by recipe", lock), plan)
    assert hashes(tmp_path / "by recipe") == hashes(tmp_path / "by lock") == hashes(tmp_path / "data")


def test_a_server_that_now_sends_other_bytes_is_refused(tmp_path):
    served = [jsonl(TEXTS)]
    with Server(lambda exchange: exchange.reply_file(served[-1])) as server:
        lock = pinned(tmp_path, Recipe(DownloadSettings((f"{server.url}/a.jsonl",)), tokenize=BYTES))
        served.append(jsonl(TEXTS[1:]))
        with pytest.raises(CorpusError, match=r"a\.jsonl.*sha256"):
            rebuild(tmp_path / "again", lock)
    assert not list((tmp_path / "again").glob("manifests/*.json"))


def test_a_lock_holds_at_a_mirror_that_has_the_same_files(tmp_path, lock):
    (tmp_path / "source").rename(tmp_path / "mirror")
    lock.write_text(lock.read_text().replace("./source/", "./mirror/"))
    assert hashes(rebuild(tmp_path / "again", lock)) == hashes(tmp_path / "data")


def test_a_path_that_shares_no_folder_with_the_lock_stays_absolute(tmp_path, lock):
    held = read_lock(lock)
    write_lock(lock, replace(held, shards=[replace(held.shards[0], source="/mounted/a.jsonl"), held.shards[1]]))
    sources = [shard["source"] for shard in json.loads(lock.read_text())["shards"]]
    assert sources == ["/mounted/a.jsonl", "./source/part-001.jsonl"]


@pytest.mark.parametrize("change", CHANGES)
def test_a_build_that_differs_from_its_lock_fails_and_leaves_the_workspace_as_it_was(tmp_path, plan, lock, change):
    before = status(Workspace(tmp_path / "data"))
    for root in (tmp_path / "data", tmp_path / "empty"):
        with pytest.raises(CorpusError, match="from the lock"):
            build(Workspace(root, lock), CHANGES[change](plan))
    assert status(Workspace(tmp_path / "data")) == before
    assert not (tmp_path / "empty/manifests/tokenize.json").exists()
    assert (tmp_path / "empty/raw").exists() == (change == "bos")  # The rest is known before any work.


@pytest.mark.parametrize("change", ["fewer shards", "another order", "reading"])
def test_a_download_that_differs_from_its_lock_publishes_nothing(tmp_path, plan, lock, change):
    with pytest.raises(CorpusError, match="from the lock"):
        download(Workspace(tmp_path / "empty", lock), CHANGES[change](plan).download)
    assert not (tmp_path / "empty/manifests/download.json").exists()


@pytest.mark.parametrize("change", CHANGES)
def test_verify_and_the_loaders_refuse_any_other_data_set(tmp_path, plan, lock, change):
    build(Workspace(tmp_path / "data"), CHANGES[change](plan))
    for reader in READERS.values():
        with pytest.raises(CorpusError, match="differs from the lock"):
            reader(tmp_path / "data", lock)
    rebuild(tmp_path / "data", lock)
    assert all(reader(tmp_path / "data", lock) for reader in READERS.values())


@pytest.mark.parametrize(
    "edit",
    [
        lambda fields: None,
        lambda fields: {},
        lambda fields: fields | {"version": 3},
        lambda fields: fields | {"manifests": {}},
        lambda fields: fields | {"manifests": fields["manifests"] | {"dedup": "0" * 64}},
        lambda fields: fields | {"manifests": fields["manifests"] | {"tokenize": "0" * 64}},
        lambda fields: fields | {"tokenizer_sha256": "0" * 64},
        lambda fields: fields | {"surplus": 1},
    ],
)
def test_a_damaged_lock_lets_nothing_through(tmp_path, lock, edit):
    lock.write_text(json.dumps(edit(json.loads(lock.read_text()))))
    for reader in [*READERS.values(), rebuild]:
        with pytest.raises(CorpusError, match="lock"):
            reader(tmp_path / "data", lock)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["absent.lock", ""])
def test_a_lock_that_is_not_there_is_an_error(tmp_path, lock, reader, name):
    with pytest.raises(CorpusError, match="lock"):
        READERS[reader](tmp_path / "data", name)


def test_pin_takes_only_a_finished_workspace_and_overwrites_only_a_lock(tmp_path, plan, lock):
    (tmp_path / "recipe.toml").write_text("[download]")
    with pytest.raises(CorpusError, match="is not a lock"):
        pin(Workspace(tmp_path / "data"), tmp_path / "recipe.toml")
    download(Workspace(tmp_path / "data"), replace(plan.download, limit=1))
    with pytest.raises(CorpusError, match="stale"):
        pin(Workspace(tmp_path / "data"), lock)
