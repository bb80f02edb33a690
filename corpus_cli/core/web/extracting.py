"""Put main text in place of the HTML in a reader's records."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

from corpus_cli.core.chat.conversation import with_text
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text.records import MAX_RECORDS, Fields, Page, Plain, Records, Request, page_of
from corpus_cli.core.web.extractor import Extractor

UNEXTRACTED = "(This page's URL is blocked, so its text was not extracted.)"


def _entries(batches: Iterable[Records], request: Request) -> Iterator[tuple[int, Any, Fields]]:
    with closing(Extractor(request.settings.extractor)) as extract:
        for numbers, texts, whole, _ in batches:
            for number, found, fields in zip(numbers, texts, whole or [{}] * len(texts)):
                is_html = request.settings.extract_html and type(found) is str and found.strip()
                text: Any = page_of(str(found).encode(), "utf-8") if is_html else found
                if isinstance(text, Page):
                    spared = request.spared(number, fields) if request.spared else None
                    text = extract(text) if spared is None else spared
                    shown = text or UNEXTRACTED  # A page without text is a document only while it is blocked.
                    fields = with_text(fields, str(found), shown) if is_html else fields | {"text": shown}
                elif is_html:
                    fields = {}
                elif isinstance(text, Plain):
                    text = str(text)
                yield number, text, fields


def extracted(batches: Iterable[Records], request: Request) -> Iterator[Records]:
    """The same records. From the first batch that holds HTML on, they are gathered anew by the size of their text."""
    batches = iter(batches)
    for records in batches:
        if not request.settings.extract_html and Page not in map(type, records.texts):
            yield records
            continue
        entries, size = [], 0
        for entry in _entries(chain([records], batches), request):
            entries.append(entry)
            size += len(entry[1]) if isinstance(entry[1], str) else 0
            if size >= CHUNK or len(entries) == MAX_RECORDS:
                yield _records(entries, request)
                entries, size = [], 0
        if entries:
            yield _records(entries, request)


def _records(entries: list[tuple[int, Any, Fields]], request: Request) -> Records:
    numbers, texts, fields = map(list, zip(*entries))
    return Records(numbers, texts, fields if request.whole else None)
