"""Bad networks end in the right bytes or a clear error."""

import gzip
import hashlib
import json
import multiprocessing
import os
import random
import signal
import time
import traceback
from email.utils import formatdate

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import retry
from corpus_cli.core.settings import DownloadSettings, Network
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download import download
from tests.servers.base import Server
from tests.servers.faults import HARSH, MILD, FaultServer

INTERVAL = 16_384
DATA = random.Random(0).randbytes(100_000)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)


@pytest.fixture
def server():
    with FaultServer() as server:
        yield server


def take(root, *sources, retries=3, timeout=30, **settings):
    """The bytes of the first shard."""
    settings = DownloadSettings(sources, network=Network(retries, timeout, INTERVAL), **settings)
    return (root / download(Workspace(root), settings).manifest.shards[0].path).read_bytes()


def run_until_killed(server, root, source):
    """The exit status of a forked download: 0 done, 1 a clear error, 2 any other error, or minus a signal."""

    def child():
        try:
            take(root, source, timeout=0.1)
        except CorpusError:
            os._exit(1)
        except BaseException:
            traceback.print_exc()
            os._exit(2)
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=child)
    server.kill_now.clear()
    process.start()
    while process.is_alive() and not server.kill_now.wait(0.002):
        pass
    process.kill()
    process.join()
    return process.exitcode


def play(server, root, seed):
    """Run one schedule to its end, and return the exit status of each run."""
    rng = random.Random(seed)
    data, is_mild, is_pinned = rng.randbytes(rng.randint(1, 8 * INTERVAL)), rng.random() < 0.4, rng.random() < 0.3
    faults = rng.choices(MILD + ("kill",) * 5 + (() if is_mild else HARSH), k=rng.randint(2, 8))
    faults.insert(0, rng.choice(["drop", "kill"]))  # So that the others meet a download in flight.
    server.schedule(data, faults, rng.choice(["etag", "date"] + ([] if is_mild else ["weak", "none"])), seed)
    suffix, statuses, on_disk = f" {hashlib.sha256(data).hexdigest()}" * is_pinned, [], 0
    for run in range(40):
        query, was_calm = f"Signature={seed}-{run}", not server.faults
        statuses.append(run_until_killed(server, root, f"{server.url}/shard?{query}{suffix}"))
        assert statuses[-1] in (0, 1, -signal.SIGKILL), seed
        starts = [start for asked, start in server.starts if asked == query]
        assert all(start >= on_disk - INTERVAL for start in starts[: None if is_mild else 1]), seed
        if statuses[-1] == 0:
            [shard] = json.loads((root / "manifests/download.json").read_text())["shards"]
            stored = (root / shard["path"]).read_bytes()
            assert shard["sha256"] == hashlib.sha256(stored).hexdigest(), seed
            if "gzip" in faults and not is_pinned and stored.startswith(b"\x1f\x8b"):
                stored = gzip.decompress(stored)
            assert stored in ([data] if is_pinned else server.versions), seed
            return statuses
        on_disk = 0
        for partial in root.glob("raw/*.partial"):
            # To start over, it deletes the checkpoint and then the bytes. A kill may fall between the two.
            if is_mild or statuses[-1] != -signal.SIGKILL or partial.with_suffix(".partial.json").exists():
                on_disk = partial.stat().st_size
            for checkpoint in root.glob("raw/*.partial.json"):
                claim = json.loads(checkpoint.read_text())
                prefix = partial.read_bytes()[: claim["verified_bytes"]]
                assert hashlib.sha256(prefix).hexdigest() == claim["sha256_prefix"], seed
        if statuses[-1] == 1:
            assert not (root / "manifests/download.json").exists() or -signal.SIGKILL in statuses, seed
            if was_calm and is_pinned and len(server.versions) > 1:
                return statuses  # The version that the hash names is gone.
    pytest.fail(f"schedule {seed} does not end on a sound server")


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("first", range(0, 100, 25))
def test_random_faults_and_kills_never_give_wrong_bytes_or_cost_more_than_a_checkpoint(tmp_path, first):
    statuses = []
    for seed in range(first, first + 25):
        with FaultServer() as server:
            statuses += play(server, tmp_path / str(seed), seed)
    assert {0, -signal.SIGKILL} <= set(statuses)


@pytest.mark.parametrize("fault", sorted({*MILD, *HARSH} - {"404", "login", "gzip"}))
def test_one_command_gets_past_each_passing_fault(server, tmp_path, fault):
    server.schedule(DATA, ["drop", fault])
    timeout = 0.3 if fault in ("stall", "drip") else 30
    assert take(tmp_path, f"{server.url}/shard", retries=10, timeout=timeout) == server.versions[-1]
    assert not server.faults


