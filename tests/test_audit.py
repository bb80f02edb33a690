import random
import tracemalloc

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import DownloadSettings, TokenizeSettings
from corpus_cli.stages.audit import explain, restore
from corpus_cli.stages.dedup.shingles import jaccard
from corpus_cli.stages.diff import compare
from corpus_cli.stages.download import download
from corpus_cli.stages.tokenize import tokenize
from tests.support import corpus, jsonl, prose, stored_documents, summary
from tests.twins import edited, fetched, judge, tombstones, true_jaccard

PAGE, OTHER, THIRD = prose(0, 3, (300, 300))
WORDS = PAGE.split()
VARIANT = " ".join([*WORDS[:100], "CHANGED", *WORDS[101:]])
SHARDS = [[PAGE, OTHER], [" ", VARIANT, PAGE], [THIRD]]


@pytest.fixture
def workspace(tmp_path):
    judge(workspace := fetched(tmp_path, SHARDS))
    return workspace


def test_explain_gives_the_keeper_the_similarity_and_the_changed_words(workspace):
    answer = summary("explain", "part-001.jsonl:2", "--dir", workspace.root)
    assert (answer["verdict"], answer["keeper"]) == ("duplicate", "part-000.jsonl:1")
    assert answer["similarity"] == float(tombstones(workspace)["part-001.jsonl:2"]["similarity"])
    assert answer["jaccard"] == pytest.approx(float(true_jaccard(PAGE, VARIANT)), abs=1e-6)
    assert answer["diff"][0].endswith(WORDS[99])
    assert answer["diff"][1:] == [f"- {WORDS[100]}", "+ CHANGED"]
    assert "\n+ CHANGED" in corpus("explain", "1:2", "--dir", workspace.root).stdout


def test_explain_lists_what_a_keeper_displaced(workspace):
    answer = explain(workspace, "part-000.jsonl:1")
    assert (answer.verdict, answer.displaced_count) == ("kept", 2)
    assert answer.displaced == [(name, float(row["similarity"])) for name, row in tombstones(workspace).items()]


