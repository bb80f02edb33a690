"""hf:// sources, against a loopback Hub."""

import hashlib
import json
import random
import subprocess
import sys

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import retry
from corpus_cli.core.net.lists import read_entries
from corpus_cli.core.net.sources import resolve
from corpus_cli.core.settings import DownloadSettings, Network
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download import download
from tests.servers.hub import TOKEN
from tests.support import corpus

CONVERSION = "refs/convert/parquet"
CARD = {
    "configs": [
        {"config_name": "en", "default": True, "data_files": "en/*.jsonl"},
        {"config_name": "all", "data_files": ["fr/**", "en/**/*.jsonl"]},
        {"config_name": "fr", "data_dir": "fr", "data_files": [{"split": "test", "path": "t*"}]},
    ]
}
TREE = ["README.md", "en/a b#%.jsonl", "en/b.jsonl", "en/more/c.jsonl", "fr/a.00.zst", "fr/t.jsonl"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)


def files(*paths):
    """Files that each hold their own path. Every other one is large enough for LFS."""
    return {path: path.encode().ljust(0 if index % 2 else 2000) for index, path in enumerate(paths)}


@pytest.fixture
def take(hub, tmp_path):
    def take(*sources, **settings):
        settings = DownloadSettings(sources, network=Network(retries=2), **settings)
        shards = download(Workspace(tmp_path / "data"), settings).manifest.shards
        return [(tmp_path / "data" / shard.path).read_text().strip() for shard in shards]

    return take


@pytest.fixture
def listed(hub, tmp_path):
    def listed(source, folder="listings", **options):
        """The paths that a source resolves to, what the user is told, and its pinned spelling."""
        told, network = [], Network(retries=0)
        found, pins = resolve(
            read_entries([source], network), tmp_path / folder, network, progress=told.append, **options
        )
        return [file.url.split("/", 5)[5] for file in found], " ".join(told), pins[source]

    return listed


def test_the_real_client_accepts_the_loopback_hub(hub, tmp_path):
    published, hub.page_size = files(*TREE), 2
    commit = hub.publish("org/set", published, card=CARD, gated=True)
    script = f"""
import huggingface_hub as client
options = dict(repo_id="org/set", repo_type="dataset", token="{TOKEN}")
client.auth_check(**options)
info = client.dataset_info("org/set")
print(info.sha, len(info.card_data["configs"]))
for file in client.list_repo_tree(recursive=True, **options):
    if hasattr(file, "lfs"):
        client.hf_hub_download(filename=file.path, local_dir="got", cache_dir="cache", **options)
        print(file.lfs and file.lfs.sha256)
"""
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    hashes = [hashlib.sha256(data).hexdigest() if len(data) == 2000 else "None" for data in published.values()]
    assert shown == [commit, "3", *hashes]
    assert {path: (tmp_path / "got" / path).read_bytes() for path in TREE} == published


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("datasets/org/set", TREE[1:]),
        ("datasets/org/set/en/", TREE[1:4]),
        ("datasets/org/set/en/*.jsonl", TREE[1:3]),
        ("datasets/org/set/**/[bc].jsonl", TREE[2:4]),
        ("datasets/org/set@main/en/a b#%.jsonl", TREE[1:2]),
        ("datasets/org/set/README.md", TREE[:1]),
        ("datasets/org/set@refs/pr/1/*.jsonl", ["old.jsonl"]),
        ("datasets/org/set@refs%2Fpr%2F1/old.jsonl", ["old.jsonl"]),
        ("datasets/org/set@~parquet/en", ["en/train/0000.parquet"]),
        ("org/set/train", TREE[1:3]),
        ("org/set@~original/en/train", TREE[1:3]),
        ("org/set/all/train", TREE[4:] + TREE[1:4]),
        ("org/set@main/fr/test", TREE[5:]),
        ("org/set@~parquet/train", ["en/train/0000.parquet"]),
        (f"org/set@{CONVERSION}/en/train", ["en/train/0000.parquet"]),
    ],
)
def test_both_spellings_give_their_files_pinned_to_a_commit(hub, take, tmp_path, source, expected):
    hub.page_size = 2
    commits = [
        hub.publish("org/set", files(*TREE), card=CARD),
        hub.publish("org/set", files("old.jsonl"), "refs/pr/1"),
        hub.publish("org/set", files("en/train/0000.parquet", "fr/train/0000.parquet"), CONVERSION),
    ]
    assert take(f"hf://{source}") == expected
    pinned = [shard.source for shard in Workspace(tmp_path / "data").downloaded().shards]
    assert pinned in [[f"hf://datasets/org/set@{commit}/{path}" for path in expected] for commit in commits]


