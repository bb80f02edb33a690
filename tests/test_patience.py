"""Transfers outlast an outage, spare a server that is in trouble, and say what they are waiting for."""

import gzip
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import hosts, retry
from corpus_cli.core.net.fetch import fetch
from corpus_cli.core.net.ranges import RangeReader, describe_all
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.settings import DownloadSettings, Network
from corpus_cli.core.tasks import SERIAL
from corpus_cli.core.workspace import Workspace
from corpus_cli.executors.local import Processes, Threads
from corpus_cli.stages.download import download
from tests.servers.base import Server
from tests.servers.crawl import Crawl
from tests.support import jsonl

FILES = {f"crawl/{index}.jsonl": jsonl([f"text {index} " * 20]) for index in range(1000)}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(retry, "MAX_DELAY", 0.02)
    monkeypatch.setattr(retry, "PATIENCE", 20.0)
    monkeypatch.setattr(hosts, "IN_A_ROW_WITHIN", 10_000)  # The machine may be busy.


@pytest.fixture
def clock(monkeypatch):
    """Waits pass at once and move every clock of the policy, so its real figures can be tested."""

    class Clock:
        now = time.time()
        time = monotonic = lambda self: self.now

        def sleep(self, seconds):
            self.now += max(seconds, 1e-4)

    monkeypatch.undo()
    clock = Clock()
    for module in (retry, hosts):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(hosts, "INTERVAL", 1.0)
    return clock


def take(root, *sources, executor=SERIAL, limit=None, **network):
    settings = DownloadSettings(sources, limit=limit, network=Network(**network))
    return [(root / shard.path).read_bytes() for shard in download(Workspace(root), settings, executor).manifest.shards]


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


@pytest.mark.parametrize("status", [500, 502, 503, 429, 403, "hang up"])
def test_a_crawl_outlasts_an_outage_of_ten_minutes_by_default(tmp_path, clock, caplog, status):
    with Crawl(FILES, clock.time) as crawl:
        end = clock.now + 599
        crawl.refuse = lambda path: len(crawl.seen) > 2 and clock.now < end and status
        assert take(tmp_path, crawl.list_url, limit=3) == list(FILES.values())[:3]
    assert len(crawl.seen) < 50 and clock.now < end + 70
    assert caplog.messages[0].startswith(crawl.url[7:]) and "for up to 10 minutes" in caplog.messages[0]
    assert 10 <= len(caplog.messages) <= 22


def test_a_list_and_a_range_are_as_patient(tmp_path, clock):
    with Crawl(FILES, clock.time) as crawl:
        end = clock.now + 599
        crawl.refuse = lambda path: clock.now < end and 503
        [data] = take(tmp_path, crawl.list_url, limit=1)
        end = clock.now + 599
        with RangeReader(SourceFile(crawl.urls[0], len(data)), Network(), lambda _: None) as reader:
            assert reader.read(50) == data[:50] and clock.now >= end


@pytest.mark.parametrize(
    ("network", "seconds", "message"),
    [
        ({}, 600, "in 10 minutes.*--patience"),
        ({"patience": 3600}, 3600, "in 60 minutes"),
        ({"patience": 5, "retries": 100}, 5, "--patience"),
        ({"patience": 0}, 0, "after 1 try"),
    ],
)
def test_patience_ends_when_it_says(tmp_path, clock, network, seconds, message):
    with Crawl(FILES, clock.time) as crawl, pytest.raises(CorpusError, match=f"HTTP 500 .*{message}"):
        crawl.refuse = lambda path: 500
        take(tmp_path, crawl.urls[0], **network)
    assert crawl.times[-1] - crawl.times[0] == pytest.approx(seconds, abs=0.2)


@pytest.mark.parametrize("retries", [0, 7, 40])
def test_retries_that_are_given_count_tries_however_long_they_take(tmp_path, clock, retries):
    with Crawl(FILES) as crawl, pytest.raises(CorpusError, match=f"gave up after {retries + 1} tr"):
        crawl.refuse = lambda path: 503
        take(tmp_path, crawl.urls[0], retries=retries)
    assert len(crawl.seen) == retries + 1


def test_an_outage_that_lasts_ends_the_command_and_is_not_waited_out_for_every_shard(tmp_path, clock):
    with Crawl(FILES) as crawl:
        crawl.refuse = lambda path: path.endswith("jsonl") and 503
        with pytest.raises(CorpusError, match=r"HTTP 503.*2 files in a row.*rest are not asked for"):
            take(tmp_path, crawl.list_url)
        assert len(set(crawl.seen)) == 3
        end = clock.now + 599
        crawl.refuse = lambda path: clock.now < end and 503
        assert len(take(tmp_path, *crawl.urls[:2])) == 2  # The next run has all of its patience.


