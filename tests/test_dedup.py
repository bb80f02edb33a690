import random
import resource
from functools import partial

import duckdb
import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import MIB, DownloadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download import download
from corpus_cli.stages.tokenize import tokenize
from tests.support import corpus, jsonl, prose, summary
from tests.twins import brute_force, edited, families, fetched, judge, names, signatures, tombstones, true_jaccard

pytestmark = pytest.mark.kernels


def assert_follows_the_rule(workspace, shards, **settings):
    texts, name = [text for shard in shards for text in shard], names(shards)
    expected, manifest = brute_force(texts, **settings), judge(workspace, **settings).manifest
    found = tombstones(workspace)
    assert list(found) == [name[i] for i in expected]
    assert (manifest.documents, manifest.removed) == (len(texts), len(expected))
    signed, first = signatures(texts, settings.get("shingle_width", 5), settings.get("num_perm", 128)), {}
    for i, near in expected.items():
        # The nearest keeper, and the earliest of equals. An estimated copy of a removed document goes where that went.
        nearest = max(near, key=near.get)
        keeper = nearest if settings.get("exact") else first.setdefault(signed[i].tobytes(), nearest)
        assert found[name[i]]["keeper"] == name[keeper]
        assert float(found[name[i]]["similarity"]) == pytest.approx(near[keeper], abs=1.1e-6)
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"exact": True},
        {"threshold": 1},
        {"threshold": 0.75, "shingle_width": 3},
        {"threshold": 0.5, "bands": 64, "shingle_width": 9},
        {"threshold": 0.6, "bands": 64, "exact": True, "shingle_width": 1},
        {"threshold": 0.9, "num_perm": 30, "bands": 10},
        {"threshold": 1, "num_perm": 1024, "bands": 1, "memory": MIB},
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(2))
def test_verdicts_are_those_of_comparing_with_every_earlier_keeper(tmp_path, seed, settings):
    texts = families(seed, 500)
    shards = [texts[:200], [], texts[200:201], texts[201:]]
    assert len(assert_follows_the_rule(fetched(tmp_path, shards), shards, **settings)) > 50


def test_removal_follows_no_chain(tmp_path):
    parts = prose(0, 1, (1200, 1200))[0].split()
    a, b, c = (" ".join(parts[start : start + 1000]) for start in (0, 80, 160))
    assert true_jaccard(a, c) < 0.75 < 0.85 < min(true_jaccard(a, b), true_jaccard(b, c))
    judge(workspace := fetched(tmp_path, [[a, b, c]]))
    assert list(tombstones(workspace)) == ["part-000.jsonl:2"]


def test_short_wordless_and_unspaced_documents_match_only_their_like(tmp_path):
    han = "".join(map(chr, range(0x4E00, 0x4F00)))
    distinct = ["Hello", "Hello world", "world hello", "!!!", "!!!!", "🙂", "🙃", han, han[::-1]]
    repeats = {"HELLO, world!": 2, "!!!": 4, "🙃": 7, han[:100] + "猫" + han[100:]: 8}
    manifest = judge(workspace := fetched(tmp_path, [distinct, ["", " \n", *repeats]])).manifest
    assert {name: row["keeper"] for name, row in tombstones(workspace).items()} == {
        f"part-001.jsonl:{record}": f"part-000.jsonl:{keeper}" for record, keeper in enumerate(repeats.values(), 3)
    }
    assert (manifest.documents, manifest.shards[1].counts.blank) == (13, 2)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("texts", [[], [" "], ["alone"]])
def test_a_corpus_with_nothing_to_compare_loses_nothing(tmp_path, texts, exact):
    manifest = judge(fetched(tmp_path, [texts]), exact=exact).manifest
    assert (manifest.documents, manifest.removed) == (texts.count("alone"), 0)


@pytest.mark.parametrize("exact", [False, True])
def test_verdicts_do_not_depend_on_memory_workers_or_folder(tmp_path, exact):
    texts = families(3, 4000)  # With 1MiB, the judge takes them in four blocks.
    shards = [texts[:1500], texts[1500:]]
    assert_follows_the_rule(small := fetched(tmp_path, shards, "small"), shards, memory=MIB, exact=exact)
    large = fetched(tmp_path, shards, "large")
    printed = summary("dedup", "--dir", large.root, "--workers", 3, "--exact" if exact else "--no-exact")
    assert tombstones(large) == tombstones(small)
    assert printed["manifest_sha256"] == judge(small, memory=MIB, exact=exact).manifest.sha256
    assert (printed["documents"], printed["kept"] + printed["removed"], printed["shards_signed"]) == (4000, 4000, 2)
    assert not small.scratch.exists()


