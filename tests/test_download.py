"""The download stage on sound servers: its manifest, its failures, its credentials and its locks."""

import base64
import gzip
import hashlib
import json
import os
import resource
import signal
import subprocess
import threading
import time

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import DownloadSettings, Network
from corpus_cli.core.workspace import Workspace
from corpus_cli.executors import Threads
from corpus_cli.stages.download import download, list_sources
from tests.servers.base import Server
from tests.servers.nginx import ABSENT, NGINX, nginx
from tests.support import CORPUS, corpus, jsonl, prose, summary, write_shards

DATA = jsonl(prose(0, 200))
needs_nginx = pytest.mark.skipif(not NGINX, reason=ABSENT)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def take(root, *sources, **settings):
    return download(Workspace(root), DownloadSettings(sources, network=Network(retries=1), **settings), Threads(4))


def contents(root):
    return [(root / shard.path).read_bytes() for shard in Workspace(root).downloaded().shards]


@pytest.fixture
def site():
    """A sound server of `site.files`, which records each request's path and credentials."""

    def answer(exchange):
        server.seen.append((exchange.path, exchange.headers["Authorization"]))
        found = server.files.get(exchange.path[1:].partition("?")[0])
        if isinstance(found, bytes):
            return exchange.reply_file(found, {"ETag": f'"{sha256(found)}"'})
        exchange.reply(*((302, b"", {"Location": found}) if found else (404,)))

    with Server(answer) as server:
        server.files, server.seen = {"a.jsonl": DATA, "b.jsonl": DATA * 2}, []
        yield server


@needs_nginx
def test_nginx_file_urls_and_paths_give_one_manifest_hash(tmp_path):
    paths = write_shards(tmp_path / "www", [prose(seed, 50) for seed in range(5)] + [[]])
    with nginx(tmp_path / "www") as url:
        urls = [f"{url}/{path.name}" for path in paths]
        first = summary("download", "-", "--no-dedup", "--dir", tmp_path / "http", input="\n".join(urls))
    assert (first["shards"], first["bytes_fetched"]) == (6, sum(path.stat().st_size for path in paths))
    assert take(tmp_path / "http", *urls).bytes_fetched == 0
    assert contents(tmp_path / "http") == [path.read_bytes() for path in paths]
    for name, sources in {"uri": [path.as_uri() for path in paths], "folder": [str(tmp_path / "www")]}.items():
        manifest = take(tmp_path / name, *sources).manifest
        assert manifest.sha256 == first["manifest_sha256"]
        assert all((tmp_path / name / shard.path).samefile(path) for shard, path in zip(manifest.shards, paths))


@needs_nginx
@pytest.mark.parametrize("changes", [False, True])
def test_a_full_disk_is_a_clear_error_and_nginx_resumes_after_it(tmp_path, changes):
    def fill_at_9_mib():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9 << 20, 9 << 20))

    path = tmp_path / "big.jsonl"
    path.write_bytes(DATA * 100)
    with nginx(tmp_path) as url:
        command = "download", f"{url}/big.jsonl", "--no-dedup", "--dir", tmp_path / "data"
        assert "disk is full" in corpus(*command, status=1, preexec_fn=fill_at_9_mib).stderr
        assert not (tmp_path / "data/manifests/download.json").exists()
        if changes:
            path.write_bytes(DATA.upper().replace(b"TEXT", b"text") * 100)
            os.utime(path, (1, 1))
        [checkpoint] = tmp_path.glob("data/raw/*.partial.json")
        held = json.loads(checkpoint.read_text())["verified_bytes"]
        assert held >= 1 << 20
        assert take(tmp_path / "data", f"{url}/big.jsonl").bytes_fetched == len(DATA) * 100 - (0 if changes else held)
    assert contents(tmp_path / "data") == [path.read_bytes()]


@needs_nginx
def test_compression_by_nginx_does_not_change_a_file_that_has_a_hash(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(DATA)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(DATA))
    with nginx(tmp_path, "gzip on; gzip_types *; gzip_static always;") as url:
        take(tmp_path / "data", f"{url}/a.jsonl", f"{url}/b.jsonl {sha256(DATA)}")
    assert contents(tmp_path / "data") == [DATA, DATA]


def test_a_dead_url_stops_no_other_and_leaves_no_manifest(site, tmp_path):
    urls = [f"{site.url}/{name}.jsonl" for name in ("a", "dead", "b")]
    failed = corpus("download", *urls, "--workers", 1, "--dir", tmp_path, status=1)
    assert f"1 of 3 shards failed:\n  {urls[1]}: HTTP 404" in failed.stderr
    assert not (tmp_path / "manifests/download.json").exists()
    site.files["dead.jsonl"] = b"{}\n"
    assert take(tmp_path, *urls).bytes_fetched == 3


@pytest.mark.parametrize("source", ["dead.jsonl", f"a.jsonl {'0' * 64}"])
def test_an_older_manifest_does_not_pass_for_a_download_that_failed(site, tmp_path, source):
    take(tmp_path, f"{site.url}/a.jsonl")
    with pytest.raises(CorpusError, match=f"404|its sha256 is {sha256(DATA)}, not 0000"):
        take(tmp_path, f"{site.url}/{source}")
    with pytest.raises(CorpusError, match="did not finish"):
        Workspace(tmp_path).downloaded()
    assert take(tmp_path, f"{site.url}/a.jsonl").bytes_fetched == 0
    assert contents(tmp_path) == [DATA]


