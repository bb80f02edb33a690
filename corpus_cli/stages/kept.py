"""The kept documents of a shard: its documents, less those that have a tombstone."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import Counts, DedupManifest, DownloadManifest, JudgedShard, RawShard
from corpus_cli.core.settings import ReadSettings
from corpus_cli.core.text.documents import Batch, Reader
from corpus_cli.core.text.records import Request
from corpus_cli.core.workspace import Workspace


@dataclass(frozen=True)
class KeptShard:
    workspace: Workspace
    raw: RawShard
    read: ReadSettings
    judged: JudgedShard | None  # None without dedup.
    table: str | None

    def removed(self) -> Iterator[int]:
        """The records that have a tombstone, in order."""
        if not (self.judged and self.table):
            return
        place, digest, path = self.judged.tombstones, hashlib.sha256(), self.workspace.root / self.table
        with path.open("rb") as table:
            table.seek(place.start)
            for _ in range(self.judged.removed):
                digest.update(row := table.readline())
                record = row.partition(b",")[0].rpartition(b":")[2]
                yield int(record) if record.isdigit() else 0
        if digest.hexdigest() != place.sha256:
            raise CorpusError(f"{path} changed while it was read; run `corpus dedup`, then this command again")

    def reader(self, whole: bool = False, skipped: Callable[[int, str], None] = lambda *_: None) -> Reader:
        return Reader(Request(self.raw.source, self.read, whole, unread=self.removed()), skipped)

    def batches(self, reader: Reader) -> Iterator[Batch]:
        """The caller has checked the raw shard."""
        removed = self.removed()
        following = next(removed, None)
        for batch in reader.read(self.workspace.root / self.raw.path):
            gone = set()
            while following is not None and following <= batch.numbers[-1]:
                gone.add(following)
                following = next(removed, None)
            yield batch.take([i for i, number in enumerate(batch.numbers) if number not in gone]) if gone else batch
        self._check(reader.counts, following)

    def _check(self, counts: Counts, left_over: int | None) -> None:
        if self.judged and (counts != self.judged.counts or left_over is not None):
            raise CorpusError(
                f"{self.raw.source} does not read as it did for dedup; "
                f"delete dedup/ and manifests/dedup.json in {self.workspace.root}, and run `corpus dedup`"
            )


def kept_shards(workspace: Workspace, download: DownloadManifest, dedup: DedupManifest | None) -> list[KeptShard]:
    return [
        KeptShard(workspace, raw, download.settings, judged, dedup.tombstones.path if dedup else None)
        for raw, judged in zip(download.shards, dedup.shards if dedup else repeat(None))
    ]
