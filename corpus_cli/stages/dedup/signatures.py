"""Sign each shard once, and read the signatures of any range of documents."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
from msgspec import Struct

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import fingerprint
from corpus_cli.core.manifest import Counts, DedupManifest, JudgedShard, Stored
from corpus_cli.core.memory import room_for_utf8
from corpus_cli.core.receipts import write_receipt
from corpus_cli.core.settings import DedupSettings
from corpus_cli.core.shards import READER_VERSION, Shard
from corpus_cli.core.tables import StoredWriter, intact, skip_writer, stored_file
from corpus_cli.core.tasks import Executor, Progress
from corpus_cli.core.text.utf8 import encoded
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.lines import HashedLines, LineHashing
from corpus_cli.stages.dedup.shingles import shingles_of, signatures_of, words_of
from corpus_cli.stages.dedup.unquoting import unquote
from corpus_cli.stages.parts import Parts
from corpus_cli.stages.shard_tasks import ShardTask, run_on_shards

VERSION = 1
DOCUMENT = np.dtype([("record", "<u4"), ("bytes", "<u4")])
MEMORY_PER_BYTE = 4  # A hash of 8 bytes for each word, and a word may take 2. A symbol takes 1.
SALT = 0x9E3779B1  # Odd, so that no two subsets get the same multiple of it.
PIECE = 8192  # Documents that are read from disk at a time.


class SignedShard(Struct, frozen=True, omit_defaults=True):
    counts: Counts
    signatures: Stored
    documents: Stored
    skipped: Stored
    lines: Stored | None = None  # Only of a part.

    @property
    def files(self) -> list[Stored]:
        return [self.signatures, self.documents, self.skipped, *filter(None, [self.lines])]


def records_rise(table: Path) -> bool:
    """Release 0.1 began at record 1 again with each megabyte of a WET file, a tar or a JSON array."""
    last = 0
    with table.open("rb") as file:
        while len(records := np.fromfile(file, DOCUMENT, 64 * PIECE)["record"]):
            if (np.diff(records.astype(np.int64), prepend=last) <= 0).any():
                return False
            last = int(records[-1])
    return True


@dataclass(frozen=True)
class Signing(ShardTask[SignedShard]):
    step, receipt = "sign", SignedShard
    shingle_width: int
    num_perm: int
    keep_symbols: bool
    hashing: LineHashing | None  # Its work is done on the way, and gets its own receipt.

    @staticmethod
    def of(settings: DedupSettings) -> "Signing":
        return Signing(settings.shingle_width, settings.num_perm, settings.keep_symbols, LineHashing.of(settings))

    def receipt_path(self, shard: Shard) -> Path:
        choices = self.shingle_width, self.num_perm, *["symbols"] * self.keep_symbols
        key = fingerprint(VERSION, READER_VERSION, *shard.identity, *choices)[:24]
        return shard.root / "dedup" / "signatures" / f"{key}.json"

    @contextmanager
    def _writing(self, shard: Shard, receipt_path: Path) -> Iterator[list[StoredWriter]]:
        """For the signatures, documents and skipped records, and with `hashing` for the lines."""
        paths = list(map(receipt_path.with_suffix, (".minhash", ".documents", ".skipped")))
        if self.hashing:
            beside = receipt_path if shard.part else self.hashing.receipt_path(shard)
            paths.append(beside.with_suffix(self.hashing.suffix))
        with ExitStack() as stack:
            yield [stack.enter_context(stored_file(shard.root, path)) for path in paths]

    def _receipt(self, shard: Shard, counts: Counts, writers: list[StoredWriter]) -> SignedShard:
        files = [writer.stored for writer in writers]
        if self.hashing and files[3:] and not shard.part:
            write_receipt(self.hashing.receipt_path(shard), HashedLines(counts, files.pop()))
        return SignedShard(counts, *files)

    def make(self, shard: Shard, receipt_path: Path) -> SignedShard:
        with self._writing(shard, receipt_path) as writers:
            signatures, table, skipped = writers[:3]
            for batch in (documents := shard.held().documents(unquote=unquote, skipped=skip_writer(skipped))):
                texts = batch.utf8 or encoded(batch.texts)
                if self.hashing:
                    writers[3].write(self.hashing.rows(shard, batch, texts))
                batch.texts.clear()  # A document of 100 MB is not held twice while it is hashed.
                with room_for_utf8(shard.raw.name, batch.numbers, texts.ends, MEMORY_PER_BYTE << self.keep_symbols):
                    shingles = shingles_of(words_of(texts, self.keep_symbols), self.shingle_width)
                    signatures.write(signatures_of(shingles, self.num_perm).data)
                    del shingles
                table.write(np.column_stack([batch.numbers, np.diff(texts.ends, prepend=0)]).astype("<u4").data)
        return self._receipt(shard, documents.counts, writers)

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[SignedShard]) -> SignedShard:
        with self._writing(shard, receipt_path) as writers:
            for part in parts:
                if not (self.hashing and part.lines and part.lines.path.endswith(self.hashing.suffix)):
                    del writers[3:]  # A killed run with other flags made it. The lines get a pass of their own.
                for writer, stored in zip(writers, part.files):
                    writer.append(shard.root / stored.path)
        return self._receipt(shard, parts.counts, writers)

    def is_intact(self, root: Path, receipt: SignedShard) -> bool:
        return intact(root, *receipt.files) and records_rise(root / receipt.documents.path)

    def agrees(self, receipt: SignedShard, entry: JudgedShard) -> bool:
        return receipt.counts == entry.counts


@dataclass(frozen=True)
class Corpus:
    """Signed shards in source order. Their documents are numbered from 0 across them all."""

    workspace: Workspace
    shards: list[SignedShard]
    starts: list[int]  # Of each shard, and then the end of the last.
    num_perm: int
    salts: list[int]  # XORed into each shard's hashes. With --within-subsets they differ by subset.

    @cached_property
    def start_array(self) -> np.ndarray:
        return np.array(self.starts)

    def part(self, start: int, stop: int) -> "Corpus":
        """Only the shards that hold these documents, so that a task's arguments stay small."""
        first, last = bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop - 1)
        starts = self.starts[first : last + 1]
        return Corpus(self.workspace, self.shards[first:last], starts, self.num_perm, self.salts[first:last])

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """These documents in pieces that lie within one shard: its index, the piece's first number, and its length."""
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            count = min(stop, self.starts[index + 1], start + PIECE) - start
            yield index, start, count
            start += count

    def signatures(self, index: int, start: int, count: int) -> np.ndarray:
        path, size = self.workspace.root / self.shards[index].signatures.path, self.num_perm
        values = np.fromfile(path, "<u4", count * size, offset=4 * size * (start - self.starts[index]))
        if self.salts[index]:
            values ^= np.uint32(self.salts[index])
        return values.reshape(count, size)

    def documents(self, index: int, start: int, count: int) -> np.ndarray:
        path = self.workspace.root / self.shards[index].documents.path
        return np.fromfile(path, DOCUMENT, count, offset=DOCUMENT.itemsize * (start - self.starts[index]))


