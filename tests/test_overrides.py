"""`restore` and `remove` give what a fresh run with the same lists gives, and judge nothing again."""

import json
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

from corpus_cli import (
    CorpusError,
    DedupSettings,
    FilterSettings,
    Workspace,
    build,
    dedup,
    explain,
    filter,
    find,
    pin,
    recipe_of,
    remove,
    restore,
    status,
    tokenize,
)
from tests.support import prose
from tests.test_filter import BYTES, downloaded, records, texts

A, B, C = prose(5, 3)


def hashes(workspace):
    return {name: stage.manifest_sha256 for name, stage in status(workspace).stages.items()}


def forbid_reading(monkeypatch):
    for name in ("documents", "check"):
        monkeypatch.setattr(f"corpus_cli.core.shards.Shard.{name}", lambda *_, **__: pytest.fail("a shard was read"))


@pytest.mark.parametrize(("seed", "dedups"), [(0, True), (1, True), (2, False)])
def test_any_overrides_and_limits_give_the_plain_result_and_that_of_a_fresh_build(tmp_path, seed, dedups):
    rng = random.Random(seed)
    pool = prose(seed, 9)
    documents = {
        f"{n // 8}.jsonl:{n % 8 + 1}": {"text": rng.choice(pool), "score": rng.randrange(9)} for n in range(24)
    }
    listed = [record | {"id": name} for name, record in documents.items()]
    workspace = downloaded(tmp_path, listed[:8], listed[8:16], listed[16:], dedup=dedups)
    restored, removed = set(), set()

    def judged(least):
        filter(workspace, FilterSettings(where=f"score >= {least}"))
        if dedups:
            dedup(workspace, DedupSettings(threshold=rng.choice([0.7, 0.9])))
        seen, reasons = set(), {}
        for name, record in documents.items():
            if record["score"] < least:
                reasons[name] = "filtered"
            elif dedups and record["text"] in seen:
                reasons[name] = "duplicates"
            else:
                seen.add(record["text"])
        return reasons

    def few(names):
        return set(rng.sample(sorted(names), min(len(names), 3)))

    reasons = judged(3)
    for step in range(18):
        match rng.randrange(7):
            case 0 | 1:
                restore(workspace, chosen := few({*reasons, *removed}))
                restored, removed = restored | (chosen & reasons.keys()), removed - chosen
            case 2:
                restore(workspace, chosen := few(restored), undo=True)
                restored -= chosen
            case 3 | 4:
                done = remove(workspace, chosen := few(documents))
                assert done == (len(chosen - removed), len(chosen | removed))
                removed |= chosen
            case 5:
                remove(workspace, chosen := few(removed), undo=True)
                removed -= chosen
            case 6:
                reasons = judged(rng.randrange(6))
        gone = dict.fromkeys(removed, "removed_by_hand") | {n: why for n, why in reasons.items() if n not in restored}
        kept, ledger = [name for name in documents if name not in gone], status(workspace).ledger
        assert [record["id"] for record in records(workspace)] == [found.document for found in find(workspace)] == kept
        for line in ("filtered", "duplicates", "removed_by_hand"):
            assert ledger.get(line, 0) == list(gone.values()).count(line)
        assert ledger["kept"] == len(kept)
        if step % 6 == 5:
            assert texts(workspace) == [documents[name]["text"] for name in kept]
            pin(workspace, tmp_path / "lock")
            fresh = Workspace(tmp_path / f"fresh-{step}", tmp_path / "lock")
            build(fresh, recipe_of(fresh.lock))
            assert hashes(fresh) == hashes(workspace) and records(fresh) == records(workspace)


