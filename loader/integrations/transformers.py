"""The Trainer of transformers, fed by a TokenLoader."""

import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import Trainer, TrainerCallback, TrainingArguments

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import require
from loader.batches import IGNORE
from loader.integrations import settings
from loader.integrations.causal_lm import check_model, model_inputs, own_loss_needed, with_spare_position
from loader.token_loader import TokenLoader

__all__ = ["TokenTrainer", "model_inputs"]
STATE_KEY = "TokenLoader"  # Among the `stateful_callbacks` of trainer_state.json.


class TokenTrainer(Trainer):
    """A Trainer whose datasets are what a TokenLoader takes as its sources.

    Args:
        model: A causal language model.
        args: They must have `max_steps`. `per_device_train_batch_size` is the loader's `micro_batch_size`, and
            `data_seed`, if it is set, the loader's `seed`.
        train_dataset: A path, a `Source`, or a mixture of them by name.
        eval_dataset: A workspace or a `Source`, whose validation split is read. A dict of them gives a loss for each.
        separate_documents: Whether attention stops at the borders of documents.
        remix: Accept a checkpoint that was saved with other weights, phases, caps or sources.
        start_step: The loader's first step, where no checkpoint holds its state.
        options: The other arguments of `Trainer`, and those of `TokenLoader`. `global_batch_size` decides
            `gradient_accumulation_steps`; if it is left out, `args` decide it.
    """

    loader: TokenLoader  # That of the latest `train()`.

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: settings.Sources | None = None,
        eval_dataset: settings.Sources | None = None,
        separate_documents: bool = True,
        remix: bool = False,
        start_step: int | None = None,
        **options: Any,
    ) -> None:
        own = {name: options.pop(name) for name in inspect.signature(Trainer).parameters if name in options}
        require("data_collator" not in own, "the loader makes whole batches; leave data_collator out")
        if own.get("compute_loss_func"):
            own["compute_loss_func"] = with_spare_position(own["compute_loss_func"])
        super().__init__(model, copy(args), eval_dataset=eval_dataset, **own)
        self._sources, self._options, self._separates = train_dataset, options, separate_documents
        self._asked_accumulation = self.args.gradient_accumulation_steps
        self._is_model_checked = False
        self._eval_sums = torch.zeros(2, dtype=torch.float64)  # The loss, and the labels that it is over.
        self.args.ignore_data_skip = True  # The loader's state replaces Trainer's replay.
        self._check_arguments()
        # First, so that a callback which saves at the end of a step finds that step's state.
        self.callback_handler.callbacks.insert(0, _FollowLoader(self, remix, start_step))

    def _check_arguments(self) -> None:
        args = self.args
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        refused = {
            "DataParallel would cut batches apart; start one process for each GPU, with torchrun": args.n_gpu > 1,
            "TokenTrainer has no tensor, context or sequence parallelism; use DDP or FSDP": (
                self.get_total_train_batch_size(args) != rows
            ),
            "auto_find_batch_size tries sizes that do not divide a step; turn it off": args.auto_find_batch_size,
            "batch_eval_metrics works only with Trainer's own loaders; turn it off": args.batch_eval_metrics,
            "label_smoothing_factor would lose a label in each row; smooth in compute_loss_func= instead": (
                args.label_smoothing_factor
            ),
            "average_tokens_across_devices=False makes the loss depend on the ranks; leave it out": (
                args.world_size > 1 and not args.average_tokens_across_devices
            ),
        }
        for problem, is_met in refused.items():
            require(not is_met, problem)
        if not (self.model_accepts_loss_kwargs or self.compute_loss_func):
            raise own_loss_needed()

    def _open(self, sources: settings.Sources, options: dict[str, Any], micro_batch_size: Any) -> "_Batches":
        seed = {} if self.args.data_seed is None else {"seed": self.args.data_seed}
        loader = settings.open_loader(
            sources,
            options,
            rank=self.args.process_index,
            world_size=self.args.world_size,
            micro_batch_size=micro_batch_size,
            shift_labels=True,
            position_ids=self._separates,
            cu_seqlens=self._separates,
            **seed,
        )
        return _Batches(loader, spare_label=self.compute_loss_func is not None)

    def get_train_dataloader(self) -> "_Batches":
        """Accelerate never sees it, and so does not share it among the ranks a second time."""
        args, asked = self.args, self._asked_accumulation
        require(self._sources is not None, "there is nothing to train on; give train_dataset=")
        require(args.max_steps > 0, "the loader has no epochs; give TrainingArguments max_steps=")
        options = {"global_batch_size": args.train_batch_size * asked * args.world_size} | self._options
        rows = options.get("micro_batch_size")  # TrainingArguments cannot hold a schedule.
        batches = self._open(self._sources or "", options, rows if isinstance(rows, Mapping) else args.train_batch_size)
        self.loader = batches.loader
        settings.check_accumulation("gradient_accumulation_steps", asked, self.loader, options)
        require(
            not self.is_deepspeed_enabled
            or (asked == self.loader.accumulation_steps and not settings.has_schedule(options)),
            "DeepSpeed keeps the gradient_accumulation_steps that it was given; make it fit one global_batch_size",
        )
        args.gradient_accumulation_steps = self.loader.accumulation_steps
        if args.eval_strategy != "no":  # A missing validation split is better found now than hours later.
            for name in self.eval_dataset if isinstance(self.eval_dataset, dict) else [None]:
                self.get_eval_dataloader(name)
        return batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> "_Batches":
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        elif isinstance(self.eval_dataset, dict) and isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        require(eval_dataset is not None, "there is nothing to evaluate on; give eval_dataset=")
        options = settings.validation_options(self._options, eval_dataset == self._sources)
        options.pop("micro_batch_size", None)
        options["global_batch_size"] = self.args.eval_batch_size * self.args.world_size
        return self._open(eval_dataset, options, self.args.eval_batch_size)

    def set_initial_training_values(self, *arguments: Any, **keywords: Any) -> tuple:
        """Trainer ends a step at what it takes for an epoch's last batch. When the batch grows, that is mid-step."""
        *counts, _batches_in_epoch, max_steps = super().set_initial_training_values(*arguments, **keywords)
        return *counts, sys.maxsize, max_steps

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """One step of the loader, or nothing once the run is over."""
        is_over = self.state.global_step >= self.args.max_steps  # Trainer would add a step to a finished run.
        wanted = 0 if is_over else self.args.gradient_accumulation_steps
        batches, labels = super().get_batch_samples(epoch_iterator, wanted, device)
        if not batches:
            self.control.should_training_stop = True
        if not batches and not is_over:
            warnings.warn(f"the data ended after {self.state.global_step:,} steps, before max_steps", stacklevel=1)
            self.control.should_save = self.args.save_strategy != "no"
        return batches, labels

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> Any:
        """Masks can leave no label at all, and 0 / 0 would make the loss NaN."""
        count = super()._get_num_items_in_batch(batch_samples, device)
        return None if count is None else count.clamp(min=1)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        if not self._is_model_checked:  # Only now is the model on its devices.
            check_model(model, self.args.device, documents=self._separates, loss=self.compute_loss_func is None)
            self._is_model_checked = True
        return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> tuple:
        loss, logits, labels = super().prediction_step(model, inputs, *arguments, **keywords)
        if "shift_labels" in inputs:
            # Trainer has divided this rank's sum by the ranks' mean count.
            total = loss * self._get_num_items_in_batch([inputs], self.args.device) / self.args.world_size
            self._eval_sums += torch.tensor([float(total), int(inputs["shift_labels"].ne(IGNORE).sum())])
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **rest: Any) -> Any:
        """The loss is the mean over labels. Trainer's mean over batches would change with the padding."""
        self._eval_sums.zero_()
        output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **rest)
        if isinstance(dataloader, _Batches):
            loss, labels = self.accelerator.reduce(self._eval_sums.float().to(self.args.device), "sum")
            output.metrics[f"{metric_key_prefix}_loss"] = float(loss / labels)
        return output