@pytest.mark.parametrize("validator", ["weak", "none"])
def test_a_download_with_no_strong_validator_starts_over(server, tmp_path, validator):
    server.schedule(DATA, ["drop", "change, ignore if-range"], validator)
    assert take(tmp_path, f"{server.url}/shard") == server.versions[1]


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [("5xx", r"HTTP 50\d \(gave up after 4", 4), ("hang up", "dropped", 4), ("404", "404", 1), ("login", "HTML", 1)],
)
def test_a_lasting_fault_is_named_after_a_bounded_number_of_tries(server, tmp_path, fault, message, requests):
    server.schedule(DATA, [fault] * 99)
    with pytest.raises(CorpusError, match=f"{server.url}/shard: .*{message}"):
        take(tmp_path, f"{server.url}/shard")
    assert len(server.starts) == requests


def test_progress_resets_the_budget_even_after_the_file_has_changed(tmp_path):
    asked = []

    def answer(exchange):
        asked.append(exchange.span(len(DATA)))
        data, tag = (DATA, '"old"') if len(asked) < 10 else (DATA[::-1], '"new"')
        start = asked[-1][0] if asked[-1] else 0
        headers = {"ETag": tag, "Content-Range": f"bytes {start}-{start + 9999}/{len(DATA)}"}
        exchange.reply(206, data[start : start + 10_000], headers)

    with Server(answer) as server:
        assert take(tmp_path, f"{server.url}/shard", retries=1) == DATA[::-1]


def without_length(exchange, body, headers=b""):
    exchange.wfile.write(b"HTTP/1.0 200 OK\r\n" + headers + b"\r\n" + body)
    exchange.close_connection = True


@pytest.mark.parametrize(
    ("cuts", "ranges"), [([500] * 9, True), ([500, 900] + [500] * 9, False), ([0] * 9, False)], ids=str
)
def test_a_body_without_a_length_is_not_taken_for_whole_because_it_is_cut_twice_alike(tmp_path, cuts, ranges):
    cuts = iter(cuts)

    def answer(exchange):
        if ranges and exchange.headers["Range"]:
            return exchange.reply_file(DATA)
        without_length(exchange, DATA[: next(cuts)])

    with Server(answer) as server, pytest.raises(CorpusError, match="gave up"):
        take(tmp_path, f"{server.url}/shard")


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("is_gzipped", [False, True])
def test_a_server_with_no_lengths_ranges_or_validators_still_works(tmp_path, is_pinned, is_gzipped):
    wire, headers = (gzip.compress(DATA), b"Content-Encoding: gzip\r\n") if is_gzipped else (DATA, b"")
    with Server(lambda exchange: without_length(exchange, wire, headers)) as server:
        source = f"{server.url}/shard" + f" {hashlib.sha256(DATA).hexdigest()}" * is_pinned
        assert take(tmp_path, source) == (DATA if is_pinned else wire)


@pytest.mark.parametrize(
    "header",
    [
        lambda: {"Retry-After": "1"},
        lambda: {"Retry-After": formatdate(time.time() + 2.1, usegmt=True)},
        lambda: {"RateLimit": '"resolvers";r=0;t=1'},
    ],
    ids=["seconds", "date", "RateLimit"],
)
def test_a_429_pauses_the_whole_host(tmp_path, header):
    times = []

    def answer(exchange):
        times.append(time.monotonic())
        exchange.reply(*((429, b"", header()) if exchange.path == "/first" else (200, DATA)))

    with Server(answer) as server, pytest.raises(CorpusError, match=r"(?s)1 of 2.*first: HTTP 429"):
        take(tmp_path, f"{server.url}/first", f"{server.url}/second", retries=0)
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((429, b"", {"Retry-After": "7200"}), "pause of 120 minutes"),
        ((200, b"x", {"Content-Encoding": "br"}), "Content-Encoding br"),
        ((302, b"", {"Location": "/shard"}), "redirects more than"),
        ((302, b"", {"Location": "file:///shard"}), "not http"),
        ((401, b"", {}), "credentials"),
    ],
)
def test_an_answer_that_cannot_be_followed_is_a_clear_error(tmp_path, reply, message):
    with Server(lambda exchange: exchange.reply(*reply)) as server, pytest.raises(CorpusError, match=message):
        take(tmp_path, f"{server.url}/shard")


