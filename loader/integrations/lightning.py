"""A Lightning data module, fed by a TokenLoader."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import require
from loader.batches import MicroBatch
from loader.integrations import settings
from loader.token_loader import TokenLoader


class TokenDataModule(LightningDataModule):
    """It opens a TokenLoader on each rank, sets `accumulate_grad_batches`, and is saved with the checkpoints.

    Args:
        sources: A path, a `Source`, or a mixture of them by name.
        validation: The sources whose validation split is read.
        remix: Accept a checkpoint that was saved with other weights, phases, caps or sources.
        start_step: The loader's first step, where no checkpoint holds its state.
        options: The other arguments of `TokenLoader`.
    """

    def __init__(
        self,
        sources: settings.Sources,
        *,
        validation: settings.Sources | None = None,
        remix: bool = False,
        start_step: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._sources, self._validation, self._options = sources, validation, options
        self._remix, self._start_step = remix, start_step
        self._state: dict[str, Any] = {}  # Between fits.
        self._batches: _Batches | None = None  # During one.

    @property
    def ends_step(self) -> bool:
        """Whether the batch in `training_step` is the last of its step. Manual optimization steps when it is."""
        return bool(self._batches and self._batches.fetched[0].state_after)

    def _ranks(self) -> dict[str, int]:
        """With tensor parallelism these are the data-parallel ranks. A lone device has none."""
        ranks = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return {"rank": ranks["rank"], "world_size": ranks["num_replicas"]}

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        self.teardown(stage)  # Lightning does not call it after an error.
        trainer, loader = self.trainer, settings.open_loader(self._sources, self._options, **self._ranks())
        if self._state:
            loader.load_state_dict(self._state, self._remix)
        elif self._start_step is not None:
            loader.seek(self._start_step)
        settings.check_accumulation("accumulate_grad_batches", trainer.accumulate_grad_batches, loader, self._options)
        is_unlimited = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
        require(
            is_unlimited or trainer.fast_dev_run,
            "limit_train_batches and overfit_batches would end epochs mid-step; use max_steps and val_check_interval",
        )
        require(
            not any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks),
            "GradientAccumulationScheduler disagrees with the loader's steps; give global_batch_size a schedule",
        )
        require(
            not (trainer.strategy.handles_gradient_accumulation and settings.has_schedule(self._options)),
            f"{type(trainer.strategy).__name__} cannot change its accumulation; give one global_batch_size",
        )
        self._batches = _Batches(loader, trainer, may_lack_state=self._start_step is not None)
        # First, so that a callback which saves at the end of a batch finds that batch counted.
        trainer.callbacks.insert(0, self._batches)
        trainer.accumulate_grad_batches = loader.accumulation_steps

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._batches:
            self._state = self._batches.state
            self._batches.detach()
            self._batches = None

    def train_dataloader(self) -> "_Batches | None":
        return self._batches

    def val_dataloader(self) -> TokenLoader | list:
        if self._validation is None:
            return []
        options = settings.validation_options(self._options, self._validation == self._sources)
        if rows := options.get("micro_batch_size"):  # A step of one batch needs the least padding.
            options["global_batch_size"] = rows * self._ranks()["world_size"]
        return settings.open_loader(self._validation, options, **self._ranks())

    def state_dict(self) -> dict[str, Any]:
        """The loader's state after the last step that was trained on, whatever has been fetched since."""
        return self._batches.state if self._batches else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._batches:
            self._batches.restore(state_dict, self._remix)
        else:
            self._state = state_dict


@dataclass(frozen=True)
class _Fetched:
    """A batch's place in its step."""

    index: int
    of: int
    state_after: dict[str, Any] | None  # Only the last has one.


class _Batches(Callback):
    """The batches of one fit. Lightning fetches one ahead, so as a callback this hears which it has trained on."""

    def __init__(self, loader: TokenLoader, trainer: Trainer, may_lack_state: bool) -> None:
        self.state = loader.state_dict()
        self.fetched: deque[_Fetched] = deque()  # And not yet trained on.
        self._loader, self._trainer, self._asked_accumulation = loader, trainer, trainer.accumulate_grad_batches
        self._knows_place, self._is_stale, self._has_ended = may_lack_state, False, False
        self._updates = 0  # Lightning's count of them, when this step began.

    def __iter__(self) -> Iterator[MicroBatch]:
        loader = self._loader
        loader.seek(self.state["step"])  # An earlier iterator took a batch that was never trained on.
        self.fetched.clear()
        self._is_stale = self._has_ended = False
        index, count = 0, loader.accumulation_steps
        for batch in loader:
            is_last = index + 1 == count
            self.fetched.append(_Fetched(index, count, loader.state_dict() if is_last else None))
            index, count = (0, loader.accumulation_steps) if is_last else (index + 1, count)
            yield batch
        self._has_ended = True

    def restore(self, state: dict[str, Any], remix: bool) -> None:
        self._loader.load_state_dict(state, remix)
        self.state, self._knows_place, self._is_stale = self._loader.state_dict(), True, bool(self.fetched)

    def detach(self) -> None:
        self._loader.close()
        self._trainer.callbacks.remove(self)
        self._trainer.accumulate_grad_batches = self._asked_accumulation

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.ckpt_path and trainer.global_step and not self._knows_place:
            raise settings.missing_state(trainer.global_step)
        if self._is_stale:  # `estimated_stepping_batches` fetches, and FSDP restores a checkpoint only after that.
            iter(trainer.fit_loop._data_fetcher)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        """Lightning steps when its count of batches is a multiple of the accumulation. That count is off after a
        change of ranks or of batch size, or a checkpoint in the middle of a step."""
        place, progress = self.fetched[0], trainer.fit_loop.epoch_loop.batch_progress
        if place.index:
            return
        trainer.accumulate_grad_batches, self._updates = place.of, trainer.global_step
        for counts in (progress.current, progress.total):
            counts.started = counts.processed = counts.completed = trainer.global_step * place.of
            counts.ready = counts.started + 1
        if module.automatic_optimization and batch_idx % place.of:  # By the old count, it would keep the gradients.
            trainer.optimizers[0].zero_grad()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if state := self.fetched.popleft().state_after:
            self.state = state
        elif trainer.global_step != self._updates:
            raise CorpusError(
                "the weights were updated in the middle of the loader's step, so a resumed run would repeat rows",
                "with manual optimization, step only when trainer.datamodule.ends_step is true",
            )

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self._has_ended and not self.fetched:  # Or Lightning would run empty epochs for ever.
            trainer.should_stop = True
