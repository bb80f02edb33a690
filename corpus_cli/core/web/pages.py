"""A shard's extracted pages, stored so that each is extracted once. They stand in for the raw file.

The store is a cache: what is read from it does not depend on its history. A page whose URL a filter blocks is always
read as the document UNEXTRACTED, which that filter then removes, whether or not the store has its text. If a later
filter lets such a page through, the raw file is read again, and only the pages that the store lacks are extracted.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from corpus_cli.core.batch_files import batch_writer, read_batches
from corpus_cli.core.chat.conversation import with_text
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, locked
from corpus_cli.core.manifest import Stored
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.tables import record_of, rows_of, stored_file
from corpus_cli.core.text.documents import Reader
from corpus_cli.core.text.records import Bad, Fields, Records, Request, Textless
from corpus_cli.core.web.extracting import UNEXTRACTED
from corpus_cli.core.web.extractor import FAILURES, require_release

if TYPE_CHECKING:
    from corpus_cli.core.shards import Shard

VERSION = 1  # Of the file, and of what the readers make of a page.


class Pages(Struct, frozen=True):
    file: Stored
    decompressed_bytes: int
    serves: list[tuple[str, ...]]  # It has every page that passes one of these sets of block lists.

    def has_all_for(self, shard: "Shard") -> bool:
        return any(set(lists) <= set(shard.block_lists) for lists in self.serves)


def receipt_path(shard: "Shard") -> Path:
    origin = shard.raw.origin and shard.raw.origin.path  # It is among the fields.
    return shard.root / "pages" / f"{fingerprint(VERSION, *shard.raw_identity, origin)[:24]}.json"


def stored_pages(shard: "Shard") -> Pages | None:
    """The receipt, if the store has what this shard needs. Its file is not checked."""
    pages = read_receipt(receipt_path(shard), Pages) if shard.raw.extractor else None
    return pages if pages and pages.has_all_for(shard) else None


def intact_pages(shard: "Shard") -> Pages | None:
    return pages if (pages := stored_pages(shard)) and pages.file.is_intact(shard.root) else None


def drop_if_damaged(shard: "Shard") -> None:
    """The next reader then extracts the pages again."""
    if (pages := read_receipt(receipt_path(shard), Pages)) and not pages.file.is_intact(shard.root):
        receipt_path(shard).unlink(missing_ok=True)


def _are_blocked(shard: "Shard", fields: Any) -> np.ndarray:
    from corpus_cli.core import block_lists  # Its patterns take 20 ms to compile, which every command would pay.
    from corpus_cli.core.query.hosts import url_of

    urls, blocked = list(map(url_of, fields)), np.zeros(len(fields), bool)
    for sha256 in shard.block_lists:
        if not (index := block_lists.index_path(shard.root, sha256)).exists():
            raise CorpusError(f"{index} is missing", "run `corpus filter` to mend it")
        blocked |= block_lists.open_block_list(index).lines(urls) > 0
    return blocked


def unless_blocked(shard: "Shard", _: int, fields: Fields) -> str | None:
    """As a request's `spared`."""
    return UNEXTRACTED if shard.block_lists and _are_blocked(shard, [fields])[0] else None


def _plain(text: Any) -> Any:
    if isinstance(text, Bad):
        return text.reason, text.kind if isinstance(text, Textless) else None
    return text


def _stored_records(path: Path, raw_bytes: int) -> Iterator[Records]:
    for numbers, texts, fields in read_batches(path, raw_bytes):
        mended = [(Textless(t[0], kind=t[1]) if t[1] else Bad(t[0])) if isinstance(t, tuple) else t for t in texts]
        yield Records(numbers, mended, fields)


def read_pages(shard: "Shard", pages: Pages, whole: bool) -> Iterator[Records]:
    """The caller has checked the file."""
    for numbers, found, whole_records, _ in _stored_records(shard.root / pages.file.path, shard.raw.raw_bytes):
        texts, fields = list(found), list(whole_records or ())
        for i in np.flatnonzero(_are_blocked(shard, fields)).tolist() if shard.block_lists else ():
            if isinstance(text := texts[i], str) and text.strip():
                texts[i], fields[i] = UNEXTRACTED, with_text(fields[i], text, UNEXTRACTED)
            elif text in FAILURES:
                texts[i] = UNEXTRACTED
        yield Records(numbers, texts, fields if whole else None)


def _known_or_blocked(shard: "Shard", earlier: Pages | None) -> Callable[[int, Fields], Any]:
    batches = _stored_records(shard.root / earlier.file.path, 0) if earlier else ()
    known = (pair for records in batches for pair in zip(records.numbers, records.texts))

    def spared(number: int, fields: Fields) -> Any:
        text = next((text for its, text in known if its == number), UNEXTRACTED)
        return unless_blocked(shard, number, fields) if text == UNEXTRACTED else text

    return spared


def _extract(shard: "Shard", path: Path, earlier: Pages | None) -> Pages:
    raw, is_whole = shard.raw, True
    spared = _known_or_blocked(shard, earlier)
    request = Request(raw.source, shard.read, True, origin=raw.origin, reading=raw.reading, spared=spared)
    with stored_file(shard.root, path.with_suffix(".zst")) as file, batch_writer(file, VERSION) as write:

        def store(records: Records) -> None:
            nonlocal is_whole
            is_whole = is_whole and UNEXTRACTED not in records.texts
            write((list(records.numbers), list(map(_plain, records.texts)), records.fields))

        reader = Reader(request, seen=store)
        try:
            deque(reader.read(shard.root / raw.path), maxlen=0)
        except CorpusError as error:
            raise shard.worded(error) from None
    serves = [*(earlier.serves if earlier else ()), shard.block_lists]
    return Pages(file.stored, reader.counts.decompressed_bytes, [()] if is_whole else serves)


def extract(shard: "Shard") -> bool:
    """See that the store is intact and has what this shard needs. Says whether the raw file had to be read."""
    if intact_pages(shard):
        return False
    path = receipt_path(shard)
    with locked(path.with_suffix(".lock")):  # Shards with the same bytes share the store.
        earlier = read_receipt(path, Pages)
        earlier = earlier if earlier and earlier.file.is_intact(shard.root) else None
        if earlier and earlier.has_all_for(shard):
            return False
        shard.check_raw()
        require_release(shard.raw.extractor, "the download's", "`corpus download` to begin again with this one")
        write_receipt(path, _extract(shard, path, earlier))
    return True


def refuse_restored(shard: "Shard", records: Collection[int]) -> None:
    """A blocked page has no text to bring back."""
    tables = shard.tables if records and shard.block_lists else ()
    for row in (row for table in tables for row in rows_of(shard.root, table)):
        if row.split(b",")[1] == b"blocked_url" and record_of(row) in records:
            name = f"{shard.raw.name}:{record_of(row)}"
            raise CorpusError(
                f"{name} cannot be restored, as its URL is blocked and such pages are not extracted",
                f"take it off the block list and run `corpus filter`, or leave it out (`corpus restore --undo {name}`)",
            )
