"""Classifiers, against the libraries' own answers."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.stages.filter import classifiers
from corpus_cli.stages.filter.classifiers import classify, describe_classifier
from tests.fasttext_models import WORDS, answer, train
from tests.support import prose

QUALITY = {"high": WORDS["eng_Latn"], "low": WORDS["deu_Latn"]}
TEXTS = [*WORDS.values(), "the haus\nis near und", "zzz", ""]
REGRESSION = "cross-encoder/ms-marco-MiniLM-L6-v2"


def classified(typed, texts=TEXTS):
    scores, labels = classify(pickle.loads(pickle.dumps(describe_classifier(f"q={typed}"))), texts)
    return scores.tolist(), labels


@pytest.mark.parametrize(
    ("words", "options", "typed", "scored"),
    [
        (QUALITY, {}, "", "high"),
        (QUALITY, {"loss": "hs"}, ":__label__low", "low"),
        (WORDS, {"quantize": True}, "", None),
        (WORDS, {"loss": "ova"}, ":deu_latn", "deu_Latn"),
    ],
)
def test_a_fasttext_score_is_the_librarys(tmp_path, words, options, typed, scored):
    library = train(tmp_path / "model.bin", words, **options)
    answers = [answer(library, text) for text in TEXTS]
    scores, labels = classified(f"{tmp_path}/model.bin{typed}")
    assert scores == pytest.approx([one.get(scored, 0) if scored else max(one.values()) for one in answers], abs=1e-4)
    assert labels == [next(iter(one)) for one in answers] and len(set(labels)) > 1


def test_a_model_is_known_by_its_content_and_label(tmp_path):
    train(tmp_path / "a.bin", QUALITY)
    shutil.copy(tmp_path / "a.bin", tmp_path / "b:c.bin")
    first, copy, other = (describe_classifier(f"q={tmp_path}/{name}") for name in ("a.bin", "b:c.bin", "a.bin:low"))
    assert first.sha256 == copy.sha256 != other.sha256
    assert first.columns == ("q", "q_label") and not first.uses_gpu
    train(tmp_path / "a.bin", WORDS)
    with pytest.raises(CorpusError, match="changed"):
        classify(first, TEXTS)


@pytest.mark.parametrize("quantize", [False, True])
def test_a_cut_fasttext_file_is_refused(tmp_path, quantize):
    train(tmp_path / "model.bin", quantize=quantize)
    whole = (tmp_path / "model.bin").read_bytes()
    for size in [*range(0, len(whole), 211), len(whole) - 1]:
        (tmp_path / "model.bin").write_bytes(whole[:size])
        with pytest.raises(CorpusError, match=r"model\.bin: .*(truncated|not a fastText model)"):
            describe_classifier(f"q={tmp_path}/model.bin")


def test_what_is_typed_wrongly_is_refused_early(tmp_path):
    train(tmp_path / "model.bin", QUALITY)
    for typed in (f"{tmp_path}/model.bin", "a b=model.bin", "q="):
        with pytest.raises(UsageError, match="--classifier takes NAME=MODEL"):
            describe_classifier(typed)
    with pytest.raises(UsageError, match="no label 'hgh'; did you mean 'high'"):
        describe_classifier(f"q={tmp_path}/model.bin:hgh")
    for name in ("absent.bin", "models/absent.ftz", f"{tmp_path}/absent"):
        with pytest.raises(CorpusError, match="there is no model at"):
            describe_classifier(f"q={name}")


@pytest.mark.parametrize(
    ("config", "files", "words"),
    [
        ({"architectures": ["BertForMaskedLM"]}, ["model.safetensors", "vocab.txt"], "not a sequence classifier"),
        ({}, ["pytorch_model.bin", "vocab.txt"], "no weights in safetensors"),
        ({}, ["model.safetensors"], "no tokenizer"),
        ({"id2label": {"1": "a"}}, ["model.safetensors", "vocab.txt"], "config.json is damaged"),
        ({}, ["model.safetensors", "vocab.txt"], r"pip install .*\[transformers\]"),
    ],
)
def test_a_folder_that_cannot_score_is_refused_early(tmp_path, monkeypatch, config, files, words):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"} | config))
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(CorpusError, match=words):
        describe_classifier(f"q={tmp_path}")


def test_a_fasttext_model_on_the_hub_is_pinned_and_fetched_by_a_node_that_lacks_it(tmp_path, hub):
    train(tmp_path / "model.bin", QUALITY)
    data = (tmp_path / "model.bin").read_bytes()
    commit = hub.publish("org/one", {"quality.bin": data, "config.json": b"{}"})
    hub.publish("org/two", {"a.bin": data, "b.ftz": data, ".gitattributes": b"*"})
    script = """
