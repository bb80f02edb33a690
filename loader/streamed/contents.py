"""What a window holds, and its blocks as token files that each come from one source file."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.manifest import Layout, Mask, TokenFile
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.token_files import INDEX, mask_range
from loader.stored.token_array import ShardFile
from loader.streamed.blocks import Block, BlockReceipt, FileCounts


class _Excerpt(ShardFile):
    """One file's documents in a bundle's block, as a token file of their own in memory."""

    __slots__ = ("data",)
    data: memoryview

    def map(self) -> memoryview:
        return self.data

    def __getitem__(self, part: slice) -> bytes:
        return bytes(self.data[part])


class Held(NamedTuple):
    """A block in the cache, and the parts of its strand."""

    folder: Path
    receipt: BlockReceipt
    parts: list[Block]

    @property
    def stretches(self) -> list[FileCounts]:
        return self.receipt.stretches or [FileCounts(0, self.receipt.file.document_count, self.receipt.bad_records)]

    def shards(self, name_of: Callable[[SourceFile], str], dtype: np.dtype) -> Iterator[ShardFile]:
        filled = [(self.parts[part].file, documents) for part, documents, _ in self.stretches if documents]
        whole, layout = self.receipt.file, self.receipt.file.layout
        if len(filled) < 2:
            yield from (ShardFile(self.folder, whole, name_of(file), file.source) for file, _ in filled)
            return
        data = (self.folder / whole.path).read_bytes()
        ids = np.frombuffer(data, dtype, whole.token_count, layout.tokens)
        offsets = np.frombuffer(data, INDEX, whole.document_count + 1, layout.offsets)
        records = np.frombuffer(data, INDEX, whole.document_count, layout.records)
        ranges, first = np.frombuffer(data[mask_range(whole)] if whole.mask else b"", INDEX).reshape(-1, 2), 0
        starts = ranges[:, 0].copy()
        for file, documents in filled:
            own = offsets[first : first + documents + 1]
            start, stop = int(own[0]), int(own[-1])
            mask = ranges[slice(*starts.searchsorted((start, stop)))] - start
            entry, excerpt = _laid_out(whole.path, own - start, records[first:][:documents], mask, ids[start:stop])
            shard = _Excerpt(self.folder, entry, name_of(file), file.source)
            shard.data, first = memoryview(excerpt), first + documents
            yield shard


def _laid_out(
    path: str, offsets: np.ndarray, records: np.ndarray, mask: np.ndarray, ids: np.ndarray
) -> tuple[TokenFile, bytes]:
    index = offsets.tobytes() + records.tobytes() + mask.tobytes()
    mask_start = len(index) - mask.nbytes if len(mask) else None
    layout = Layout(len(index) + ids.nbytes, len(index), 0, offsets.nbytes, "", mask_start)
    untrained = Mask(len(mask), int(np.diff(mask).sum())) if len(mask) else None
    hashes = hashlib.sha256(ids.data).hexdigest(), hashlib.sha256(index).hexdigest()
    return TokenFile(path, len(ids), len(records), *hashes, layout, untrained), index + ids.tobytes()


class Contents(NamedTuple):
    blocks: list[Held]
    carried: int = 0  # The first blocks, which the window before held too.
    skipped: int = 0  # The first ids, which the window before served.
    drops_tail: bool = True
