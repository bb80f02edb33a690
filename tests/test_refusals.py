"""A refusal by the Hub, a proxy, a certificate or Google Cloud Storage is explained, and is not tried again."""

import json
import os
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import retry
from corpus_cli.core.net.refusals import CA_VARIABLES
from corpus_cli.core.settings import DownloadSettings, Network
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download import download, list_sources
from tests.servers.base import Server
from tests.servers.hub import TOKEN, Hub
from tests.support import corpus, jsonl
from tests.test_tokenize import handmade

SHARDS = {f"{index}.jsonl": jsonl([f"text {index}"]) for index in range(6)}


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in (*CA_VARIABLES, "SSL_CERT_DIR"):
            monkeypatch.delenv(name)


def take(root, *sources, run=download):
    return run(Workspace(root / "data"), DownloadSettings(sources, network=Network(retries=2)))


def fetch_tokenizer(folder, *changes):
    """What fetching org/model says, after each change of the environment. The client reads HF_ENDPOINT at import."""
    script = """
import json, os, pathlib, sys
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.vocabulary import find_vocabulary
for change in json.loads(sys.argv[1]):
    os.environ.update(change)
    before = dict(os.environ)
    try:
        print(find_vocabulary("org/model", None, None, pathlib.Path(sys.argv[2])).eos_token)
    except CorpusError as error:
        print(error)
    assert dict(os.environ) == before
"""
    command = [sys.executable, "-c", script, json.dumps(changes or [{}]), folder]
    return subprocess.check_output(command, text=True, env=os.environ | {"HF_HOME": str(folder / "hf")}).splitlines()


def refuse(hub, kind, status, reason, after=0):
    def interfere(exchange, asked):
        is_refused = asked == kind and len(hub.requests(kind)) > after
        return is_refused and not exchange.reply(status, b"", {"X-Error-Message": reason})

    hub.interfere = interfere


@pytest.mark.parametrize(("kind", "status"), [("api", 403), ("resolve", 451), ("resolve", 503)])
def test_the_hubs_reason_is_passed_on_as_text_with_no_secret(hub, tmp_path, monkeypatch, kind, status):
    hub.publish("org/set", SHARDS)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    refuse(hub, kind, status, f"Access is \x1b[31mdisabled for {TOKEN}, see https://host/why?sig=Secret {'x' * 9000}")
    with pytest.raises(CorpusError, match=f'HTTP {status} .the Hub says: "Access is .*disabled for') as caught:
        take(tmp_path, "hf://datasets/org/set/0.jsonl")
    assert "Secret" not in str(caught.value) and "\x1b" not in str(caught.value) and len(str(caught.value)) < 1000


