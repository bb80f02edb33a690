"""--discard-raw gives the data set of a run that keeps raw shards, in the room that the kept text needs."""

import json
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

import corpus_cli as api
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import FilterManifest
from corpus_cli.stages.download import taking
from tests import warcs
from tests.servers.crawl import Crawl
from tests.support import CORPUS, corpus, jsonl, prose, summary
from tests.test_web import exported

RECIPE = Path(__file__).parents[1] / "configs/common-crawl.toml"


def took(server):
    """The shards that were asked for since the last call."""
    paths, server.seen = server.seen, []
    return sorted(path[1:] for path in paths if "paths" not in path)


def write_recipe(folder, url, discard=True):
    """The project's own recipe, with a block list, a validation split and the built-in tokenizer."""
    text = re.sub(r"https://\S+paths.gz", url, RECIPE.read_text()).replace("# block-urls", "block-urls")
    text = text.replace('"openai-community/gpt2"', '"bytes"\nvalidation-fraction = 0.3')
    (folder / "blocked.txt").write_text("spam.example\n")
    (path := folder / f"{discard}.toml").write_text(text if discard else text.replace("discard-raw = true", ""))
    return path


@pytest.fixture(scope="module")
def served():
    with Crawl(warcs.crawl(3)) as server:
        yield server


@pytest.fixture(scope="module")
def whole(served, tmp_path_factory):
    """An unbroken run that keeps its raw shards."""
    folder = tmp_path_factory.mktemp("whole")
    api.build(
        workspace := api.Workspace(folder / "data"), api.read_recipe(write_recipe(folder, served.list_url, False))
    )
    ledger = api.status(workspace).ledger
    assert (ledger["not_html"], ledger["filtered"], ledger["duplicates"], ledger["kept"]) == (3, 6, 3, 36)
    return workspace


@pytest.fixture
def lean(served, whole, tmp_path):
    api.build(workspace := api.Workspace(tmp_path / "data"), api.read_recipe(write_recipe(tmp_path, served.list_url)))
    took(served)
    return workspace


def bulk(workspace):
    """The files that hold raw or unfiltered text."""
    patterns = ("raw/*.gz", "raw/*.jsonl", "pages/*.zst", "filter/text/*")
    return [path for pattern in patterns for path in workspace.root.glob(pattern)]


def test_each_shard_is_let_go_before_the_next_is_fetched_and_the_hashes_are_the_same(served, whole, tmp_path):
    workspace, held = api.Workspace(tmp_path / "data"), []
    took(served)
    served.refuse = lambda _: held.extend(bulk(workspace))
    recipe = api.read_recipe(write_recipe(tmp_path, served.list_url))
    for fetched in (sorted(warcs.crawl(3)), []):
        api.build(workspace, recipe)
        assert (took(served), held, bulk(workspace)) == (fetched, [], [])
        assert api.status(workspace) == api.status(whole)
        api.prune(workspace)
        api.verify(workspace)
    served.refuse = lambda _: None
    assert exported(workspace) == exported(whole)


