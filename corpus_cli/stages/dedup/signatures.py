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
from corpus_cli.core.settings import DedupSettings
from corpus_cli.core.shards import READER_VERSION, Shard
from corpus_cli.core.tables import StoredWriter, intact, skip_writer, stored_file
from corpus_cli.core.tasks import Executor, Progress
from corpus_cli.core.text.utf8 import encoded
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.shingles import shingles_of, signatures_of, unquote, words_of
from corpus_cli.stages.parts import Parts
from corpus_cli.stages.shard_tasks import ShardTask, run_on_shards

VERSION = 1
DOCUMENT = np.dtype([("record", "<u4"), ("bytes", "<u4")])
MEMORY_PER_BYTE = 4  # A hash of 8 bytes for each word, and a word may take 2.
PIECE = 8192  # Documents that are read from disk at a time.


class SignedShard(Struct, frozen=True):
    counts: Counts
    signatures: Stored
    documents: Stored
    skipped: Stored


def records_rise(table: Path) -> bool:
    """Release 0.1 began at record 1 again with each megabyte of a WET file, a tar or a JSON array."""
    last = 0
    with table.open("rb") as file:
        while len(records := np.fromfile(file, DOCUMENT, 64 * PIECE)["record"]):
            if (np.diff(records.astype(np.int64), prepend=last) <= 0).any():
                return False
            last = int(records[-1])
    return True


@contextmanager
def _writing(root: Path, receipt_path: Path) -> Iterator[list[StoredWriter]]:
    with ExitStack() as stack:
        paths = map(receipt_path.with_suffix, (".minhash", ".documents", ".skipped"))
        yield [stack.enter_context(stored_file(root, path)) for path in paths]


@dataclass(frozen=True)
class Signing(ShardTask[SignedShard]):
    step, receipt = "sign", SignedShard
    shingle_width: int
    num_perm: int

    def receipt_path(self, shard: Shard) -> Path:
        key = fingerprint(VERSION, READER_VERSION, *shard.identity, self.shingle_width, self.num_perm)[:24]
        return shard.root / "dedup" / "signatures" / f"{key}.json"

    def make(self, shard: Shard, receipt_path: Path) -> SignedShard:
        with _writing(shard.root, receipt_path) as (signatures, table, skipped):
            for batch in (documents := shard.unjudged().documents(unquote=unquote, skipped=skip_writer(skipped))):
                texts = batch.utf8 or encoded(batch.texts)
                batch.texts.clear()  # A document of 100 MB is not held twice while it is hashed.
                with room_for_utf8(shard.raw.name, batch.numbers, texts.ends, MEMORY_PER_BYTE):
                    signatures.write(
                        signatures_of(shingles_of(words_of(texts), self.shingle_width), self.num_perm).data
                    )
                table.write(np.column_stack([batch.numbers, np.diff(texts.ends, prepend=0)]).astype("<u4").data)
        return SignedShard(documents.counts, signatures.stored, table.stored, skipped.stored)

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[SignedShard]) -> SignedShard:
        with _writing(shard.root, receipt_path) as writers:
            for part in parts:
                for writer, stored in zip(writers, (part.signatures, part.documents, part.skipped)):
                    writer.append(shard.root / stored.path)
        return SignedShard(parts.counts, *(writer.stored for writer in writers))

    def is_intact(self, root: Path, receipt: SignedShard) -> bool:
        files = receipt.signatures, receipt.documents, receipt.skipped
        return intact(root, *files) and records_rise(root / receipt.documents.path)

    def agrees(self, receipt: SignedShard, entry: JudgedShard) -> bool:
        return receipt.counts == entry.counts


@dataclass(frozen=True)
class Corpus:
    """Signed shards in source order. Their documents are numbered from 0 across them all."""

    workspace: Workspace
    shards: list[SignedShard]
    starts: list[int]  # Of each shard, and then the end of the last.
    num_perm: int

    @cached_property
    def start_array(self) -> np.ndarray:
        return np.array(self.starts)

    def part(self, start: int, stop: int) -> "Corpus":
        """Only the shards that hold these documents, so that a task's arguments stay small."""
        first, last = bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop - 1)
        return Corpus(self.workspace, self.shards[first:last], self.starts[first : last + 1], self.num_perm)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """These documents in pieces that lie within one shard: its index, the piece's first number, and its length."""
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            count = min(stop, self.starts[index + 1], start + PIECE) - start
            yield index, start, count
            start += count

    def signatures(self, index: int, start: int, count: int) -> np.ndarray:
        path, size = self.workspace.root / self.shards[index].signatures.path, self.num_perm
        return np.fromfile(path, "<u4", count * size, offset=4 * size * (start - self.starts[index])).reshape(
            count, size
        )

    def documents(self, index: int, start: int, count: int) -> np.ndarray:
        path = self.workspace.root / self.shards[index].documents.path
        return np.fromfile(path, DOCUMENT, count, offset=DOCUMENT.itemsize * (start - self.starts[index]))


def misnumbered(manifest: DedupManifest, shards: list[Shard]) -> list[str]:
    """The shards for which these verdicts name the wrong records, as far as their signatures are there to show it."""
    task = Signing(manifest.settings.shingle_width, manifest.settings.num_perm)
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
    task = Signing(settings.shingle_width, settings.num_perm)
    signed, made = run_on_shards(task, shards, executor, progress, workspace.remembered(DedupManifest))
    starts = [0, *accumulate(shard.counts.documents for shard in signed)]
    return Corpus(workspace, signed, starts, settings.num_perm), made
