"""A tokenizer gives transformers' ids, never random ones, and says where it departs from its own model."""

import hashlib
import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest

from corpus_cli.core import engines, memory
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import MIB, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.tokenize import tokenize
from tests.streams import stream, take
from tests.support import corpus, prepare, prose, stored_documents, write_shards
from tests.test_engines import small_bpe  # noqa: F401
from tests.test_tokenize import directly, handmade, manifest

pytestmark = pytest.mark.tokenizers
TEXT = "a <tool> b<TOOL>one"
END = {"eos_token": "<end>"}


def decoder(*tokens, first=63):
    """A tokenizer_config.json. The handmade WordPiece has 63 ids."""
    entries = {str(i): {"content": token} if isinstance(token, str) else token for i, token in enumerate(tokens, first)}
    return {"tokenizer_config.json": END | {"added_tokens_decoder": entries}}


# Configs, and the ids of TEXT and the EOS in transformers 4.57 and 5.27.
ADDED = {
    "decoder": (decoder("<tool>"), [3, 63, 4, 63, 32, 1]),
    "not normalized": (
        decoder("zz", {"content": "<tool>", "normalized": False}),
        [3, 64, 4, 0, 22, 49, 49, 46, 0, 32, 1],
    ),
    "a gap in the ids": (decoder("<tool>", first=70), [3, 63, 4, 63, 32, 1]),
    "in the model already": (decoder("o", "<tool>", first=17), [3, 63, 4, 63, 17, 16, 39, 1]),
    "added_tokens.json": (
        {"tokenizer_config.json": END, "added_tokens.json": {"<tool>": 64, "zz": 63}},
        [3, 64, 4, 64, 32, 1],
    ),
    "a new EOS": (
        {"tokenizer_config.json": {"eos_token": "<stop>", "bos_token": "<go>"}},
        [3, 0, 22, 49, 49, 46, 0, 4, 0, 22, 49, 49, 46, 0, 32, 64],
    ),
}
HARMLESS = {
    "listed in both": decoder({"content": "<end>", "special": True, "lstrip": True}, first=1),
    "special in tokenizer.json": decoder("<start>", first=2),
    "special": decoder({"content": "<tool>", "special": True}),
    "named as special": {
        "special_tokens_map.json": END | {"pad_token": "<tool>"},
        "added_tokens.json": {"<tool>": 63},
    },
    "superseded": decoder() | {"added_tokens.json": {"<tool>": 63}},
}


def told(root, *settings, **more):
    lines = []
    tokenize(Workspace(root), TokenizeSettings(*settings, **more), progress=lines.append)
    return "\n".join(line for line in lines if isinstance(line, str))


def published(hub, folder):
    hub.publish("org/model", {path.name: path.read_bytes() for path in Path(folder).iterdir()})
    return "org/model"


@pytest.mark.parametrize(("configs", "ids"), ADDED.values(), ids=ADDED)
def test_tokens_that_only_the_configs_add_get_the_ids_of_transformers(tmp_path, configs, ids):
    root = prepare(tmp_path, [[TEXT]], tokenizer=handmade(tmp_path / "tokenizer", configs=configs))
    assert stored_documents(root) == [ids]
    assert manifest(root)["vocabulary"]["size"] > max(ids)


@pytest.mark.parametrize("configs", HARMLESS.values(), ids=HARMLESS)
def test_configs_that_change_no_id_change_no_hash(tmp_path, configs):
    plain = prepare(tmp_path / "plain", [[TEXT]], tokenizer=handmade(tmp_path / "plain-tokenizer"))
    root = prepare(tmp_path, [[TEXT]], tokenizer=handmade(tmp_path / "tokenizer", configs=configs))
    assert manifest(root)["sha256"] == manifest(plain)["sha256"]
    original = hashlib.sha256((tmp_path / "tokenizer/tokenizer.json").read_bytes()).hexdigest()
    assert manifest(root)["vocabulary"]["sha256"] == original


def test_malformed_added_tokens_are_named(tmp_path):
    with pytest.raises(CorpusError, match="list tokens in a malformed way"):
        prepare(tmp_path, [[TEXT]], tokenizer=handmade(tmp_path / "tokenizer", configs=decoder({"id": 63})))


