import hashlib
import json
import shutil

import pytest
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import DedupSettings, DownloadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.build import Recipe, build
from corpus_cli.stages.dedup import dedup
from corpus_cli.stages.download import download
from corpus_cli.stages.export import export
from corpus_cli.stages.prune import prune, unnamed_files
from corpus_cli.stages.status import status
from corpus_cli.stages.tokenize import tokenize
from corpus_cli.stages.verify import verify
from loader import SlidingWindowDataset
from tests.servers.base import Server
from tests.support import jsonl, prepare, prose, stored_documents

TEXTS = prose(1, 30)
SHARDS = [TEXTS[:20], [*TEXTS[15:], " "]]
BYTES = TokenizeSettings("bytes")
STEPS = {
    "dedup": lambda workspace: dedup(workspace, DedupSettings()),
    "tokenize": lambda workspace: tokenize(workspace, BYTES),
    "jsonl": lambda workspace: export(workspace, "jsonl", workspace.root / "out"),
    "parquet": lambda workspace: export(workspace, "parquet", workspace.root / "out"),
    "megatron": lambda workspace: export(workspace, "megatron", workspace.root / "out"),
    "loader": lambda workspace: SlidingWindowDataset(workspace.root, 8),
    "verify": verify,
    "prune": prune,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("original"), SHARDS, dedup=True)


@pytest.fixture
def workspace(original, tmp_path):
    """A copy, so every test here also shows that a workspace can move."""
    return Workspace(shutil.copytree(original, tmp_path / "moved"))


def read(workspace, stage):
    return json.loads((workspace.manifests / f"{stage}.json").read_text())


def states(workspace):
    found = status(workspace)
    return [*(stage.state for stage in found.stages.values()), found.next]


