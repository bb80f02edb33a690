"""The one way to a shard's current documents: those that it holds, less those that any stage or user removed."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from corpus_cli.core.chain import STAGES, Chain
from corpus_cli.core.errors import CorpusError, as_flag
from corpus_cli.core.files import sha256_of
from corpus_cli.core.manifest import Counts, DownloadManifest, Manifest, RawShard, Table
from corpus_cli.core.overrides import KINDS
from corpus_cli.core.settings import DEFAULT_SUBSET, ReadSettings
from corpus_cli.core.tables import changed, record_of, rows_of
from corpus_cli.core.text import documents
from corpus_cli.core.text.documents import Batch, Reader
from corpus_cli.core.text.records import Request, Utf8

READER_VERSION = documents.VERSION


@dataclass(frozen=True)
class Shard:
    """A raw shard as some stages have left it. It is small, so that it can go to a task."""

    root: Path
    raw: RawShard
    read: ReadSettings
    counts: Counts | None = None  # Of the first pass over it, if there was one. Every later pass must agree.
    tables: tuple[Table, ...] = ()
    restored: tuple[int, ...] = ()  # Records that stay whatever the tables say.
    removed: tuple[int, ...] = ()  # Records that go whatever the tables say.

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that the texts depend on, for the key of a task that reads them. Removals are not part of it."""
        return self.raw.sha256, self.read

    def unjudged(self) -> "Shard":
        """The same with no document removed."""
        return replace(self, tables=(), restored=(), removed=())

    def tombstoned(self) -> Iterator[int]:
        """The records that a stage removed, in order."""
        return heapq.merge(*(map(record_of, rows_of(self.root, table)) for table in self.tables))

    def gone(self) -> Iterator[int]:
        """The records that are left out, in order."""
        restored = set(self.restored)
        records = heapq.merge((record for record in self.tombstoned() if record not in restored), self.removed)
        return (record for record, _ in groupby(records))

    def check(self) -> None:
        """Refuse a file whose bytes are not those that the manifest vouches for."""
        if sha256_of(self.root / self.raw.path) != self.raw.sha256:
            raise changed(self.root / self.raw.path, "download", f"shard {self.raw.name}")

    def documents(
        self,
        whole: bool = False,
        unquote: Callable[[list[Any]], Utf8 | None] | None = None,
        skipped: Callable[[int, str], object] = lambda *_: None,
    ) -> "Pass":
        """One pass over the current documents. The caller has called `check`.

        `whole` asks for their fields too. With `unquote`, a batch may hold `utf8` in place of `texts`. `skipped` is
        told of each record that is no document.
        """
        return Pass(self, Reader(Request(self.raw.source, self.read, whole, unquote, self.gone()), skipped))


class Pass:
    """Batches of documents, none of them empty. Once they have all been taken, `counts` is that of the whole shard."""

    def __init__(self, shard: Shard, reader: Reader) -> None:
        self._shard, self._reader = shard, reader

    @property
    def counts(self) -> Counts:
        return self._reader.counts

    def _raw_batches(self) -> Iterator[Batch]:
        raw = self._shard.raw
        try:
            yield from self._reader.read(self._shard.root / raw.path)
        except CorpusError as error:  # Whichever command met it, the flags that mend it are download's.
            subset = f" --subset {raw.subset}" * (raw.subset != DEFAULT_SUBSET)
            raise error.worded(lambda *flag: f"corpus download{subset} {as_flag(*flag)}") from None

    def __iter__(self) -> Iterator[Batch]:
        shard, gone = self._shard, self._shard.gone()
        following = next(gone, None)
        for batch in self._raw_batches():
            dropped = set()
            while following is not None and following <= batch.numbers[-1]:
                dropped.add(following)
                following = next(gone, None)
            if dropped:
                batch = batch.take([i for i, number in enumerate(batch.numbers) if number not in dropped])
            if batch.numbers:
                yield batch
        if shard.counts not in (None, self.counts) or following is not None:
            stage = shard.tables[0].stage if shard.tables else "dedup"
            raise CorpusError(
                f"{shard.raw.source} does not read as it did for {stage}",
                f"delete {stage}/ and manifests/{stage}.json in {shard.root}, and run `corpus {stage}`",
            )


def shards_after(chain: Chain, manifests: list[Manifest], overridden: bool) -> list[Shard]:
    """Each shard as the stages of these manifests, and if asked the user's overrides, have left it."""
    download = manifests[0]
    assert isinstance(download, DownloadManifest)
    by_hand: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for kind in KINDS if overridden else ():
        for entry in chain.overridden(kind):
            by_hand[entry.shard][kind].append(entry.record)
    shards, reads = [], download.reads
    for index, raw in enumerate(download.shards):
        fields: dict[str, Any] = {kind: tuple(records) for kind, records in by_hand.get(raw.name, {}).items()}
        for manifest in manifests:
            applied = manifest.applied(index)
            fields |= applied | {"tables": fields.get("tables", ()) + applied.get("tables", ())}
        shards.append(Shard(chain.root, raw, reads[raw.subset], **fields))
    return shards


def current_shards(chain: Chain, before: type[Manifest] = STAGES[-1]) -> list[Shard]:
    """The shards as a stage gets them. Overrides come last, so that they change no verdict on another document."""
    manifests = chain.before(before)
    for manifest in manifests:
        if (table := getattr(manifest, "tombstones", None)) and not table.is_intact(chain.root):
            raise changed(chain.root / table.path, manifest.stage)
    return shards_after(chain, manifests, overridden=before is STAGES[-1])