def test_a_stored_tokenizer_that_lacks_its_configs_tokens_is_not_taken_for_right(hub, tmp_path):
    name = published(hub, handmade(tmp_path / "tokenizer", configs=decoder("<tool>")))
    root = prepare(tmp_path, [[TEXT]])
    run = ["tokenize", "--dir", root, "--tokenizer", name, "--workers", 1]
    as_released = "from corpus_cli.core import vocabulary as v; v.with_added_tokens = lambda *_: None"
    (tmp_path / "sitecustomize.py").write_text(as_released)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    corpus(*run, env=os.environ | {"HF_HOME": str(tmp_path / "first"), "PYTHONPATH": path})
    shutil.rmtree(root / "tokens/.conventions")
    offline = corpus(*run, env=os.environ | {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"})
    assert 63 not in stored_documents(root)[0] and "may lack tokens" in " ".join(offline.stderr.split())
    corpus(*run, env=os.environ | {"HF_HOME": str(tmp_path / "second")})
    assert stored_documents(root)[0].count(63) == 2


@pytest.fixture
def with_dropout(tmp_path, small_bpe):  # noqa: F811
    folder = shutil.copytree(small_bpe, tmp_path / "dropout")
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["model"]["dropout"] = 0.5
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return str(folder)


@pytest.mark.parametrize("engine", ["tokenizers", "gigatoken"])
def test_dropout_is_off_and_the_tokenizer_keeps_its_hash(tmp_path, small_bpe, with_dropout, engine):  # noqa: F811
    texts = prose(0, 5)
    root = prepare(tmp_path, [texts], tokenizer=with_dropout, engine=engine)
    assert stored_documents(root) == directly(small_bpe, texts, 1256)
    original = hashlib.sha256(Path(with_dropout, "tokenizer.json").read_bytes()).hexdigest()
    assert manifest(root)["vocabulary"]["sha256"] == original


def test_token_files_and_blocks_made_with_dropout_on_are_made_again(tmp_path, monkeypatch, small_bpe, with_dropout):  # noqa: F811
    texts = prose(0, 20)
    with monkeypatch.context() as released:
        released.setattr(engines, "engine_key", lambda folder, vocabulary, engine: engine)
        released.setattr(engines, "_reference", lambda *_: engines._utf8)  # Wrong ids, on any release.
        root = prepare(tmp_path, [texts], tokenizer=with_dropout)
        take(stream(tmp_path / "source", tmp_path / "cache", tokenizer=with_dropout), 1)
    told(root, with_dropout)
    assert stored_documents(root) == directly(small_bpe, texts, 1256)
    again, right = (
        stream(tmp_path / "source", tmp_path / "cache", tokenizer=name) for name in (with_dropout, small_bpe)
    )
    assert (take(again, 2) == take(right, 2)).all()


@pytest.mark.parametrize(
    ("files", "given", "named"),
    [
        (["tokenizer.model"], "", "only tokenizer.model .a SentencePiece"),
        (["tokenizer.model"], "tokenizer.model", "only tokenizer.model .a SentencePiece"),
        (["vocab.json", "merges.txt"], "", "only vocab.json .* and merges.txt"),
    ],
)
def test_a_tokenizer_in_another_form_is_named_with_the_way_out(tmp_path, files, given, named):
    for name in [*files, "config.json"]:
        (tmp_path / name).write_text("{}")
    with pytest.raises(CorpusError, match=f"{named}.*from_pretrained.*save_pretrained.*--tokenizer"):
        prepare(tmp_path, [["a"]], tokenizer=str(tmp_path / given))


def test_so_is_one_on_the_hub(hub, tmp_path):
    hub.publish("org/model", {"tokenizer.model": b"\n\x0e", "config.json": b"{}"})
    run = ["tokenize", "--dir", prepare(tmp_path, [["a"]]), "--tokenizer", "org/model"]
    said = corpus(*run, status=1, env=os.environ | {"HF_HOME": str(tmp_path / "hf")}).stderr
    assert "only tokenizer.model" in said and "from_pretrained('org/model')" in said


@pytest.mark.parametrize("home", ["unknown", "/dev/null"])
def test_a_tokenizer_comes_by_name_with_no_home_folder(hub, tmp_path, home):
    name, root = published(hub, handmade(tmp_path / "tokenizer")), prepare(tmp_path, [["a"]])
    (tmp_path / "sitecustomize.py").write_text("import pwd; pwd.getpwuid = {}.__getitem__")  # A uid with no entry.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("HOME", "HF_HOME", "XDG_", "HF_TOK"))}
    env |= {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])} | ({} if home == "unknown" else {"HOME": home})
    corpus("tokenize", "--dir", root, "--tokenizer", name, env=env, cwd=tmp_path)
    assert stored_documents(root) == [[3, 1]] and not (tmp_path / "~").exists()