def flip(path, place=-2):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def compact_hash(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def test_manifests_are_chained_and_describe_each_shard(workspace):
    fetched, judged, tokens = (read(workspace, stage) for stage in ("download", "dedup", "tokenize"))
    assert [fetched["parent"], judged["parent"], tokens["parent"]] == [None, fetched["sha256"], judged["sha256"]]
    for data, raw, shard in zip(map(jsonl, SHARDS), fetched["shards"], judged["shards"], strict=True):
        assert (raw["sha256"], raw["raw_bytes"]) == (hashlib.sha256(data).hexdigest(), len(data))
        assert (workspace.root / raw["path"]).read_bytes() == data
        assert (shard["counts"]["records"], shard["counts"]["decompressed_bytes"]) == (data.count(b"\n"), len(data))


@pytest.mark.parametrize("stage", ["download", "dedup", "tokenize"])
def test_both_hashes_follow_from_the_documented_rule(workspace, stage):
    left_out = "source path layout dedup memory decontaminate tokenizer eos_token bos_token engine"

    def content(value):
        if isinstance(value, dict):
            return {key: content(item) for key, item in value.items() if key not in left_out.split()}
        return list(map(content, value)) if isinstance(value, list) else value

    fields = read(workspace, stage)
    del fields["libraries"]
    assert fields.pop("checksum") == compact_hash(fields)
    assert fields.pop("sha256") == compact_hash(stage, content(fields))


def test_the_ledger_adds_up(workspace):
    ledger = status(workspace).ledger
    assert [ledger[name] for name in ("records", "blank", "documents", "duplicates", "kept")] == [36, 1, 35, 5, 30]
    assert ledger["tokens"] == sum(len(text) + 1 for text in TEXTS)


@pytest.mark.parametrize(
    ("stage", "step"),
    [
        *(("download", step) for step in ("dedup", "tokenize", "jsonl", "verify", "prune")),
        *(("dedup", step) for step in ("tokenize", "parquet", "megatron", "verify", "prune")),
        *(("tokenize", step) for step in ("megatron", "loader", "verify", "prune")),
    ],
)
@pytest.mark.parametrize("edit", ["source", "drop", "drop and cover up", "cut"])
def test_an_edited_manifest_stops_whatever_reads_it(workspace, stage, step, edit):
    fields = read(workspace, stage)
    if edit == "source":
        fields["shards"][0]["source"] = "https://elsewhere.example/a.jsonl"
    if edit.startswith("drop"):
        fields["shards"].pop()
    if edit.endswith("cover up"):
        fields["checksum"] = compact_hash({key: fields[key] for key in fields.keys() - {"checksum", "libraries"}})
    (workspace.manifests / f"{stage}.json").write_text(json.dumps(fields)[: 200 if edit == "cut" else None])
    with pytest.raises(CorpusError, match=rf"{stage}\.json was edited"):
        STEPS[step](workspace)


def test_a_manifest_from_a_later_release_asks_for_an_upgrade(workspace):
    (workspace.manifests / "download.json").write_text(json.dumps(read(workspace, "download") | {"version": 3}))
    with pytest.raises(CorpusError, match=r"version 3.*upgrade"):
        status(workspace)


@pytest.mark.parametrize("step", ["dedup", "tokenize", "jsonl", "parquet", "verify"])
@pytest.mark.parametrize(("harm", "words"), [(flip, "has changed"), (lambda path: path.unlink(), "is missing")])
def test_a_changed_or_missing_shard_is_named_and_download_mends_it(workspace, step, harm, words):
    before = status(workspace)
    harm(workspace.root / read(workspace, "download")["shards"][1]["path"])
    with pytest.raises(CorpusError, match=rf"part-001\.jsonl.*{words}"):
        STEPS[step](workspace)
    download(workspace, DownloadSettings())
    STEPS[step](workspace)
    assert status(workspace) == before


def test_edited_tombstones_stop_tokenize(workspace):
    flip(workspace.manifests / "tombstones.csv")
    with pytest.raises(CorpusError, match=r"tombstones\.csv.*has changed"):
        tokenize(workspace, BYTES)


def test_verify_names_every_damaged_file_and_a_build_mends_them(workspace):
    before = status(workspace)
    first, second = sorted(workspace.tokens.glob("*.h5"))
    harmed = {
        first: 5000,
        second: 100,
        workspace.manifests / "tombstones.csv": 0,
        workspace.manifests / "skipped.csv": 0,
    }
    for path, place in harmed.items():
        flip(path, place)
    with pytest.raises(CorpusError, match="4 of") as error:
        verify(workspace)
    assert all(path.name in str(error.value) for path in harmed)
    build(workspace, Recipe(DownloadSettings(), tokenize=BYTES))
    assert verify(workspace) and status(workspace) == before


def test_status_follows_a_change_down_the_chain(workspace):
    assert states(workspace) == ["current", "current", "current", None]
    download(workspace, DownloadSettings(limit=1))
    assert states(workspace) == ["current", "stale", "stale", "corpus dedup"]
    with pytest.raises(CorpusError, match="stale"):
        tokenize(workspace, BYTES)
    dedup(workspace, DedupSettings())
    assert states(workspace) == ["current", "current", "stale", "corpus tokenize"]
    with pytest.raises(CorpusError, match="stale"):
        STEPS["megatron"](workspace)
    download(workspace, DownloadSettings(dedup=False))
    assert states(workspace) == ["current", "off", "stale", "corpus tokenize"]


@pytest.mark.parametrize("step", ["dedup", "tokenize", "jsonl", "verify", "prune"])
def test_an_old_manifest_does_not_pass_for_a_download_that_failed(workspace, step):
    with Server(lambda exchange: exchange.reply(404)) as server, pytest.raises(CorpusError, match="404"):
        download(workspace, DownloadSettings((f"{server.url}/gone.jsonl",)))
    assert states(workspace) == ["unfinished", "stale", "stale", "corpus download SOURCE..."]
    with pytest.raises(CorpusError, match="did not finish"):
        STEPS[step](workspace)


def test_only_one_command_writes_at_a_time(workspace, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with Workspace(workspace.root).writing(), pytest.raises(CorpusError, match="another command"):
        tokenize(workspace, BYTES)


def test_prune_leaves_what_a_fresh_build_would_make_and_a_users_own_files(tmp_path):
    def files(workspace):
        return {workspace.relative(path) for path in workspace.root.rglob("*") if path.is_file()}

    (tmp_path / "exam.jsonl").write_bytes(jsonl(TEXTS[:1]))
    used, fresh = Workspace(tmp_path / "used"), Workspace(tmp_path / "fresh")
    with Server(lambda exchange: exchange.reply_file(jsonl(SHARDS[int(exchange.path[1])]))) as server:
        urls = (f"{server.url}/0.jsonl", f"{server.url}/1.jsonl")
        judging = DedupSettings(decontaminate=(str(tmp_path / "exam.jsonl"),))
        last = Recipe(DownloadSettings(urls[:1]), judging, replace(BYTES, validation_fraction=0.2))
        build(used, Recipe(DownloadSettings(urls), replace(judging, shingle_width=3, decontaminate_width=9), BYTES))
        build(used, last)
        build(fresh, last)
    assert unnamed_files(fresh) == []
    own = {"raw/notes.txt", "tokens/mine.h5", "dedup/plot.png"}
    for name in own:
        (used.root / name).write_text("mine")

    shown = unnamed_files(used)
    assert shown and all(path.exists() for path in shown)
    assert prune(used) == shown
    assert files(used) == files(fresh) | own
    assert stored_documents(used.root) == stored_documents(fresh.root)
    assert dedup(used, judging).shards_signed == tokenize(used, last.tokenize).shards_tokenized == 0


def test_prune_spares_a_file_that_was_named_again_after_it_was_shown(workspace):
    tokenize(workspace, replace(BYTES, bos_token="<bos>"))
    shown = unnamed_files(workspace)
    tokenize(workspace, BYTES)
    assert shown and prune(workspace, shown) == [] and verify(workspace)
