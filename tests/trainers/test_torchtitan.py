"""TokenDataLoader under torchtitan's real base class, command line and checkpoint manager."""

import json
from dataclasses import dataclass, field, replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from loader import CorpusError, Source, TokenLoader
from tests.trainers.support import (
    Witness,
    example,
    expected_rows,
    needs,
    on_ranks,
    repeats_data,
    with_new_source,
)

BaseDataLoader = needs("torchtitan.components.dataloader").BaseDataLoader
CheckpointManager = needs("torchtitan.components.checkpointer").CheckpointManager
TokenDataLoader = needs("loader.integrations.torchtitan").TokenDataLoader
pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def build(config, rank=0, ranks=1, **run):
    """As torchtitan's trainer and validator do."""
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, seq_len=32, local_batch_size=2, **run)


def checkpoints(loader, **settings):
    config = CheckpointManager.Config(enable=True, interval=2, keep_latest_k=0, **settings)
    model = torch.nn.Linear(2, 2)
    return config.build(
        dataloader=loader, model_parts=[model], optimizers={}, lr_schedulers={}, states={}, sd_adapter=None
    )


def train(config, steps, witness, ranks=1, **settings):
    loader = build(config, distributed.get_rank() if ranks > 1 else 0, ranks, snapshot_every_n_steps=8 // ranks)
    manager = checkpoints(loader, **settings)
    manager.load()
    batches = iter(loader)
    for step in steps:
        for inputs, _ in islice(batches, 4 // ranks):
            witness.see(step, inputs["input"])
        manager.save(step + 1)
    manager.close()


@pytest.mark.parametrize(("first", "then"), [(2, 1), (1, 2)])
def test_a_checkpoint_loads_on_another_number_of_ranks(data, first, then):
    config, before, after = TokenDataLoader.Config(sources=data, global_batch_size=8), Witness(), Witness()
    assert on_ranks(first, lambda: train(config, range(3), before, first)) == [0] * first
    assert on_ranks(then, lambda: train(config, range(2, 5), after, then)) == [0] * then
    assert before.steps() == expected_rows(data, 3) and after.steps() == expected_rows(data, 5, 2)


@repeats_data
def test_other_data_needs_a_remix_and_another_loaders_checkpoint_a_start(data):
    config = TokenDataLoader.Config(sources=data, global_batch_size=8)
    train(config, range(2), Witness())
    mixed = replace(config, sources=with_new_source(data))
    with pytest.raises(CorpusError, match="remix=True"):
        train(mixed, [], None)
    train(replace(mixed, remix=True), [2], remixed := Witness())
    train(replace(config, start_step=2), [2], started := Witness(), exclude_from_loading=["dataloader"])
    assert remixed.steps() != started.steps() == expected_rows(data, 3, 2)


def test_the_manual_gives_torchtitans_batches(data):
    config = example("torchtitan", data, config=SimpleNamespace(validator=SimpleNamespace()))["config"]
    loader = build(config.dataloader)
    assert isinstance(loader, BaseDataLoader)
    inputs, labels = next(iter(loader))
    expected = next(iter(TokenLoader(data, 32, 16, micro_batch_size=2, packing="best_fit", position_ids=True)))
    torch.testing.assert_close(inputs, {"input": expected["input_ids"], "positions": expected["position_ids"]})
    assert torch.equal(labels, expected["labels"])
    validation = build(replace(config.validator.dataloader, infinite=False))
    assert len(list(validation)) == len(TokenLoader(data, 32, 2, split="validation")) > 0


@pytest.mark.parametrize("mixes", [False, True])
def test_the_config_passes_through_the_command_line_and_the_log(data, mixes):
    sources = {"web": Source(data, weight=2), "code": data} if mixes else data
    given = TokenDataLoader.Config(
        sources=sources, options={"phases": {5: {"web": 0.5}}, "skip": [(1, 2)]} if mixes else {}
    )

    @dataclass(kw_only=True)
    class Job:
        dataloader: BaseDataLoader.Config = field(default_factory=BaseDataLoader.Config)

    flags = ["--dataloader.global-batch-size=8", "--dataloader.remix"]
    parsed = needs("tyro").cli(Job, args=flags, default=Job(dataloader=given)).dataloader
    assert parsed == replace(given, global_batch_size=8, remix=True)
    assert data in json.dumps(parsed.to_dict()) and build(parsed).loader.accumulation_steps == 4


def test_sizes_that_disagree_with_torchtitans_are_refused(data):
    config = TokenDataLoader.Config(sources=data, global_batch_size=8)
    with pytest.raises(CorpusError, match="a checkpoint after 10 batches falls inside"):
        build(config, snapshot_every_n_steps=10)
    next(iter(loader := build(config)))
    with pytest.raises(CorpusError, match="would repeat rows"):
        loader.state_dict()
    with pytest.raises(CorpusError, match="keeps one batch size"):
        build(replace(config, global_batch_size={0: 4, 2: 8}))
    with pytest.raises(CorpusError, match="context_length=16 disagrees"):
        build(replace(config, options={"context_length": 16}))