def test_an_eos_that_ends_a_turn_and_a_missing_bos_are_told_until_they_are_chosen(tmp_path):
    single = [{"SpecialToken": {"id": "<start>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    specials = {"<start>": {"id": "<start>", "ids": [2], "tokens": ["<start>"]}}
    template = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials}
    config = {"tokenizer_config.json": END | {"chat_template": "{{ message.content + '<end>' }}"}}
    chat = handmade(tmp_path / "chat", configs=config, post_processor={"type": "Sequence", "processors": [template]})
    root = prepare(tmp_path, [prose(0, 20)])
    said = told(root, chat)
    assert "<end> ends a turn of a chat" in said and "--bos-token '<start>'" in said
    for quiet in (told(root, chat, eos_token="<end>", bos_token="<start>"), told(root, handmade(tmp_path / "plain"))):
        assert "turn" not in quiet and "before each text" not in quiet
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        take(stream(tmp_path / "source", tmp_path / "cache", tokenizer=chat), 1)
    warned = "\n".join(str(warning.message) for warning in caught)
    assert "ends a turn" in warned and "eos_token" in warned and "bos_token='<start>'" in warned and "--" not in warned


@pytest.mark.parametrize("has_transformers", [False, True])
def test_tokenizers_1_is_never_advised_beside_transformers(tmp_path, monkeypatch, has_transformers):
    root = prepare(tmp_path, [["a"]], tokenizer=handmade(tmp_path / "tokenizer"))
    monkeypatch.setattr(engines, "IS_FAST", False)
    monkeypatch.setitem(sys.modules, "transformers", pytest if has_transformers else None)
    said = told(root, str(tmp_path / "tokenizer"))
    assert "gigatoken" in said and ("tokenizers>=1" in said) != has_transformers


def test_a_document_beyond_the_address_space_is_refused_by_name(tmp_path, small_bpe):  # noqa: F811
    root = prepare(tmp_path, [["a", "b", "acgt" * 5 * MIB]])
    # The limit is set once the libraries are loaded, as what they take differs between machines.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, resource, h5py, corpus_cli.stages.tokenize\n"
        "size = int(open('/proc/self/statm').read().split()[0]) * os.sysconf('SC_PAGE_SIZE')\n"
        "resource.setrlimit(resource.RLIMIT_AS, (size + (600 << 20),) * 2)"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = corpus("tokenize", "--dir", root, "--tokenizer", small_bpe, "--workers", 1, env=env, status=1)
    assert "part-000.jsonl:3 is too large: its 20.0 MiB need" in done.stderr and "split the document" in done.stderr


@pytest.mark.parametrize(
    ("line", "limit"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_the_limit_of_a_cgroup_above_refuses_a_streamed_document(tmp_path, monkeypatch, line, limit):
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text(f"{4 * MIB}\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    write_shards(tmp_path / "raw", [["a", "é" * (MIB // 2)]])
    with pytest.raises(CorpusError, match=r"part-000.jsonl:2 is too large: its 1.0 MiB .* may have 4.0 MiB"):
        take(stream(tmp_path / "raw", tmp_path / "cache"), 1)


def test_running_out_of_memory_names_the_large_document():
    with (
        pytest.raises(CorpusError, match=r"s\.jsonl:9 is too large"),
        memory.room_for("s.jsonl", [7, 9], ["a", "b" * MIB], 1),
    ):
        bytearray(1 << 62)
