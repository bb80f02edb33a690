"""Subsets of one workspace as sources."""

import pickle
from pathlib import Path

import pytest

from corpus_cli import DownloadSettings, TokenizeSettings, Workspace, download, tokenize
from loader import CorpusError, SlidingWindowDataset, Source, TokenLoader
from tests.support import corpus, prepare, prose, write_shards
from tests.test_token_loader import T, rows_of

TEXTS = {name: [prose(ord(name[0]) + s, 12, (3, 20)) for s in range(2)] for name in ("web", "code")}
WEIGHTS = {"web": 0.7, "code": 0.3}


def add(folder, name, shards):
    workspace, paths = Workspace(folder / "data"), write_shards(folder / name, shards)
    download(workspace, DownloadSettings(tuple(map(str, paths)), dedup=False, subset=name))
    tokenize(workspace, TokenizeSettings("bytes", validation_fraction=0.3))
    return workspace.root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subsets")
    return [add(folder, name, shards) for name, shards in TEXTS.items()][-1]


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    return {
        name: prepare(tmp_path_factory.mktemp(name), texts, validation_fraction=0.3) for name, texts in TEXTS.items()
    }


@pytest.mark.parametrize("options", [{}, {"packing": "best_fit"}, {"split": "validation"}])
def test_subsets_give_the_batches_of_separate_workspaces(root, apart, options):
    subsets = {name: Source(root, weight, subset=name) for name, weight in WEIGHTS.items()}
    separate = {name: Source(apart[name], weight) for name, weight in WEIGHTS.items()}
    found, expected = (rows_of(TokenLoader(sources, T, 4, steps=60, **options)) for sources in (subsets, separate))
    assert found == expected != []


def test_a_dataset_keeps_to_its_subset_in_a_worker_too(root, apart):
    dataset, expected = SlidingWindowDataset(root, T, subset="code"), SlidingWindowDataset(apart["code"], T)
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert [inputs.tolist() for inputs, _ in copy] == [inputs.tolist() for inputs, _ in expected]
    assert SlidingWindowDataset(root, T).token_count > dataset.token_count


def test_a_state_outlives_a_new_subset_and_refuses_another(tmp_path):
    first = TokenLoader(Source(root := add(tmp_path, "web", TEXTS["web"]), subset="web"), T, 4, steps=9)
    first.seek(4)
    state, expected = first.state_dict(), rows_of(first)
    add(tmp_path, "code", TEXTS["code"])
    (second := TokenLoader(Source(root, subset="web"), T, 4, steps=9)).load_state_dict(state)
    assert rows_of(second) == expected
    with pytest.raises(ValueError, match="the data of source 'data' has changed"):
        TokenLoader(Source(root, subset="code"), T, 4).load_state_dict(state)


def test_a_wrong_subset_is_named_with_those_that_exist(root, apart):
    for wrong in ("cod", ""):
        with pytest.raises(ValueError, match=f"no tokenized subset '{wrong}'; choose from web, code"):
            TokenLoader(Source(root, subset=wrong), T, 4)
    with pytest.raises(ValueError, match="no tokenized subset 'web'; choose from default"):
        SlidingWindowDataset(apart["web"], T, subset="web")
    with pytest.raises(ValueError, match=r"subset= chooses from a workspace, and .* is raw"):
        TokenLoader(Source(root.parent / "web", subset="web"), T, 4, tokenizer="bytes")
    with pytest.raises(ValueError, match="not to an array"):
        SlidingWindowDataset([1, 2, 3], 1, subset="web")


def test_many_subsets_read_the_manifest_once_and_each_is_held_to_its_lock(root, apart, tmp_path, monkeypatch):
    corpus("pin", lock := tmp_path / "other.lock", "--dir", apart["web"])
    reads, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path.name) or read_bytes(path))
    sources = {f"{name}{n}": Source(root, subset=name) for name in TEXTS for n in range(3)}
    TokenLoader(sources, T, 4)
    assert reads.count("tokenize.json") == 1
    with pytest.raises(CorpusError, match="differs from the lock"):
        TokenLoader(sources | {"z": Source(root, subset="web", lock=lock)}, T, 4)
