"""Open a loader's sources, and hold them to one tokenizer."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import fingerprint, locked, user_path, write_bytes
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.net.urls import scheme_of
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.settings import require
from corpus_cli.core.vocabulary import BYTES, absolute, copy_path, find_vocabulary, has_copy, rechecked
from loader.options import Options, cache_errors
from loader.source import Source
from loader.stored.prepared import PreparedSource
from loader.stored.workspaces import Prepared, Workspaces

if TYPE_CHECKING:
    from loader.streamed.source import StreamedSource

Opened = dict[str, "PreparedSource | StreamedSource"]
_TAKEDOWN = "to take documents out, give their names to the loader, as in TokenLoader(..., exclude='takedown.txt')"


def _find(name: str, tokens: tuple[str | None, str | None], folder: Path, known: Vocabulary | None) -> Vocabulary:
    try:
        return find_vocabulary(name, *tokens, folder)
    except CorpusError as error:
        if known:  # Most often another tokenizer, which lacks the workspace's EOS.
            fix = (error.fix, ", or " if error.fix else "", f"leave out tokenizer=: the workspace has {known.source}")
            raise UsageError(error.problem, fix, file=error.file, place=error.place) from None
        raise


def _is_derived(folder: Path, pinned: Vocabulary) -> bool:
    """Whether the tokenizer's copy gives the ids of a pin that has no checksum."""
    with suppress(CorpusError):
        found = find_vocabulary(str(copy_path(folder, pinned)), pinned.eos_token, pinned.bos_token, folder)
        return (found.identity, found.size) == (pinned.identity, pinned.size)
    return False


def _named_vocabulary(options: Options, known: Vocabulary | None) -> Vocabulary:
    """One process asks the Hub for the tokenizer, and the rest find it in the cache."""
    name = absolute(str(options.tokenizer))
    tokens = options.eos_token, options.bos_token
    if known:
        tokens = options.eos_token or known.eos_token, options.bos_token or known.bos_token
    if name == BYTES:  # It has no file, and so needs no cache.
        return _find(name, tokens, Path(), known)
    pin = options.tokenizers / f"{fingerprint(name, tokens)[:32]}.json"
    with cache_errors(options.cache_folder), locked(pin.with_suffix(".lock")):
        vocabulary = (
            None
            if Path(name).is_absolute()
            else read_receipt(pin, Vocabulary, partial(_is_derived, options.tokenizers))
        )
        if not (vocabulary and has_copy(options.tokenizers, vocabulary)):
            vocabulary = _find(name, tokens, options.tokenizers, known)
            if read_receipt(pin, Vocabulary) != vocabulary:  # A warm cache may be read-only.
                write_receipt(pin, vocabulary)
        elif (checked := rechecked(vocabulary, options.tokenizers)) != vocabulary:
            write_receipt(pin, vocabulary := checked)
        return vocabulary


def _vocabulary(prepared: Mapping[str, Prepared], streams: bool, options: Options) -> Vocabulary:
    used = {f"source {name!r}": data.array.vocabulary for name, data in prepared.items()}
    first = next(iter(prepared.values()), None)
    if options.tokenizer:
        used["the tokenizer argument"] = _named_vocabulary(options, first.array.vocabulary if first else None)
    require(used, "a raw source needs a tokenizer, as in tokenizer='openai-community/gpt2'; is this a workspace?")
    names_tokens = options.eos_token or options.bos_token
    require(
        options.tokenizer or not names_tokens, "eos_token and bos_token go with tokenizer=; a workspace has its own"
    )
    (name, vocabulary), *others = used.items()
    for other_name, other in others:
        if other.identity != vocabulary.identity:
            shown = [f"{v.source} (sha256 {v.sha256[:8]}, EOS {v.eos_id}, BOS {v.bos_id})" for v in (vocabulary, other)]
            raise UsageError(f"the tokenizers differ: {name} has {shown[0]}, and {other_name} has {shown[1]}; use one")
    if streams and first and vocabulary.sha256 != BYTES and not has_copy(options.tokenizers, vocabulary):
        require(has_copy(first.workspace.tokens, vocabulary), f"{name} lacks its tokenizer; run `corpus tokenize`")
        with cache_errors(options.cache_folder):
            copy = copy_path(first.workspace.tokens, vocabulary).read_bytes()
            write_bytes(copy_path(options.tokenizers, vocabulary), copy)
    return vocabulary