def test_a_disk_that_fills_under_the_judge_stops_it_and_leaves_the_last_verdicts(tmp_path):
    judge(workspace := fetched(tmp_path, [[f"page {n % 39_000}" for n in range(40_000)]]))  # A verdict takes 16 bytes.
    before, limit = tombstones(workspace), partial(resource.setrlimit, resource.RLIMIT_FSIZE, (MIB // 2, MIB // 2))
    done = corpus("dedup", "--dir", workspace.root, "--memory", "1MiB", "--threshold", 0.9, status=1, preexec_fn=limit)
    assert "scratch" in done.stderr and "The disk is full" in done.stderr
    assert tombstones(workspace) == before


@pytest.mark.parametrize("exact", [False, True])
def test_all_of_a_huge_bucket_of_copies_go_to_the_first(tmp_path, exact):
    judge(workspace := fetched(tmp_path, [["one and the same page"] * 20_000]), memory=MIB, exact=exact)
    assert [row["keeper"] for row in tombstones(workspace).values()] == ["part-000.jsonl:1"] * 19_999


def test_pages_with_one_footer_stay_and_their_duplicates_go(tmp_path):
    rng, footer = random.Random(0), prose(0, 1, (100, 100))[0]
    pages = [f"{body} {footer}" for body in prose(1, 3000, (50, 60))]
    shards = [pages, [edited(page, rng, rng.randint(0, 1)) for page in pages[-300:]]]
    found = assert_follows_the_rule(fetched(tmp_path, shards), shards, memory=MIB)
    assert list(found) == names(shards)[3000:]


def test_exact_spares_what_the_estimate_overrates(tmp_path):
    rng, originals = random.Random(0), prose(0, 200, (120, 120))
    shards = [originals, [edited(text, rng, 3) for text in originals]]
    text, workspace = dict(zip(names(shards), shards[0] + shards[1])), fetched(tmp_path, shards)

    def least_alike(**settings):
        judge(workspace, **settings)
        return min(true_jaccard(text[name], text[row["keeper"]]) for name, row in tombstones(workspace).items())

    assert least_alike() < 0.8 <= least_alike(exact=True)


def test_only_width_and_permutations_need_new_signatures(tmp_path):
    shards = [families(0, 100), families(1, 100)]
    workspace = fetched(tmp_path, shards)
    changes = [{}, {}, {"threshold": 0.9}, {"bands": 16}, {"exact": True}, {"shingle_width": 3}, {"num_perm": 64}, {}]
    done = [judge(workspace, **change) for change in changes]
    assert [run.shards_signed for run in done] == [2, 0, 0, 0, 0, 2, 2, 0]
    assert len({run.manifest.sha256 for run in done}) == 6


@pytest.mark.parametrize("pattern", ["dedup/signatures/*.minhash", "dedup/signatures/*.json", "manifests/*.csv"])
def test_damaged_work_is_done_again_and_never_trusted(tmp_path, pattern):
    workspace = fetched(tmp_path, [families(0, 100)])
    expected = judge(workspace).manifest.sha256, tombstones(workspace)
    if pattern.startswith("dedup"):
        judge(workspace, threshold=0.9)
    for path in workspace.root.glob(pattern):
        path.write_bytes(bytes(path.stat().st_size))
    assert (judge(workspace).manifest.sha256, tombstones(workspace)) == expected


@pytest.mark.parametrize("threshold", [0.8, 0.9])
def test_a_changed_shard_stops_dedup_even_with_its_signatures_at_hand(tmp_path, threshold):
    judge(workspace := fetched(tmp_path, [["one"], ["two"]]))
    (workspace.root / workspace.downloaded().shards[1].path).write_bytes(jsonl(["owt"]))
    with pytest.raises(CorpusError, match=r"part-001\.jsonl.*has changed"):
        judge(workspace, threshold=threshold)


@pytest.mark.parametrize("exact", [False, True])
def test_appending_shards_does_only_their_work_and_equals_a_fresh_run(tmp_path, exact):
    texts = families(5, 600)
    shards = [texts[:200], texts[200:400], texts[400:]]
    judge(grown := fetched(tmp_path, shards[:2], "grown"), exact=exact)
    tokenize(grown, TokenizeSettings("bytes"))
    earlier = tombstones(grown)

    def finish(name):
        judged = judge(workspace := fetched(tmp_path, shards, name), exact=exact)
        tokens = tokenize(workspace, TokenizeSettings("bytes"))
        return judged.shards_signed, tokens.shards_tokenized, tokens.manifest.sha256

    assert finish("grown") == (1, 1, finish("fresh")[2])
    assert earlier.items() < tombstones(grown).items()


def test_tombstones_open_in_duckdb_whatever_the_shards_are_called(tmp_path):
    paths = [tmp_path / name for name in ('a, "b".jsonl', "漢:字.jsonl", "x/same.jsonl", "y/same.jsonl")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(jsonl(["the same text"]))
    workspace = Workspace(tmp_path / "data")
    first, *others = (shard.name for shard in download(workspace, DownloadSettings(tuple(map(str, paths))))[0].shards)
    judge(workspace)
    table = duckdb.read_csv(str(workspace.manifests / "tombstones.csv"))
    assert table.columns == ["document", "reason", "keeper", "similarity", "item"]
    assert table.fetchall() == [(f"{name}:1", "duplicate", f"{first}:1", 1.0, None) for name in others]
    assert len({first, *others}) == 4


@pytest.mark.parametrize(("settings", "advice"), [({}, []), ({"threshold": 0.4}, ["64"]), ({"bands": 8}, ["32"])])
def test_bands_too_few_for_the_threshold_are_pointed_out(tmp_path, settings, advice):
    events = []
    judge(fetched(tmp_path, [["text"]]), progress=events.append, **settings)
    assert [event.rstrip(".").split("--bands ")[-1] for event in events if isinstance(event, str)] == advice
