"""Common Crawl WET files and WebDataset tars."""

import tarfile
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any, BinaryIO

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.text.detect import is_bystander
from corpus_cli.core.text.json_records import JsonParser
from corpus_cli.core.text.records import Bad, Fields, Records, Request, Text, batched, utf8

LONGEST_HEADER = 1 << 16


def _wet_records(stream: BinaryIO, request: Request) -> Iterator[tuple[Text, Fields]]:
    number = 1
    while line := stream.readline(LONGEST_HEADER):
        if not line.strip():
            continue
        place, headers, room = f"record {number}", {}, LONGEST_HEADER
        is_warc = line.startswith(b"WARC/")
        while is_warc and (line := stream.readline(room)).strip():
            key, _, value = line.decode(errors="replace").partition(":")
            headers[key.lower()], room = value.strip(), room - len(line)
        if not line and room:
            raise request.truncated(place)
        if not headers.get("content-length", "").isdecimal():
            raise request.damaged(f"{place} has no WARC header with a length")
        length = int(headers["content-length"])
        request.check_size(length, place)
        if len(data := stream.read(length)) < length:
            raise request.truncated(place)
        if headers.get("warc-type") != "warcinfo":
            other = Bad("not a WET text record", "use the crawl's WET files, not its WARC or WAT files")
            text = utf8(data) if headers.get("warc-type") == "conversion" else other
            fields = {"url": "warc-target-uri", "date": "warc-date", "id": "warc-record-id"}
            yield text, {"text": text} | {field: headers.get(header) for field, header in fields.items()}
            number += 1


def read_wet(stream: BinaryIO, request: Request) -> Iterator[Records]:
    return batched(_wet_records(stream, request), request)


def _members(stream: BinaryIO, request: Request, wanted: tuple[str, ...]) -> Iterator[tuple[str, str, bytes]]:
    """Each file's key and extension, and its content if that extension is wanted."""
    closed = False

    class Header(tarfile.TarInfo):
        """tarfile takes a cut or damaged header for the end of the archive."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal closed
            was_closed, closed = closed, False
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                closed = kind == "EOFHeaderError" or (was_closed and kind == "EmptyHeaderError")
                if closed:
                    raise
                raise tarfile.ReadError(str(error)) from None

    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=Header, ignore_zeros=True, errors="replace") as archive:
            for number in count(1):
                if (member := archive.next()) is None:
                    return
                archive.members.clear()  # type: ignore[attr-defined]
                path = member.name.removeprefix("./")
                if member.isdir() or is_bystander(path):
                    continue
                folder, slash, name = path.rpartition("/")
                stem, _, extension = name.partition(".")
                content = archive.extractfile(member) if member.isfile() and extension in wanted else None
                if content:
                    request.check_size(member.size, f"member {number}")
                yield (
                    folder + slash + stem,
                    extension if member.isfile() else "link",
                    content.read() if content else b"",
                )
    except tarfile.TarError as error:
        raise CorpusError(f"{request.name} is truncated or damaged as a tar ({error}); get a whole copy") from None


def _samples(stream: BinaryIO, request: Request) -> Iterator[tuple[Text, Fields]]:
    parser, field = JsonParser(request), request.settings.text_field
    text_members = ("txt", "text") if field == "text" else (field,)
    for key, members in groupby(_members(stream, request, (*text_members, "json")), key=lambda member: member[0]):
        sample: dict[str, bytes] = {}
        for _, extension, content in members:
            if extension in sample:
                raise CorpusError(f"{request.name} has {key}.{extension} twice in a row; give each sample its own name")
            sample[extension] = content
        if member := next((name for name in text_members if name in sample), None):
            text = utf8(sample[member])
            try:
                beside = parser.fields(sample["json"], text) if "json" in sample else {}
            except ValueError:
                beside = {}
            yield text, {"__key__": key, **(beside if isinstance(beside, dict) else {"json": beside}), field: text}
        elif "json" in sample:
            text = parser.text(sample["json"])
            yield text, {"__key__": key, **parser.fields(sample["json"], text)}
        else:
            yield request.no_field(sample), {}


def read_tar(stream: BinaryIO, request: Request) -> Iterator[Records]:
    return batched(_samples(stream, request), request)
