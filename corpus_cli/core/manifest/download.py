"""What `download` made: verified raw shards, and how each subset's are read."""

from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from corpus_cli.core.errors import UsageError, suggestion
from corpus_cli.core.manifest.base import CIRCUMSTANCES, InSubset, Manifest, RawShard, Record, Vouched
from corpus_cli.core.settings import ReadSettings

_VERSION_1_KEYS = {*msgspec.to_builtins(ReadSettings()), "name", "source", "path", "sha256", "raw_bytes"}


class Subset(Record, frozen=True):
    name: str
    read: ReadSettings


def reads_of(default: ReadSettings, subsets: list[Subset], shards: Sequence[InSubset]) -> dict[str, ReadSettings]:
    """How each subset is read, in the order of the subsets."""
    known = {subset.name: subset.read for subset in subsets}
    return {shard.subset: known.get(shard.subset, default) for shard in shards}


class DownloadManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "download"
    circumstances: ClassVar[frozenset[str]] = CIRCUMSTANCES | {
        "origin",
        "files_left_out",
        "left_out_sha256",
        "discard_raw",
    }
    settings: ReadSettings  # Of the default subset.
    dedup: bool  # Whether tokenize waits for dedup.
    subsets: list[Subset] = msgspec.field(default_factory=list)  # The others.
    shards: list[RawShard]
    discard_raw: bool = False  # Whether raw shards are let go, where something stands in for them.

    @property
    def reads(self) -> dict[str, ReadSettings]:
        return reads_of(self.settings, self.subsets, self.shards)

    def check_subset(self, name: str | None) -> None:
        if name is not None and name not in self.reads:
            raise UsageError(f"there is no subset {name!r}", suggestion(name, self.reads))

    @property
    def needs_version(self) -> int:
        keys = {key for fields in msgspec.to_builtins([self.settings, *self.shards]) for key in fields}
        return 1 if keys <= _VERSION_1_KEYS | self.circumstances else 2

    @property
    def files_left_out(self) -> int:
        return sum(shard.files_left_out or 0 for shard in self.shards)

    def vouched(self) -> list[Vouched]:
        return list(self.shards)

    def pinned(self) -> dict[str, Any]:
        keys = ("source", "sha256", "subset", "origin", "reading", "extractor")
        shards = [{key: getattr(shard, key) for key in keys} for shard in self.shards]
        return {"download": self.settings, "subsets": self.subsets, "shards": shards, "discard_raw": self.discard_raw}
