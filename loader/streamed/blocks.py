"""The raw files and Parquet row groups of a source, and how their text becomes token files in the cache."""

import hashlib
import io
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core import engines, token_files
from corpus_cli.core.chat.mixed import DocumentEncoder
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, sha256_of, unsynced, write_bytes
from corpus_cli.core.folders.contents import ARCHIVE_SUFFIXES, suffix_of
from corpus_cli.core.folders.packing import stamp_of, write_pack
from corpus_cli.core.manifest import TokenFile, Vocabulary
from corpus_cli.core.net.fetch import fetch
from corpus_cli.core.net.ranges import Changed, RangeReader
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.urls import unsigned
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.settings import KIB, MIB, ReadSettings
from corpus_cli.core.tasks import advance
from corpus_cli.core.text import documents
from corpus_cli.core.text.detect import refuse_stand_in
from corpus_cli.core.text.records import Request
from corpus_cli.core.token_files import TokenWriter
from loader.options import Options, flags_as_arguments
from loader.state import Cursor
from loader.streamed.cache import Cache, CacheEntry
from loader.streamed.template import SourceTemplate

TAIL_BYTES = 64 * KIB  # Most Parquet footers fit, and so take one request.
MAX_FOOTER = 256 * MIB
RECEIPTS = 4 * KIB  # Room for an entry's small files.
COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".parquet", ".zip", ".tgz")
Claim = Callable[[int], None]


class Block(NamedTuple):
    file: SourceFile
    row_groups: tuple[int, ...] | None = None
    metadata: Any = None  # The Parquet footer, parsed.
    size: int = 0  # Of the file, or of the row groups' text.


class FileCounts(NamedTuple):
    """How many documents and bad records a block has from one of its strand's files."""

    part: int
    documents: int
    bad: int


class BlockReceipt(Struct, frozen=True, omit_defaults=True):
    file: TokenFile
    bad_records: int
    # Of a block that is sized by its text:
    stretches: list[FileCounts] = []
    text: int = 0
    following: Cursor | None = None  # Where the strand's next block begins, if it has one.
    template: str | None = None  # The hash of the chat template, if it holds a conversation.


def by_ranges(file: SourceFile) -> bool:
    return file.name.lower().endswith(".parquet") and bool(file.size)


def estimated_text(file: SourceFile) -> int:
    return (file.size or 0) * (4 if file.name.lower().endswith(COMPRESSED) else 1)


def download_bytes(file: SourceFile) -> int:
    """What lies on disk beside a block while it is tokenized."""
    return 0 if (file.is_local and not file.pack) or by_ranges(file) else file.size or 0


def _stamp(folder: Path, receipt: BlockReceipt) -> tuple[int, int, int, BlockReceipt]:
    status = (folder / receipt.file.path).stat()
    return status.st_ino, status.st_size, status.st_ctime_ns, receipt


