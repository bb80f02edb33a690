"""Which of a reader's texts are HTML, where --extract-html is given: HTML files, and the text field of records."""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from corpus_cli.core.text.detect import HTML_SUFFIXES, suffix_of
from corpus_cli.core.text.records import MAX_PAGE_BYTES, Plain, Records, Request, batched, page_of

_OPENS_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(!doctype html|html)\b", re.I | re.S)


def is_html_file(head: bytes, name: str) -> bool:
    return suffix_of(name) in HTML_SUFFIXES or bool(_OPENS_PAGE.match(head))


def read_html(stream: BinaryIO, request: Request) -> Iterator[Records]:
    return batched([(page_of(stream.read(MAX_PAGE_BYTES + 1)), {"text": None})], request)


def as_plain(batches: Iterable[Records]) -> Iterator[Records]:
    for records in batches:
        yield records._replace(texts=[Plain(text) if isinstance(text, str) else text for text in records.texts])
