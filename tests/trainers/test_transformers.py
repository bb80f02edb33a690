"""TokenTrainer with the real Trainer and a small Llama, against a plain loop."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from corpus_cli import TokenizeSettings, tokenize
from loader import CorpusError, TokenLoader
from tests.chats import conversations, of_messages
from tests.trainers.support import (
    RAMP,
    SIZES,
    TAKEDOWN,
    Witness,
    assert_killed_on_two_ranks,
    assert_same_weights,
    example,
    expected_rows,
    global_batches,
    kill_every_rank,
    needs,
    on_ranks,
    repeats_data,
    rows_by_step,
    trained_plainly,
    with_new_source,
)

accelerate, transformers = needs("accelerate"), needs("transformers")
integration = needs("loader.integrations.transformers")
pytestmark = pytest.mark.trainers
RATE = 0.5


def llama(attention="sdpa", kind=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=257, initializer_range=0.2, attn_implementation=attention, **sizes)
    return (kind or transformers.LlamaForCausalLM)(config)


def forget_the_last_runs_ranks():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer_of(data, witness=None, model=None, args=(), **options):
    forget_the_last_runs_ranks()
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    sizes = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 3}
    place = {"output_dir": "out", "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(**(place | plain | sizes | dict(args)))
    trainer = integration.TokenTrainer(model or llama(), arguments, train_dataset=data, **(SIZES | options))

    def see(module, _, inputs):
        if module.training:
            witness.see(trainer.state.global_step, inputs["input_ids"])

    if witness:
        trainer.model.register_forward_pre_hook(see, with_kwargs=True)
    return trainer


def on(event, step, act):
    def handle(self, args, state, control, **_):
        if state.global_step == step:
            act()

    return type("Act", (transformers.TrainerCallback,), {event: handle})()


def summed_loss(model, batch, **options):
    """Each document goes through the model alone."""
    total = 0
    for ids, labels, documents in zip(batch["input_ids"], batch["labels"], batch["document_ids"]):
        for own in (documents == number for number in documents.unique()):
            total += F.cross_entropy(model(ids[own][None]).logits[0], labels[own], reduction="sum", **options)
    return total


def plainly_trained(batches, **options):
    def loss(batch):
        return summed_loss(model, batch, **options) / batch["labels"].ne(-100).sum()

    model = llama()
    return trained_plainly(model, torch.optim.SGD(model.parameters(), RATE), loss, batches)


@torch.no_grad()
def validation_loss(model, data, **options):
    batches = list(TokenLoader(data, 32, 1, split="validation", document_ids=True, world_size=1, **options))
    return float(sum(summed_loss(model, b) for b in batches) / sum(b["labels"].ne(-100).sum() for b in batches))


@pytest.mark.parametrize(
    "options",
    [{"packing": "best_fit", "mask_across_documents": True, "exclude": TAKEDOWN, "skip": [(1, 3)]}, RAMP],
    ids=["masked", "scheduled"],
)
def test_a_run_killed_on_two_ranks_and_resumed_on_one_is_the_plain_loop(data, options):
    before, after = Witness(), Witness()
    kill = on("on_pre_optimizer_step", 3, kill_every_rank)
    assert_killed_on_two_ranks(lambda: trainer_of(data, before, callbacks=[kill], **options).train())
    resumed = trainer_of(data, after, **options)
    resumed.train(resume_from_checkpoint=True)

    batches = global_batches(data, 8, document_ids=True, **options)[:6]
    assert before.steps() == rows_by_step(batches[:4]) and after.steps() == rows_by_step(batches, 2)
    assert_same_weights(resumed.model, plainly_trained(batches))


def test_the_validation_loss_is_the_mean_over_labels_on_any_ranks(data):
    def evaluate():
        trainer = trainer_of(data, eval_dataset={"web": data}, **options, args={"per_device_eval_batch_size": 5})
        assert trainer.evaluate()["eval_web_loss"] == expected

    options = {"packing": "best_fit", "exclude": TAKEDOWN}
    expected = pytest.approx(validation_loss(llama(), data, **options), rel=1e-5)
    assert on_ranks(2, evaluate) == [0, 0]
    evaluate()


def plain_flash_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, **_):
    """What flash_attn_varlen_func does on a GPU."""
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    pieces = [[x[start:stop].transpose(0, 1) for x in (q, k, v)] for start, stop in pairwise(cu_seqlens_q)]
    return torch.cat([F.scaled_dot_product_attention(*piece, is_causal=causal).transpose(0, 1) for piece in pieces])


@pytest.mark.parametrize("attention", ["sdpa", "eager", "flash_attention_2"])
def test_editing_a_document_leaves_the_logits_of_the_others_unchanged(data, attention, monkeypatch):
    model = llama()
    if attention.startswith("flash"):
        functions = (None, plain_flash_attention, None, None, None)
        monkeypatch.setattr("transformers.modeling_flash_attention_utils._lazy_imports", lambda *_, **__: functions)
    batches = trainer_of(data, model=model, args={"use_cache": True}).get_train_dataloader()
    inputs = next(inputs for inputs in batches if inputs["cu_seq_lens_q"][1] < 24)
    model.config._attn_implementation = attention
    first = torch.zeros(2, 32, dtype=torch.bool)
    first[0, : inputs["cu_seq_lens_q"][1]] = True
    logits, edited = model(**inputs).logits, model(**inputs | {"input_ids": inputs["input_ids"] * ~first}).logits
    assert torch.equal(logits[~first], edited[~first]) and not torch.allclose(logits[first], edited[first])


def test_a_model_that_ignores_borders_or_shifted_labels_is_refused(data):
    def ignoring(name):
        class Deaf(transformers.LlamaForCausalLM):
            def forward(self, input_ids, labels=None, **arguments):
                arguments.pop(name, None)
                return super().forward(input_ids, labels=labels, **arguments)

        return llama(kind=Deaf)

    for name in ("position_ids", "shift_labels", "num_items_in_batch"):
        with pytest.raises(CorpusError, match=name):
            trainer_of(data, model=ignoring(name)).train()
    config = llama().config.to_dict() | {"num_hidden_layers": 2, "full_attn_idxs": [1], "model_type": "lfm2"}
    with pytest.raises(CorpusError, match="position_ids"):  # Its attention heeds them, and its convolution does not.
        trainer_of(data, model=transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**config))).train()
    assert trainer_of(data, model=ignoring("position_ids"), separate_documents=False).train().global_step == 6


def test_the_manual_trains_and_its_own_loss_gets_every_label(data):
    forget_the_last_runs_ranks()
    names = example("transformers", data, model=llama())
    assert names["trainer"].loader.step == 2
    assert names["trainer"].evaluate()["eval_loss"] == pytest.approx(validation_loss(names["model"], data), rel=1e-5)

    trainer = trainer_of(data, compute_loss_func=names["smoothed_loss"], args={"max_steps": 2})
    trainer.train()
    assert_same_weights(trainer.model, plainly_trained(global_batches(data, 2, document_ids=True), label_smoothing=0.1))


def test_data_seed_seeds_the_loader(data):
    trainer_of(data, seen := Witness(), args={"max_steps": 1, "data_seed": 7}).train()
    assert seen.steps() == expected_rows(data, 1, seed=7) != expected_rows(data, 1)


def test_a_batch_that_grows_far_keeps_its_steps_whole(data):
    sizes = {"global_batch_size": {0: 2, 1: 16}, "micro_batch_size": {0: 2, 2: 4}}
    trainer = trainer_of(data, args={"max_steps": 3}, **sizes)
    trainer.train()
    batches = global_batches(data, 3, global_batch_size=sizes["global_batch_size"], document_ids=True)
    assert_same_weights(trainer.model, plainly_trained(batches))


def test_conversations_train_their_answers_alone_with_equal_weights(tmp_path):
    chats = of_messages(tmp_path, conversations(1, 10))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content ~ eos_token }}{% endfor %}"
    tokenize(chats, TokenizeSettings("bytes", chat_template=template))
    trainer = trainer_of(chats.root, args={"max_steps": 3}, packing="best_fit")
    trainer.train()
    batches = global_batches(chats.root, 3, packing="best_fit", document_ids=True)
    assert any(row.eq(-100).all() for batch in batches for row in batch["labels"])
    assert_same_weights(trainer.model, plainly_trained(batches))


def test_a_step_with_no_labels_leaves_the_weights_alone(data):
    everything = [f"part-00{shard}.jsonl:{record}" for shard in range(2) for record in range(1, 61)]
    trainer = trainer_of(data, args={"max_steps": 1, "logging_nan_inf_filter": False}, exclude=everything)
    assert trainer.train().training_loss == 0
    assert_same_weights(trainer.model, llama())


def test_a_checkpoint_in_the_middle_of_a_step_serves_that_step_again(data):
    """As `enable_jit_checkpoint` saves one on SIGTERM."""
    trainer, after = trainer_of(data, args={"save_strategy": "no"}), Witness()
    trainer.add_callback(on("on_pre_optimizer_step", 3, lambda: trainer._save_checkpoint(trainer.model, None)))
    trainer.train()
    trainer_of(data, after).train(resume_from_checkpoint=True)
    assert after.steps() == expected_rows(data, 6, 3)


def test_a_run_ends_with_its_data_or_its_steps_and_resumes_from_there(data):
    with pytest.warns(UserWarning, match="the data ended after 3 steps"):
        trainer_of(data, steps=3).train()
    for expected in (expected_rows(data, 6, 3), {}):
        trainer_of(data, after := Witness()).train(resume_from_checkpoint=True)
        assert after.steps() == expected


@repeats_data
def test_a_checkpoint_of_other_data_or_of_no_loader_is_refused_until_that_is_meant(data):
    trainer_of(data, args={"max_steps": 2}).train()
    mixture = with_new_source(data)
    with pytest.raises(CorpusError, match="remix=True"):
        trainer_of(mixture).train("out/checkpoint-2")
    trainer_of(mixture, after := Witness(), remix=True).train("out/checkpoint-2")
    assert len(after.steps()) == 4 and after.steps() != expected_rows(data, 6, 2)

    path = Path("out/checkpoint-2/trainer_state.json")
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["TokenLoader"]
    path.write_text(json.dumps(state))
    with pytest.raises(CorpusError, match=r"holds no state of the loader.*start_step=2"):
        trainer_of(data).train("out/checkpoint-2")
    for step in (2, 4):  # The second has a state, which overrides start_step.
        trainer_of(data, after := Witness(), start_step=2).train(f"out/checkpoint-{step}")
        assert after.steps() == expected_rows(data, 6, step)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ({"gradient_accumulation_steps": 2}, {}, "gradient_accumulation_steps=2, but a step of 8 rows is 4 batches"),
        ({"per_device_train_batch_size": 3}, {}, "3 must divide"),
        ({"max_steps": -1}, {}, "max_steps"),
        ({"label_smoothing_factor": 0.1}, {}, "label_smoothing_factor"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({}, {"micro_batch_size": 4}, "micro_batch_size=4 disagrees"),
        ({}, {"shift_labels": False}, "shift_labels=False disagrees"),
        ({"data_seed": 7}, {"seed": 8}, "seed=8 disagrees"),
        ({}, {"exclude": iter(TAKEDOWN)}, "give a list"),
        ({"gradient_accumulation_steps": 2}, RAMP, "cannot hold under a schedule"),
        ({"eval_strategy": "steps"}, {"eval_dataset": "nowhere"}, "nowhere"),
        ({}, {"data_collator": list}, "data_collator"),
    ],
)
def test_settings_that_disagree_with_the_loader_are_refused(data, args, options, words):
    with pytest.raises(CorpusError, match=words):
        trainer_of(data, args=args, **options).train()


def test_a_callback_cannot_cut_a_step_short(data):
    trainer = trainer_of(data)
    trainer.add_callback(on("on_step_end", 1, lambda: setattr(trainer.args, "gradient_accumulation_steps", 3)))
    with pytest.raises(CorpusError, match="leave gradient_accumulation_steps alone"):
        trainer.train()