@pytest.mark.parametrize(("kind", "after"), [("api", 0), ("resolve", 4)])
def test_a_402_stops_at_once_and_the_next_run_goes_on(hub, tmp_path, kind, after):
    hub.publish("org/set", SHARDS)
    hub.publish("org/other", SHARDS)
    refuse(hub, kind, 402, "You have used 5 TB", after)
    with pytest.raises(CorpusError, match=r"^hf://.*allowance is used up.*You have used 5 TB"):
        take(tmp_path, "hf://org/set/train", "hf://org/other/train")
    assert len(hub.requests(kind)) == after + 1
    hub.interfere = None
    fetched = take(tmp_path, "hf://org/set/train").bytes_fetched
    assert fetched == sum(map(len, list(SHARDS.values())[after // 2 :]))  # A small file takes two requests.


def test_a_402_stops_a_dry_run_too(hub, tmp_path):
    refuse(hub, "resolve", 402, "")
    with pytest.raises(CorpusError, match="allowance"):
        take(tmp_path, *(f"{hub.url}/datasets/org/set/resolve/main/{name}" for name in SHARDS), run=list_sources)
    assert len(hub.seen) == 1


def test_a_tokenizer_is_refused_with_the_hubs_reason(hub, tmp_path):
    refuse(hub, "api", 402, "You have used 5 TB")
    [said] = fetch_tokenizer(tmp_path)
    assert "tokenizer org/model" in said and "allowance is used up" in said and "You have used 5 TB" in said


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_wants_a_login_is_named_and_the_advice_works(hub, tmp_path, monkeypatch, scheme):
    seen = []

    def answer(exchange):
        seen.append(exchange.command)
        if exchange.headers["Proxy-Authorization"] == "Basic bWU6cmlnaHQ=":
            return exchange.reply(200, SHARDS["0.jsonl"])
        exchange.reply(407, b"", {"Proxy-Authenticate": "Basic"})

    behind = hub.url.replace("http", scheme)
    monkeypatch.setenv("HF_ENDPOINT", behind)
    with Server(answer) as proxy:
        monkeypatch.setenv(f"{scheme.upper()}_PROXY", proxy.url.replace("//", "//me:Secret@"))
        with pytest.raises(CorpusError, match=r"proxy wants a login.*407.*USER:PASSWORD") as caught:
            take(tmp_path, f"{behind}/0.jsonl")
        assert seen == ["CONNECT" if scheme == "https" else "GET"]
        [said] = fetch_tokenizer(tmp_path)
        assert "proxy wants a login" in said and "Secret" not in said + str(caught.value)
        if scheme == "http":
            monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:right@"))
            assert take(tmp_path, f"{behind}/0.jsonl").bytes_fetched


@pytest.fixture(scope="module")
def private_authority(tmp_path_factory):
    """Its certificate, and a server's context that it has signed."""
    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    folder = tmp_path_factory.mktemp("authorities")
    authority.cert_pem.write_to_path(folder / "ours.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    return str(folder / "ours.pem"), context


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_one_setting_of_a_private_authority_serves_data_and_tokenizers(
    hub, tmp_path, monkeypatch, private_authority, variable
):
    certificate, context = private_authority
    monkeypatch.setenv("SSL_CERT_FILE", certificate.replace("ours", "other"))  # As conda sets it.
    with Hub(context) as private:
        monkeypatch.setenv("HF_ENDPOINT", private.url)
        private.publish("org/set", SHARDS)
        private.publish(
            "org/model", {path.name: path.read_bytes() for path in Path(handmade(tmp_path / "t")).iterdir()}
        )
        with pytest.raises(CorpusError, match=r"not trusted.*private authority.*REQUESTS_CA_BUNDLE"):
            take(tmp_path, "hf://org/set/train")
        refused, fetched = fetch_tokenizer(tmp_path, {}, {variable: certificate})
        assert "private authority" in refused and fetched == "<end>"
        monkeypatch.setenv(variable, f"{certificate}.none")
        with pytest.raises(CorpusError, match=f"{variable} names .*, which does not exist"):
            take(tmp_path, "hf://org/set/train")
        monkeypatch.setenv(variable, certificate)
        assert len(take(tmp_path, "hf://org/set/train").manifest.shards) == len(SHARDS)


def test_google_cloud_storage_says_why_it_refuses_and_the_advice_for_requester_pays_works(tmp_path):
    refusals = {
        "private": (401, "Anonymous caller does not have storage.objects.get access"),
        "denied": (403, "reader@example.org does not have storage.objects.get access"),
        "billed": (400, "Bucket is a requester pays bucket but no user project provided."),
    }
    data, seen = SHARDS["0.jsonl"], []

    def answer(exchange):
        seen.append(exchange.path)
        if "userProject=ours" not in exchange.path:
            status, message = next(refusal for bucket, refusal in refusals.items() if f"/b/{bucket}" in exchange.path)
            return exchange.reply(status, json.dumps({"error": {"code": status, "message": message}}).encode())
        if "alt=media" in exchange.path:
            return exchange.reply_file(data)
        item = {"kind": "storage#object", "name": "0.jsonl", "bucket": "billed", "size": len(data), "generation": "1"}
        exchange.reply(200, json.dumps(item if "/o/" in exchange.path else {"kind": "storage#objects"}).encode())

    with Server(answer) as server:
        # The last keeps gcsfs from asking Google's own gRPC service about the bucket.
        env = {"STORAGE_EMULATOR_HOST": server.url, "FSSPEC_GS_TOKEN": "anon", "NO_GCE_CHECK": "true"}
        env = os.environ | env | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        run = ["download", "--no-dedup", "--dir", tmp_path]
        said = corpus(*run, *(f"gs://{bucket}/0.jsonl" for bucket in refusals), env=env, status=1).stderr.splitlines()
        for bucket, words in {
            "private": ("401", "gcloud auth"),
            "denied": ("403", "reader@example.org", "Storage Object Viewer"),
            "billed": ("requester pays", "FSSPEC_GS_REQUESTER_PAYS"),
        }.items():
            [line] = [line for line in said if f"gs://{bucket}" in line]
            assert all(word in line for word in words), line
        assert len(seen) == len(set(seen))  # The client asks about an object in several ways, but in none twice.
        corpus(*run, "gs://billed/0.jsonl", env=env | {"FSSPEC_GS_REQUESTER_PAYS": "ours"})
    assert [path.read_bytes() for path in tmp_path.glob("raw/*.jsonl")] == [data]