import json, os, shutil
from corpus_cli.stages.filter.classifiers import *
one, chosen = describe_classifier("q=org/one"), describe_classifier("q=org/two/b.ftz:high")
shutil.rmtree(os.environ["HF_HUB_CACHE"])
try:
    describe_classifier("q=org/two")
except CorpusError as error:
    print(json.dumps([one.files.source, one.sha256, chosen.sha256, classify(one, ["the house"])[1], str(error)]))
"""
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert not done.stderr
    *found, refusal = json.loads(done.stdout)
    sha256 = describe_classifier(f"q={tmp_path}/model.bin").sha256
    assert found == [f"org/one/quality.bin@{commit}", sha256, sha256, ["high"]]
    assert "several fastText files (a.bin, b.ftz)" in refusal


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="`make test` runs these with transformers", exc_type=ImportError)


def pipeline_of(transformers, model, **options):
    return transformers.pipeline("text-classification", model, model_kwargs={"use_kernels": False}, **options)


@pytest.fixture
def small(transformers, tmp_path):
    """It saves a classifier of random weights, large enough that scores differ, and gives its folder."""
    import torch

    def save(family="Bert", **config):
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(REGRESSION, model_max_length=10**30)
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 300, "initializer_range": 0.2}
        settings = getattr(transformers, f"{family}Config")(**sizes, **config)
        getattr(transformers, f"{family}ForSequenceClassification")(settings).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return str(tmp_path)

    return save


@pytest.mark.transformers
def test_a_regression_from_the_hub_gives_the_librarys_value(transformers):
    texts = ["The river is high.", prose(0, 1, (900, 900))[0]]
    pipeline = pipeline_of(transformers, REGRESSION, function_to_apply="none", truncation=True)
    expected = [one["score"] for one in pipeline(texts)]
    assert classified(REGRESSION, texts) == (pytest.approx(expected, abs=2e-4), [str(round(x)) for x in expected])
    described = describe_classifier(f"q={REGRESSION}")
    assert described.files.source == f"{REGRESSION}@{Path(described.files.path).name}"
    assert describe_classifier(f"q={described.files.path}").sha256 == described.sha256


@pytest.mark.transformers
@pytest.mark.parametrize(
    ("family", "labels", "problem", "typed", "scored", "tokens"),
    [
        ("Bert", ["POSITIVE", "NEGATIVE"], None, "", "POSITIVE", 300),
        ("Roberta", ["z", "a"], None, "", "a", 298),
        ("Llama", ["a", "b", "c"], None, "", None, 300),
        ("Bert", ["a", "b", "c"], "multi_label_classification", ":b", "b", 300),
    ],
)
def test_a_labels_probability_is_the_librarys(transformers, small, family, labels, problem, typed, scored, tokens):
    folder, texts = small(family, id2label=dict(enumerate(labels)), problem_type=problem), prose(1, 6, (1, 200))
    pipeline = pipeline_of(transformers, folder, top_k=None, truncation=True, max_length=tokens)
    answers = [{one["label"]: one["score"] for one in row} for row in pipeline(texts)]
    expected = [one[scored] if scored else max(one.values()) for one in answers]
    assert classified(folder + typed, texts) == (pytest.approx(expected, abs=2e-4), [next(iter(a)) for a in answers])
    assert np.ptp(expected) > 0.01


@pytest.mark.transformers
def test_scores_depend_on_neither_the_batch_nor_the_threads(small, monkeypatch):
    """It compares every bit, on a GPU if there is one."""
    import torch

    monkeypatch.setattr(classifiers, "BATCH_TOKENS", 1200)
    described, texts = describe_classifier(f"q={small()}"), prose(2, 20, (1, 120))
    loaded, threads, results = classifiers._load(described.files, described.uses_gpu), torch.get_num_threads(), []
    for batched in (False, True):
        results.append(classifiers._logits(loaded, texts, batched))
        torch.set_num_threads(3)
        alone = np.concatenate([classifiers._logits(loaded, [text], batched) for text in texts])
        torch.set_num_threads(threads)
        assert np.array_equal(results[-1], alone)
    assert np.allclose(*results, atol=1e-4)
    assert classify(described, [])[1] == []
    if not described.uses_gpu:
        with pytest.raises(CorpusError, match="no GPU"):
            classify(replace(described, uses_gpu=True), texts)


@pytest.mark.transformers
def test_weights_that_are_cut_or_lack_a_head_and_a_models_own_code_are_refused(small, tmp_path):
    from safetensors.torch import load_file, save_file

    folder, weights = small(), tmp_path / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(weights).items() if "classifier" not in name}, weights)
    with pytest.raises(CorpusError, match="lacks the weights classifier"):
        classified(folder)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CorpusError, match="transformers cannot load it"):
        classified(folder)
    small()
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(CorpusError, match="no code of its own"):
        classified(folder)
    assert not (tmp_path / "ran").exists()