def test_explain_accounts_for_every_record_by_name_source_or_place(workspace, tmp_path):
    for shard in ("part-001.jsonl", tmp_path / "source/part-001.jsonl", 1):
        answers = [explain(workspace, f"{shard}:{record}") for record in (1, 2, 3)]
        assert [answer.verdict for answer in answers] == ["skipped", "duplicate", "duplicate"]
        assert (answers[0].reason, answers[2].document, answers[2].diff) == ("blank", "part-001.jsonl:3", [])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("part-000.jsonl", "write SHARD:RECORD"),
        ("0:-1", "write SHARD:RECORD"),
        ("part-00.jsonl:1", r"no shard.*part-00\d\.jsonl"),
        ("0:0", "no record 0"),
        ("0:3", "no record 3"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(workspace, document, message):
    with pytest.raises(CorpusError, match=message):
        explain(workspace, document)


def test_stale_or_edited_verdicts_are_not_explained(workspace, tmp_path):
    (workspace.manifests / "tombstones.csv").write_text("document,reason,keeper,similarity,item\n")
    with pytest.raises(CorpusError, match=r"tombstones\.csv.*has changed"):
        explain(workspace, "1:2")
    with pytest.raises(CorpusError, match="stale"):
        explain(fetched(tmp_path, SHARDS[:2]), "1:2")


def test_a_change_deep_in_unspaced_text_is_shown_by_itself(tmp_path):
    han = "".join(map(chr, range(0x4E00, 0x5200)))
    judge(workspace := fetched(tmp_path, [[han, f"{han[:500]}猫{han[501:900]}犬{han[900:]}"]]))
    assert [line for line in explain(workspace, "0:2").diff if line[0] != " "] == [f"- {han[500]}", "+ 猫", "+ 犬"]


def test_changes_far_apart_in_a_long_document_are_each_found():
    first, second = prose(0, 2, (30_000, 30_000))
    stretches = compare(f"{first} {second}", f"one {first} two\n\n{second} three")
    assert [(old.strip(), new.strip()) for same, old, new in stretches if not same] == [
        ("", word) for word in ("one", "two", "three")
    ]


@pytest.mark.parametrize("words", [1, 5, 300, 20_000])
def test_a_comparison_holds_both_texts_whole_and_calls_only_equal_parts_the_same(words):
    rng = random.Random(words)
    for old in [*prose(words, 3, (words, words)), "漢字 a\n\tb " * words, "x" * 9 * words]:
        new = edited(old, rng, rng.randint(0, 4))
        stretches = compare(old, new)
        assert "".join(stretch.old for stretch in stretches).split() == old.split()
        assert "".join(stretch.new for stretch in stretches).split() == new.split()
        assert all(stretch.old == stretch.new for stretch in stretches if stretch.same)
        assert all(stretch.same for stretch in stretches) == (old == new)


@pytest.mark.parametrize("alphabet", ["abcdefgh🙂  \n", "".join(map(chr, range(0x4E00, 0x4F00)))], ids=["words", "han"])
def test_comparing_long_documents_holds_no_object_for_each_word(monkeypatch, alphabet):
    monkeypatch.setattr("corpus_cli.stages.dedup.shingles.STEP", 1 << 15, raising=False)
    old = "".join(random.Random(0).choices(alphabet, k=100_000)) * 10
    new = f"{old[:700_000]} CHANGED {old[700_000:]}"
    jaccard("The kernels are", "loaded first.", 5)
    tracemalloc.start()
    stretches, similarity = compare(old, new), jaccard(old, new, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ["CHANGED" in stretch.new for stretch in stretches if not stretch.same] == [True]
    assert 0.999 < similarity < 1
    assert peak < 3 * len(old.encode()) + 6 * 2**20


def test_restore_brings_one_document_back_and_tokenizes_only_its_shard(workspace):
    before = tokenize(workspace, TokenizeSettings("bytes")).manifest.sha256
    done = summary("restore", "part-001.jsonl:2", "--dir", workspace.root)
    assert (done["removed"], done["shards_signed"]) == (1, 0)
    assert list(tombstones(workspace)) == ["part-001.jsonl:3"]
    assert explain(workspace, "1:2").verdict == "restored"
    assert tokenize(workspace, TokenizeSettings("bytes")).shards_tokenized == 1
    assert [bytes(ids[:-1]).decode() for ids in stored_documents(workspace.root)] == [PAGE, OTHER, VARIANT, THIRD]
    restore(workspace, ["1:2"], undo=True)
    assert tokenize(workspace, TokenizeSettings("bytes")).manifest.sha256 == before


def test_a_restored_document_survives_other_settings_more_shards_and_a_lost_manifest(workspace, tmp_path):
    assert restore(workspace, ["1:2"]).manifest == restore(workspace, ["1:2", "1:2"]).manifest
    judge(workspace, shingle_width=3, threshold=0.7, exact=True)
    assert list(tombstones(workspace)) == ["part-001.jsonl:3"]
    (workspace.manifests / "dedup.json").unlink()
    judge(fetched(tmp_path, [*SHARDS, [VARIANT]]))
    assert {name: row["keeper"] for name, row in tombstones(workspace).items()} == {
        "part-001.jsonl:3": "part-000.jsonl:1",
        "part-003.jsonl:1": "part-000.jsonl:1",
    }


def test_a_restore_follows_the_content_of_a_shard_and_not_its_name(workspace, tmp_path):
    def listing(*paths):
        events = []
        download(workspace, DownloadSettings((str(tmp_path / "source/part-000.jsonl"), *map(str, paths))))
        judge(workspace, progress=events.append)
        return list(tombstones(workspace)), [event for event in events if isinstance(event, str)]

    restore(workspace, ["1:2"])
    (tmp_path / "part-001.jsonl").write_bytes(jsonl([THIRD, PAGE]))
    removed, [note] = listing(tmp_path / "part-001.jsonl")
    assert removed == ["part-001.jsonl:2"]
    assert "Not restored" in note and "part-001.jsonl:2" in note
    (tmp_path / "renamed.jsonl").write_bytes(jsonl(SHARDS[1]))
    assert listing(tmp_path / "renamed.jsonl") == (["renamed.jsonl:3"], [])
    assert restore(workspace, ["renamed.jsonl:2"], undo=True).manifest.removed == 2


def test_shards_with_the_same_content_are_restored_apart(tmp_path):
    judge(workspace := fetched(tmp_path, [[PAGE]] * 3))
    assert restore(workspace, ["1:1", "2:1"]).manifest.removed == 0
    restore(workspace, ["2:1"], undo=True)
    assert list(tombstones(workspace)) == ["part-002.jsonl:1"]


@pytest.mark.parametrize(("documents", "undo"), [(["1:2", "0:1"], False), (["1:1"], False), (["1:2"], True)])
def test_a_restore_that_names_a_wrong_document_changes_nothing(workspace, documents, undo):
    with pytest.raises(CorpusError, match=f"{documents[-1][1:]} was not {'restored' if undo else 'removed'}"):
        restore(workspace, documents, undo=undo)
    assert judge(workspace).manifest.removed == 2


def test_a_damaged_record_of_restores_is_an_error_and_never_an_empty_one(workspace):
    restore(workspace, ["1:2"])
    (workspace.manifests / "restored.json").write_text("{")
    with pytest.raises(CorpusError, match=r"restored\.json is damaged"):
        judge(workspace)
