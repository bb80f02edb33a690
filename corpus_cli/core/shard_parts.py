"""The parts of a shard's current documents: those of the raw file, of the filter's edited texts, or of both."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from msgspec.structs import replace

from corpus_cli.core.edits import read_headers
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import changed
from corpus_cli.core.text.parts import VERSION, Cutter, Part
from corpus_cli.core.text.records import Request


def _of_edits(shard: Shard, file: BinaryIO, part_bytes: int) -> Iterator[Part]:
    """Runs of blocks, where these hold every document."""
    assert shard.edits
    end = file.seek(0, 2)
    start = size = 0
    first = 1
    for header, _, stop in read_headers(file):
        size += header.text_bytes
        if size >= part_bytes or stop == end:
            key, share = fingerprint(VERSION, shard.edits.file.sha256, start, stop), (stop - start) / end
            yield Part(key, first, header.last + 1, 0, int(share * shard.raw.raw_bytes), edits=(start, stop))
            first, start, size = header.last + 1, stop, 0


def _with_edits(parts: Iterator[Part], file: BinaryIO) -> Iterator[Part]:
    """Each part with the blocks that may hold its records. A block across a border goes to both sides."""
    blocks = read_headers(file)
    block = next(blocks, None)
    for part in parts:
        start, stop = block[1] if block else 0, 0
        while block and block[0].first < part.stop:
            stop = block[2]
            if block[0].last >= part.stop:
                break
            block = next(blocks, None)
        yield replace(part, edits=(start, stop))


def _checked(shard: Shard, cutter: Cutter, parts: Iterator[Part]) -> Iterator[Part]:
    try:
        yield from parts
    except CorpusError as error:
        raise shard.worded(error) from None
    if cutter.sha256 != shard.raw.sha256:
        raise changed(shard.root / shard.raw.path, "download", f"shard {shard.raw.name}")


@contextmanager
def parts_of(shard: Shard, part_bytes: int) -> Iterator[Iterator[Part] | None]:
    """The parts, or None if the format cannot be cut. A file whose hash is wrong raises after its last part."""
    with ExitStack() as stack:
        shard.check_edits()
        if shard.edits:
            edits = stack.enter_context((shard.root / shard.edits.file.path).open("rb"))
            if shard.edits.is_complete:
                yield _of_edits(shard, edits, part_bytes)
                return
        file = stack.enter_context((shard.root / shard.raw.path).open("rb"))
        request = Request(shard.raw.source, shard.read, origin=shard.raw.origin, reading=shard.raw.reading)
        cutter = Cutter(file, request, part_bytes)
        try:
            parts = cutter.parts()
        except CorpusError:
            parts = None  # The reader meets it too, and has better advice.
        if parts is None:
            yield None
            return
        next(iter(shard.original().documents()), None)  # A shard that begins hopelessly is refused at once.
        parts = _checked(shard, cutter, parts)
        yield _with_edits(parts, edits) if shard.edits else parts
