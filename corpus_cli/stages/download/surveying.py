"""Look into a shard once it has arrived: how it must be read, and which of its members are left out."""

import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.folders import archives, contents, doubts, members, webdataset
from corpus_cli.core.folders.left_out import LeftOut
from corpus_cli.core.origin import AS_FOLDER, AS_SAMPLES, AS_TEXT, DOCUMENT
from corpus_cli.core.receipts import cached
from corpus_cli.core.text import html, plain
from corpus_cli.core.text.compression import decompressed
from corpus_cli.core.text.detect import detect, is_warc
from corpus_cli.core.text.documents import records_of
from corpus_cli.core.text.records import Request

VERSION = 1


class Survey(Struct, frozen=True):
    reading: str = ""
    left_out: list[LeftOut] = []
    key: str = ""
    notes: list[str] = []
    has_warc: bool = False


def _survey_archive(file: BinaryIO, head: bytes, request: Request, key: str) -> Survey:
    rows: Counter[tuple[str, str]] = Counter()

    def leave_out(path: str, reason: str) -> None:
        if reason == webdataset.UNUSED:  # There may be one for each sample.
            path = "*." + path.rpartition("/")[2].partition(".")[2]
        rows[path, reason] += 1

    is_folder, has_warc = archives.is_folder(file, head, request, leave_out), False
    if is_folder and request.reading in (None, AS_FOLDER):
        files, doubtful, seen = [], [], 0
        for role, path, content in archives.files_in(file, request, leave_out):
            files.append((role, path))
            if role == DOCUMENT and seen < doubts.SAMPLE and doubts.may_be_doubtful(path):
                seen += 1
                doubtful += [path] * doubts.is_doubtful(contents.head_of(content) or b"", request.settings)
        if not files:
            raise CorpusError("it holds no data files", "check it, and any --include or --exclude", file=request.name)
        reading, notes = AS_FOLDER, doubts.notes(request.name, files, doubtful, request.settings)
        has_warc = any(contents.suffix_of(path) == "warc" for _, path in files)
    else:
        reading, notes = AS_SAMPLES if request.settings.include or request.settings.exclude else "", []
    left_out = [LeftOut(request.name, *row, count) for row, count in sorted(rows.items())]
    return Survey(reading, left_out, key, notes, has_warc)


def _separator_notes(file: BinaryIO, head: bytes, request: Request) -> list[str]:
    """A mistyped separator would otherwise make a whole file one document, and nobody would be told."""
    separator = request.settings.separator
    if not separator or not head or (request.settings.extract_html and html.is_html_file(head, request.name)):
        return []
    with suppress(CorpusError):  # The first stage that reads the file reports its faults.
        is_text = detect(head, request.name, separator) == "text"
        if is_text and not plain.has_separator(decompressed(file, request.name)[1], separator, request):
            return [f"{request.name} is one document: --separator {shlex.quote(separator)} was not found in it."]
    return []


def survey(path: Path, sha256: str, request: Request) -> Survey:
    """`reading` is empty wherever the file gives the same texts as when it is named directly."""
    with path.open("rb") as file:
        head = contents.head_of(file) or b""
        if is_warc(head):
            return Survey(has_warc=True)
        if notes := _separator_notes(file, head, request):
            return Survey(notes=notes)
        if request.origin and request.origin.role == DOCUMENT:
            with suppress(CorpusError):  # What cannot be read directly has no other texts to be confused with.
                is_data = detect(head, request.name, request.settings.separator) != "text"
                return Survey(AS_TEXT if is_data and members.kind_of(file, request, records_of) == "text" else "")
        elif contents.is_tar(head) or contents.is_zip(head, request.name):
            key = fingerprint(VERSION, sha256, request.name, request.settings, request.origin, request.reading)
            receipt = path.parent / ".receipts" / f"{path.name}.survey.json"
            return cached(receipt, Survey, lambda: _survey_archive(file, head, request, key), lambda s: s.key == key)[0]
    return Survey()