def test_overrides_and_their_undoing_read_no_shard_and_give_the_first_hashes_back(tmp_path, monkeypatch):
    dedup(workspace := downloaded(tmp_path, [A, B], [A, B, C], dedup=True))
    tokenize(workspace, BYTES)
    before = hashes(workspace)
    restore(workspace, ["1:1"])
    dedup(workspace, DedupSettings(threshold=0.9))
    dedup(workspace)  # Judging spares the row too.
    with monkeypatch.context() as patch:
        forbid_reading(patch)
        assert restore(workspace, ["1:2"]).manifest.removed == 0
        remove(workspace, ["0:1", "1:3"])
        assert status(workspace).next == "corpus tokenize"
        restore(workspace, ["1:1", "1:2"], undo=True)
        remove(workspace, ["0:1"], undo=True)
        restore(workspace, ["1:3"])
    assert hashes(workspace) == before and status(workspace).next is None


def test_a_removed_keeper_s_copies_stay_removed(tmp_path):
    dedup(workspace := downloaded(tmp_path, [A, B, A], dedup=True))
    remove(workspace, ["0:1"])
    dedup(workspace, DedupSettings(threshold=0.9))
    assert texts(workspace) == [B]
    assert explain(workspace, "0:1").verdict == "removed_by_hand" and explain(workspace, "0:3").keeper_removed_by_hand


@pytest.mark.parametrize("dedups", [False, True])
@pytest.mark.parametrize(("name", "undo"), [("0:2", False), ("0:9", False), ("7:1", False), ("0:3", True)])
def test_a_removal_that_names_a_wrong_document_changes_nothing(tmp_path, dedups, name, undo):
    workspace = downloaded(tmp_path, [A, " ", B, C], dedup=dedups)
    if dedups:
        dedup(workspace)
    remove(workspace, ["0:4"])
    with pytest.raises(CorpusError, match=r"no document|no shard|not removed by hand"):
        remove(workspace, ["0:4" if undo else "0:1", name], undo=undo)
    assert [record["text"] for record in records(workspace)] == [A, B]


def test_a_removal_lapses_with_a_note_when_its_shard_changes(tmp_path):
    remove(workspace := downloaded(tmp_path, [A, B], [C, A]), ["0:1", "1:1"])
    (tmp_path / "in/0.jsonl").unlink()
    downloaded(tmp_path, [B, A], [C, A])
    tokenize(workspace, BYTES, progress=(events := []).append)
    assert "Not removed, as their shards have changed or left the list: 0.jsonl:1." in events
    assert texts(workspace) == [B, A, A]


def test_an_undo_in_the_first_release_s_workspace_judges_again_and_a_restore_gives_its_hash(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("release_1"), tmp_path, dirs_exist_ok=True)
    workspace = Workspace(tmp_path / "workspace")
    old = json.loads((workspace.manifests / "dedup.json").read_text())
    names = [f"{entry['shard']}:{entry['record']}" for entry in old["restored"]]
    dedup(workspace, DedupSettings(**old["settings"] | {"decontaminate": (str(tmp_path / "eval.jsonl"),)}))
    assert restore(workspace, names, undo=True).manifest.restored == []
    forbid_reading(monkeypatch)
    assert restore(workspace, names).manifest.sha256 == old["sha256"]


@pytest.mark.parametrize("way_on", ["status", "the same command"])
def test_a_restore_that_is_stopped_at_any_write_can_go_on(tmp_path, monkeypatch, way_on):
    dedup(first := downloaded(tmp_path, [A, B], [A, B], dedup=True))
    restore(first, ["1:2"])
    remove(first, ["1:1"])
    rename = Path.replace
    for allowed in count():
        workspace, left = Workspace(shutil.copytree(first.root, tmp_path / str(allowed))), iter(range(allowed))

        def replace(path, target, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace)
            try:
                restore(workspace, ["1:1"])
                break
            except KeyboardInterrupt:
                pass
        if way_on == "status" and status(workspace).next == "corpus dedup":
            dedup(workspace)
        assert way_on != "status" or status(workspace).next == "corpus tokenize"
        restore(workspace, ["1:1"])
        assert texts(workspace) == [A, B, A, B]
        assert restore(workspace, ["1:1", "1:2"], undo=True).manifest.removed == 2
    assert allowed >= 5
