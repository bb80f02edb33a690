"""One source of a mixture, as a user describes it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

from corpus_cli.core.files import user_path
from corpus_cli.core.net.urls import public, scheme_of
from corpus_cli.core.settings import MIB, ReadSettings, parse_size, require, require_choice
from loader.arguments import weight_of, whole_number

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Source:
    """A tokenized workspace, or raw text to stream: hf://, URLs, a list file, or a folder of shards.

    Args:
        path: A workspace's folder, the URL of a pushed one, or anything that `corpus download` takes, or a list of
            the last.
        weight: Its share of the mixture, relative to the other sources'.
        subset: Of a workspace: read only the shards that `corpus download --subset` gave this name.
        where: Of a workspace: read only the documents that this condition accepts, as in `corpus find --where`.
        on_exhausted: What follows its last pass. With "repeat" and "stop" the run ends; with "redistribute" the
            other sources share its weight.
        max_epochs: The passes allowed. The default is no cap for "repeat", and 1 for the other two.
        lock: A lock file that the workspace must match.
        text_field: Of a raw source: the field that holds the text, such as "content" or "meta.body".
        max_bad_fraction: Of a raw source: the share of a block's records that may be unreadable.
        max_record_size: Of a raw source: the largest record to read, in bytes or as in "256MiB".
        allow_partial: Of a raw source: accept a Hub data set of which only the first part was converted to Parquet.
        separator: Of a raw source: what splits plain text into documents: "line", "blank-line" or any other string.
        base_url: Of a raw source: what the relative lines of its lists lead from.
        include: Of a raw source: globs. Only the files of its folders and archives that fit one are read.
        exclude: Of a raw source: globs of the files to leave out. Documents go in TokenLoader's `exclude`.
        chat_template: Of a raw source: what writes its conversations, as `corpus tokenize --chat-template` takes it.
    """

    path: str | os.PathLike[str] | Sequence[str]
    weight: float = 1.0
    _: KW_ONLY
    subset: str | None = None
    where: str | None = None
    on_exhausted: str = "repeat"
    max_epochs: int | None = None
    lock: str | os.PathLike[str] | None = None
    # For raw sources alone.
    text_field: str = "text"
    max_bad_fraction: float = 0.01
    max_record_size: int | str = 256 * MIB
    allow_partial: bool = False
    separator: str | None = None
    base_url: str | None = None
    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    chat_template: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        paths = self.path if isinstance(self.path, list | tuple) else [self.path]
        is_paths = paths and all(isinstance(path, str | os.PathLike) and path for path in paths)
        require(is_paths, "a source must be a path, a URL or a list of them, as in Source('data/web', weight=0.7)")
        require(isinstance(self.subset, str | None), "subset must be one name; make a Source for each subset")
        is_condition = self.where is None or (isinstance(self.where, str) and self.where.strip())
        require(is_condition, "where must be a condition in SQL, as in where='score >= 3'")
        is_template = isinstance(self.chat_template, str | os.PathLike | None)
        require(is_template, "chat_template must be a .jinja file, the name of a template, or a template")
        require(isinstance(self.lock, str | os.PathLike | None), "lock must be the path of a lock file")
        require(isinstance(self.max_bad_fraction, Real), "max_bad_fraction must be a number from 0 to 1")
        for name, globs in {"include": self.include, "exclude": self.exclude}.items():
            # They are read more than once, which would spend an iterator, and their order is part of the state.
            require(
                isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs),
                f"a Source's {name} must be a glob of files, or a list of them, as in ['*.jsonl']; "
                "the names of documents to take out go in TokenLoader(..., exclude=)",
            )
        weight_of("weight", self.weight)
        require_choice("on_exhausted", self.on_exhausted, ("repeat", "stop", "redistribute"))
        if self.max_epochs is not None:
            whole_number("max_epochs", self.max_epochs)

    def __repr__(self) -> str:
        subset = "" if self.subset is None else f", subset={self.subset!r}"
        where = "" if self.where is None else f", where={self.where!r}"
        return f"Source({self.shown!r}{subset}{where}, weight={self.weight})"

    @property
    def places(self) -> list[str]:
        return [os.fspath(self.path)] if isinstance(self.path, str | os.PathLike) else list(map(os.fspath, self.path))

    @property
    def shown(self) -> str:
        return public(self.places[0]) + " and others" * (len(self.places) > 1)

    @property
    def is_workspace(self) -> bool:
        folder = user_path(self.places[0])
        if len(self.places) > 1 or scheme_of(self.places[0]):
            return False
        return any((folder / "manifests").glob("*.json")) or (folder / ".lock").exists()

    @property
    def epochs(self) -> int | None:
        return int(self.max_epochs or 0) or (None if self.on_exhausted == "repeat" else 1)

    @property
    def read(self) -> ReadSettings:
        size = parse_size(self.max_record_size)
        globs: Any = self.include, self.exclude
        return ReadSettings(self.text_field, float(self.max_bad_fraction), size, self.separator, *globs)


def named_sources(sources: Any, lock: StrPath | None) -> dict[str, Source]:
    require(not isinstance(sources, list | tuple), "name the sources, as in {'web': Source(...), 'code': Source(...)}")
    given = sources if isinstance(sources, Mapping) else {"data": sources}
    require(
        given and all(isinstance(name, str) for name in given), "sources needs at least one entry, named by a string"
    )
    require(lock is None or len(given) == 1, "a lock pins one workspace; give each Source its own lock=")
    named = {name: source if isinstance(source, Source) else Source(source) for name, source in sorted(given.items())}
    return {name: replace(source, lock=source.lock if lock is None else lock) for name, source in named.items()}
