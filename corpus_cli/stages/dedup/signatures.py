"""Sign each shard once, and read the signatures of any range of documents."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
from msgspec import Struct

from corpus_cli.core.files import fingerprint, recall, write_json
from corpus_cli.core.manifest import Counts, DownloadManifest, RawShard, Stored
from corpus_cli.core.settings import DedupSettings, ReadSettings
from corpus_cli.core.tasks import Executor, Progress, advance, ticker
from corpus_cli.core.text import documents
from corpus_cli.core.text.records import Request
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.shingles import joined, shingles_of, signatures_of, unquote, words_of
from corpus_cli.stages.tables import intact, skip_writer, stored_file

VERSION = 1
DOCUMENT = np.dtype([("record", "<u4"), ("bytes", "<u4")])
PIECE = 8192  # Documents that are read from disk at a time.


class SignedShard(Struct, frozen=True):
    counts: Counts
    signatures: Stored
    documents: Stored
    skipped: Stored


def signature_key(shard: RawShard, read: ReadSettings, settings: DedupSettings) -> str:
    return fingerprint(VERSION, documents.VERSION, shard.sha256, read, settings.shingle_width, settings.num_perm)[:24]


def _sign(
    workspace: Workspace, read: ReadSettings, settings: DedupSettings, shard: RawShard
) -> tuple[SignedShard, bool]:
    """The shard's signatures, and whether they had to be made."""
    path = workspace.checked_shard(shard)
    receipt = workspace.dedup / "signatures" / f"{signature_key(shard, read, settings)}.json"
    signed = recall(receipt, SignedShard)
    if signed and intact(workspace, signed.signatures, signed.documents, signed.skipped):
        advance(shard.raw_bytes)
        return signed, False
    with (
        stored_file(workspace, receipt.with_suffix(".minhash")) as signatures,
        stored_file(workspace, receipt.with_suffix(".documents")) as table,
        stored_file(workspace, receipt.with_suffix(".skipped")) as skipped,
    ):
        reader = documents.Reader(Request(shard.source, read, unquote=unquote), skip_writer(skipped))
        for batch in reader.read(path):
            texts = batch.utf8 or joined(list(map(str.encode, batch.texts)))
            batch.texts.clear()  # A document of 100 MB is not held twice while it is hashed.
            signatures.write(
                signatures_of(shingles_of(words_of(texts), settings.shingle_width), settings.num_perm).data
            )
            table.write(np.column_stack([batch.numbers, np.diff(texts.ends, prepend=0)]).astype("<u4").data)
    signed = SignedShard(reader.counts, signatures.stored, table.stored, skipped.stored)
    write_json(receipt, signed)
    return signed, True


@dataclass(frozen=True)
class Corpus:
    """Signed shards in source order. Their documents are numbered from 0 across them all."""

    workspace: Workspace
    shards: list[SignedShard]
    starts: list[int]  # Of each shard, and then the end of the last.
    num_perm: int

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


def sign_shards(
    workspace: Workspace, download: DownloadManifest, settings: DedupSettings, executor: Executor, progress: Progress
) -> tuple[Corpus, int]:
    """The signed corpus, and how many shards had to be signed now."""
    tick = ticker(progress, "sign", sum(shard.raw_bytes for shard in download.shards))
    results = executor.map(partial(_sign, workspace, download.settings, settings), download.shards, tick)
    shards = [signed for signed, _ in results]
    starts = [0, *accumulate(shard.counts.documents for shard in shards)]
    return Corpus(workspace, shards, starts, settings.num_perm), sum(fresh for _, fresh in results)
