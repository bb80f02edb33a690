"""Token files as one array of ids."""

import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.manifest import TokenFile, TokenizeManifest, Vocabulary
from corpus_cli.core.settings import require_choice
from corpus_cli.core.token_files import INDEX
from corpus_cli.core.workspace import Workspace
from loader.source import StrPath
from loader.stored.maps import map_file, place_of

SPLITS = ("train", "validation")
MOST_MAPS = 16_384  # In one array. Linux allows a process about 65,000.


class ShardFile(NamedTuple):
    folder: Path
    file: TokenFile
    name: str
    source: str

    def check(self, size: int | None) -> None:
        if size != self.file.layout.file_bytes:
            state = "is missing" if size is None else f"has {size:,} bytes, not {self.file.layout.file_bytes:,}"
            raise CorpusError(f"{self.folder / self.file.path} {state}; run `corpus tokenize` to mend it")


class Span(NamedTuple):
    """A stretch of ids from one document."""

    shard: ShardFile
    record: int
    length: int


class Pieces(NamedTuple):
    """Stretches of ids that each lie within one shard. `owners` says which range each belongs to."""

    owners: np.ndarray
    shards: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def counting(counts: np.ndarray) -> np.ndarray:
    """range(count) for each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


class TokenArray:
    def __init__(self, shards: Sequence[ShardFile], vocabulary: Vocabulary) -> None:
        self.shards, self.vocabulary = [shard for shard in shards if shard.file.token_count], vocabulary
        self.dtype = np.dtype(vocabulary.dtype)
        self.starts = np.cumsum([0, *(shard.file.token_count for shard in self.shards)])
        self.tokens = int(self.starts[-1])
        self.documents = sum(shard.file.document_count for shard in self.shards)
        self._maps: dict[int, memoryview] = {}
        self._places = np.zeros(len(self.shards), np.int64)  # Of each shard's ids in MEMORY; 0 until it is mapped.
        self._guard = threading.Lock()

    @property
    def identity(self) -> str:
        return fingerprint([(shard.file.sha256, shard.file.index_sha256) for shard in self.shards])

    def cut(self, starts: np.ndarray, stops: np.ndarray) -> Pieces:
        """Cut ranges of the array at the shards' borders."""
        owners, shards = np.arange(len(starts)), np.searchsorted(self.starts, starts, "right") - 1
        if len(crossing := np.flatnonzero(stops > self.starts[shards + 1])):
            counts = np.ones_like(shards)
            counts[crossing] = np.searchsorted(self.starts, stops[crossing], "left") - shards[crossing]
            owners, shards = np.repeat(owners, counts), np.repeat(shards, counts) + counting(counts)
            starts, stops = np.maximum(starts[owners], self.starts[shards]), stops[owners]
            stops = np.minimum(stops, self.starts[shards + 1])
        return Pieces(owners, shards, starts - self.starts[shards], stops - self.starts[shards])

    def locate(self, pieces: Pieces) -> tuple[np.ndarray, dict[int, memoryview]]:
        """Where each piece starts in MEMORY, and the maps to hold while it is read. Shards are mapped on first use."""
        with self._guard:
            if len(self._maps) >= MOST_MAPS:
                self._maps, self._places = {}, np.zeros_like(self._places)
            for index in set(pieces.shards[self._places[pieces.shards] == 0].tolist()):
                shard = self.shards[index]
                try:
                    self._maps[index] = view = map_file(shard.folder / shard.file.path)
                except FileNotFoundError:
                    shard.check(None)
                shard.check(len(view))
                self._places[index] = place_of(view) + shard.file.layout.tokens
            return self._places[pieces.shards] + self.dtype.itemsize * pieces.starts, self._maps

    def spans(self, maps: dict[int, memoryview], index: int, start: int, stop: int) -> list[Span]:
        """The documents in one piece, by the stored offsets. An EOS id may stand inside a document too."""
        shard, data = self.shards[index], maps[index]
        offsets = np.frombuffer(data, INDEX, shard.file.document_count + 1, shard.file.layout.offsets)
        first, last = offsets.searchsorted((start, stop - 1), "right").tolist()
        records = np.frombuffer(data, INDEX, last - first + 1, shard.file.layout.records + INDEX.itemsize * (first - 1))
        borders = [start, *offsets[first:last].tolist(), stop]
        return [Span(shard, record, borders[i + 1] - borders[i]) for i, record in enumerate(records.tolist())]


@dataclass(frozen=True)
class Prepared:
    """One split of a tokenized workspace."""

    workspace: Workspace
    manifest_sha256: str
    array: TokenArray


def open_workspace(root: StrPath, split: str = "train", lock: StrPath | None = None) -> Prepared:
    """It checks the manifest's hash and the files' sizes. `corpus verify` checks every byte."""
    require_choice("split", split, SPLITS)
    workspace = Workspace(root, lock)
    manifest = workspace.require(TokenizeManifest)
    if workspace.is_behind(manifest):
        warnings.warn(f"{workspace.root} has changed since it was tokenized; run `corpus tokenize`", stacklevel=3)
    shards = [ShardFile(workspace.root, file, s.name, s.source) for s in manifest.shards if (file := getattr(s, split))]
    if not shards:
        raise UsageError(f"{workspace.root} has no validation split; run `corpus tokenize --validation-fraction 0.01`")
    for shard in shards:
        try:
            shard.check(os.stat(f"{shard.folder}/{shard.file.path}").st_size)
        except FileNotFoundError:
            shard.check(None)
    return Prepared(workspace, manifest.sha256, TokenArray(shards, manifest.vocabulary))