@pytest.mark.parametrize(
    ("split", "wanted", "others"),
    [
        ("odd", ["data/odd-00000-of-00001.parquet"], ["data/train-00000-of-00001.parquet", "odd.jsonl"]),
        ("validation", ["dev/train.jsonl"], ["training/a.jsonl", "dev.jsonl"]),
        ("test", ["c4-test.0.json.gz", "eval_1.jsonl"], ["contest.jsonl", "train.jsonl"]),
        ("train", ["a.jsonl", "b/c.zst"], ["README.md", "load.py", "logo.png", "dataset_infos.json"]),
    ],
)
def test_without_a_card_the_names_of_files_decide_their_split(hub, take, split, wanted, others):
    hub.publish("org/set", files(*wanted, *others))
    assert take(f"hf://org/set/{split}") == wanted


# The files that datasets 5.2 takes, and those that it leaves, for a split.
LAYOUTS = [
    ("train", ["a.jsonl", "b.jsonl"], ["config.json", "all.parquet", "notes.txt", "dataset_infos.json"]),
    ("train", ["a.parquet"], ["a.jsonl", "a.csv", "a.arrow"]),
    ("train", ["a.csv", "b.tsv.gz", "c.csv"], ["stats.json", "dummy_data.zip", "__cache/d.csv"]),
    ("train", ["a.txt", "b.txt.gz"], ["meta.json", "x.xml"]),
    ("train", ["a.json.gz", "b.jsonl", "c.jsonl", "d.zip"], ["e.csv", ".hidden/f.jsonl"]),
    ("train", ["a.zip", "b.zip"], ["README.md"]),
    ("train", ["a.txt"], ["metadata.jsonl"]),
    ("test", ["test/data-00000-of-00001.arrow"], ["test/state.json", "test/dataset_info.json", "train/a.arrow"]),
    ("test", ["data/test-00000-of-00001.parquet"], ["data/train-00000-of-00001.parquet", "test.jsonl"]),
    ("validation", ["dev.csv", "my_val.csv"], ["train.csv", "dev.txt", "devices.csv"]),
    ("en/train", ["en/a.jsonl", "en/more/b.jsonl"], ["fr/a.jsonl", "a.jsonl", "en2/a.jsonl"]),
    ("data/en/test", ["data/en/test.jsonl"], ["data/en/train.jsonl", "data/fr/test.jsonl"]),
]


@pytest.mark.parametrize(("split", "wanted", "others"), LAYOUTS)
def test_files_are_picked_as_datasets_picks_them(hub, listed, split, wanted, others):
    hub.publish("org/set", files(*wanted, *others))
    paths, _, pinned = listed(f"hf://org/set/{split}")
    assert paths == wanted == listed(pinned, "elsewhere")[0]


def test_what_is_left_out_is_told_each_time(hub, listed):
    hub.publish("org/set", files("a.jsonl", "b.jsonl", "all.parquet", "config.json"))
    for _ in range(2):
        assert "all.parquet, config.json" in listed("hf://org/set/train")[1]
    paths, told, _ = listed("hf://datasets/org/set")
    assert paths == ["a.jsonl", "all.parquet", "b.jsonl"] and "config.json" in told
    assert listed("hf://datasets/org/set/config.json")[0] == ["config.json"]


def test_a_card_may_name_several_formats_and_a_glob_takes_one(hub, listed):
    card = {"configs": [{"config_name": "default", "data_files": ["a/*.jsonl", "b/*", "config.json"]}]}
    hub.publish("org/set", files("a/1.jsonl", "b/1.parquet", "b/stats.json", "b/config.json", "config.json"), card=card)
    assert listed("hf://org/set/train")[0] == ["a/1.jsonl", "b/1.parquet", "config.json"]


