"""The one way to a shard's current documents: those that it holds, less those that any stage or user removed."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from corpus_cli.core.chain import STAGES, Chain
from corpus_cli.core.cuts import check_cuts
from corpus_cli.core.errors import CorpusError, as_flag
from corpus_cli.core.files import sha256_of
from corpus_cli.core.kept import absent_records
from corpus_cli.core.manifest import Counts, DownloadManifest, Manifest, RawShard, Stored, Table
from corpus_cli.core.manifest.dedup import Cuts
from corpus_cli.core.manifest.filter import Edits
from corpus_cli.core.origin import AS_FOLDER, AS_SAMPLES
from corpus_cli.core.overrides import KINDS
from corpus_cli.core.passes import Documents, Pass, Unquote
from corpus_cli.core.settings import DEFAULT_SUBSET, ReadSettings
from corpus_cli.core.tables import changed, lacks_text, record_of, rows_of
from corpus_cli.core.text import documents
from corpus_cli.core.text.records import WrongField
from corpus_cli.core.web import pages

if TYPE_CHECKING:
    from corpus_cli.core.text.parts import Part

READER_VERSION = documents.VERSION


@dataclass(frozen=True)
class Shard:
    """A raw shard as some stages have left it. It is small, so that it can go to a task."""

    root: Path
    raw: RawShard
    read: ReadSettings
    counts: Counts | None = None  # Of the first pass over it, if there was one. Every later pass must agree.
    edits: Edits | None = None
    measures: Stored | None = None  # The filter's Parquet file.
    tables: tuple[Table, ...] = ()
    restored: tuple[int, ...] = ()  # Records that stay whatever the tables say.
    removed: tuple[int, ...] = ()  # Records that go whatever the tables say.
    part: "Part | None" = None  # Set if only one part of a large shard is to be read.
    cuts: Cuts | None = None  # The lines that dedup cut from the edited texts.
    block_lists: tuple[str, ...] = ()  # The hashes of the block lists. Pages that they block are not extracted.
    kept: Stored | None = None  # The documents that the filter kept, if the raw shard was let go.
    discards_raw: bool = False

    @property
    def raw_identity(self) -> tuple[Any, ...]:
        """All that the records depend on as they came."""
        raw, read, extractor = self.raw, self.read, filter(None, [self.raw.extractor])
        if raw.reading in (AS_FOLDER, AS_SAMPLES):
            return raw.sha256, read, raw.reading, raw.origin and raw.origin.path, *extractor
        read = msgspec.structs.replace(read, include=(), exclude=())  # They choose among shards, and change none.
        return raw.sha256, read, *filter(None, [raw.reading]), *extractor

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that the texts depend on, for the key of a task that reads them. Removals are not part of it."""
        edits = [self.edits.content] if self.edits else [self.kept.sha256] if self.kept else []
        edits += [f"cut {self.cuts.content}"] if self.cuts and self.cuts.lines else []
        return *self.raw_identity, *self.block_lists, *edits

    @property
    def is_read_raw(self) -> bool:
        """Whether nothing stands in for the raw file."""
        return not (self.kept or self.raw.extractor)

    @property
    def is_let_go(self) -> bool:
        """Whether its raw file would have to be fetched again to read it whole."""
        return self.discards_raw and not (pages.stored_pages(self) or (self.root / self.raw.path).exists())

    def unjudged(self) -> "Shard":
        """The same with no document removed."""
        return replace(self, tables=(), restored=(), removed=())

    def held(self) -> "Shard":
        """`unjudged`, less the documents whose text was let go."""
        absent = absent_records(self.root / self.kept.path).tolist() if self.kept else ()
        return replace(self.unjudged(), removed=tuple(absent))

    def tombstoned(self) -> Iterator[int]:
        """The records that a stage removed, in order."""
        return heapq.merge(*(map(record_of, rows_of(self.root, table)) for table in self.tables))

    def gone(self) -> Iterator[int]:
        """The records that are left out, in order."""
        restored = set(self.restored)
        records = heapq.merge((record for record in self.tombstoned() if record not in restored), self.removed)
        return (record for record, _ in groupby(records))

    def original(self) -> "Shard":
        """The shard as it came: with no document removed or edited."""
        return replace(self.unjudged(), edits=None, cuts=None)

    def uncut(self) -> "Shard":
        """The same with the texts that dedup was given."""
        return replace(self, cuts=None)

    def check_edits(self) -> None:
        check_cuts(self.root, self.cuts)
        if self.edits and not self.edits.file.is_intact(self.root):
            raise changed(self.root / self.edits.file.path, "filter", f"the edited text of {self.raw.name}")

    def check(self, whole: bool = True) -> None:
        """Refuse a file whose bytes are not those that a manifest vouches for, and extract any pages that are lacking.

        `whole` is as for `documents`.
        """
        if not (self.root / self.raw.path).exists() and Chain(self.root).has_tokens_alone:
            raise lacks_text(self.root)
        self.check_edits()
        if self.kept:
            if not self.kept.is_intact(self.root):
                raise changed(self.root / self.kept.path, "filter", f"the kept text of {self.raw.name}")
        elif whole or not (self.edits and self.edits.is_complete):
            pages.extract(self) if self.raw.extractor else self.check_raw()

    def check_raw(self) -> None:
        if (sha256 := sha256_of(path := self.root / self.raw.path)) is None and self.discards_raw:
            problem = f"the text of {self.raw.name} is needed, and its raw shard was let go by --discard-raw"
            raise CorpusError(problem, "run `corpus download`, which fetches again what is needed")
        if sha256 != self.raw.sha256:
            raise changed(path, "download", f"shard {self.raw.name}")

    def worded(self, error: CorpusError) -> CorpusError:
        """A reader's error. Whichever command met it, the flags that mend it are download's."""
        subset = f" --subset {self.raw.subset}" * (self.raw.subset != DEFAULT_SUBSET)
        if isinstance(error, WrongField):  # The first shard had the field, so this one may be a stray.
            stray = ". If it is no data, give the sources without it, or leave it out of its folder with --exclude"
            error = error.advising((error.fix, stray))
        return error.worded(lambda *flag: f"corpus download{subset} {as_flag(*flag)}")

    def documents(
        self,
        whole: bool = False,
        unquote: Unquote | None = None,
        skipped: Callable[[int, str], object] = lambda *_: None,
    ) -> Pass:
        """One pass over the current documents. The caller has called `check`.

        `whole` asks for their fields too. With `unquote`, a batch may hold `utf8` in place of `texts`. `skipped` is
        told of each record that is no document, if the raw shard is read.
        """
        return Pass(self, whole, unquote, skipped)

    def first_documents(self) -> Documents | None:
        """The first batch, with its fields. Nothing is checked, and no pages are stored."""
        return next(iter(Pass(self, True, None, lambda *_: None, stores_pages=False)), None)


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
        discards_raw = download.discard_raw and raw.can_be_discarded
        shards.append(Shard(chain.root, raw, reads[raw.subset], discards_raw=discards_raw, **fields))
    return shards


def current_shards(chain: Chain, before: type[Manifest] = STAGES[-1]) -> list[Shard]:
    """The shards as a stage gets them. Overrides come last, so that they change no verdict on another document."""
    manifests = chain.before(before)
    for manifest in manifests:
        if (table := getattr(manifest, "tombstones", None)) and not table.is_intact(chain.root):
            raise changed(chain.root / table.path, manifest.stage)
    return shards_after(chain, manifests, overridden=before is STAGES[-1])
