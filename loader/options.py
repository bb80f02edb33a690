"""The arguments of a TokenLoader that shape how its sources are opened, and how errors speak of them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import user_cache, user_path
from corpus_cli.core.settings import ENGINES, Network, require, require_choice
from loader.arguments import whole_number
from loader.source import Source, StrPath
from loader.threads import cached_property

SPLITS = ("train", "validation")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What all the sources of one loader share. TokenLoader documents each field."""

    context_length: int  # Of the rows that sources give.
    packing: str
    seed: int
    split: str
    exclude: StrPath | Iterable[str] | Mapping[str, StrPath | Iterable[str]] | None
    verify: bool
    tokenizer: StrPath | None
    eos_token: str | None
    bos_token: str | None
    engine: str
    cache_dir: StrPath | None
    cache_limit: int | None
    block_size: int
    shuffle_window: int
    prefetch: int
    network: Network

    def __post_init__(self) -> None:
        require_choice("packing", self.packing, ("concat", "best_fit"))
        require_choice("split", self.split, SPLITS)
        require_choice("engine", self.engine, ENGINES)
        is_named = isinstance(self.tokenizer, str | os.PathLike | None)
        require(is_named, "tokenizer must be a Hub name, a path, or 'bytes'")
        object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer) if self.tokenizer else None)
        for name, least in {"seed": 0, "block_size": 1, "shuffle_window": 1, "prefetch": 0}.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))

    @cached_property
    def cache_folder(self) -> Path:
        """Found on first use: most runs need no cache, and some have no home folder."""
        return user_path(self.cache_dir or user_cache()).resolve()

    @property
    def tokenizers(self) -> Path:
        return self.cache_folder / "tokenizers"


def as_argument(name: str, *value: str) -> str:
    """A setting as a user of the loader gives it."""
    if name in {field.name for field in fields(Source)}:
        return f"Source({name}={repr(*value) if value else '...'})"
    return f"{name}={repr(*value) if value else ''}"


@contextmanager
def flags_as_arguments() -> Iterator[None]:
    """The fetcher, the readers and the tokenizers name settings as the command line's flags."""
    try:
        yield
    except CorpusError as error:
        raise error.worded(as_argument).with_traceback(error.__traceback__) from error.__cause__


@contextmanager
def cache_errors(cache: Path) -> Iterator[None]:
    """Name the cache, and the way out, when it is read-only or full."""
    try:
        yield
    except OSError as error:
        path, reason = Path(str(error.filename or cache)), error.strerror or str(error)
        if not (path.is_relative_to(cache) or cache.is_relative_to(path)):  # A source's file, met while caching it.
            raise CorpusError(f"{path} cannot be read ({reason})", "check the file and its disk") from error
        raise CorpusError(
            f"the cache {cache} cannot be used ({reason})",
            "make it writable and give it room, or name another folder with cache_dir= or CORPUS_CACHE",
        ) from error