class _Batches:
    """The loader's batches as a model's arguments. It has no length, from which Trainer would make up epochs."""

    def __init__(self, loader: TokenLoader, spare_label: bool) -> None:
        self.loader, self._spare_label = loader, spare_label

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.loader:
            inputs = model_inputs(batch)
            if self._spare_label:
                inputs["labels"] = pad(batch["labels"], (1, 0), value=IGNORE)
            yield inputs


class _FollowLoader(TrainerCallback):
    """Keeps the loader's state in Trainer's, and Trainer's accumulation equal to the loader's."""

    def __init__(self, trainer: TokenTrainer, remix: bool, start_step: int | None) -> None:
        self._trainer, self._remix, self._start_step = trainer, remix, start_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader = self._trainer.loader
        if saved := state.stateful_callbacks.get(STATE_KEY):
            loader.load_state_dict(saved, self._remix)
        elif self._start_step is not None:
            loader.seek(self._start_step)
        elif state.global_step:
            raise settings.missing_state(state.global_step)
        state.stateful_callbacks[STATE_KEY] = loader.state_dict()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.gradient_accumulation_steps = self._trainer.loader.accumulation_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The state is taken here and not on saving: a signal can ask for a checkpoint in the middle of a step."""
        loader = self._trainer.loader
        saved = loader.state_dict()
        if saved["step"] == state.stateful_callbacks[STATE_KEY]["step"]:
            raise CorpusError(
                "Trainer updated the weights in the middle of the loader's step",
                "leave gradient_accumulation_steps alone while it trains",
            )
        state.stateful_callbacks[STATE_KEY] = saved
        state.epoch = state.global_step / args.max_steps
        # Trainer counts batches from the start of an epoch, so another number of them to a step needs a new one.
        if loader.accumulation_steps != args.gradient_accumulation_steps:
            control.should_epoch_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.loader.close()
