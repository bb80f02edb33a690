"""`Source(where=)`: the runs of chosen documents, which one process writes to the cache for all.

The index is named by all that it depends on: the tokens, the condition and the files of columns. It is hashed each
time that it is opened, which needs no lock, so a read-only cache serves the indexes that it has.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, locked
from corpus_cli.core.manifest import Stored, TokenizeManifest
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.scratch import clear_leftovers
from corpus_cli.core.settings import require
from corpus_cli.core.shards import Shard, shards_after
from corpus_cli.core.tables import intact, stored_file
from corpus_cli.core.token_files import INDEX
from loader.options import cache_errors
from loader.source import Source
from loader.stored.maps import map_file
from loader.stored.view import Selection
from loader.stored.workspaces import Prepared

VERSION = 1


class _Index(Struct, frozen=True):
    documents: int
    borders: Stored
    starts: Stored


def _shards(data: Prepared, subset: str | None) -> list[Shard]:
    """The source's shards, with their columns and texts. What was removed has no tokens, and need not be known."""
    chain = data.workspace.chain()
    try:
        manifests = chain.before(TokenizeManifest)
    except CorpusError as error:
        raise CorpusError(("where= needs the stages before tokenize, and ", error.problem), error.fix) from None
    now = {shard.raw.name: shard.unjudged() for shard in shards_after(chain, manifests, overridden=False)}
    names = [shard.name for shard in data.manifest.shards if subset in (None, shard.subset)]
    if gone := [name for name in names if name not in now]:
        raise CorpusError(f"{gone[0]} has left {chain.root} since it was tokenized", "run `corpus tokenize`")
    return [now[name] for name in names]


def _write(folder: Path, data: Prepared, shards: list[Shard], where: str) -> None:
    from loader.selecting.conditions import verdicts  # It imports pyarrow and DuckDB.

    clear_leftovers(folder)
    documents = tokens = 0
    with stored_file(folder, folder / "borders") as borders, stored_file(folder, folder / "starts") as starts:
        borders.write(bytes(INDEX.itemsize))
        judged = verdicts(where, data, shards, folder.parent / "measures")
        for (offsets, are_chosen), first in zip(judged, data.array.starts):
            edges = first + offsets[np.flatnonzero(np.diff(are_chosen, prepend=False, append=False))]
            lengths = edges[1::2] - edges[::2]
            starts.write(edges[::2].astype(INDEX).data)
            borders.write((tokens + lengths.cumsum()).astype(INDEX).data)
            documents, tokens = documents + int(are_chosen.sum()), tokens + int(lengths.sum())
    write_receipt(folder / "index.json", _Index(documents, borders.stored, starts.stored))


def _read(folder: Path) -> Selection | None:
    index = read_receipt(folder / "index.json", _Index)
    if not (index and intact(folder, index.borders, index.starts)):
        return None
    borders, starts = (np.frombuffer(map_file(folder / file.path), INDEX) for file in (index.borders, index.starts))
    return Selection(borders, starts, index.documents, fingerprint(index.borders.sha256, index.starts.sha256))


def _stamp(folder: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        return (status := (folder / "index.json").stat()).st_ino, status.st_mtime_ns
    return None


def select(data: Prepared, source: Source, split: str, cache: Path) -> Selection | None:
    """The documents that the source's condition accepts, or None if that is all of them."""
    assert source.where
    shards = _shards(data, source.subset)
    columns = [(s.raw.name, s.raw.subset, s.raw.origin and s.raw.origin.path, s.identity, s.measures) for s in shards]
    folder = cache / "selections" / fingerprint(VERSION, data.array.identity, source.where, columns)[:32]
    with cache_errors(cache):
        before = _stamp(folder)
        if not (selection := _read(folder)):
            with locked(folder / "lock"):
                if _stamp(folder) == before:  # Else another process has just made it, and all hash it side by side.
                    _write(folder, data, shards, source.where)
            if not (selection := _read(folder)):
                raise CorpusError(f"{folder} does not read back as it was written", "check that disk")
    problem = f"where={source.where[:200]!r} accepts no document of the {split} split of {source.shown}"
    require(selection.documents, f"{problem}; `corpus stats --by COLUMN` shows the values that there are")
    return selection if selection.documents < data.array.documents else None
