"""push and pull: to a folder, moto, a mock of GCS and a mock of the Hub, and from nginx."""

import json
import os
import shutil
import zlib

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

import corpus_cli as api
from corpus_cli import CorpusError, Network, Step, TokenizeSettings, Workspace, pull, push, verify
from corpus_cli.core import checksums, token_files
from corpus_cli.core.net import retry, stores
from corpus_cli.core.pushed import hub_target
from tests.chats import CHATML
from tests.pushing import files_in, flip, full_workspace, writable_hub  # noqa: F401
from tests.servers import nginx
from tests.servers.base import Server
from tests.servers.buckets import Gcs, gcs_environment, moto_s3
from tests.servers.crawl import Crawl
from tests.support import corpus, jsonl, prepare, prose, stored_documents, summary


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    workspace = Workspace(full_workspace(tmp_path_factory.mktemp("push")))
    api.remove(workspace, ["web-0.jsonl:1"])
    api.tokenize(workspace, TokenizeSettings("bytes", validation_fraction=0.2))
    api.prune(workspace)
    return workspace


@pytest.fixture
def own(made, tmp_path):
    return Workspace(shutil.copytree(made.root, tmp_path / "own"))


@pytest.fixture(scope="module")
def s3():
    with moto_s3() as client:
        client.create_bucket(Bucket="pushed")
        yield client


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)


def travelling(root):
    """What a pulled copy must equal, by a rule of the test's own."""
    suffixes = (".h5", ".sums", ".csv", ".parquet")
    return {
        path: data
        for path, data in files_in(root).items()
        if (path.endswith(suffixes) or path.startswith("manifests/")) and "left-out" not in path
    }


def first_file(workspace):
    return workspace.tokenized().files("train")[0]


def stop_after(count):
    def progress(step):
        if isinstance(step, Step) and step.name in ("push", "pull") and step.done > count:
            raise KeyboardInterrupt

    return progress