def test_a_server_that_refuses_connections_is_waited_for_with_a_hint(tmp_path, caplog):
    with Crawl(FILES) as crawl, socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # Bound but not listening, so connections are refused.

        def come_up():
            time.sleep(0.5)
            held.listen()
            with held.accept()[0] as client:
                crawl.finish_request(client, client.getpeername())

        threading.Thread(target=come_up, daemon=True).start()
        url = f"http://127.0.0.1:{held.getsockname()[1]}/crawl/0.jsonl"
        hosts.Host(url).forget()
        assert take(tmp_path, url) == [FILES["crawl/0.jsonl"]]
    [line] = caplog.messages
    assert "Connection refused" in line and "check the address" in line


def test_an_unknown_host_name_fails_at_once_unless_it_has_worked(tmp_path, monkeypatch):
    resolve, failures, asked = socket.getaddrinfo, [99], []

    def flaky(*arguments, **options):
        asked.append(arguments[0])
        if len(asked) <= failures[0]:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(*arguments, **options)

    with Crawl(FILES) as crawl:
        monkeypatch.setattr(socket, "getaddrinfo", flaky)
        with pytest.raises(CorpusError, match=r"host name was not found.*5 files in a row.*check the address"):
            take(tmp_path, *crawl.urls)
        assert len(asked) == 5
        failures[0] = 0
        take(tmp_path, crawl.urls[0])
        failures[0] = len(asked) + 12
        assert take(tmp_path, crawl.urls[1], executor=Threads(1)) and len(asked) > failures[0]  # A new connection.


@pytest.mark.parametrize("status", [429, 503])
def test_a_throttled_host_is_asked_once_a_second_and_the_pace_recovers(clock, status):
    with Crawl(FILES, clock.time) as crawl:
        crawl.refuse = lambda path: len(crawl.seen) <= 3 and status
        for index in range(330):
            with RangeReader(SourceFile(crawl.urls[index], len(FILES[f"crawl/{index}.jsonl"])), Network(), int) as file:
                file.read(1)
    between = gaps(crawl.times)
    assert min(between[:8]) >= 0.999 and between[-1] == 0 and sum(between) < 35


def test_a_sound_host_is_never_waited_for(tmp_path, clock, caplog):
    with Crawl(FILES, clock.time) as crawl:
        take(tmp_path, crawl.list_url, limit=10)
    assert gaps(crawl.times) == [0] * 10 and not caplog.messages


