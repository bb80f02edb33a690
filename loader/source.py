"""One source of a mixture, as a user describes it."""

import math
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from corpus_cli.core.net.urls import public, scheme_of
from corpus_cli.core.settings import MIB, ReadSettings, parse_size, require, require_choice

StrPath = str | os.PathLike[str]


def whole_number(name: str, value: Any, least: int = 1) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    require(is_whole and value >= least, f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def weight_of(name: str, value: Any) -> float:
    require(isinstance(value, Real) and 0 <= float(value) < math.inf, f"{name} must be 0 or more, not {value!r}")
    return float(value)


@dataclass(frozen=True, repr=False)
class Source:
    """A tokenized workspace, or raw text to stream: hf://, URLs, a list file, or a folder of shards.

    After `max_epochs` passes the run stops, or with `on_exhausted="redistribute"` goes on without this source.
    "repeat" has no cap by default, and the other two allow one pass.
    """

    path: str | os.PathLike[str] | Sequence[str]
    weight: float = 1.0
    _: KW_ONLY
    on_exhausted: str = "repeat"
    max_epochs: int | None = None
    lock: str | os.PathLike[str] | None = None
    # For raw sources alone.
    text_field: str = "text"
    max_bad_fraction: float = 0.01
    max_record_size: int | str = 256 * MIB
    allow_partial: bool = False

    def __post_init__(self) -> None:
        paths = self.path if isinstance(self.path, list | tuple) else [self.path]
        is_paths = paths and all(isinstance(path, str | os.PathLike) and path for path in paths)
        require(is_paths, "a source must be a path, a URL or a list of them, as in Source('data/web', weight=0.7)")
        weight_of("weight", self.weight)
        require_choice("on_exhausted", self.on_exhausted, ("repeat", "stop", "redistribute"))
        if self.max_epochs is not None:
            whole_number("max_epochs", self.max_epochs)

    def __repr__(self) -> str:
        return f"Source({self.shown!r}, weight={self.weight})"

    @property
    def places(self) -> list[str]:
        return [os.fspath(self.path)] if isinstance(self.path, str | os.PathLike) else list(map(os.fspath, self.path))

    @property
    def shown(self) -> str:
        return public(self.places[0]) + " and others" * (len(self.places) > 1)

    @property
    def is_workspace(self) -> bool:
        folder = Path(self.places[0]).expanduser()
        if len(self.places) > 1 or scheme_of(self.places[0]):
            return False
        return any((folder / "manifests").glob("*.json")) or (folder / ".lock").exists()

    @property
    def epochs(self) -> int | None:
        return int(self.max_epochs or 0) or (None if self.on_exhausted == "repeat" else 1)

    @property
    def read(self) -> ReadSettings:
        return ReadSettings(self.text_field, float(self.max_bad_fraction), parse_size(self.max_record_size))
