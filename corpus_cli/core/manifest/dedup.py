"""What `dedup` made: a tombstone for each document that it removed, and the places of the lines that it cut."""

from typing import Any, ClassVar

from corpus_cli.core.manifest.base import Counts, Manifest, Record, Restored, Slice, Stored, Table, Vouched
from corpus_cli.core.settings import DedupSettings


class Cuts(Record, frozen=True):
    """A shard's rows in the table of cuts. The counts and `content` are of those that are applied."""

    path: str
    place: Slice
    content: str  # It hashes the places alone, so another holder changes no token file.
    documents: int
    lines: int
    bytes: int

    def ledger(self) -> dict[str, int]:
        return {"cut_documents": self.documents, "cut_lines": self.lines, "cut_bytes": self.bytes}


class JudgedShard(Record, frozen=True):
    name: str
    source: str
    counts: Counts
    duplicates: int
    contaminated: int
    tombstones: Slice
    filtered: int = 0  # Documents that never reached dedup.
    repeated_passages: int = 0  # Documents that were removed for losing too much to the cuts.
    cuts: Cuts | None = None  # With --passages, every shard has these.

    @property
    def removed(self) -> int:
        return self.duplicates + self.contaminated + self.repeated_passages

    def ledger(self) -> dict[str, int]:
        lines = self.counts.ledger() | {"duplicates": self.duplicates, "contaminated": self.contaminated}
        return lines | {"repeated_passages": self.repeated_passages} | self.cuts.ledger() if self.cuts else lines


class DedupManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "dedup"
    settings: DedupSettings
    evaluation_sets: list[Stored]
    restored: list[Restored]
    tombstones: Stored
    skipped: Stored
    shards: list[JudgedShard]
    cuts: Stored | None = None

    @property
    def documents(self) -> int:
        return sum(shard.counts.documents - shard.filtered for shard in self.shards)

    @property
    def removed(self) -> int:
        return sum(shard.removed for shard in self.shards)

    @property
    def needs_version(self) -> int:
        has_new_flags = self.settings.passages or self.settings.within_subsets or self.settings.keep_symbols
        return 2 if has_new_flags or any(shard.filtered for shard in self.shards) else 1

    def vouched(self) -> list[Vouched]:
        return [self.tombstones, self.skipped, *filter(None, [self.cuts])]

    def pinned(self) -> dict[str, Any]:
        return {"dedup": self.settings}

    def applied(self, index: int) -> dict[str, Any]:
        shard = self.shards[index]
        table = Table(self.stage, self.tombstones.path, shard.tombstones)
        cuts = shard.cuts if shard.cuts and shard.cuts.place.length else None
        return {"counts": shard.counts, "tables": (table,), "cuts": cuts}
