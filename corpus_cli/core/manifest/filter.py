"""What `filter` made: each document's measures, the text that it edited, and a tombstone for each that it removed."""

import os
from pathlib import Path
from typing import Any, ClassVar

from corpus_cli.core.files import sha256_of
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.manifest.base import Counts, Manifest, Record, Slice, Stored, Table, Vouched


class Edits(Record, frozen=True):
    """A shard's edited texts. `content` hashes them apart from how they are batched and compressed."""

    file: Stored
    content: str
    is_complete: bool  # Whether it holds every document, so that the raw shard is needed only for the fields.


class FilteredShard(Record, frozen=True):
    name: str
    source: str
    counts: Counts
    edited: int
    reasons: dict[str, int]
    tombstones: Slice
    measures: Stored
    edits: Edits | None
    block_lists: tuple[str, ...] = ()  # Their hashes, if it has pages that these spared from extraction.
    kept: Stored | None = None  # What stands in for the raw shard and the edits, if those were let go.

    @property
    def removed(self) -> int:
        return sum(self.reasons.values())

    def ledger(self) -> dict[str, int]:
        return self.counts.ledger() | {"filtered": self.removed}


class FilterManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "filter"
    is_shown_when_off: ClassVar[bool] = False
    settings: Filters  # With absolute paths, and Hub models pinned to their commits.
    steps: Filters  # What each subset went through, with the hash of each file and model in place of its name.
    tombstones: Stored
    skipped: Stored
    shards: list[FilteredShard]

    @classmethod
    def identity(cls, fields: dict[str, Any]) -> Any:
        """The steps and what came of them. Parquet and zstd bytes differ between libraries, so they do not count."""
        shards = [
            [shard["name"], shard["counts"], shard["reasons"], shard["edits"] and shard["edits"]["content"]]
            for shard in fields["shards"]
        ]
        tables = [fields["tombstones"]["sha256"], fields["skipped"]["sha256"]]
        return [fields["version"], fields["parent"], fields["steps"], tables, shards]

    @property
    def documents(self) -> int:
        return sum(shard.counts.documents for shard in self.shards)

    def changed_files(self) -> list[str]:
        """The block lists and functions' files that have other bytes now. One that has moved away does not count."""
        files: dict[str, str] = {}
        for entry in self.steps.subsets:
            named, hashed = self.settings.of(entry.subset), entry.settings
            files |= zip(named.block_urls, hashed.block_urls)
            for function, hashed_function in zip(named.python, hashed.python):
                files[function.rpartition(":")[0]] = hashed_function.partition(":")[0]
        present = [path for path in files if os.path.isfile(path) and os.access(path, os.R_OK)]
        return [path for path in present if sha256_of(Path(path)) != files[path]]

    def vouched(self) -> list[Vouched]:
        texts = [file for shard in self.shards if (file := shard.kept or (shard.edits and shard.edits.file))]
        return [self.tombstones, self.skipped, *(shard.measures for shard in self.shards), *texts]

    def pinned(self) -> dict[str, Any]:
        return {"filter": self.settings, "filter_steps": self.steps, "version": 2}

    def applied(self, index: int) -> dict[str, Any]:
        shard = self.shards[index]
        table = Table(self.stage, self.tombstones.path, shard.tombstones)
        texts = {"kept": shard.kept} if shard.kept else {"edits": shard.edits}
        return texts | {
            "counts": shard.counts,
            "measures": shard.measures,
            "tables": (table,),
            "block_lists": shard.block_lists,
        }
