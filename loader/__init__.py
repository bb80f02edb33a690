"""Shuffled (B, T) batches from token shards, or straight from raw sources."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from corpus_cli.core.errors import CorpusError
from loader.source import Source

if TYPE_CHECKING:
    from loader.token_loader import TokenLoader
    from loader.windows import SlidingWindowDataset, make_dataloader

__all__ = ["CorpusError", "SlidingWindowDataset", "Source", "TokenLoader", "make_dataloader"]
_HOMES = {"SlidingWindowDataset": "windows", "make_dataloader": "windows", "TokenLoader": "token_loader"}


def __getattr__(name: str) -> Any:
    """Import torch only with the classes that need it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'loader' has no attribute {name!r}")
    try:
        return getattr(import_module(f"loader.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name == "torch":
            raise ModuleNotFoundError(f"loader.{name} needs PyTorch; run `pip install torch`", name="torch") from None
        raise
