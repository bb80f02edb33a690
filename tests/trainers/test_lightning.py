"""TokenDataModule with Lightning's real Trainer, against a plain loop."""

import pytest
import torch
import torch.nn.functional as F

from loader import CorpusError, TokenLoader
from tests.trainers.support import (
    RAMP,
    SIZES,
    Witness,
    assert_killed_on_two_ranks,
    assert_same_weights,
    example,
    expected_rows,
    global_batches,
    kill_every_rank,
    needs,
    repeats_data,
    rows_by_step,
    trained_plainly,
    with_new_source,
)

L = needs("lightning.pytorch")
TokenDataModule = needs("loader.integrations.lightning").TokenDataModule
pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore:::lightning")]


class Bigrams(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.witness, self.validated = torch.nn.Embedding(257, 257), Witness(), []

    def loss(self, batch):
        return F.cross_entropy(self.table(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())

    def training_step(self, batch):
        self.witness.see(self.global_step, batch["input_ids"])
        return self.loss(batch)

    def validation_step(self, batch):
        self.validated += batch["input_ids"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1, momentum=0.9)


def plainly_trained(batches):
    model = Bigrams()
    return trained_plainly(model, model.configure_optimizers(), model.loss, batches)


def trainer_of(*callbacks, **settings):
    saving = L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(callbacks=[*callbacks, saving], **({"max_steps": 6} | quiet | settings))


def fit(data, trainer=None, checkpoint=None, model=None, **options):
    model, module = model or Bigrams(), TokenDataModule(data, **(SIZES | {"micro_batch_size": 2} | options))
    (trainer or trainer_of()).fit(model, datamodule=module, ckpt_path=checkpoint)
    return model


def after_batch(step, act):
    """Once, after the first batch that ends with this many steps done."""
    waiting = [step]

    def handle(trainer, *_):
        if trainer.global_step in waiting:
            act(trainer)
            waiting.clear()

    return L.callbacks.LambdaCallback(on_train_batch_end=handle)


@pytest.mark.parametrize("options", [{"skip": [(1, 3)]}, RAMP], ids=["skipping", "scheduled"])
def test_a_run_killed_on_two_ranks_and_resumed_on_one_is_the_plain_loop(data, options):
    def work():
        trainer = trainer_of(after_batch(3, lambda _: kill_every_rank()), strategy="ddp", devices=2)
        fit(data, trainer, model=killed, **options, micro_batch_size=2 if options is RAMP else 4)

    killed = Bigrams()
    assert_killed_on_two_ranks(work)
    resumed = fit(data, checkpoint="step=2.ckpt", **options)  # Its count of batches is that of two ranks.

    batches = global_batches(data, 8, **options)[:6]
    assert killed.witness.steps() == rows_by_step(batches[:3]) and resumed.witness.steps() == rows_by_step(batches, 2)
    assert_same_weights(resumed, plainly_trained(batches))


@pytest.mark.parametrize("event", ["on_train_batch_start", "on_train_batch_end", "on_validation_end"])
def test_a_checkpoint_at_any_batch_resumes_exactly(data, event):
    def save(trainer, *_):
        if not trainer.sanity_checking:
            saved.append((trainer.global_step, f"{len(saved)}.ckpt"))
            trainer.save_checkpoint(saved[-1][1])

    saved, settings = [], {"max_steps": 3, "val_check_interval": 3}
    fit(data, trainer_of(L.callbacks.LambdaCallback(**{event: save}), **settings), validation=data, micro_batch_size=4)
    batches = global_batches(data, 3)
    assert len(saved) >= 2
    for step, path in saved:
        resumed = fit(data, trainer_of(**settings), path, validation=data, micro_batch_size=4)
        assert resumed.witness.steps() == rows_by_step(batches, step)
        assert_same_weights(resumed, plainly_trained(batches))


def test_a_batch_fetched_before_the_checkpoint_is_restored_is_not_trained_on(data):
    class Estimating(Bigrams):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    class RestoresLate(L.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = True  # As FSDP and DeepSpeed do.

    fit(data)
    trainer = trainer_of(strategy=RestoresLate(), max_steps=-1, max_epochs=1)
    assert fit(data, trainer, "step=2.ckpt", Estimating(), steps=5).witness.steps() == expected_rows(data, 5, 2)


def test_a_run_ends_with_its_data_or_its_steps_and_goes_on_from_there(data):
    batches = global_batches(data, 6)
    trainer = trainer_of()
    assert fit(data, trainer, steps=3).witness.steps() == rows_by_step(batches[:3])
    trainer.save_checkpoint("end.ckpt")
    assert fit(data, checkpoint="end.ckpt", steps=3).witness.steps() == {}
    model, trainer = Bigrams(), trainer_of(max_steps=4)
    module = TokenDataModule(data, **SIZES, micro_batch_size=2)
    trainer.fit(model, datamodule=module, ckpt_path="end.ckpt")
    assert_same_weights(model, plainly_trained(batches[:4]))
    trainer.fit_loop.epoch_loop.max_steps = 6
    trainer.fit(model, datamodule=module)
    assert model.witness.steps() == rows_by_step(batches, 3)


def test_manual_optimization_is_told_where_steps_end(data):
    class Manual(Bigrams):
        automatic_optimization = is_hasty = False

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch) / self.trainer.accumulate_grad_batches)
            if self.trainer.datamodule.ends_step or self.is_hasty:
                self.optimizers().step()
                self.optimizers().zero_grad()

    assert_same_weights(fit(data, model=Manual()), plainly_trained(global_batches(data, 6)))
    Manual.is_hasty = True
    with pytest.raises(CorpusError, match="in the middle of the loader's step"):
        fit(data, model=Manual())


def test_the_manual_trains_and_validates(data):
    names = example("Lightning", data, module=Bigrams())
    assert names["module"].witness.steps() == expected_rows(data, 2, global_batch_size=16)
    names["trainer"].validate(model := Bigrams(), datamodule=names["data"])
    assert model.validated == [
        row for b in TokenLoader(data, 32, 8, split="validation") for row in b["input_ids"].tolist()
    ]


@repeats_data
def test_a_checkpoint_of_other_data_or_of_no_loader_is_refused_until_that_is_meant(data):
    fit(data, trainer_of(max_steps=2))
    mixture = with_new_source(data)
    with pytest.raises(CorpusError, match="remix=True"):
        fit(mixture, checkpoint="step=2.ckpt")
    assert len(fit(mixture, checkpoint="step=2.ckpt", remix=True).witness.steps()) == 4

    checkpoint = torch.load("step=2.ckpt")
    del checkpoint["TokenDataModule"]
    torch.save(checkpoint, "foreign.ckpt")
    with pytest.raises(CorpusError, match=r"holds no state of the loader.*start_step=2"):
        fit(data, checkpoint="foreign.ckpt")
    assert fit(data, checkpoint="foreign.ckpt", start_step=2).witness.steps() == expected_rows(data, 6, 2)


def test_settings_that_disagree_with_the_loader_are_refused(data):
    refused = {
        "accumulate_grad_batches=2, but a step of 8 rows is 4 batches": trainer_of(accumulate_grad_batches=2),
        "limit_train_batches": trainer_of(limit_train_batches=1),
        "GradientAccumulationScheduler": trainer_of(L.callbacks.GradientAccumulationScheduler({0: 2})),
    }
    for words, trainer in refused.items():
        with pytest.raises(CorpusError, match=words):
            fit(data, trainer)
    with pytest.raises(CorpusError, match="world_size=2 disagrees"):
        fit(data, world_size=2)