def _check_prepared(source: Source) -> None:
    """A workspace cannot honour these, and to pass over them would train on what the user meant to leave out."""
    fixes = {
        "exclude": _TAKEDOWN,
        "include": "choose from it with subset= or where=",
        "chat_template": "its conversations are written already, so give that to `corpus tokenize --chat-template`",
    }
    for name, fix in fixes.items():
        if getattr(source, name):
            raise UsageError(f"Source({name}=...) is for raw files, and {source.shown} is a workspace", fix)


def _check_raw(source: Source, options: Options) -> None:
    """Refuse a source that is no workspace, if it is missing or is asked for what only a workspace has."""
    first, raw = source.places[0], f"{source.shown} is raw"
    is_there = any(mark in first for mark in ("://", *"*?[")) or user_path(first).exists()
    require(is_there, f"there is no workspace, file or folder at {source.shown}")
    require(
        not Source(first).is_workspace,
        f"{Source(first).shown} is a workspace, and a list holds raw files; make a Source for each workspace",
    )
    require(options.split == "train", f"{raw}, and has no validation split; `corpus tokenize` it")
    require(source.subset is None, f"subset= chooses from a workspace, and {raw}; name its files in the path")
    require(source.where is None, f"where= chooses from a workspace, and {raw}; `corpus tokenize` it")
    require(source.lock is None, f"a lock pins a workspace, and {raw}; `corpus build --lock` it")


def _warn_of_names_as_globs(source: Source, options: Options) -> None:
    """Only a warning, since a folder may hold a list of names that is not to be read as text."""
    if options.exclude is not None or not source.exclude:
        return
    from loader.selecting.lists import names_documents

    if glob := next(filter(names_documents, source.read.exclude), None):
        problem = f"Source(exclude={glob!r}) is a glob of files, and leaves out no document of {source.shown}"
        warnings.warn(f"{problem}; {_TAKEDOWN}", stacklevel=1)


def _prepared_source(name: str, source: Source, data: Prepared, options: Options) -> PreparedSource:
    _check_prepared(source)
    shown, selection = f"subset {source.subset!r} of {source.shown}" if source.subset else source.shown, None
    if source.where:
        from loader.selecting.selection import select

        shown, selection = f"the selection from {shown}", select(data, source, options.split, options.cache_folder)
    opened = PreparedSource(name, data, options, selection)
    tokens = opened.table.view.tokens
    require(opened.rows, f"{shown} is too short for one row: its {options.split} split has {tokens} tokens")
    return opened


def open_sources(sources: Mapping[str, Source], options: Options) -> tuple[Opened, Vocabulary]:
    workspaces = Workspaces(options)
    if not any(scheme_of(source.places[0]) for source in sources.values()):
        return _open(sources, options, workspaces, lambda _: None)
    from loader.remote.opening import Remotes

    with Remotes(options, workspaces, is_lone_source=len(sources) == 1) as remotes:
        return _open(sources, options, workspaces, remotes.open)


def _open(
    sources: Mapping[str, Source], options: Options, workspaces: Workspaces, pushed: Callable[[Source], Prepared | None]
) -> tuple[Opened, Vocabulary]:
    prepared = {}
    for name, source in sources.items():
        if source.is_workspace:
            prepared[name] = workspaces.open(source.places[0], options.split, source.lock, source.subset)
        elif data := pushed(source):
            prepared[name] = data
        else:
            _check_raw(source, options)
    vocabulary = _vocabulary(prepared, len(prepared) < len(sources), options)

    opened: Opened = {}
    cache = None
    for name, source in sources.items():
        if name in prepared:
            opened[name] = _prepared_source(name, source, prepared[name], options)
        else:
            from loader.streamed.cache import Cache
            from loader.streamed.source import StreamedSource

            _warn_of_names_as_globs(source, options)
            cache = cache or Cache(options.cache_folder, options.cache_limit)
            with cache_errors(cache.folder):
                opened[name] = StreamedSource(name, source, vocabulary, options, cache)
    if options.exclude is not None:
        from loader.selecting.exclusion import exclude

        exclude(options.exclude, opened)
    return opened, vocabulary
