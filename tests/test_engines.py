"""gigatoken gives the ids of tokenizers, or stops."""

import json
import sys
import warnings
from types import SimpleNamespace

import gigatoken
import pytest

from corpus_cli.core import engines
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.settings import TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.tokenize import tokenize
from corpus_cli.stages.verify import pin
from tests.streams import stream, take
from tests.support import prepare, prose, stored_documents, write_shards
from tests.test_tokenize import SHARDS, directly, handmade

pytestmark = pytest.mark.tokenizers


@pytest.fixture(scope="module")
def small_bpe(gpt2, tmp_path_factory):
    """GPT-2's first thousand merges, which load quickly."""
    with open(f"{gpt2}/tokenizer.json", "rb") as file:
        spec = json.load(file)
    model, spec["added_tokens"][0]["id"] = spec["model"], 1256
    model["vocab"] = {piece: id for piece, id in model["vocab"].items() if id < 1256} | {"<|endoftext|>": 1256}
    model["merges"] = model["merges"][:1000]
    folder = tmp_path_factory.mktemp("bpe")
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "config.json").write_text('{"eos_token_id": 1256}')
    return str(folder)


def test_gigatoken_gives_the_same_data_set_in_files_of_its_own_and_is_recorded(tmp_path, gpt2):
    workspace = Workspace(prepare(tmp_path, SHARDS, tokenizer=gpt2, engine="tokenizers"))
    usual, expected = workspace.require(TokenizeManifest), stored_documents(workspace.root)
    manifest, made = tokenize(workspace, TokenizeSettings(gpt2, engine="gigatoken"))
    assert stored_documents(workspace.root) == expected
    assert (made, manifest.sha256) == (len(SHARDS), usual.sha256)
    assert manifest.settings.engine == "gigatoken" and "gigatoken" in manifest.libraries


def spoil_gigatoken(monkeypatch, mark):
    def faulty(spec, real=gigatoken.Tokenizer.from_json):
        tokenizer = real(spec)
        return SimpleNamespace(
            encode=lambda text: tokenizer.encode(text.replace(mark, "?")),
            encode_batch=lambda texts, **how: tokenizer.encode_batch([t.replace(mark, "?") for t in texts], **how),
        )

    monkeypatch.setattr(gigatoken, "Tokenizer", SimpleNamespace(from_json=faulty))


@pytest.fixture
def beside_transformers(monkeypatch):
    """The choice is made as under tokenizers 0.x. The reference stays the release that is installed."""
    monkeypatch.setattr(engines, "IS_FAST", False)


def said_by(root, tokenizer, **settings):
    said = []
    done = tokenize(Workspace(root), TokenizeSettings(tokenizer, **settings), progress=said.append)
    return done, "\n".join(line for line in said if isinstance(line, str))


@pytest.mark.parametrize(("mark", "blamed"), [("👨", "the probe"), ("MARK", r"a document of \S*part-001")])
@pytest.mark.parametrize("place", ["tokenize", "loader"])
def test_a_mismatch_on_a_probe_or_in_a_shard_stops_the_work(tmp_path, monkeypatch, small_bpe, mark, blamed, place):
    spoil_gigatoken(monkeypatch, mark)
    shards = [prose(0, 5), prose(1, 400, (3, 5)) + [f"MARK {text}" for text in prose(2, 400, (3, 5))]]
    fix = {"tokenize": "--engine tokenizers", "loader": "engine='tokenizers'"}[place]
    with pytest.raises(CorpusError, match=f"different ids for {blamed}.*use {fix}"):
        if place == "tokenize":
            prepare(tmp_path, shards, tokenizer=small_bpe, engine="gigatoken")
        else:
            write_shards(tmp_path / "raw", shards)
            take(stream(tmp_path / "raw", tmp_path / "cache", tokenizer=small_bpe, engine="gigatoken"), 2000)
    assert not (tmp_path / "data/manifests/tokenize.json").exists()


def test_a_tokenizer_that_gigatoken_cannot_run_is_refused(tmp_path):
    with pytest.raises(CorpusError, match=r"gigatoken cannot run this tokenizer .*; use --engine tokenizers"):
        prepare(tmp_path, SHARDS, tokenizer=handmade(tmp_path / "tokenizer"), engine="gigatoken")


def test_a_missing_gigatoken_says_how_to_get_it(tmp_path, monkeypatch, small_bpe):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    with pytest.raises(CorpusError, match="pip install gigatoken"):
        prepare(tmp_path, SHARDS, tokenizer=small_bpe, engine="gigatoken")


@pytest.mark.parametrize("engine", ["auto", "tokenizers", "gigatoken"])
def test_the_loader_warns_only_of_the_slow_engine(tmp_path, small_bpe, beside_transformers, caplog, engine):
    sources = dict(zip("ab", write_shards(tmp_path / "raw", [prose(0, 20), prose(1, 20)])))
    with warnings.catch_warnings(record=True) as caught, caplog.at_level("INFO", "corpus"):
        warnings.simplefilter("default")
        take(stream(sources, tmp_path / "cache", tokenizer=small_bpe, engine=engine), 50)
    lines = [str(warning.message) for warning in caught if "engine" in str(warning.message)]
    assert len(lines) == (engine == "tokenizers")
    assert all("use engine='auto'" in line and "install gigatoken" not in line for line in lines)
    assert ("The engine is gigatoken" in caplog.text) == (engine == "auto")


@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("sound", "The engine is gigatoken, checked against tokenizers"),
        ("missing", "which is slow: gigatoken is not installed"),
        ("faulty", "which is slow: gigatoken and tokenizers give different ids for the probe"),
    ],
)
def test_auto_takes_gigatoken_only_where_it_passes(tmp_path, monkeypatch, small_bpe, beside_transformers, case, line):
    if case == "missing":
        monkeypatch.setitem(sys.modules, "gigatoken", None)
    if case == "faulty":
        spoil_gigatoken(monkeypatch, "👨")
    texts = [*prose(0, 5), "a 👨 b"]
    done, said = said_by(root := prepare(tmp_path, [texts]), small_bpe)
    assert line in said and ("gigatoken" in done.manifest.libraries) == (case == "sound")
    assert stored_documents(root) == directly(small_bpe, texts, 1256)


@pytest.mark.parametrize("first", ["tokenizers", "gigatoken"])
def test_auto_redoes_no_work_and_changes_no_hash_or_lock(tmp_path, small_bpe, beside_transformers, first):
    root = prepare(tmp_path, SHARDS, tokenizer=small_bpe, engine=first)
    before = Workspace(root).require(TokenizeManifest)
    done, _ = said_by(root, small_bpe)
    assert (done.shards_tokenized, done.manifest.sha256) == (0, before.sha256)
    pin(Workspace(root), tmp_path / "data.lock")
    assert json.loads((tmp_path / "data.lock").read_text())["tokenize"]["engine"] == "tokenizers"
