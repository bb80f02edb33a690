"""A data loader for torchtitan 0.3 and 0.4, fed by a TokenLoader."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from corpus_cli.core.settings import require
from loader.batches import IGNORE, MicroBatch
from loader.integrations import settings

# From 0.4 on, a batch is one flat run of tokens with its counts.
IS_FLAT = find_spec("torchtitan.components.data") is not None
if IS_FLAT:
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts
else:
    from torchtitan.components.dataloader import BaseDataLoader

SAME_BATCH = "give the data loader the global batch size of `training`, in rows"


class TokenDataLoader(BaseDataLoader):
    """Its state is the same on every rank, so a distributed checkpoint loads on any number of them."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        sources: Any = None
        """A path, a `Source`, or a mixture of them by name."""
        global_batch_size: int = -1
        """Rows in one of the trainer's steps, which it does not tell its loader. -1 is one batch on each rank."""
        split: str = "train"
        """Or "validation", for the validator."""
        remix: bool = False
        """Accept a checkpoint that was saved with other weights, phases, caps or sources."""
        start_step: int = 0
        """The loader's first step, where no checkpoint holds its state."""
        options: dict[str, Any] = field(default_factory=dict)
        """The other arguments of `TokenLoader`."""
        # The validator sets the first in 0.3 and the second in 0.4. All ranks end together, so neither is needed.
        infinite: bool = True
        repeat: bool = True

    def __init__(self, config: Config, *, dp_world_size: int, dp_rank: int, **run: Any) -> None:
        require(config.sources is not None, "there is nothing to read; give TokenDataLoader.Config sources=")
        require(
            not isinstance(config.global_batch_size, Mapping),
            "torchtitan keeps one batch size for a run; resume with another global_batch_size and remix=True",
        )
        if IS_FLAT:
            length = run["max_context_length"]
            rows, rest = divmod(run["num_tokens_per_microbatch"], length)
            require(not rest, "max_context_length must divide num_tokens_per_microbatch_per_dp_rank")
            self.max_num_documents = config.max_num_documents
        else:
            length, rows = run["seq_len"], run["local_batch_size"]
        self._config = config
        self.loader = settings.open_loader(
            config.sources,
            config.options,
            context_length=length,
            global_batch_size=rows * dp_world_size if config.global_batch_size < 0 else config.global_batch_size,
            micro_batch_size=rows,
            rank=dp_rank,
            world_size=dp_world_size,
            split=config.split,
            shift_labels=True,
            position_ids=True,
            document_ids=IS_FLAT,
        )
        self._served = 0  # Batches since the state was set.
        self._check_whole_steps(run.get("snapshot_every_n_steps") or 0)
        if config.start_step:
            self.loader.seek(config.start_step)

    def _check_whole_steps(self, batches: int) -> None:
        each, rows = self.loader.accumulation_steps, self.loader.global_batch_size
        require(
            batches % each == 0,
            f"a checkpoint after {batches:,} batches falls inside the loader's step of {rows} rows ({each} batches), "
            f"so a resumed run would repeat rows; {SAME_BATCH}",
        )

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            self._served += 1
            if IS_FLAT:
                yield self._flat(batch)
            else:
                yield {"input": batch["input_ids"], "positions": batch["position_ids"]}, batch["labels"]

    def _flat(self, batch: MicroBatch) -> Any:
        ids, labels, positions = (batch[name].flatten() for name in ("input_ids", "labels", "position_ids"))
        padding, depth = batch["document_ids"].flatten() < 0, self._config.num_mtp_layers
        documents = int((positions.eq(0) & ~padding).sum())
        require(
            documents <= (self.max_num_documents or documents),
            f"a batch has {documents} documents, and max_num_documents is {self.max_num_documents}; raise it",
        )
        losses, routed = get_mtp_token_counts(
            target_mask=labels != IGNORE, positions=positions, padding_mask=padding, num_mtp_layers=depth
        )
        return TokenizedTrainingMicrobatch(
            input=ids,
            labels=labels,
            positions=positions,
            padding_mask=padding,
            loss_token_counts=losses if depth else losses[0],
            routing_token_counts=routed,
        )

    def state_dict(self) -> dict[str, Any]:
        self._check_whole_steps(self._served)
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict, self._config.remix)
        self._served = 0

    def close(self) -> None:
        self.loader.close()
