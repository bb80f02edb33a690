"""What a token file's mask covers is never a label, by any way of loading it."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from corpus_cli import Workspace
from corpus_cli.core.token_files import token_writer
from loader import SlidingWindowDataset, TokenLoader, make_dataloader
from loader.stored import maps
from tests.support import prepare
from tests.test_exclusion import MARKS, T, same, served

PROMPT, ANSWER, PLAIN = 1, 2, 3


def conversations(folder, with_masks):
    """Three shards in which an id tells whether it is a prompt's. The last has no conversation."""
    workspace, rng = Workspace(prepare(folder, [["x"] * 30] * 3)), random.Random(0)
    manifest, shards = workspace.tokenized(), []
    for number, shard in enumerate(manifest.shards):
        documents, masks = [], []
        for _ in range(30):
            turns = [rng.choice([1, 2, 3, 20]) for _ in range(rng.randint(1, 5))]
            is_plain = number == 2 or rng.random() < 0.3
            ids = np.resize([PLAIN] if is_plain else [PROMPT, ANSWER], len(turns)).repeat(turns)
            documents.append(ids)
            masks.append(None if is_plain else np.cumsum([0, *turns])[: (len(turns) + 1) // 2 * 2 * with_masks])
        with token_writer(workspace.tokens / f"{number}.h5", manifest.vocabulary) as writer:
            writer.add(documents, list(range(1, 31)), masks)
            shards.append(replace(shard, train=writer.finish(f"tokens/{number}.h5")))
    workspace.publish(replace(manifest, shards=shards))
    return workspace.root


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return conversations(tmp_path_factory.mktemp("masked"), True)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The same ids, with no mask."""
    return conversations(tmp_path_factory.mktemp("bare"), False)


def ignoring_prompts(labels):
    assert (labels == PROMPT).any()
    return labels.masked_fill(labels == PROMPT, -100)


@pytest.mark.parametrize("seed", range(12))
def test_prompts_and_nothing_else_lose_their_labels(masked, bare, monkeypatch, seed):
    rng = random.Random(seed)
    options = {"packing": rng.choice(["concat", "best_fit"]), "shift_labels": rng.random() < 0.6, "seed": seed}
    options |= rng.choice([{}, MARKS, {"contiguous": False}, {"max_context_length": 4 * T}])
    options |= rng.choice([{}, {"exclude": {"a": [f"part-000.jsonl:{record}" for record in range(1, 31, 3)]}}])
    if seed % 3 == 0:
        monkeypatch.setattr(maps, "MAX_MAPS", 0)
    plain = prepare(bare.parent / f"plain-{seed}", [["text " * 20]])
    expected = served({"a": bare, "b": plain}, **options)
    assert any((batch["labels"] == PROMPT).any() for batch in expected)
    expected = [batch | {"labels": batch["labels"].masked_fill(batch["labels"] == PROMPT, -100)} for batch in expected]
    same(served({"a": masked, "b": plain}, **options), expected)


@pytest.mark.parametrize("options", [{}, {"stride": 3, "contiguous": False}])
def test_windows_have_the_masks_too(masked, bare, options):
    windows, whole = (SlidingWindowDataset(root, T, **options) for root in (masked, bare))
    for arguments in ({"drop_last": False}, {"sampler": range(len(whole))}):
        for found, (inputs, targets) in zip(*(make_dataloader(its, 29, **arguments) for its in (windows, whole))):
            assert found[0].equal(inputs) and found[1].equal(targets.masked_fill(targets == PROMPT, -100))
    assert windows[0][1].equal(ignoring_prompts(whole[0][1]))


def test_best_fit_keeps_a_conversation_whole(masked):
    stretches = TokenLoader(masked, 128, 99, packing="best_fit").provenance(0)
    lengths = {(stretch["document"], stretch["tokens"]) for stretch in stretches}
    assert len(lengths) == len(dict(lengths)) == 90
