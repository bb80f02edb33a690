"""Blocks of a raw source: a file, or a run of Parquet row groups, each tokenized into an ordinary token file."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from corpus_cli.core import engines, token_files
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, sha256_of, write_bytes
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
from loader.options import Options, flags_as_arguments
from loader.streamed.cache import Cache, CacheEntry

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


class BlockReceipt(Struct, frozen=True):
    file: TokenFile
    bad_records: int


def _by_ranges(file: SourceFile) -> bool:
    return file.name.lower().endswith(".parquet") and bool(file.size)


def _text_bytes(file: SourceFile) -> int:
    return (file.size or 0) * (4 if file.name.lower().endswith(COMPRESSED) else 1)


def _download(file: SourceFile) -> int:
    """What lies on disk beside a block while it is tokenized."""
    return 0 if (file.is_local and not file.pack) or _by_ranges(file) else file.size or 0


class Blocks:
    """Makes the cache's entries with the command line's own fetcher, reader, tokenizer and writer."""

    def __init__(self, read: ReadSettings, vocabulary: Vocabulary, options: Options, cache: Cache) -> None:
        self._read, self._vocabulary, self._options, self._cache = read, vocabulary, options, cache
        self._verified: dict[Path, tuple[int, int, int, BlockReceipt]] = {}
        self.built: set[str] = set()

    def _token_bytes(self, text_bytes: int) -> int:
        """It errs upwards: a limit that is refused at the start costs less than one that ends a run."""
        ids_per_byte = 0.35 if self._vocabulary.size > 1000 else 1.1
        return int(text_bytes * ids_per_byte * np.dtype(self._vocabulary.dtype).itemsize) + 3 * token_files.HEAD

    def window_bytes(self, files: list[SourceFile]) -> int:
        """About what the largest window of these files takes, with one download beside it."""
        block_size, count = self._options.block_size, self._options.shuffle_window
        texts: list[int] = []
        for file in files:
            whole, rest = divmod(_text_bytes(file), block_size) if _by_ranges(file) else (0, _text_bytes(file))
            joined = rest if whole and rest < block_size // 2 else 0
            texts += [block_size + joined] * bool(whole) + [block_size] * min(whole - 1, count) + [rest - joined]
        return sum(self._token_bytes(text) + RECEIPTS for text in sorted(texts)[-count:]) + max(map(_download, files))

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
        version = os.stat(file.url).st_mtime_ns if file.is_local else file.validator
        content = (not file.is_local and (file.sha256 or file.git_oid)) or (unsigned(file.url), file.size, version)
        return fingerprint(token_files.VERSION, documents.VERSION, content, parts)[:32]

    def _open(self, file: SourceFile) -> Any:
        if file.is_local:
            return open(file.url, "rb")
        return RangeReader(file, self._options.network, self._received)

    def _received(self, count: int) -> None:
        self._cache.count("bytes_fetched", count)
        advance(0)

    def of(self, file: SourceFile) -> list[Block]:
        """In order. A run of row groups ends once it has `block_size` bytes of text, and a short rest joins it."""
        if not _by_ranges(file):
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
        with self._open(file) as stream:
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

    def entry(self, block: Block) -> CacheEntry[tuple[Path, BlockReceipt]]:
        engine = engines.engine_key(self._options.tokenizers, self._vocabulary, self._options.engine)
        choices = block.row_groups, self._read, self._vocabulary.identity, engine
        return CacheEntry(self._key(block.file, *choices), self._load, partial(self._tokenize, block))

    def _load(self, folder: Path) -> tuple[Path, BlockReceipt] | None:
        # One with no checksum will do, as the file is checked against all that it says of the ids.
        receipt = read_receipt(folder / "receipt.json", BlockReceipt, vouched=lambda _: True)
        if not receipt or not (folder / receipt.file.path).exists():
            return None
        status = (folder / receipt.file.path).stat()
        stamp = status.st_ino, status.st_size, status.st_ctime_ns, receipt
        if self._verified.get(folder) != stamp:  # Prefetch has hashed most blocks before they are needed.
            if not token_files.is_intact(folder, receipt.file, self._vocabulary):
                return None
            self._verified[folder] = stamp
        return folder, receipt

    def _batches(self, block: Block, reader: documents.Reader, raw: Path, grow: Claim) -> Iterator[documents.Batch]:
        file = block.file
        if block.row_groups is not None:
            from corpus_cli.core.text.parquet import Parquet

            with self._open(file) as stream:
                parquet = Parquet(stream, Request(file.source, self._read), block.metadata)
                if isinstance(stream, RangeReader):
                    stream.expect(parquet.single_reads(block.row_groups))
                yield from reader.read_row_groups(parquet, block.row_groups)
            return
        if file.pack:
            write_pack(file, raw, self._options.network, self._received)
        elif file.is_local:
            raw = Path(file.url)
            if raw.stat().st_size != file.size or (file.sha256 and sha256_of(raw) != file.sha256):
                raise CorpusError(f"{raw} is not the file that was listed: its size or sha256 differs")
        else:

            def received(count: int) -> None:
                grow(0 if file.size else count)
                self._received(count)

            try:
                fetch(file, raw, self._options.network, received=received)
            except CorpusError as error:
                raise error.about(file.source) from None
        yield from reader.read(raw)

    def _tokenize(self, block: Block, folder: Path, claim: Claim) -> None:
        options, raw, taken = self._options, folder / "raw", _download(block.file) + RECEIPTS
        for leftover in ("receipt.json", "tokens.h5", "raw"):
            (folder / leftover).unlink(missing_ok=True)
        claim(taken + self._token_bytes(_text_bytes(block.file) if block.row_groups is None else block.size))

        def grow(amount: int) -> None:
            nonlocal taken
            taken += amount
            claim(taken)
            advance(0)

        request = Request(block.file.source, self._read, origin=block.file.origin, reading=block.file.reading)
        reader = documents.Reader(request)
        try:
            with self._explained(), token_files.token_writer(folder / "tokens.h5", self._vocabulary, grow) as writer:
                encode = engines.encoder(options.tokenizers, self._vocabulary, options.engine, block.file.name)
                for numbers, texts, *_ in self._batches(block, reader, raw, grow):
                    writer.add(encode(texts, numbers), list(numbers))
                file = writer.finish("tokens.h5")
        finally:
            raw.unlink(missing_ok=True)
        self.built.add(folder.name)  # First, as another thread may take the block once it has a receipt.
        write_receipt(folder / "receipt.json", BlockReceipt(file, reader.counts.bad))
