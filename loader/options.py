"""The arguments of a TokenLoader that shape how its sources are opened, and how errors speak of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import user_cache, user_path
from corpus_cli.core.settings import Network
from loader.source import Source, StrPath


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