def test_the_checksums_are_running_crcs_and_counts_as_the_format_says(made):
    file = first_file(made)
    data, sums = (made.root / file.path).read_bytes(), (made.root / f"{file.path}.sums").read_bytes()
    with h5py.File(made.root / file.path) as hdf5:
        ends = hdf5["offsets"][1:].tolist()
    key, expected = int.from_bytes(sums[16:20], "little"), []
    for cut in range(0, len(data) + 1024 - 1, 1024):
        documents = sum(4096 + 2 * end <= cut for end in ends)
        begun = min(max(0, (cut - 4096) // 2), ends[-1]) - [0, *ends][documents]
        expected.append([zlib.crc32(data[:cut]) ^ key ^ documents ^ begun, documents, begun])
    assert np.frombuffer(sums[48:-4], "<u4").reshape(-1, 3).tolist() == expected
    assert sums[-4:] == zlib.crc32(sums[:-4]).to_bytes(4, "little")


@pytest.mark.parametrize("mapped", [1, 5, 7, 1000])
@pytest.mark.parametrize("without_eos", [None, *range(5)])
def test_the_checksums_tell_of_any_document_that_lacks_the_eos(made, tmp_path, monkeypatch, mapped, without_eos):
    monkeypatch.setattr(checksums, "MAX_MAPPED", mapped)
    vocabulary, documents = made.tokenized().vocabulary, [np.arange(size) for size in (4, 9, 1, 6, 13)]
    masks = [np.array([0, 1]) if index == without_eos else None for index in range(5)]  # A conversation gets no EOS.
    with token_files.token_writer(tmp_path / "a.h5", vocabulary) as writer:
        writer.add(documents, list(range(5)), masks)
        file = writer.finish("a.h5")
    checksums.ensure(tmp_path, file, vocabulary)
    first_entry = np.frombuffer((tmp_path / "a.h5.sums").read_bytes()[48:60], "<u4")
    assert first_entry[2] == (0 if without_eos is None else 2**32 - 1)


def test_checksums_are_made_for_an_old_workspace_and_mended_with_no_tokenizing(own, made, tmp_path):
    first, second, *_ = sorted(own.tokens.glob("*.sums"))
    first.unlink()
    assert verify(own)
    push(own, tmp_path / "there")
    assert travelling(own.root) == travelling(made.root)
    flip(second, 60)
    with pytest.raises(CorpusError, match=f"{second.name} is damaged; run `corpus tokenize`"):
        verify(own)
    assert api.tokenize(own, own.tokenized().settings).shards_tokenized == 0
    assert travelling(own.root) == travelling(made.root)


def test_the_commands_hand_over_all_but_the_text_and_the_copy_works(made, tmp_path):
    url, here = (tmp_path / "a b").as_uri(), ["--dir", tmp_path / "copy"]
    sent = summary("push", url, "--dir", made.root)
    assert sent["files_sent"] == sent["files"] == len(files_in(tmp_path / "a b"))
    assert summary("pull", url, *here)["manifest_sha256"] == sent["manifest_sha256"] == made.tokenized().sha256
    assert files_in(tmp_path / "copy") == travelling(made.root)
    checked = corpus("verify", *here, "--json")
    assert json.loads(checked.stdout)["tokens_alone"] and "8 token files" in checked.stderr


def test_a_pulled_workspace_has_its_ledger_and_ids_and_says_that_it_has_no_text(made, tmp_path):
    push(made, tmp_path / "there")
    pull(copy := Workspace(tmp_path / "copy"), tmp_path / "there")
    assert api.status(copy) == replace(api.status(made), tokens_alone=True) and api.prune(copy) == []
    assert api.pin(copy, tmp_path / "b.lock") == api.pin(made, tmp_path / "a.lock")
    for name, workspace in (("a", made), ("b", copy)):
        api.export(workspace, "megatron", tmp_path / name)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b") != {}
    for call in (
        lambda: api.export(copy, "jsonl", tmp_path / "out"),
        lambda: api.show(copy, "web-0.jsonl:2"),
        lambda: api.explain(copy, "web-0.jsonl:42"),
        lambda: list(api.find(copy, text="a")),
        lambda: api.remove(copy, ["web-0.jsonl:2"]),
        lambda: api.filter(copy, api.FilterSettings(where="score < 2")),
        *(lambda stage=stage: stage(copy) for stage in (api.dedup, api.tokenize, api.report)),
    ):
        with pytest.raises(CorpusError, match="holds tokens alone, and this needs the text"):
            call()
    assert files_in(copy.root) == travelling(made.root)
    flip(copy.root / first_file(copy).path, 5000)
    with pytest.raises(CorpusError, match=r"(?s)1 of .* has changed.*corpus pull"):
        verify(copy)
    assert pull(copy, tmp_path / "there").files_fetched == 1 and verify(copy)


def test_the_last_manifest_and_the_tokens_are_enough_to_verify_push_and_pull(made, tmp_path):
    shutil.copytree(made.tokens, tmp_path / "lone/tokens")
    (tmp_path / "lone/manifests").mkdir()
    shutil.copy(made.manifests / "tokenize.json", tmp_path / "lone/manifests")
    assert verify(Workspace(tmp_path / "lone")) == 8
    push(Workspace(tmp_path / "lone"), tmp_path / "there")
    pull(Workspace(tmp_path / "copy"), tmp_path / "there")
    assert stored_documents(tmp_path / "copy") == stored_documents(made.root)


def test_the_chat_template_travels_and_no_text_does_when_raw_files_were_discarded(tmp_path):
    chats = [[{"role": "user", "content": "A private question."}, {"role": "assistant", "content": "Yes."}]]
    (source := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": chat}) + "\n" for chat in chats))
    downloading = api.DownloadSettings((str(source),), dedup=False, discard_raw=True)
    filters, tokens = api.Filters(api.FilterSettings(normalize="nfc")), TokenizeSettings("bytes", chat_template=CHATML)
    api.build(workspace := Workspace(tmp_path / "data"), api.Recipe(downloading, tokenize=tokens, filter=filters))
    assert not api.status(workspace).tokens_alone
    push(workspace, tmp_path / "there")
    pull(copy := Workspace(tmp_path / "copy"), tmp_path / "there")
    assert verify(copy) and copy.tokenized().template.is_intact(copy.root)
    assert {path.rpartition("/")[0] for path in files_in(copy.root)} == {"manifests", "tokens", "filter/measures"}


def test_s3_resumes_shows_no_manifest_until_the_end_and_mends_a_damaged_object(made, s3, tmp_path):
    url, copy = "s3://pushed/data", Workspace(tmp_path / "copy")
    with pytest.raises(KeyboardInterrupt):
        push(made, url, progress=stop_after(30_000))
    with pytest.raises(CorpusError, match=r"no pushed workspace .* has finished"):
        pull(copy, url)
    done = push(made, url)
    assert not copy.root.exists() and 0 < done.files_sent < done.files
    file = first_file(made)
    s3.put_object(Bucket="pushed", Key=f"data/{file.path}", Body=bytes(file.layout.file_bytes))
    with pytest.raises(CorpusError, match=f"{file.path} does not match its manifest's hash; push"):
        pull(copy, url)
    assert not (copy.root / file.path).exists() and not (copy.manifests / "tokenize.json").exists()
    assert push(made, url).files_sent == 1
    pull(copy, url + "/")
    assert files_in(copy.root) == travelling(made.root)


def test_a_large_upload_is_confirmed_by_the_hashes_of_its_parts(s3, tmp_path):
    (file := tmp_path / "large").write_bytes(os.urandom(2 * stores.PIECE + 5))
    stores.put(file, "s3://pushed/large")
    details = stores.details_of("s3://pushed/large")
    assert details["ETag"].endswith('-3"') and stores.has_md5_of(details, file)
    flip(file, stores.PIECE + 1)
    assert not stores.has_md5_of(details, file)


def test_gcs_takes_a_workspace_and_gives_it_back(tmp_path):
    root = prepare(tmp_path, [["A short shard."], ["One that is sent in two parts. " * 150_000]])
    with Gcs() as server:
        env = os.environ | gcs_environment(server.url)
        sent = summary("push", "gs://bucket/data", "--dir", root, env=env)
        assert sent["files"] == len(server.objects) and list(server.objects)[-1] == "data/manifests/tokenize.json"
        assert not server.readers  # Its MD5s confirmed the files, so none was read back.
        corpus("pull", "gs://bucket/data", "--dir", tmp_path / "copy", env=env)
    assert files_in(tmp_path / "copy") == travelling(root)


def test_the_hub_gets_a_private_data_set_in_commits_that_resume_and_are_confirmed(
    made,
    writable_hub,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    hub, url, faults = writable_hub, "hf://datasets/org/tokens/v1", ["garble", 503]
    monkeypatch.setattr(hub_target.HubTarget, "batch_size", 8)

    def interfere(exchange, kind):
        if kind == "upload" and "/commit/" in exchange.path and faults and len(hub.blobs) > 2:
            if faults.pop() == 503:
                return exchange.reply(503) or True
            hub.blobs[next(reversed(hub.blobs))] += b"!"

    with pytest.raises(KeyboardInterrupt):
        push(made, url, progress=stop_after(1))
    hub.interfere = interfere
    done = push(made, url)
    assert not faults and done.files_sent == done.files - 8 and hub.repos["org/tokens"].private
    assert len(hub.files("org/tokens")) == done.files and push(made, url).files_sent == 0
    pull(Workspace(tmp_path), url)
    assert files_in(tmp_path) == travelling(made.root)
    monkeypatch.setenv("HF_TOKEN", "hf_readsOnlyAndIsSecret")
    with pytest.raises(CorpusError, match=r"refuses the upload, HTTP 401.*HF_TOKEN"):
        push(made, "hf://org/other")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(CorpusError, match="needs a login"):
        push(made, url)


@pytest.mark.skipif(not nginx.NGINX, reason=nginx.ABSENT)
def test_a_workspace_behind_nginx_can_be_pulled_as_it_is(made, tmp_path):
    with nginx.nginx(made.root.parent) as url:
        pull(Workspace(tmp_path), f"{url}/data")
    assert files_in(tmp_path) == travelling(made.root)


def test_a_pull_goes_on_in_the_middle_of_a_file(tmp_path):
    root, starts = prepare(tmp_path, [prose(0, 2000)]), []

    def answer(exchange):
        if not (path := root / exchange.path[1:]).exists():
            return exchange.reply(404)
        starts.extend([(exchange.span(1 << 40) or [0])[0]] * (path.suffix == ".h5"))
        exchange.reply_file(path.read_bytes(), {"ETag": '"1"'})

    with Server(answer) as server:
        with pytest.raises(KeyboardInterrupt):
            pull(copy := Workspace(tmp_path / "copy"), server.url, progress=stop_after(1_500_000))
        pull(copy, server.url)
    assert starts[0] == 0 < starts[1] and files_in(copy.root) == travelling(root)


def test_a_push_over_another_keeps_its_shards_and_its_lock_still_pulls(own, made, tmp_path):
    there, copy, said = tmp_path / "there", Workspace(tmp_path / "copy"), []
    push(own, there)
    pull(copy, there)
    api.pin(own, tmp_path / "old.lock")
    before = {path: data for path, data in files_in(there).items() if path.startswith("tokens/")}
    api.clear_filter(own)
    with pytest.raises(CorpusError, match="stale"):
        push(own, there)
    api.dedup(own)
    api.tokenize(own, TokenizeSettings("bytes"))
    push(own, there, progress=said.append)
    assert before.items() < files_in(there).items() and "takes the place of" in said[-1]
    assert api.status(Workspace(there)).stages == api.status(own).stages
    with pytest.raises(CorpusError, match=r"holds another workspace.*--replace"):
        pull(copy, there)
    assert files_in(copy.root) == travelling(made.root)
    pull(copy, there, replace=True)
    assert api.status(copy).stages == api.status(own).stages and verify(copy)
    assert stored_documents(copy.root) == stored_documents(own.root) and api.prune(copy) and verify(copy)
    pull(Workspace(tmp_path / "old", tmp_path / "old.lock"), there)
    assert stored_documents(tmp_path / "old") == stored_documents(made.root)


def test_a_workspace_with_text_is_never_overwritten(own, made, tmp_path):
    push(other := Workspace(prepare(tmp_path, [prose(0, 3)])), tmp_path / "there")
    with pytest.raises(CorpusError, match="with text of its own"):
        pull(own, tmp_path / "there", replace=True)
    with pytest.raises(CorpusError, match="with data of its own"):
        push(other, own.root)
    assert files_in(own.root) == files_in(made.root)


@pytest.mark.parametrize("has_manifest", [True, False], ids=["the last push", "an earlier push"])
def test_a_token_file_that_a_run_may_read_is_never_given_other_bytes(own, tmp_path, has_manifest):
    push(own, there := tmp_path / "there")
    manifest = own.tokenized()
    first, second, *rest = manifest.shards
    shutil.copy(own.root / second.train.path, own.root / first.train.path)
    own.publish(replace(manifest, shards=[replace(first, train=replace(second.train, path=first.train.path)), *rest]))
    if not has_manifest:
        (there / "manifests/tokenize.json").unlink()
    before = files_in(there)
    with pytest.raises(CorpusError, match=f"holds other bytes under the name of {first.train.path}"):
        push(own, there)
    assert files_in(there) == before


def test_a_damaged_file_is_not_pushed(own, tmp_path):
    flip(own.root / first_file(own).path, 4200)
    with pytest.raises(CorpusError, match=r"has changed.*corpus verify"):
        push(own, tmp_path / "there")
    assert files_in(tmp_path / "there") == {}


@pytest.mark.parametrize("path", ["../out.h5", "tokens/../../out.h5", "ABSOLUTE", "manifests/download.json", ".lock"])
def test_a_path_in_a_remote_manifest_cannot_lead_out_of_tokens(own, tmp_path, path):
    manifest, path = own.tokenized(), path.replace("ABSOLUTE", str(tmp_path / "out.h5"))
    shard = manifest.shards[0]
    own.publish(replace(manifest, shards=[replace(shard, train=replace(shard.train, path=path))]))
    with pytest.raises(CorpusError, match="no place for one in a workspace"):
        pull(Workspace(tmp_path / "copy"), own.root)
    assert os.listdir(tmp_path) == ["own"]


def test_manifests_of_two_pushes_are_not_mixed(own, tmp_path):
    api.dedup(own, api.DedupSettings(threshold=0.5))
    with pytest.raises(CorpusError, match="do not belong together"):
        pull(Workspace(tmp_path / "copy"), own.root)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3:/bucket/data", "no place for a workspace"),
        ("ftp://127.0.0.1/data", "no place for a workspace"),
        ("s3://bucket/*.h5", "no place for a workspace"),
        ("hf://name", "no place for a workspace"),
        ("file://data", "no place for a workspace"),
        ("http://127.0.0.1/data?token=secret", "has a query"),
        ("http://me:secret@127.0.0.1/data", "can only be read"),
    ],
)
def test_a_wrong_url_is_refused_with_no_secret_shown(made, url, words):
    with pytest.raises(api.UsageError, match=words) as error:
        push(made, url, network=Network(retries=0))
    assert "secret" not in str(error.value)


def test_a_download_that_fetches_nothing_leaves_a_pulled_workspace_as_it_was(tmp_path):
    with Crawl({"a.jsonl": jsonl(prose(1, 2))}) as server:
        recipe = api.Recipe(api.DownloadSettings(tuple(server.urls), dedup=False), tokenize=TokenizeSettings("bytes"))
        api.build(made := Workspace(tmp_path / "made"), recipe)
        pull(pulled := Workspace(tmp_path / "pulled"), made.root)
        before, server.refuse = api.status(pulled), lambda _: 404
        with pytest.raises(CorpusError, match="HTTP 404"):
            api.download(pulled)
        assert api.status(pulled) == before and verify(pulled)

        with pytest.raises(CorpusError, match="HTTP 404"):
            api.download(pulled, api.DownloadSettings((f"{server.url}/other.jsonl",)))
        assert api.status(pulled).stages["download"].state == "unfinished"
        pull(pulled, made.root)
        assert api.status(pulled) == before


def test_a_push_to_a_file_says_that_it_needs_a_folder(made, tmp_path):
    (tmp_path / "data.tar").write_bytes(b"mine")
    with pytest.raises(CorpusError, match=r"data\.tar is a file, and a push writes a folder"):
        push(made, tmp_path / "data.tar")
    assert (tmp_path / "data.tar").read_bytes() == b"mine"
