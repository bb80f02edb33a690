"""The arguments of a TokenLoader that shape how its sources are opened."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from corpus_cli.core.files import user_cache
from corpus_cli.core.settings import Network
from loader.source import StrPath


@dataclass(frozen=True)
class Options:
    """What all the sources of one loader share."""

    context_length: int
    packing: str
    seed: int
    split: str
    cache_dir: StrPath | None
    cache_limit: int | None
    tokenizer: str | None
    eos_token: str | None
    bos_token: str | None
    engine: str
    block_size: int
    shuffle_window: int
    prefetch: int
    network: Network

    @cached_property
    def cache_folder(self) -> Path:
        """Found on first use: most runs need no cache, and some have no home folder."""
        return Path(self.cache_dir or user_cache()).expanduser().resolve()

    @property
    def tokenizers(self) -> Path:
        return self.cache_folder / "tokenizers"
