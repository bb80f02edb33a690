"""What `dedup` made: a tombstone for each near-duplicate and each contaminated document."""

from typing import Any, ClassVar

from corpus_cli.core.manifest.base import Counts, Manifest, Record, Restored, Slice, Stored, Table, Vouched
from corpus_cli.core.settings import DedupSettings


class JudgedShard(Record, frozen=True):
    name: str
    source: str
    counts: Counts
    duplicates: int
    contaminated: int
    tombstones: Slice
    filtered: int = 0  # Documents that never reached dedup.

    @property
    def removed(self) -> int:
        return self.duplicates + self.contaminated

    def ledger(self) -> dict[str, int]:
        return self.counts.ledger() | {"duplicates": self.duplicates, "contaminated": self.contaminated}


class DedupManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "dedup"
    settings: DedupSettings
    evaluation_sets: list[Stored]
    restored: list[Restored]
    tombstones: Stored
    skipped: Stored
    shards: list[JudgedShard]

    @property
    def documents(self) -> int:
        return sum(shard.counts.documents - shard.filtered for shard in self.shards)

    @property
    def removed(self) -> int:
        return sum(shard.removed for shard in self.shards)

    @property
    def needs_version(self) -> int:
        return 2 if any(shard.filtered for shard in self.shards) else 1

    def vouched(self) -> list[Vouched]:
        return [self.tombstones, self.skipped]

    def pinned(self) -> dict[str, Any]:
        return {"dedup": self.settings}

    def applied(self, index: int) -> dict[str, Any]:
        shard = self.shards[index]
        return {"counts": shard.counts, "tables": (Table(self.stage, self.tombstones.path, shard.tombstones),)}