class Blocks:
    """Makes the cache's entries with the command line's own fetcher, reader, tokenizer and writer."""

    def __init__(
        self,
        read: ReadSettings,
        vocabulary: Vocabulary,
        options: Options,
        cache: Cache,
        engine: str,
        template: SourceTemplate,
    ) -> None:
        self._template = template
        self._read, self._vocabulary, self._options, self._cache = read, vocabulary, options, cache
        self._verified: dict[Path, tuple[int, int, int, BlockReceipt]] = {}
        self._engine, self._engine_key = engine, engines.engine_key(options.tokenizers, vocabulary, engine)
        self.built: set[str] = set()

    def room_for(self, text_bytes: int, blocks: int = 1) -> int:
        """It errs upwards: a limit that is refused at the start costs less than one that ends a run."""
        ids_per_byte = 0.35 if self._vocabulary.size > 1000 else 1.1
        ids = int(text_bytes * ids_per_byte * np.dtype(self._vocabulary.dtype).itemsize)
        return ids + blocks * (3 * token_files.HEAD + RECEIPTS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        with flags_as_arguments():
            try:
                yield
            except Changed as error:
                fix = f"to start a new run on what it holds now, delete {self._cache.folder / 'listings'}"
                raise Changed(error.problem, fix, file=error.file) from None

    def _key(self, file: SourceFile, *parts: object) -> str:
        if file.pack:
            return fingerprint(token_files.VERSION, documents.VERSION, stamp_of(file), parts)[:32]
        if file.origin or (file.reading is None and suffix_of(file.name) in ARCHIVE_SUFFIXES):
            parts = (*parts, file.origin and (file.origin.role, file.origin.path))  # It may give other texts.
        if ".warc" in file.name.lower() and ".wet" not in file.name.lower():
            from corpus_cli.core.web.extractor import release_of

            parts = (*parts, release_of(None))  # A page's text changes with it.
        version = os.stat(file.url).st_mtime_ns if file.is_local else file.validator
        content = (not file.is_local and (file.sha256 or file.git_oid)) or (unsigned(file.url), file.size, version)
        return fingerprint(token_files.VERSION, documents.VERSION, content, parts)[:32]

    def open(self, file: SourceFile) -> Any:
        if file.is_local:
            return open(file.url, "rb")
        return RangeReader(file, self._options.network, self.received)

    def received(self, count: int) -> None:
        self._cache.count("bytes_fetched", count)
        advance(0)

    def of(self, file: SourceFile) -> list[Block]:
        """In order. A run of row groups ends once it has `block_size` bytes of text, and a short rest joins it."""
        if not by_ranges(file):
            return [Block(file, size=file.size or 0)]
        from corpus_cli.core.text.parquet import Parquet

        entry = CacheEntry(self._key(file, "footer"), self._load_footer, partial(self._fetch_footer, file))
        with self._explained(), ExitStack() as stack:
            [footer] = self._cache.hold([entry], stack)
            parquet, size = Parquet(io.BytesIO(footer), Request(file.source, self._read)), 0
        runs: list[list[int]] = []
        for group, text_bytes in enumerate(sizes := parquet.text_bytes()):
            if not runs or size >= self._options.block_size:
                runs.append([])
                size = 0
            runs[-1].append(group)
            size += text_bytes
        if len(runs) > 1 and size < self._options.block_size // 2:
            runs[-2:] = [runs[-2] + runs[-1]]
        return [Block(file, tuple(run), parquet.metadata, sum(sizes[run[0] : run[-1] + 1])) for run in runs]

    def _fetch_footer(self, file: SourceFile, folder: Path, claim: Claim) -> None:
        with self.open(file) as stream:
            size = stream.seek(0, 2)
            stream.seek(max(0, size - TAIL_BYTES))
            tail = stream.read()
            length = int.from_bytes(tail[-8:-4], "little") + 8
            if not tail.endswith(b"PAR1") or length > min(size, MAX_FOOTER):
                refuse_stand_in(tail if size == len(tail) else b"", file.source)
                raise CorpusError(f"{file.source} is truncated, or is not Parquet as its name says; get a sound copy")
            if length > len(tail):
                stream.seek(size - length)
                tail = stream.read(length - len(tail)) + tail
        footer = b"PAR1" + tail[-length:]
        claim(len(footer) + RECEIPTS)
        write_bytes(folder / "footer", hashlib.sha256(footer).digest() + footer)

    @staticmethod
    def _load_footer(folder: Path) -> bytes | None:
        data = (folder / "footer").read_bytes() if (folder / "footer").exists() else b""
        return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None

    def key(self, block: Block) -> str:
        choices = self._read, self._vocabulary.identity, self._engine_key, *self._template.key
        return self._key(block.file, block.row_groups, *choices)

    def entry(self, block: Block) -> CacheEntry[tuple[Path, BlockReceipt]]:
        """The whole of a file or of a run as one block, as order version 1 has it."""
        return CacheEntry(self.key(block), self.load, partial(self._tokenize, block))

    def load(self, folder: Path) -> tuple[Path, BlockReceipt] | None:
        # One of release 0.1 has no checksum and will do, as the file is checked against all that it says of the ids.
        receipt = read_receipt(folder / "receipt.json", BlockReceipt, vouched=lambda old: not old.stretches)
        if not receipt or not (folder / receipt.file.path).exists():
            return None
        if receipt.template and receipt.template != self._template.sha256():
            return None
        stamp = _stamp(folder, receipt)
        if self._verified.get(folder) != stamp:  # Prefetch has hashed most blocks before they are needed.
            if not token_files.is_intact(folder, receipt.file, self._vocabulary):
                return None
            self._verified[folder] = stamp
        return folder, receipt

    def request(self, file: SourceFile) -> Request:
        return Request(file.source, self._read, origin=file.origin, reading=file.reading)

    @contextmanager
    def on_disk(self, file: SourceFile, folder: Path, grow: Claim) -> Iterator[Path]:
        """The whole file, checked: where it lies, or for the moment in `folder`."""
        if file.is_local and not file.pack:
            path = Path(file.url)
            if path.stat().st_size != file.size or (file.sha256 and sha256_of(path) != file.sha256):
                raise CorpusError(f"{path} is not the file that was listed: its size or sha256 differs")
            yield path
            return
        raw, room = folder / "raw", file.size or 0

        def received(count: int) -> None:
            nonlocal room
            if not file.size:
                grow(count)
                room += count
            self.received(count)

        grow(room)
        try:
            if file.pack:
                write_pack(file, raw, self._options.network, self.received)
            else:
                try:
                    fetch(file, raw, self._options.network, received=received)
                except CorpusError as error:
                    raise error.about(file.source) from None
            yield raw
        finally:
            raw.unlink(missing_ok=True)
        grow(-room)

    @contextmanager
    def writing(self, folder: Path, claim: Claim, text_bytes: int) -> Iterator[tuple[TokenWriter, Claim]]:
        """A block's writer, and the function that claims room for more bytes beside it."""
        for leftover in ("receipt.json", "tokens.h5", "raw"):
            (folder / leftover).unlink(missing_ok=True)
        claim(self.room_for(text_bytes))
        taken = RECEIPTS

        def grow(amount: int) -> None:
            nonlocal taken
            taken += amount
            claim(taken)
            advance(0)

        # A block is checked before each use, so it need not be durable.
        path = folder / "tokens.h5"
        with self._explained(), unsynced(), token_files.token_writer(path, self._vocabulary, grow) as writer:
            yield writer, grow

    def write(self, writer: TokenWriter, file: SourceFile, batch: documents.Batch) -> None:
        encode = DocumentEncoder(
            self._options.tokenizers, self._vocabulary, self._engine, file.name, self._template.path
        )
        ids, masks = encode(batch.texts, batch.numbers)
        writer.add(ids, list(batch.numbers), masks)

    def finish(self, folder: Path, receipt: BlockReceipt) -> None:
        receipt = replace(receipt, template=self._template.sha256()) if receipt.file.mask else receipt
        self.built.add(folder.name)  # First, as another thread may take the block once it has a receipt.
        self._verified[folder] = _stamp(folder, receipt)  # Its hashes were taken as it was written.
        with unsynced():
            write_receipt(folder / "receipt.json", receipt)

    def _batches(
        self, block: Block, reader: documents.Reader, folder: Path, grow: Claim
    ) -> Generator[documents.Batch, None, None]:
        if block.row_groups is None:
            with self.on_disk(block.file, folder, grow) as path:
                yield from reader.read(path)
            return
        from corpus_cli.core.text.parquet import Parquet

        with self.open(block.file) as stream:
            parquet = Parquet(stream, Request(block.file.source, self._read), block.metadata)
            if isinstance(stream, RangeReader):
                stream.expect(parquet.single_reads(block.row_groups))
            yield from reader.read_row_groups(parquet, block.row_groups)

    def _tokenize(self, block: Block, folder: Path, claim: Claim) -> None:
        reader = documents.Reader(self.request(block.file))
        text_bytes = estimated_text(block.file) if block.row_groups is None else block.size
        with self.writing(folder, claim, text_bytes) as (writer, grow):
            with closing(self._batches(block, reader, folder, grow)) as batches:
                for batch in batches:
                    self.write(writer, block.file, batch)
            file = writer.finish("tokens.h5")
        self.finish(folder, BlockReceipt(file, reader.counts.bad))