def misnumbered(manifest: DedupManifest, shards: list[Shard]) -> list[str]:
    """The shards for which these verdicts name the wrong records, as far as their signatures are there to show it."""
    task = Signing.of(manifest.settings)
    tables = {shard.raw.name: task.receipt_path(shard).with_suffix(".documents") for shard in shards}
    return [name for name, table in tables.items() if table.exists() and not records_rise(table)]


def require_right_numbers(manifest: DedupManifest, shards: list[Shard]) -> None:
    if names := misnumbered(manifest, shards):
        problem = f"the last dedup gave its tombstones to the wrong records of {some(names)}"
        raise CorpusError(problem, "run `corpus dedup`, and then `corpus tokenize`")


def sign_shards(
    workspace: Workspace, shards: list[Shard], settings: DedupSettings, executor: Executor, progress: Progress
) -> tuple[Corpus, int]:
    """The signed corpus, and how many shards had to be signed now."""
    task = Signing.of(settings)
    signed, made = run_on_shards(task, shards, executor, progress, workspace.remembered(DedupManifest))
    starts = [0, *accumulate(shard.counts.documents for shard in signed)]
    places = {subset: place for place, subset in enumerate(dict.fromkeys(shard.raw.subset for shard in shards))}
    salts = [places[shard.raw.subset] * SALT % 2**32 * settings.within_subsets for shard in shards]
    return Corpus(workspace, signed, starts, settings.num_perm, salts), made