@pytest.mark.parametrize("beside", [[], ["urls/v1_6.txt", "urls/v1_7.txt"], ["urls.json", "sample/a.json.gz"]])
def test_a_loading_script_is_refused_with_its_lists_unless_there_is_a_conversion(hub, listed, beside):
    commit = hub.publish("org/set", files("README.md", "set.py", *beside))
    for source in ("org/set/train", "org/set/urls/train", f"org/set@{commit}/train", "datasets/org/set"):
        with pytest.raises(CorpusError, match=r"loading script, set\.py.*hf://datasets/org/set/GLOB"):
            listed(f"hf://{source}")
    converted = ["default/train/0000.parquet", "urls/train/0000.parquet"]
    hub.publish("org/set", files(*converted), CONVERSION)
    assert listed("hf://org/set/train")[0] + listed("hf://org/set/urls/train")[0] == converted


def test_records_beside_a_loading_script_are_taken(hub, listed):
    hub.publish("org/set", files("set.py", "a.jsonl.zst", "b.json.gz"))
    assert listed("hf://org/set/train")[0] == listed("hf://datasets/org/set")[0] == ["a.jsonl.zst", "b.json.gz"]


def test_a_lock_keeps_the_files_that_earlier_rules_took(hub, listed):
    mixed = ["a.jsonl", "b.jsonl", "c.parquet"]
    parts = [f"en/train-part{part}/0000.parquet" for part in (2, 10)]
    hub.publish("org/set", files("en/a.csv", *mixed))
    for source, paths, ref in (("train", mixed, "main"), ("en/train", parts, CONVERSION)):
        commit = hub.publish("org/set", files(*paths), ref)
        locked = [f"hf://datasets/org/set@{commit}/{path}" for path in paths]
        assert listed(f"hf://org/set/{source}", commits=locked)[0] == paths


def test_the_conversion_stands_in_for_other_formats_and_a_partial_one_must_be_asked_for(hub, take):
    whole = [f"default/train-part{part}/0000.parquet" for part in (0, 2, 10)]
    cut = ["default/partial-test/0000.parquet"]
    commit = hub.publish("org/set", files("train.xml", "test.xml"))
    hub.publish("org/set", files(*whole, *cut), CONVERSION)
    assert take("hf://org/set/train") == whole
    for source in ("hf://org/set/test", "hf://datasets/org/set@~parquet/default/*test/*"):
        with pytest.raises(CorpusError, match="--allow-partial"):
            take(source)
        assert take(source, allow_partial=True) == cut
    for revision, message in {"~original": r"train\.xml", commit: "follows main alone"}.items():
        with pytest.raises(CorpusError, match=message):
            take(f"hf://org/set@{revision}/train")


@pytest.mark.parametrize(
    ("source", "token", "message"),
    [
        ("org/gated/train", None, "is gated; accept its terms"),
        ("org/gated/train", "hf_other", "is gated; accept its terms"),
        ("org/private/train", None, "private or does not exist"),
        ("org/private/train", "hf_other", "does not accept your token"),
        ("org/none/train", TOKEN, "was not found"),
        ("org/set@v9/train", None, "no such revision"),
        ("org/set/enn/train", None, "no config 'enn'; did you mean 'en'"),
        ("org/set/fr/tests", None, "no split 'tests'; did you mean 'test'"),
        ("org/set@~parquet/train", None, "no Parquet conversion"),
        ("datasets/org/set/de/*", None, "no file that matches"),
    ],
)
def test_each_refusal_has_its_own_message_and_stops_no_other_source(hub, take, monkeypatch, source, token, message):
    hub.publish("org/set", files(*TREE), card=CARD)
    for kind in ("gated", "private"):
        hub.publish(f"org/{kind}", files("a.jsonl"), **{kind: True})
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(CorpusError, match=f"1 of 2 shards failed:\n  hf://{source[:8]}.*{message}"):
        take(f"hf://{source}", "hf://datasets/org/set/en/b.jsonl")
    assert hub.requests("cdn")


@pytest.mark.parametrize("kept_in", ["variable", "login"])
def test_the_token_goes_to_the_hub_alone_and_is_never_stored(hub, tmp_path, monkeypatch, kept_in):
    hub.publish("org/set", files("a.jsonl", "b.jsonl"), private=True, gated=True)
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if kept_in == "login":
        (tmp_path / "hf-token").write_text(TOKEN + "\n")
    else:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    done = corpus("download", "hf://org/set/train", "--no-dedup", "--dir", tmp_path / "data")
    logins = {(seen.kind, seen.authorization) for seen in hub.seen}
    assert logins == {("api", f"Bearer {TOKEN}"), ("resolve", f"Bearer {TOKEN}"), ("cdn", None)}
    stored = "".join(path.read_text() for path in tmp_path.glob("data/**/*") if path.is_file())
    assert "Secret" not in done.stdout + done.stderr + stored


