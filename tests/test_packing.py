"""Packing, and what marks the documents in a batch, each against a plain twin."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch

from loader import Source, TokenLoader
from loader.stored import packing
from tests.support import prepare, stored_documents
from tests.test_token_loader import rows_of

EXTRAS = {"position_ids": True, "document_ids": True, "cu_seqlens": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Documents of every length around the context lengths used here, in shards of which one is tiny."""
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=length)) for length in [*range(1, 70)] * 2]
    rng.shuffle(texts)
    return prepare(tmp_path_factory.mktemp("packing"), [texts[:50], ["ab"], texts[50:]])


def one_pass(root, length, **arguments):
    return TokenLoader(Source(root, on_exhausted="stop"), length, 1, **arguments)


def plain_best_fit(lengths, capacity):
    rows = []
    for length in sorted(lengths, reverse=True):
        if fitting := [row for row in rows if sum(row) + length <= capacity]:
            max(fitting, key=sum).append(length)
        else:
            rows.append([length])
    return rows


@pytest.mark.parametrize("seed", range(30))
def test_best_fit_fills_rows_as_the_textbook_algorithm_does(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.choice([1, 2, 7, 32, 100]))
    lengths = rng.integers(1, rng.integers(1, capacity + 1) + 1, rng.integers(1, 200))
    fills = np.bincount(packing.best_fit(lengths, capacity), lengths)
    assert sorted(fills) == sorted(map(sum, plain_best_fit(lengths.tolist(), capacity)))


@pytest.mark.parametrize("group", [packing.GROUP, 50, 7])
@pytest.mark.parametrize("length", [1, 16, 33, 500])
def test_best_fit_serves_every_token_once_and_splits_only_what_cannot_fit(root, tmp_path, monkeypatch, length, group):
    monkeypatch.setattr(packing, "GROUP", group)
    common = {"packing": "best_fit", "cache_dir": tmp_path, "document_ids": True}
    (batch,) = TokenLoader(root, length, len(one_pass(root, length, **common)), steps=1, **common)
    pieces = Counter(
        tuple(ids[numbers == number].tolist())
        for ids, numbers in zip(batch["input_ids"].numpy(), batch["document_ids"].numpy())
        for number in range(numbers.max() + 1)
    )
    documents = stored_documents(root)
    assert pieces == Counter(tuple(ids[at : at + length]) for ids in documents for at in range(0, len(ids), length))


def test_the_packing_index_is_made_once_and_again_if_it_is_damaged(root, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "GROUP", 50)
    rows = rows_of(one_pass(root, 16, packing="best_fit", cache_dir=tmp_path))
    (index,) = tmp_path.glob("packing/*/pieces")
    made = index.stat()
    assert rows_of(one_pass(root, 16, packing="best_fit", cache_dir=tmp_path)) == rows
    assert (index.stat().st_ino, index.stat().st_mtime_ns) == (made.st_ino, made.st_mtime_ns)
    index.write_bytes(bytes(16))
    assert rows_of(one_pass(root, 16, packing="best_fit", cache_dir=tmp_path)) == rows


def plain_rows(documents, length, how):
    """Every row, as up to length + 1 (document, id) pairs."""
    marked = [[(number, token) for token in ids] for number, ids in enumerate(documents)]
    if how == "concat":
        stream = [pair for document in marked for pair in document]
        return [stream[start : start + length + 1] for start in range(0, len(stream) - length, length)]
    pieces = [document[at : at + length + 1] for document in marked for at in range(0, len(document), length)]
    rests, packed = [piece for piece in pieces if len(piece) <= length], {}
    for rest, row in zip(rests, packing.best_fit(np.array(list(map(len, rests))), length)):
        packed.setdefault(row, []).extend(rest)
    return [piece for piece in pieces if len(piece) > length] + list(packed.values())


def plain_batch(rows, length, eos, shift, mask):
    batch = {key: [] for key in ("input_ids", "labels", "position_ids", "document_ids")}
    for row in rows:
        row = row + [(None, eos)] * (length + 1 - len(row))
        owners, ids = [None, *(owner for owner, _ in row)], [token for _, token in row]
        number, position = -1, 0
        for at in range(length):
            starts = at == 0 or owners[at + 1] != owners[at]
            number, position = number + starts, 0 if starts else position + 1
            target = at + shift
            hidden = owners[target + 1] is None or (mask and owners[target + 1] != owners[target])
            values = ids[at], -100 if hidden else ids[target], position, -1 if owners[at + 1] is None else number
            for key, value in zip(batch, values):
                batch[key].append(value)
    borders = [at for at, position in enumerate(batch["position_ids"]) if position == 0] + [len(rows) * length]
    return batch | {"cu_seqlens": borders, "max_seqlen": [max(batch["position_ids"]) + 1]}


def assert_equals_the_twin(root, length, how, shift, mask):
    common = {"packing": how, "shift_labels": shift, "mask_across_documents": mask}
    rows = plain_rows(stored_documents(root), length, how)
    loader, bare = (TokenLoader(root, length, 4, steps=len(rows) // 4 + 1, **common, **more) for more in (EXTRAS, {}))
    by_ids = {tuple([*(token for _, token in row), *[loader.eos_id] * length][:length]): row for row in rows}
    for batch, plain in zip(loader, bare, strict=True):
        expected = plain_batch([by_ids[ids] for ids in rows_of([batch])], length, loader.eos_id, shift, mask)
        assert {key: np.ravel(value).tolist() for key, value in batch.items()} == expected
        assert list(plain) == ["input_ids", "labels"] and torch.equal(plain["labels"], batch["labels"])
        assert batch.pop("cu_seqlens").dtype == torch.int32 and isinstance(batch.pop("max_seqlen"), int)
        assert {(t.dtype, t.shape, t.is_contiguous()) for t in batch.values()} == {(torch.int64, (4, length), True)}


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("how", ["concat", "best_fit"])
def test_labels_and_document_marks_equal_those_of_a_plain_twin(root, how, shift, mask):
    assert_equals_the_twin(root, 24, how, shift, mask)


@pytest.mark.tokenizers
@pytest.mark.parametrize("how", ["concat", "best_fit"])
def test_wide_ids_survive_and_an_eos_inside_a_document_is_no_border(tmp_path, how):
    model = {"type": "WordLevel", "vocab": {f"w{number}": number for number in range(70_000)}, "unk_token": "w0"}
    (tokenizer := tmp_path / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}})
    )
    texts = [" ".join(["w7", *(f"w{69_000 + 20 * n + at}" for at in range(n))]) for n in range(1, 20)]
    root = prepare(tmp_path, [texts], tokenizer=str(tokenizer), eos_token="w7")
    assert stored_documents(root)[0] == [7, 69_020, 7]
    assert_equals_the_twin(root, 8, how, shift=True, mask=True)
