"""s3:// sources, against a moto server on loopback."""

import random

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import retry, stores
from corpus_cli.core.settings import DownloadSettings, Network
from corpus_cli.core.tasks import Step
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download import download
from tests.servers.buckets import moto_s3

KEYS = ["set/a b.jsonl", "set/b.jsonl", "set/deep/c.jsonl", "set2/d.jsonl"]
DATA = random.Random(0).randbytes(4500)


@pytest.fixture(scope="module")
def s3():
    with moto_s3() as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores, "PIECE", 1000)
        patch.setattr(retry, "FIRST_DELAY", 0.001)
        client.create_bucket(Bucket="bucket")
        for key in [*KEYS, "set/_SUCCESS", "set/deep/"]:
            client.put_object(Bucket="bucket", Key=key, Body=key.encode() * (not key.endswith("/")))
        yield lambda key, data: client.put_object(Bucket="bucket", Key=key, Body=data)


def take(root, *sources, midway=lambda: None):
    """What the shards hold, and the bytes fetched. `midway` is called once, while the third piece arrives."""
    calls = [midway]

    def progress(step):
        if isinstance(step, Step) and step.done > 2000 and calls:
            calls.pop()()

    done = download(Workspace(root), DownloadSettings(sources, network=Network(retries=1)), progress=progress)
    return [(root / shard.path).read_bytes() for shard in done.manifest.shards], done.bytes_fetched


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("path", "keys"),
    [(KEYS[0], KEYS[:1]), ("set", KEYS[:3]), ("set/", KEYS[:3]), ("set/*.jsonl", KEYS[:2]), ("**/*.jsonl", KEYS)],
)
def test_an_object_a_prefix_and_a_glob_give_their_files_in_order(s3, tmp_path, path, keys):
    assert take(tmp_path, f"s3://bucket/{path}")[0] == [key.encode() for key in keys]


@pytest.mark.parametrize("changes", [False, True])
def test_an_object_resumes_unless_it_has_changed(s3, tmp_path, changes):
    s3("big", DATA)
    with pytest.raises(KeyboardInterrupt):
        take(tmp_path, "s3://bucket/big", midway=press_ctrl_c)
    data = DATA[::-1] if changes else DATA
    s3("big", data)
    assert take(tmp_path, "s3://bucket/big") == ([data], len(DATA) - (0 if changes else 2000))
    assert take(tmp_path, "s3://bucket/big") == ([data], 0)
    s3("big", b"")
    assert take(tmp_path, "s3://bucket/big") == ([b""], 0)


def test_two_versions_of_an_object_are_never_joined(s3, tmp_path):
    s3("big", DATA)
    with pytest.raises(CorpusError, match="s3://bucket/big: the file has changed"):
        take(tmp_path, "s3://bucket/big", midway=lambda: s3("big", DATA[::-1]))
    assert take(tmp_path, "s3://bucket/big")[0] == [DATA[::-1]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("s3://bucket/none", "no such bucket or object"),
        ("s3://none/a", "no such bucket or object"),
        ("s3://bucket/*.none", "no data files"),
        (f"s3://bucket/set2/d.jsonl {'0' * 64}", "its sha256 is"),
    ],
)
def test_a_source_that_fails_is_named_and_stops_no_other(s3, tmp_path, source, message):
    with pytest.raises(CorpusError, match=f"1 of 2 shards failed:\n  s3://.*{message}"):
        take(tmp_path, source, "s3://bucket/set/b.jsonl")
    assert take(tmp_path, "s3://bucket/set/b.jsonl") == ([b"set/b.jsonl"], 0)
