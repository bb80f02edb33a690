"""From the files of a folder, a pack or an archive to records that have the field `path`."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any, BinaryIO, cast

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.folders import archives, contents, packs
from corpus_cli.core.folders.archives import Content, as_file
from corpus_cli.core.folders.contents import OPENS_JSON
from corpus_cli.core.origin import AS_FOLDER, DOCUMENT, SHARD, Origin
from corpus_cli.core.text.compression import COMPRESSED, HEAD_BYTES, decompressed
from corpus_cli.core.text.detect import detect
from corpus_cli.core.text.json_records import JsonParser
from corpus_cli.core.text.records import Bad, Fields, Records, Request, Text, WrongField, batched, utf8

BINARY = Bad("binary, or with no text column", ("leave such files out with ", Flag("exclude")))
_OTHER_FORMAT = re.compile(OPENS_JSON.pattern + rb"|WARC/|" + COMPRESSED.pattern)
Read = Callable[[BinaryIO, Request], Iterator[Records]]


def _first_texts(file: BinaryIO, request: Request, read: Read) -> Sequence[Text]:
    with closing(cast(Any, read(file, Request(request.name, request.settings)))) as batches:
        return next((records.texts for records in batches if records.texts), [])


def _holds_records(file: BinaryIO, head: bytes, request: Request, read: Read) -> bool:
    """Whether JSON or a table has the text field. If it breaks off after naming the field, it is broken data."""
    is_table = contents.suffix_of(request.name) in ("csv", "tsv")
    is_named = contents.names_field(head, request.settings)
    if not is_table and not (OPENS_JSON.match(head) and (is_named or len(head) >= HEAD_BYTES)):
        return False
    if contents.opens_with_records(head, request.settings):
        return True
    try:
        texts = _first_texts(file, request, read)
    except CorpusError:
        return is_named and not is_table and contents.suffix_of(request.name) in contents.DATA_SUFFIXES
    return 2 * sum(isinstance(text, Bad) for text in texts) < len(texts)


def _has_column(file: BinaryIO, request: Request, read: Read) -> bool:
    try:
        _first_texts(file, request, read)
    except WrongField:
        return False
    return True


def kind_of(file: BinaryIO, request: Request, read: Read) -> str:
    """What `detect` says, or "pack", "folder" or "binary". `read` gives a file's records as if it were named."""
    head = decompressed(file, request.name)[0]
    if head.startswith(packs.SIGN):
        return "pack"
    if request.origin and request.origin.role == DOCUMENT:
        content = contents.content_of(head, request.origin.path)
        if content == contents.TEXT and not _holds_records(file, head, request, read):
            return "text"
        if content != contents.TEXT and not (content == contents.DATA and _has_column(file, request, read)):
            return "binary"
    elif contents.is_zip(head, request.name):
        return "folder"
    elif contents.is_tar(head):
        if request.reading is None:
            return "folder" if archives.is_folder(file, head, request) else "tar"
        return "folder" if request.reading == AS_FOLDER else "tar"
    return detect(head, request.name, request.settings.separator)


def with_path(batches: Iterable[Records], request: Request) -> Iterator[Records]:
    """A record that has a `path` of its own keeps it."""
    origin = request.origin
    for records in batches:
        for fields in records.fields or () if origin and origin.role != SHARD else ():
            fields.setdefault("path", cast(Origin, origin).path)
        yield records


def _named(text: Text, path: str) -> Text:
    """A record's number does not tell which file to mend. A reason takes one line of a table."""
    return replace(text, reason=f"{text.reason} in {path!r}") if isinstance(text, Bad) else text


def _records_of(role: str, path: str, content: Content, request: Request, read: Read) -> Iterator[tuple[Text, Fields]]:
    origin = Origin("", path, role)
    inner = Request(f"{request.name}/{path}", request.settings, request.whole, origin=origin, reading="")
    for records in read(as_file(content), inner):
        texts = records.texts if all(records.texts) else [_named(text, path) for text in records.texts]
        yield from zip(texts, records.fields or [{}] * len(texts))


def _records(files: Iterable[tuple[str, str, Content]], request: Request, read: Read) -> Iterator[Iterable[Any]]:
    """The two usual files, a plain text and one JSON record, are read without a reader of their own."""
    settings, parser = request.settings, JsonParser(request)
    for role, path, content in files:
        if role == SHARD or not isinstance(content, bytes) or len(content) > settings.max_record_size:
            yield _records_of(role, path, content, request, read)
            continue
        is_plain = role == DOCUMENT and not (settings.separator or _OTHER_FORMAT.match(content) or b"\0" in content)
        if is_plain and not settings.extract_html and contents.suffix_of(path) not in ("csv", "tsv"):
            text = utf8(content)
            yield [(text or _named(text, path), {"text": text, "path": path})]
        elif OPENS_JSON.match(content) and (text := parser.text(content)):
            yield [(text, {**(fields := parser.fields(content, text)), "path": fields.get("path", path)})]
        else:
            yield _or_bad(role, path, content, request, read)


def _or_bad(role: str, path: str, content: bytes, request: Request, read: Read) -> Iterator[tuple[Text, Fields]]:
    """One broken JSON record among many files is a bad record. Broken data of any other kind is an error."""
    if contents.suffix_of(path) != "json" or not contents.is_one_record(content):
        yield from _records_of(role, path, content, request, read)
        return
    try:
        yield from list(_records_of(role, path, content, request, read))
    except CorpusError as error:
        yield _named(Bad("not valid JSON", error.problem), path), {}


class Members:
    """One pass over a pack or an archive. Its records are numbered from 1, through all its files."""

    def __init__(self, kind: str, file: BinaryIO, request: Request) -> None:
        self._files = (packs if kind == "pack" else archives).files_in(file, request)
        self._request = request
        self.bytes = 0  # Of the files so far.

    def _counted(self) -> Iterator[tuple[str, str, Content]]:
        for role, path, content in self._files:
            self.bytes += len(content) if isinstance(content, bytes) else content.seek(0, 2)
            yield role, path, content

    def records(self, read: Read) -> Iterator[Records]:
        return batched(chain.from_iterable(_records(self._counted(), self._request, read)), self._request)