def interrupt(server, root):
    """Leave a download half done, and return its file and the bytes that it holds."""
    server.schedule(DATA, ["drop", "404"])
    with pytest.raises(CorpusError):
        take(root, f"{server.url}/shard")
    [partial] = root.glob("raw/*.partial")
    server.schedule(DATA, [])
    return partial, partial.read_bytes()


@pytest.mark.parametrize("damage", ["none", "junk after", "flipped", "cut", "checkpoint"])
def test_a_resume_trusts_only_the_prefix_that_its_checkpoint_proves(server, tmp_path, damage):
    partial, held = interrupt(server, tmp_path)
    checkpoint = partial.with_suffix(".partial.json")
    claim = {"url": f"{server.url}/shard", "verified_bytes": len(held), "expected_size": len(DATA)}
    assert json.loads(checkpoint.read_text()).items() >= claim.items()
    damaged = {"junk after": held + b"junk", "flipped": bytes([held[0] ^ 1]) + held[1:], "cut": held[:-1]}
    partial.write_bytes(damaged.get(damage, held))
    if damage == "checkpoint":
        checkpoint.write_text("{")
    assert take(tmp_path, f"{server.url}/shard") == DATA
    assert server.starts == [("", len(held) if damage in ("none", "junk after") else 0)]
    assert not list(tmp_path.glob("raw/*.partial*"))


@pytest.mark.parametrize("version", [1, 2])
def test_an_edited_size_in_a_checkpoint_does_not_pass_a_prefix_off_as_the_file(server, tmp_path, version):
    partial, held = interrupt(server, tmp_path)
    checkpoint = partial.with_suffix(".partial.json")
    claim = json.loads(checkpoint.read_text()) | {"expected_size": len(held)}
    if version == 1:
        claim = {key: value for key, value in claim.items() if key != "checksum"} | {"version": 1}
    checkpoint.write_text(json.dumps(claim))
    assert take(tmp_path, f"{server.url}/shard") == DATA
    assert server.starts == [("", len(held) if version == 1 else 0)]


def test_a_receipt_with_an_edited_validator_does_not_pass_an_old_file_off_as_new(server, tmp_path):
    server.schedule(DATA, [])
    take(tmp_path, f"{server.url}/shard")
    server.schedule(DATA[::-1], [])
    [receipt] = tmp_path.glob("raw/.receipts/*.json")
    receipt.write_text(receipt.read_text().replace(hashlib.md5(DATA).hexdigest(), hashlib.md5(DATA[::-1]).hexdigest()))
    assert take(tmp_path, f"{server.url}/shard", refresh=True) == DATA[::-1]


def test_a_receipt_of_the_first_release_still_spares_the_transfer(server, tmp_path):
    server.schedule(DATA, [])
    take(tmp_path, f"{server.url}/shard")
    [receipt] = tmp_path.glob("raw/.receipts/*.json")
    fields = json.loads(receipt.read_text())
    receipt.write_text(json.dumps({key: fields[key] for key in ("sha256", "size", "validator")} | {"version": 1}))
    assert (take(tmp_path, f"{server.url}/shard"), len(server.starts)) == (DATA, 1)


def test_resume_only_goes_on_but_never_begins_or_starts_over(server, tmp_path):
    with pytest.raises(CorpusError, match="--resume-only"):
        take(tmp_path, f"{server.url}/shard", resume_only=True)
    assert not server.starts
    partial, held = interrupt(server, tmp_path)
    server.schedule(DATA, ["ignore range"])
    with pytest.raises(CorpusError, match="--resume-only"):
        take(tmp_path, f"{server.url}/shard", resume_only=True)
    assert partial.read_bytes() == held
    assert take(tmp_path, f"{server.url}/shard", resume_only=True) == DATA


def test_a_checkpoint_claims_only_bytes_that_were_synced_before_it(server, tmp_path, monkeypatch):
    sync, durable, claims = os.fsync, [0], []

    def watch(descriptor):
        for checkpoint in tmp_path.glob("raw/*.partial.json"):
            claims.append(json.loads(checkpoint.read_text())["verified_bytes"])
            assert claims[-1] <= durable[-1]
        sync(descriptor)
        durable.extend(
            path.stat().st_size
            for path in tmp_path.glob("raw/*.partial")
            if os.path.samestat(path.stat(), os.fstat(descriptor))
        )

    monkeypatch.setattr(os, "fsync", watch)
    server.schedule(DATA, [])
    assert take(tmp_path, f"{server.url}/shard") == DATA
    assert max(claims) >= len(DATA) - INTERVAL
