"""Cached work is checked before it is trusted, and unfinished work is not thrown away."""

import json
import shutil
from pathlib import Path

import pytest

from corpus_cli import (
    CorpusError,
    DedupSettings,
    DownloadSettings,
    ReadSettings,
    TokenizeSettings,
    Workspace,
    dedup,
    download,
    prune,
    report,
    status,
    tokenize,
    verify,
)
from corpus_cli.core.text import records
from tests import release_1
from tests.servers.base import Server
from tests.support import corpus, jsonl, prepare, prose, write_shards

TEXTS = prose(2, 30)
SHARDS = [TEXTS[:20], TEXTS[15:]]
BYTES = TokenizeSettings("bytes")


def edit(receipt, key, with_checksum):
    fields = json.loads(receipt.read_text())
    fields["counts"][key] -= 1
    if not with_checksum:
        fields.pop("checksum", None)
    receipt.write_text(json.dumps(fields))


@pytest.mark.parametrize("with_checksum", [True, False])
@pytest.mark.parametrize("key", ["documents", "decompressed_bytes"])
def test_an_edited_count_in_a_receipt_changes_no_result(tmp_path, key, with_checksum):
    workspace = Workspace(prepare(tmp_path, SHARDS, dedup=True))
    before = status(workspace)
    for receipt in [*workspace.dedup.glob("signatures/*.json"), *workspace.tokens.glob(".receipts/*.json")]:
        edit(receipt, key, with_checksum)
    (workspace.manifests / "tombstones.csv").unlink()
    assert dedup(workspace).shards_signed == tokenize(workspace, BYTES).shards_tokenized == 2
    assert status(workspace) == before


def test_an_edited_receipt_of_the_first_release_is_not_trusted(tmp_path):
    workspace = Workspace(shutil.copytree(Path(release_1.__file__).with_name("workspace"), tmp_path / "old"))
    before, settings = status(workspace), TokenizeSettings("bytes", None, "<bos>", 0.15)
    edit(next(workspace.tokens.glob(".receipts/a-*.json")), "records", with_checksum=False)
    assert tokenize(workspace, settings).shards_tokenized == 1
    assert status(workspace) == before and verify(workspace)


def interrupt(stage, *arguments):
    """Stop a stage once its first shard is done."""

    class FirstOnly:
        workers = 1

        def map(self, task, items, tick=None):
            task(items[0])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage(*arguments, FirstOnly())


@pytest.mark.parametrize("is_first", [True, False])
def test_prune_keeps_the_finished_work_of_an_interrupted_stage(tmp_path, is_first):
    workspace, judging = Workspace(tmp_path / "data"), DedupSettings(shingle_width=3)
    download(workspace, DownloadSettings(tuple(write_shards(tmp_path / "in", SHARDS))))
    if not is_first:
        dedup(workspace)
        tokenize(workspace, TokenizeSettings("bytes", bos_token="<bos>"))
    interrupt(dedup, workspace, judging)
    prune(workspace)
    assert dedup(workspace, judging).shards_signed == 1
    interrupt(tokenize, workspace, BYTES)
    prune(workspace)
    assert tokenize(workspace, BYTES).shards_tokenized == 1
    prune(workspace)
    assert len([*workspace.tokens.glob("*.h5"), *workspace.dedup.glob("*/*.minhash")]) == 4


def test_a_wrong_field_stops_a_download_at_its_first_shard_and_the_advice_works(tmp_path):
    asked, workspace = [], Workspace(tmp_path / "data")

    def answer(exchange):
        asked.append(exchange.path)
        exchange.reply_file(jsonl([exchange.path]).replace(b'"text"', b'"body"'))

    with Server(answer) as server:
        with pytest.raises(CorpusError, match=r"0\.jsonl.*--text-field body"):
            download(workspace, DownloadSettings(tuple(f"{server.url}/{n}.jsonl" for n in range(20))))
        assert asked == ["/0.jsonl"]
        assert len(download(workspace, DownloadSettings(read=ReadSettings("body"))).manifest.shards) == 20
    assert len(asked) == dedup(workspace).manifest.documents == 20


def test_a_field_that_failed_is_not_remembered_and_one_that_is_remembered_is_told(tmp_path):
    here = ("--no-dedup", "--dir", tmp_path / "data")
    [plain] = write_shards(tmp_path / "in", [TEXTS])
    (body := tmp_path / "body.jsonl").write_bytes(jsonl(TEXTS).replace(b'"text"', b'"body"'))
    corpus("download", plain, "--text-field", "txet", *here, status=1)
    corpus("download", plain, *here)
    corpus("download", body, "--text-field", "body", *here)
    refusal = corpus("download", plain, *here, status=1).stderr
    assert "Keeping from the last run: --text-field body" in refusal and "--text-field text" in refusal
    corpus("download", "--text-field", "text", *here)
    assert [shard.source for shard in Workspace(tmp_path / "data").downloaded().shards] == [str(plain)]


def test_verdicts_on_misnumbered_records_fail_verify_and_are_judged_again(tmp_path, monkeypatch):
    """Release 0.1 numbered each batch of a WET file from 1, as this patch does."""
    record = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
    (tmp_path / "a.wet").write_bytes("".join(record.format(len(text), text) for text in [*TEXTS, TEXTS[0]]).encode())
    download(workspace := Workspace(tmp_path / "data"), DownloadSettings((str(tmp_path / "a.wet"),)))
    with monkeypatch.context() as patch:
        patch.setattr(records, "MAX_RECORDS", 20)
        patch.setattr(records, "range", lambda first, stop: range(1, 1 + stop - first), raising=False)
        dedup(workspace)
    assert "a.wet:11,duplicate" in (workspace.manifests / "tombstones.csv").read_text()
    for step in (verify, report):
        with pytest.raises(CorpusError, match=r"wrong records of a\.wet; run `corpus dedup`"):
            step(workspace)
    assert dedup(workspace).shards_signed == 1 and verify(workspace)
    assert "a.wet:31,duplicate" in (workspace.manifests / "tombstones.csv").read_text()