def test_the_recipe_gives_the_unbroken_hashes_through_throttling_and_kills(whole, tmp_path):
    progressed = threading.Event()

    def throttle(path):
        return 503 if len(server.seen) in (3, 6) else "paths" not in path and progressed.set()

    with Crawl(warcs.crawl(3)) as server:
        server.refuse = throttle
        command = ["build", write_recipe(tmp_path, server.list_url), "--dir", tmp_path / "data", "--workers", "2"]
        for pause in (0.0, 0.15, 0.4):
            progressed.clear()
            with subprocess.Popen([*CORPUS, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                while process.poll() is None and not progressed.wait(0.01):
                    pass
                time.sleep(pause)
                process.send_signal(signal.SIGKILL)
        corpus(*command)
    workspace = api.Workspace(tmp_path / "data")
    assert (api.status(workspace), bulk(workspace)) == (api.status(whole), [])
    api.verify(workspace)


def test_a_stricter_filter_fetches_nothing_and_a_looser_one_what_it_needs(served, whole, lean, tmp_path):
    steps, copy = lean.last(FilterManifest).settings.common, api.Workspace(tmp_path / "copy")
    api.build(copy, api.read_recipe(write_recipe(tmp_path, served.list_url, False)))
    took(served)
    loose = ("gopher_short_doc=off", "too_few_sentences=off", "top_2_gram=off", "top_3_gram=off", "top_4_gram=off")
    for change, fetches in [
        ({"where": "url not like '%/3'"}, 0),
        ({"where": "text not like '%example.%'"}, 0),
        ({"set": loose}, 3),
        ({"mask_pii": False, "where": "text like '%mail.com%'"}, 3),
        ({"mask_pii": False, "where": "text not like '%mail.com%'"}, 0),
    ]:
        for workspace in (lean, copy):
            api.filter(workspace, replace(steps, **change))
            api.dedup(workspace)
        assert (len(took(served)), bulk(lean)) == (fetches, [])
        assert api.status(lean).stages["dedup"] == api.status(copy).stages["dedup"]
        assert exported(lean) == exported(copy)


def test_what_needs_text_that_was_let_go_says_so_and_then_gets_it(served, whole, lean):
    short, settings = "https://short.example/1", api.TokenizeSettings("bytes")
    assert api.show(lean, "https://site0.example/0").text == api.show(whole, "https://site0.example/0").text
    assert api.explain(lean, short).reason == api.explain(whole, short).reason
    assert api.stats(lean, "domain") == api.stats(whole, "domain")
    assert list(api.find(lean, text="garden")) == list(api.find(whole, text="garden"))
    api.report(lean, lean.root / "report.html")
    for look in (lambda: api.show(lean, short), lambda: api.find(lean, text="garden", removed=True)):
        with pytest.raises(CorpusError, match="let go by --discard-raw"):
            look()
    api.restore(lean, [short])
    with pytest.raises(CorpusError, match="run `corpus filter`"):
        api.tokenize(lean, settings)
    api.filter(lean)
    assert (took(served), api.tokenize(lean, settings).manifest.documents) == (["part-1.warc.gz"], 37)
    assert api.show(lean, short).text == api.show(whole, short).text


def test_a_restore_can_be_undone_when_its_shard_is_gone_for_good(served, whole, lean, monkeypatch):
    api.restore(lean, ["https://short.example/1"])
    monkeypatch.setattr(served, "refuse", lambda _: 404)
    with pytest.raises(CorpusError, match=r"needed again, but HTTP 404.*`corpus restore --undo part-1\.warc\.gz:6`"):
        api.filter(lean)
    api.restore(lean, ["part-1.warc.gz:6"], undo=True)
    assert exported(lean) == exported(whole)


def test_keep_raw_for_one_subset_brings_back_the_shards_of_all(served, tmp_path):
    workspace = api.Workspace(tmp_path / "data")
    with pytest.raises(CorpusError, match="give --keep-raw"):
        api.download(workspace, api.DownloadSettings((served.urls[0],), discard_raw=True, cache_dir=str(tmp_path)))
    assert not api.download(workspace, api.DownloadSettings((served.urls[0],), subset="a")).manifest.discard_raw
    filters = api.Filters(api.FilterSettings(where="bytes > 999"))
    api.download(workspace, api.DownloadSettings((served.urls[1],), subset="b", discard_raw=True), filters=filters)
    api.filter(workspace, filters)
    assert (bulk(workspace), api.prune(workspace)) == ([], [])
    api.download(workspace, api.DownloadSettings(subset="b", discard_raw=False))
    assert len(list(workspace.raw.glob("*.gz"))) == 2
    api.verify(workspace)


def test_a_source_that_changed_after_it_was_let_go_is_not_swapped_in_unsaid(tmp_path):
    workspace, told = api.Workspace(tmp_path / "data"), []
    with Crawl({"a.jsonl": jsonl(prose(1, 2))}) as server:
        settings = api.DownloadSettings(tuple(server.urls), discard_raw=True)
        api.download(workspace, settings, filters=api.Filters(api.FilterSettings(where="bytes > 1")))
        server.files["a.jsonl"] = jsonl(prose(2, 2))
        with pytest.raises(CorpusError, match="sha256"):
            api.download(workspace, api.DownloadSettings(discard_raw=False))
        api.download(workspace, replace(settings, discard_raw=False), progress=told.append)
    assert any("changed since they were let go" in str(line) for line in told)


def test_a_first_download_goes_on_with_the_flags_that_it_began_with(tmp_path):
    files = {f"{n}.jsonl": jsonl([warcs.page(warcs.paragraphs(n))]) for n in range(3)}
    (listed := tmp_path / "paths.txt").write_text("\n".join(files))
    workspace = api.Workspace(tmp_path / "data")
    with Crawl(files) as server:
        server.refuse = lambda path: 404 if path == "/1.jsonl" else None
        read = api.ReadSettings(extract_html=True)
        with pytest.raises(CorpusError, match="1 of 2 shards failed"):
            api.download(workspace, api.DownloadSettings((str(listed),), read, limit=2, base_url=f"{server.url}/"))
        server.refuse = lambda _: None
        corpus("download", "--no-dedup", "--dir", workspace.root)
    assert [one["text"] for one in exported(workspace)] == ["\n\n".join(warcs.paragraphs(n)) for n in range(2)]


def test_a_recipes_download_does_not_go_on_without_its_filter(served, tmp_path, monkeypatch):
    workspace = api.Workspace(tmp_path / "data")
    monkeypatch.setattr(served, "refuse", lambda path: None if "paths" in path else 404)
    with pytest.raises(CorpusError, match="3 of 3 shards failed"):
        api.build(workspace, api.read_recipe(write_recipe(tmp_path, served.list_url)))
    with pytest.raises(CorpusError, match="run that `corpus build` again"):
        api.download(workspace)


def test_damage_to_what_is_kept_is_found_and_mended_from_the_source(served, whole, lean):
    kept = lean.root / lean.last(FilterManifest).shards[2].kept.path
    kept.write_bytes(kept.read_bytes()[:-1] + b"!")
    for use in (api.verify, exported):
        with pytest.raises(CorpusError, match=rf"{kept.name}.*has changed"):
            use(lean)
    api.filter(lean)
    assert (took(served), exported(lean)) == (["part-2.warc.gz"], exported(whole))


def test_a_lock_rebuilds_in_the_same_room_and_keep_raw_brings_the_shards_back(served, whole, lean, tmp_path):
    lock = api.pin(lean, tmp_path / "crawl.lock")
    api.build(again := api.Workspace(tmp_path / "again", lock), api.recipe_of(lock))
    assert (api.status(again), bulk(again)) == (api.status(whole), [])
    corpus("download", "--keep-raw", "--dir", lean.root, "--workers", "1")
    assert api.status(lean) == api.status(whole)
    assert api.show(lean, "https://short.example/1") == api.show(whole, "https://short.example/1")


def test_with_no_filter_the_pages_stay_and_a_users_own_files_are_never_deleted(tmp_path):
    files = warcs.crawl(1) | {"notes.jsonl": jsonl(prose(1, 5))}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    workspace = api.Workspace(tmp_path / "data")
    done = summary("download", *(tmp_path / name for name in files), "--discard-raw", "--dir", workspace.root)
    assert (done["dedup"]["documents"], sorted(path.suffix for path in bulk(workspace))) == (20, [".jsonl", ".zst"])
    api.verify(workspace)
    before = exported(workspace)
    api.filter(workspace, api.FilterSettings(where="bytes > 0"))
    api.dedup(workspace)
    assert (exported(workspace), bulk(workspace)) == (before, [])
    assert {name: (tmp_path / name).read_bytes() for name in files} == files
    api.clear_filter(workspace)
    with pytest.raises(CorpusError, match="run `corpus download`"):
        api.dedup(workspace)
    api.download(workspace)
    api.dedup(workspace)
    assert exported(workspace) == before
    assert json.loads((workspace.manifests / "download.json").read_text())["discard_raw"]


def test_conversations_and_cut_passages_come_through_as_from_the_raw_shards(tmp_path):
    line, texts = " ".join(prose(0, 1, (20, 20))), prose(1, 6)
    turns = [
        [{"role": "user", "content": f"{text} me@mail.com"}, {"role": "assistant", "content": line}] for text in texts
    ]
    records = [{"text": one, "n": 1} for one in turns[:3]] + [{"text": f"{text}\n{line}", "n": 2} for text in texts[3:]]
    (source := tmp_path / "a.jsonl").write_text("".join(json.dumps(one) + "\n" for one in [{"text": "x"}, *records]))
    filters, results = api.Filters(api.FilterSettings(where="bytes > 1", mask_pii=True)), []
    for discard in (False, True):
        workspace = api.Workspace(tmp_path / str(discard))
        api.download(workspace, api.DownloadSettings((str(source),), discard_raw=discard), filters=filters)
        api.filter(workspace, filters)
        api.dedup(workspace, api.DedupSettings(passages=True, exact=True))
        results.append((api.status(workspace), exported(workspace), api.show(workspace, "a.jsonl:2").messages))
    assert results[0] == results[1] and bulk(workspace) == []
    assert results[1][1][-1]["text"] == texts[-1] and "me@mail.com" not in results[1][2][0]["content"]


def test_the_filter_fetches_a_shard_again_with_the_patience_of_its_download(tmp_path):
    workspace, steps = api.Workspace(tmp_path / "data"), api.FilterSettings(where="bytes < 0")
    with Crawl({"a.jsonl": jsonl(prose(1, 2))}) as server:
        settings = api.DownloadSettings(tuple(server.urls), discard_raw=True, network=api.Network(patience=0))
        api.download(workspace, settings, filters=api.Filters(steps))
        server.refuse = lambda _: len(server.seen) == 2 and 500
        with pytest.raises(CorpusError, match=r"needed again, but HTTP 500 \(gave up after 1 try"):
            api.filter(workspace, replace(steps, where="bytes > 0"))


def test_a_shard_that_has_just_arrived_is_not_read_only_to_find_that_it_is_there(tmp_path, monkeypatch):
    hashed, sha256_of = [], taking.sha256_of
    monkeypatch.setattr(taking, "sha256_of", lambda path: hashed.append(path) or sha256_of(path))
    with Crawl({"a.jsonl": jsonl(prose(1, 2))}) as server:
        api.download(workspace := api.Workspace(tmp_path), api.DownloadSettings(tuple(server.urls), discard_raw=True))
    assert (hashed, api.verify(workspace)) == ([], 1)


def test_going_between_a_lock_and_none_fetches_nothing(tmp_path):
    with Crawl(warcs.crawl(1)) as server:
        fetch = api.DownloadSettings(tuple(server.urls), dedup=False, discard_raw=True)
        api.build(api.Workspace(tmp_path / "a"), api.Recipe(fetch, tokenize=api.TokenizeSettings("bytes")))
        api.pin(api.Workspace(tmp_path / "a"), lock := tmp_path / "a.lock")
        api.download(api.Workspace(tmp_path / "b", lock), fetch)
        assert len(took(server)) == 2
        for root in (tmp_path / "a", tmp_path / "b"):  # One began without the lock, and one with it.
            for its, settings in ((lock, fetch), (None, fetch), (lock, replace(fetch, sources=()))):
                assert api.download(api.Workspace(root, its), settings).bytes_fetched == 0
            assert (took(server), list(root.glob("raw/*.gz"))) == ([], [])