def test_a_listing_is_kept_until_refresh_and_works_offline(hub, take, monkeypatch):
    hub.publish("org/set", files("a.jsonl"))
    assert take("hf://org/set/train") == ["a.jsonl"]
    hub.publish("org/set", files("a.jsonl", "b.jsonl"))
    hub.seen.clear()
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert take("hf://org/set/train") == ["a.jsonl"]
        with pytest.raises(CorpusError, match="HF_HUB_OFFLINE"):
            take("hf://org/other/train")
    assert take("hf://org/set/train") == ["a.jsonl"]
    assert not hub.seen
    assert take("hf://org/set/train", refresh=True) == ["a.jsonl", "b.jsonl"]
    assert not hub.requests("cdn")


def test_a_listing_with_any_bit_flipped_is_mended(hub, take, tmp_path):
    hub.publish("org/set", files("a.jsonl", "b.jsonl"))
    take("hf://org/set/train")
    manifest, rng = Workspace(tmp_path / "data").downloaded(), random.Random(0)
    for _ in range(25):
        for path in tmp_path.glob("data/listings/*.json"):
            data = bytearray(path.read_bytes())
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            path.write_bytes(data)
        take("hf://org/set/train")
        assert Workspace(tmp_path / "data").downloaded() == manifest


@pytest.mark.parametrize("has_checksum", [True, False])
def test_an_edited_listing_neither_drops_a_file_nor_moves_the_commit(hub, take, tmp_path, monkeypatch, has_checksum):
    commit = hub.publish("org/set", files("a.jsonl", "b.jsonl"))
    take("hf://org/set/train")
    hub.publish("org/set", files("new.jsonl"))

    def rewrite(count):
        for path in tmp_path.glob("data/listings/*.json"):
            listing = json.loads(path.read_text())
            listing = (
                listing if has_checksum else {"pinned": listing["pinned"], "files": listing["files"], "version": 1}
            )
            path.write_text(json.dumps(listing | {"files": listing["files"][:count]}))

    rewrite(2)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert take("hf://org/set/train") == ["a.jsonl", "b.jsonl"]
    rewrite(1)
    if has_checksum:
        with pytest.raises(CorpusError, match=r"was edited or is damaged.*name the commit"):
            take("hf://org/set/train")
    assert take(f"hf://org/set@{commit}/train" if has_checksum else "hf://org/set/train") == ["a.jsonl", "b.jsonl"]


def test_many_lines_for_one_data_set_ask_the_hub_once(hub, take):
    paths = [f"{index}.jsonl" for index in range(9)]
    hub.publish("org/set", files(*paths))
    assert take(*(f"hf://datasets/org/set/{path}" for path in paths), "hf://org/none/train", limit=9) == paths
    assert len(hub.requests("api")) == 2


@pytest.mark.parametrize("path", ["lfs.jsonl", "git.jsonl"])
def test_bytes_that_differ_from_the_listed_hash_are_refused(hub, take, path):
    published = files("lfs.jsonl", "git.jsonl")
    hub.publish("org/set", published)
    hub.interfere = lambda exchange, kind: kind == "resolve" and exchange.reply_file(published[path].upper())
    with pytest.raises(CorpusError, match="its sha256 is"):
        take(f"hf://datasets/org/set/{path}")


def test_rate_limits_drops_and_expired_signatures_are_got_past(hub, take):
    published = files("a.jsonl")
    hub.publish("org/set", published)
    faults = {
        "api": [(429, b"", {"RateLimit": '"api";r=0;t=0'}), (502,)],
        "cdn": [(200, published["a.jsonl"][:700], {"Content-Length": 2000, "Connection": "close"}), (403,)],
    }
    hub.interfere = lambda exchange, kind: faults.get(kind) and not exchange.reply(*faults[kind].pop(0))
    assert take("hf://org/set/train") == ["a.jsonl"]
    assert [seen.range for seen in hub.requests("resolve")] == [None, "bytes=700-", "bytes=700-"]
