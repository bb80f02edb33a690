"""From a trainer's settings and a user's options to a TokenLoader."""

from collections.abc import Iterator, Mapping
from typing import Any

from corpus_cli.core.errors import UsageError
from corpus_cli.core.settings import require
from loader.source import Source, StrPath
from loader.token_loader import TokenLoader

Sources = StrPath | Source | Mapping[str, StrPath | Source]
# These shape the order of training. A validation pass takes all other options.
TRAINING_ONLY = ("max_context_length", "steps", "skip", "phases", "weights_in", "order_version")
# These name the training data, and so mean nothing in another workspace.
OF_THE_SOURCES = ("lock", "exclude")


def open_loader(sources: Sources, options: Mapping[str, Any], **settled: Any) -> TokenLoader:
    """`settled` holds what the trainer decides. An option may repeat it, but not contradict it."""
    for name, value in settled.items():
        given = options.get(name, value)
        require(given == value, f"{name}={given!r} disagrees with the trainer, which needs {value!r}; leave it out")
    for name, value in options.items():
        parts = value.values() if isinstance(value, Mapping) else [value]
        is_spent_once = any(isinstance(part, Iterator) for part in parts)
        require(not is_spent_once, f"{name} is read for each run and each validation; give a list, not an iterator")
    return TokenLoader(sources, **{**options, **settled})


def validation_options(options: Mapping[str, Any], same_sources: bool) -> dict[str, Any]:
    """Under a schedule of contexts, every pass takes the longest, so that the losses can be compared."""
    dropped = TRAINING_ONLY if same_sources else TRAINING_ONLY + OF_THE_SOURCES
    kept = {name: value for name, value in options.items() if name not in dropped}
    for name, choose in (("context_length", max), ("global_batch_size", min), ("micro_batch_size", min)):
        if isinstance(kept.get(name), Mapping):
            kept[name] = choose(kept[name].values())
    return kept | {"split": "validation"}


def has_schedule(options: Mapping[str, Any]) -> bool:
    """Whether the batches in a step may change in number."""
    return any(isinstance(options.get(name), Mapping) for name in ("global_batch_size", "micro_batch_size"))


def check_accumulation(name: str, asked: int, loader: TokenLoader, options: Mapping[str, Any]) -> None:
    """A trainer's default of 1 gives way to the loader. Any other number was meant, and must be right."""
    fix = f"leave {name} out, and it follows global_batch_size"
    if asked != 1 and has_schedule(options):
        raise UsageError(f"{name}={asked} cannot hold under a schedule of batch sizes", fix)
    if asked not in (1, loader.accumulation_steps):
        raise UsageError(
            f"{name}={asked}, but a step of {loader.global_batch_size} rows is {loader.accumulation_steps} batches "
            f"of {loader.micro_batch_size} on each of {loader.world_size} ranks",
            fix,
        )


def missing_state(step: int) -> UsageError:
    return UsageError(
        f"the checkpoint of step {step:,} holds no state of the loader, so its place in the data is unknown",
        f"give start_step={step} if the run has read this data with these settings, or start_step=0 for new data",
    )