def fetch_one(job):
    url, path = job
    return fetch(SourceFile(url), path, Network()).size


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("kind", ["threads", "threads with no cache", "processes"])
def test_all_workers_keep_one_pace(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(hosts, "INTERVAL", 0.1)
    monkeypatch.setattr(hosts, "HALVE_EVERY", 1000)
    monkeypatch.setattr(hosts, "RECOVERED_AFTER", 1000)
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # Fork, so that the workers have these figures.
    if "no cache" in kind:
        monkeypatch.setenv("CORPUS_CACHE", os.devnull)
    with Crawl(FILES) as crawl:
        crawl.refuse = lambda path: len(crawl.seen) == 1 and 503
        with pytest.raises(CorpusError):
            take(tmp_path, crawl.urls[0], retries=0)
        jobs = [(url, tmp_path / str(index)) for index, url in enumerate(crawl.urls[:6])]
        assert all((Processes if kind == "processes" else Threads)(6).map(fetch_one, jobs))
    assert all(at - crawl.times[0] >= 0.1 * index for index, at in enumerate(crawl.times))


@pytest.mark.parametrize(("status", "most"), [(401, 5), (403, 5), (404, 100)])
def test_a_host_that_refuses_everything_is_asked_only_a_few_times(tmp_path, status, most):
    with Crawl(FILES) as crawl:
        crawl.refuse = lambda path: status
        with pytest.raises(CorpusError, match=f"HTTP {status}.*rest are not asked for") as caught:
            take(tmp_path, *crawl.urls)
        assert len(crawl.seen) == most and "\n" not in str(caught.value)
        crawl.refuse = lambda path: None
        assert len(take(tmp_path, *crawl.urls[:3])) == 3


@pytest.mark.parametrize("workers", [1, 4])
def test_so_is_one_that_serves_its_list_and_nothing_else(tmp_path, workers):
    with Crawl(FILES) as crawl, pytest.raises(CorpusError, match=r"HTTP 403.*rest are not asked for"):
        crawl.refuse = lambda path: path.endswith("jsonl") and 403
        take(tmp_path, crawl.list_url, executor=Threads(workers))
    assert len(crawl.seen) <= (15 if workers == 1 else 60)


@pytest.mark.parametrize("forbidden", [{0}, {4}, {11}, {1, 2, 3, 4, 6, 7, 8, 9}], ids=str)
def test_forbidden_files_among_good_ones_fail_alone_and_soon(tmp_path, clock, forbidden):
    with Crawl(FILES, clock.time) as crawl:
        crawl.refuse = lambda path: int(path[7:-6]) in forbidden and 403
        with pytest.raises(CorpusError, match=rf"{len(forbidden)} of 12 shards failed:\n.*HTTP 403; check your cred"):
            take(tmp_path, *crawl.urls[:12])
    assert len(list(tmp_path.glob("raw/*.jsonl"))) == 12 - len(forbidden) and sum(gaps(crawl.times)) < 2


def test_a_rate_limit_of_403s_is_kept_to(tmp_path, clock):
    def refuse(path):
        return sum(clock.now - at < 5 for at in crawl.times) > 6 and 403

    with Crawl(FILES, clock.time) as crawl:
        crawl.refuse = refuse
        assert take(tmp_path, crawl.list_url, limit=40) == list(FILES.values())[:40]


def test_a_later_process_knows_that_the_host_was_working_but_learns_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("CORPUS_CACHE", str(tmp_path / "cache"))
    with Crawl(FILES) as crawl:
        take(tmp_path, f"{crawl.urls[0]}?Signature=SECRET", crawl.urls[1], crawl.urls[2].replace("//", "//me:SECRET@"))
        monkeypatch.setattr(hosts, "_served", {})
        crawl.refuse = lambda path: len(crawl.seen) < 20 and 403
        with pytest.raises(CorpusError, match="sign the URL again"):
            take(tmp_path, f"{crawl.urls[3]}?Signature=SECRET")
        assert len(crawl.seen) == 4 and take(tmp_path, crawl.urls[3])
    [record] = tmp_path.glob("cache/hosts/*.json")
    assert "SECRET" not in record.read_text()


DRIPS = {
    "status line": b"HTTP/1.1 200 ",
    "header": b"HTTP/1.1 200 OK\r\nX-Slow: ",
    "chunk header": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;",
    "handshake": b"\x16\x03\x03\x30\x00",
}


@pytest.mark.parametrize("part", DRIPS)
def test_a_drip_is_caught_wherever_it_is(tmp_path, part):
    def drip(client, _):
        client.recv(65536)
        client.sendall(DRIPS[part])
        for _ in range(1000):
            time.sleep(0.01)
            client.sendall(b"x")

    with Server(None) as server, pytest.raises(CorpusError, match=r"under 1 KiB|stalled"):
        server.finish_request = drip
        take(tmp_path, server.url.replace("http", "https" if part == "handshake" else "http"), retries=0, timeout=0.2)


def test_closing_a_reader_or_failing_to_list_does_not_wait_out_an_outage():
    with Crawl(FILES) as crawl:
        crawl.refuse = lambda path: 404 if path.endswith("/1.jsonl") else 500
        with RangeReader(SourceFile(crawl.urls[0], 100), Network(patience=1e6), int) as reader:
            reader.expect([(0, 10), (10, 20)])
            reader.read(0)
        with pytest.raises(CorpusError, match="404"):
            describe_all(map(SourceFile, crawl.urls[1:5]), Network(patience=1e6), 4)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("corpus-ranges")]


def test_a_stream_gives_the_same_batches_through_an_outage(tmp_path):
    from loader import Source, TokenLoader

    def batches(cache, **options):
        source = Source(crawl.urls[:4])
        loader = TokenLoader(source, 16, 2, tokenizer="bytes", steps=5, cache_dir=tmp_path / cache, **options)
        with closing(loader):
            return np.array([batch["input_ids"].numpy().copy() for batch in loader])

    with Crawl(FILES) as crawl:
        expected, first = batches("calm"), len(crawl.seen)
        crawl.refuse = lambda path: first + 4 < len(crawl.seen) < first + 60 and 503
        assert np.array_equal(batches("outage"), expected)
        crawl.refuse = lambda path: 503
        with pytest.raises(CorpusError, match="wait longer with patience="):
            batches("lasting", patience=0.05)


def test_the_command_says_at_once_what_it_waits_for_and_ctrl_c_ends_the_wait(tmp_path):
    def answer(exchange):
        if "paths" in exchange.path:
            return exchange.reply(200, gzip.compress(b"a.jsonl\nb.jsonl\n"))
        exchange.reply(503, b"", {"Retry-After": "800"})

    with Server(answer) as server:
        arguments = ["download", f"{server.url}/warc.paths.gz?key=SECRET", "--patience", "1200", "--dir", tmp_path]
        with subprocess.Popen([sys.executable, "-m", "corpus_cli", *arguments], stderr=subprocess.PIPE) as process:
            line = process.stderr.readline().decode()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
    assert line.startswith(server.url[7:]) and ("up to 20 minutes" in line or "Waiting for 13 minutes" in line)