def test_only_new_damaged_and_refreshed_shards_are_fetched(site, tmp_path):
    a, b = f"{site.url}/a.jsonl", f"{site.url}/b.jsonl"
    [shard] = take(tmp_path, a).manifest.shards
    assert take(tmp_path, b, a).bytes_fetched == 2 * len(DATA)
    (tmp_path / shard.path).write_bytes(DATA.upper())
    assert take(tmp_path).bytes_fetched == len(DATA)
    site.files["a.jsonl"] = b"{}\n"
    assert take(tmp_path, b, a).bytes_fetched == 0
    with pytest.raises(CorpusError, match="--refresh needs the sources"):
        take(tmp_path, refresh=True)
    assert take(tmp_path, b, a, refresh=True).bytes_fetched == 3
    assert contents(tmp_path) == [DATA * 2, b"{}\n"]


def test_workspaces_that_share_a_cache_fetch_each_shard_once(site, tmp_path):
    def run(name):
        return take(tmp_path / name, f"{site.url}/a.jsonl", cache_dir=str(tmp_path / "cache")).bytes_fetched

    assert sorted(Threads(3).map(run, "xyz")) == [0, 0, len(DATA)]
    assert [contents(tmp_path / name) for name in "xyz"] == [[DATA]] * 3


def test_a_dry_run_gives_sizes_and_stores_nothing(site, tmp_path):
    urls = f"{site.url}/a.jsonl", f"{site.url}/b.jsonl", f"{site.url}/dead"
    shown = summary("download", *urls, "--dry-run", "--limit", 2, "--dir", tmp_path)
    assert shown["files"] == [{"source": urls[0], "bytes": len(DATA)}, {"source": urls[1], "bytes": 2 * len(DATA)}]
    assert not list(tmp_path.iterdir())
    with pytest.raises(CorpusError, match="dead: HTTP 404"):
        list_sources(Workspace(tmp_path), DownloadSettings(urls))


@pytest.mark.parametrize("kept_in", ["url", "netrc"])
def test_a_password_goes_to_its_origin_alone(site, tmp_path, monkeypatch, kept_in):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss\n" * (kept_in == "netrc"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HF_TOKEN", "hf_notForThisServer")
    elsewhere = []

    def answer(exchange):
        elsewhere.append(exchange.headers["Authorization"])
        exchange.reply(200, DATA)

    with Server(answer) as other:
        site.files |= {"first": f"{site.url}/second", "second": f"{other.url}/third"}
        take(tmp_path / "data", f"{site.url}/first".replace("//", "//me:p%40ss@" if kept_in == "url" else "//"))
    login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert (site.seen, elsewhere) == ([("/first", login), ("/second", login)], [None])


def test_secrets_are_never_shown_or_stored(site, tmp_path):
    def cut(exchange):
        exchange.reply(200, DATA[:999], {"Content-Length": len(DATA), "ETag": '"1"', "Connection": "close"})

    with Server(cut) as cutting:
        site.files["moved"] = f"{cutting.url}/x?Signature=SECRET"
        base = site.url.replace("//", "//me:SECRET@")
        good = [f"{base}/a.jsonl?X-Amz-Signature=SECRET&token=SECRET#SECRET", f"{base}/b.jsonl?SECRET"]
        site.files["urls.txt"] = "\n".join(good).encode()
        runs = [
            ([f"{base}/urls.txt?key=SECRET"], 0),
            ([*good, "--dry-run"], 0),
            ([f"{base}/moved?key=SECRET", f"{base}/dead?key=SECRET"], 1),
            ([site.url.replace("//", "//me:SECRET/SECRET@")], 2),
        ]
        for arguments, status in runs:
            done = corpus("download", *arguments, "--no-dedup", "--retries", 0, "--dir", tmp_path, status=status)
            assert "SECRET" not in done.stdout + done.stderr
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"download.json", ".partial.json"} <= {path.name[-13:] for path in files}
    assert not [path for path in files if b"SECRET" in path.read_bytes() + bytes(path.relative_to(tmp_path))]


def test_a_lost_shard_whose_url_held_a_secret_asks_for_the_list(site, tmp_path):
    site.files["REDACTED.jsonl"] = DATA
    for shard in take(tmp_path, f"{site.url}/REDACTED.jsonl", f"{site.url}/a.jsonl?token=1").manifest.shards:
        (tmp_path / shard.path).unlink()
    with pytest.raises(CorpusError, match=r"1 of 2 shards failed:\n.*a.jsonl\?token=REDACTED: .*give the list"):
        take(tmp_path)


def test_a_second_command_is_refused_and_ctrl_c_saves_the_first(tmp_path):
    release = threading.Event()

    def answer(exchange):
        if exchange.headers["Range"]:
            return exchange.reply_file(DATA, {"ETag": '"1"'})
        exchange.reply(200, DATA[:5000], {"Content-Length": len(DATA), "ETag": '"1"', "Connection": "close"})
        for position in range(5000, len(DATA) - 1):
            if release.wait(0.02):
                break
            exchange.wfile.write(DATA[position : position + 1])

    with Server(answer) as server:
        url = f"{server.url}/a.jsonl"
        command = [*CORPUS, "download", url, "--no-dedup", "--timeout", "300", "--dir", tmp_path]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
            try:
                while not any(path.stat().st_size >= 5000 for path in tmp_path.glob("raw/*.partial")):
                    assert first.poll() is None
                    time.sleep(0.01)
                with pytest.raises(CorpusError, match="another command is working"):
                    take(tmp_path, url)
                first.send_signal(signal.SIGTERM)  # The same path as Ctrl-C, which a background job ignores.
                assert "run the same command again" in first.stderr.read()
                assert first.wait() == 130
            finally:
                first.kill()
                release.set()
        assert take(tmp_path, url).bytes_fetched <= len(DATA) - 5000
    assert contents(tmp_path) == [DATA]
