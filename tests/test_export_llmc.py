"""The export for llm.c and modded-nanogpt, and what exports of ids do about masks."""

import json
import struct
from itertools import chain

import pytest

import corpus_cli as api
from corpus_cli.stages.export import llmc
from tests.chats import CHATML, of_messages, turns, write_records
from tests.support import prepare, prose, stored_documents, summary


def _read(path, magic=20240520, version=1, kind="H"):
    """With the checks of llm.c's loader."""
    data = path.read_bytes()
    *header, count = struct.unpack_from("<3i", data)
    assert header == [magic, version] and count > 0 and not any(data[12:1024])
    return list(struct.unpack(f"<{count}{kind}", data[1024:]))


def test_the_files_are_even_and_hold_every_id_once_in_order(tmp_path, monkeypatch):
    root = prepare(tmp_path, [prose(1, 30), prose(2, 1), prose(3, 20)], validation_fraction=0.2)
    monkeypatch.setattr(llmc, "MAX_TOKENS", 5000)
    written = api.export(api.Workspace(root), "llmc", out := tmp_path / "out")
    assert written == sorted(out.iterdir())
    for split, pattern in (("train", "train_*.bin"), ("validation", "val_*.bin")):
        files = list(map(_read, sorted(out.glob(pattern))))
        assert list(chain(*files)) == list(chain(*stored_documents(root, split)))
        assert len(files) > 1 and max(map(len, files)) <= min(5000, 1 + min(map(len, files)))
    monkeypatch.undo()
    with pytest.raises(api.CorpusError, match=r"train_000001\.bin.*would pass for part of this export"):
        api.export(api.Workspace(root), "llmc", out)


def test_a_large_vocabulary_gets_the_header_for_32_bit_ids(tmp_path, gpt2):
    with open(f"{gpt2}/tokenizer.json") as file:
        spec = json.load(file)
    spec["model"]["vocab"] |= {f"unused{i}": i for i in range(50257, 70000)}
    (tokenizer := tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    root, told = prepare(tmp_path, [prose(1, 3)], tokenizer=str(tokenizer), eos_token="unused69999"), []
    [path] = api.export(api.Workspace(root), "llmc", tmp_path / "out", progress=told.append)
    assert _read(path, 20240801, 7, "I") == list(chain(*stored_documents(root))) and "32-bit" in str(told)


def test_ids_leave_without_their_mask_only_on_request(tmp_path):
    workspace, web = of_messages(tmp_path, [turns("q", "r")]), write_records(tmp_path / "web.jsonl", [{"text": "a"}])
    api.download(workspace, api.DownloadSettings((str(web),), dedup=False, subset="web"))
    api.tokenize(workspace, api.TokenizeSettings("bytes", chat_template=CHATML))
    for format in ("megatron", "nanogpt", "llmc"):
        with pytest.raises(api.CorpusError, match=r"cannot hold the mask .* subset default.*--subset.*--drop-mask"):
            api.export(workspace, format, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    assert _read(api.export(workspace, "llmc", tmp_path / "web", subset="web")[0]) == [97, 256]
    summary("export", "--format", "llmc", "--drop-mask", "--dir", workspace.root, "--out", tmp_path / "all")
    assert _read(tmp_path / "all/default/train_000000.bin") == stored_documents(workspace.root)[0]
