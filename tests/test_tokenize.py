"""`corpus tokenize`: the ids, the special tokens, the splits and the files."""

import hashlib
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tokenizers

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download import download
from corpus_cli.stages.tokenize import tokenize
from tests.support import corpus, prepare, prose, stored_documents, summary

pytestmark = pytest.mark.tokenizers
AWKWARD = [
    "Hello, world! It's 3.14159, isn't it?",
    "  spaces,\ta tab,\r\nand lines\n\n\n  ",
    "naïve e\u0301 ﬁ İstanbul 明天早上 ไทย 👨‍👩‍👧 \x00\u2028",
    "\x01",  # WordPiece makes no id of it.
    "a long one " * 400,
]
SHARDS = [prose(0, 10) + AWKWARD, [], prose(1, 10)]
TEXTS = [text for texts in SHARDS for text in texts]
LETTERS = "abcdefghijklmnopqrstuvwxyz.,"


def handmade(folder, kind="WordPiece", size=0, configs=None, **fields):
    """A tokenizer.json, whose `<end>` has id 1."""
    pieces = ["<unk>", "<end>", "<start>", *LETTERS, "long", "one", "an", "th"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    spec = {"added_tokens": [{"id": i, "content": piece} | flags for i, piece in enumerate(pieces[:3])]}
    if kind == "WordPiece":
        pieces += [f"##{letter}" for letter in LETTERS]
        pieces += [f"w{number}" for number in range(len(pieces), size)]
        model = {"vocab": {piece: i for i, piece in enumerate(pieces)}, "unk_token": "<unk>"}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
        spec |= {"normalizer": {"type": "BertNormalizer"} | cleaning, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    else:
        model = {"vocab": [[piece, -1 - i / 64] for i, piece in enumerate([*pieces, "▁", "▁a"])], "unk_id": 0}
        spec |= {"normalizer": {"type": "NFKC"}, "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}}
    folder.mkdir(exist_ok=True)
    files = {"tokenizer.json": {"version": "1.0", "model": {"type": kind} | model} | spec | fields}
    for name, content in (files | ({"config.json": {"eos_token_id": 1}} if configs is None else configs)).items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def directly(folder, texts, eos):
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer = tokenizer if tokenizers.__version__.startswith("0.") else tokenizer.compile()
    return [[*tokenizer.encode(text, add_special_tokens=False).ids, eos] for text in texts]


def manifest(root):
    return json.loads((root / "manifests/tokenize.json").read_text())


@pytest.mark.parametrize(
    ("kind", "sha256"),
    [("GPT-2", "5d0298e8489706c5"), ("WordPiece", "4e95b801607c999b"), ("Unigram", "0f16491e440c77e9")],
)
def test_ids_equal_those_of_tokenizers_and_the_hash_is_the_same_on_every_version(tmp_path, gpt2, kind, sha256):
    folder, eos = (gpt2, 50256) if kind == "GPT-2" else (handmade(tmp_path / "tokenizer", kind), 1)
    root = prepare(tmp_path, SHARDS, tokenizer=folder, engine="tokenizers")
    assert stored_documents(root) == directly(folder, TEXTS, eos)
    assert manifest(root)["libraries"] == {"tokenizers": tokenizers.__version__}
    assert manifest(root)["sha256"][:16] == sha256


def test_the_command_takes_kept_documents_prints_the_eos_and_keeps_its_settings(tmp_path, gpt2):
    root = prepare(tmp_path, [TEXTS[:5], TEXTS[3:8]], dedup=True)
    done = corpus("tokenize", "--dir", root, "--tokenizer", gpt2, "--workers", 2, "--json")
    expected = directly(gpt2, TEXTS[:8], 50256)
    assert stored_documents(root) == expected
    assert "<|endoftext|> (id 50256)" in done.stderr
    assert done.stderr.count(f"The engine is {'gigatoken' if tokenizers.__version__ < '1' else 'tokenizers'}") == 1
    first, again = json.loads(done.stdout), summary("tokenize", "--dir", root, "--workers", 1)
    assert (first["documents"], first["tokens"]) == (8, sum(map(len, expected)))
    assert again["manifest_sha256"] == first["manifest_sha256"]


def test_stored_truncation_padding_and_templates_are_ignored(tmp_path):
    truncation = {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    template = {"type": "BertProcessing", "sep": ["<end>", 1], "cls": ["<start>", 2]}
    folder = handmade(tmp_path / "stored", truncation=truncation, padding=padding, post_processor=template)
    root = prepare(tmp_path, SHARDS, tokenizer=folder)
    assert stored_documents(root) == directly(handmade(tmp_path / "plain"), TEXTS, 1)


@pytest.mark.parametrize("engine", ["tokenizers", "gigatoken"])
def test_a_special_token_in_a_text_stays_text(tmp_path, gpt2, engine):
    root = prepare(tmp_path, [["a<|endoftext|>b"]], tokenizer=gpt2, engine=engine)
    assert stored_documents(root) == [[64, 27, 91, 437, 1659, 5239, 91, 29, 65, 50256]]


def test_an_eos_id_inside_a_document_does_not_end_it(tmp_path):
    root = prepare(tmp_path, [["a<end>b", "c"]], tokenizer=handmade(tmp_path / "tokenizer", "Unigram"))
    first, _ = stored_documents(root)
    assert first.count(1) == 2


@pytest.mark.parametrize(("size", "dtype"), [(65_536, np.uint16), (65_537, np.uint32)])
def test_the_dtype_follows_the_largest_id(tmp_path, size, dtype):
    root = prepare(tmp_path, [[f"w{size - 1}"]], tokenizer=handmade(tmp_path / "tokenizer", size=size))
    assert stored_documents(root) == [[size - 1, 1]]
    with h5py.File(root / manifest(root)["shards"][0]["train"]["path"]) as file:
        assert file["tokens"].dtype == dtype


@pytest.mark.parametrize(
    ("configs", "flags", "outcome"),
    [
        ({"tokenizer_config.json": {"eos_token": "<end>"}, "config.json": {"eos_token_id": [1]}}, {}, 1),
        ({"special_tokens_map.json": {"eos_token": {"content": "<start>"}}}, {}, 2),
        ({"config.json": {"eos_token_id": 0, "limit": float("inf")}}, {}, 0),
        ({"config.json": {"eos_token_id": [1, 2]}}, {"eos_token": "<start>"}, 2),
        ({}, {}, "name no EOS token.*--eos-token"),
        ({"config.json": {"eos_token_id": [1, 2]}}, {}, "disagree.*--eos-token"),
        (
            {"tokenizer_config.json": {"eos_token": "<end>"}, "config.json": {"eos_token_id": 2}},
            {},
            "'<end>' in tokenizer_config.json and '<start>' in config.json.*--eos-token",
        ),
        ({"config.json": {"eos_token_id": 9999}}, {}, "id 9999.*--eos-token"),
        ({}, {"eos_token": "</s>"}, "'</s>' is not a token.*--eos-token"),
        ({}, {"eos_token": "<end>", "bos_token": "<s>"}, "'<s>' is not a token.*--bos-token"),
    ],
)
def test_the_eos_comes_from_the_configs_or_is_asked_for(tmp_path, configs, flags, outcome):
    folder = handmade(tmp_path / "tokenizer", configs=configs)
    if isinstance(outcome, int):
        assert stored_documents(prepare(tmp_path, [["a"]], tokenizer=folder, **flags)) == [[3, outcome]]
    else:
        with pytest.raises(CorpusError, match=outcome):
            prepare(tmp_path, [["a"]], tokenizer=folder, **flags)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no tokenizer at"),
        ("[1, 2]", "is not a tokenizer.json"),
        ('{"model": {"type": "Unheard", "vocab": {"a": 0}}}', "cannot load"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(CorpusError, match=message):
        prepare(tmp_path, [["a"]], tokenizer=str(tmp_path / "tokenizer.json"), eos_token="a")


def test_a_bos_opens_every_document(tmp_path):
    root = prepare(tmp_path, SHARDS, bos_token="<bos>")
    assert stored_documents(root) == [[257, *text.encode(), 256] for text in TEXTS]


def test_validation_documents_are_held_out_by_their_text_alone(tmp_path):
    texts = prose(2, 600, (3, 9))

    def sides(name, shards, fraction):
        root = prepare(tmp_path / name, shards, validation_fraction=fraction)
        return [[bytes(ids[:-1]).decode() for ids in stored_documents(root, side)] for side in ("train", "validation")]

    train, held_out = sides("one", [texts], 0.1)
    assert train == [text for text in texts if text not in held_out]
    assert len(train) + len(held_out) == 600 and 35 < len(held_out) < 85
    assert sides("reversed", [texts[:299:-1], texts[299::-1]], 0.1)[1] == held_out[::-1]
    assert set(sides("more", [texts], 0.2)[1]) > set(held_out)


def test_plain_h5py_and_a_memory_map_read_the_files(tmp_path):
    root = prepare(tmp_path, [["one", " ", "three"], []])
    full, empty = (root / shard["train"]["path"] for shard in manifest(root)["shards"])
    with h5py.File(full) as file:
        ids = np.memmap(full, "<u2", "r", file["tokens"].id.get_offset(), file["tokens"].shape)
        assert ids.tolist() == file["tokens"][:].tolist() == [*b"one", 256, *b"three", 256]
        assert (file["offsets"][:].tolist(), file["records"][:].tolist()) == ([0, 4, 10], [1, 3])
        assert (file.attrs["token_count"], file.attrs["document_count"]) == (10, 2)
        assert file.attrs["sha256"].decode() == hashlib.sha256(ids.tobytes()).hexdigest()
    with h5py.File(empty) as file:
        assert (file["tokens"][:].tolist(), file["offsets"][:].tolist()) == ([], [0])


def test_a_second_run_makes_only_the_files_that_are_damaged(tmp_path):
    root = prepare(tmp_path, SHARDS)
    before = manifest(root)
    path = root / before["shards"][2]["train"]["path"]
    sound = path.read_bytes()
    path.write_bytes(sound[:5000] + b"\xff" + sound[5001:])
    assert [tokenize(Workspace(root), TokenizeSettings("bytes")).shards_tokenized for _ in range(2)] == [1, 0]
    assert (path.read_bytes(), manifest(root)) == (sound, before)


def test_the_workspace_keeps_a_copy_of_the_tokenizer_and_notices_an_edit_of_the_original(tmp_path):
    folder = handmade(tmp_path / "tokenizer")
    root = prepare(tmp_path, SHARDS, tokenizer=folder)
    [copy] = root.glob("tokens/tokenizer-*.json")
    assert copy.read_bytes() == Path(folder, "tokenizer.json").read_bytes()
    assert manifest(root)["vocabulary"]["sha256"] == hashlib.sha256(copy.read_bytes()).hexdigest()
    shutil.rmtree(folder)
    tokenize(Workspace(root), TokenizeSettings(handmade(Path(folder), "Unigram")))
    assert stored_documents(root) == directly(folder, TEXTS, 1)


def test_a_text_that_spells_out_the_eos_many_times_is_named_with_the_separator_that_splits_it(tmp_path, gpt2):
    (tmp_path / "tales.txt").write_text("\n<|endoftext|>\n".join(tales := prose(3, 5)))
    workspace, notes = Workspace(tmp_path / "data"), []
    for separator in (None, "<|endoftext|>"):
        download(workspace, DownloadSettings((str(tmp_path / "tales.txt"),), ReadSettings(separator=separator), False))
        done = tokenize(workspace, TokenizeSettings(gpt2), progress=notes.append)
    [note] = [note for note in notes if "--separator" in note]
    assert "tales.txt:1 holds the string <|endoftext|> 4 times" in note and "--separator '<|endoftext|>'" in note
    assert done.manifest.documents == len(tales)
