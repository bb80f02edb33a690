"""Plain text: one document, or many with a separator between them."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from itertools import chain, compress, islice
from typing import BinaryIO

from corpus_cli.core.errors import Flag
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text.records import Records, Request, batched, utf8

_BREAK = rb"(?:\r\n?+|\n)"
_BLANK_LINES = rb"(?:[ \t]*+%b)++" % _BREAK
_ESCAPE = r"\\(?:[nrtf\\]|x[0-7][0-9a-fA-F])"


def separator_bytes(typed: str) -> bytes:
    r"""A shell passes '\n\n' on as backslashes and letters, so escapes are decoded. A word such as \newpage is not."""
    is_word = re.match(r"\\[a-z]{2}", typed) and not re.search(f"{_ESCAPE}$|^\\\\x", typed)
    if not is_word:
        typed = re.sub(_ESCAPE, lambda escape: escape[0].encode().decode("unicode_escape"), typed)
    return typed.encode()


def _lines(data: bytes) -> list[bytes]:
    return data.splitlines() + [b""] * (data[-1:] in b"\r\n")


def _splitter(separator: str) -> Callable[[bytes], list[bytes]]:
    if separator == "line":
        return _lines
    if separator == "blank-line":
        pattern = _BREAK + _BLANK_LINES
    else:
        pattern = _BREAK.join(map(re.escape, re.split(_BREAK, separator_bytes(separator))))
    # A pattern that opens with one certain byte is searched several times as fast.
    any_break, unix = re.compile(pattern), re.compile(pattern.replace(_BREAK, rb"\n"))
    return lambda data: (any_break if b"\r" in data else unix).split(data)


def _pieces(stream: BinaryIO, separator: str, request: Request) -> Iterator[list[bytes]]:
    """What lies between the separators, a list for each read."""
    split, limit = _splitter(separator), request.settings.max_record_size
    rest = stream.read(len(BOM_UTF8)).removeprefix(BOM_UTF8)
    # An open piece is searched again after each read, so reads grow with it.
    while chunk := stream.read(max(CHUNK, min(len(rest), limit // 8))):
        held = b"\r" * chunk.endswith(b"\r")  # It may be half of a line break.
        *pieces, rest = split((rest + chunk).removesuffix(held))
        rest += held
        yield pieces
        if len(rest) > limit + CHUNK:
            break  # The caller refuses it.
    yield split(rest)


def has_separator(stream: BinaryIO, separator: str, request: Request) -> bool:
    """It reads no further than the second piece, or than a record may be long."""
    return len(list(islice(chain.from_iterable(_pieces(stream, separator, request)), 2))) == 2


def _separated(stream: BinaryIO, separator: str, request: Request) -> Iterator[Records]:
    """Lines keep their own numbers. Other documents are counted, and a blank piece is no record."""
    first, blank_lines = 1, re.compile(rb"\A" + _BLANK_LINES + rb"|(?<=[\r\n])[ \t]+\Z")
    for pieces in _pieces(stream, separator, request):
        filled = list(map(bytes.strip, pieces))
        kept = list(compress(pieces, filled))
        if separator == "line":
            numbers = list(compress(range(first, first + len(pieces)), filled))
            first += len(pieces)
        else:
            numbers = list(range(first, first + len(kept)))
            first += len(kept)
            if separator == "blank-line":
                kept = [
                    blank_lines.sub(b"", piece) if piece[:1].isspace() or piece[-1] in b" \t" else piece
                    for piece in kept
                ]
            kept = [piece.strip(b"\r\n") for piece in kept]
        if max(map(len, pieces), default=0) > request.settings.max_record_size:
            sizes = [*zip(numbers, map(len, kept)), (first, max(map(len, pieces)) - CHUNK)]
            for number, size in sizes:
                request.check_size(size, f"record {number}", ("check ", Flag("separator"), ", or "))
        texts = list(map(utf8, kept))
        yield Records(numbers, texts, [{"text": text} for text in texts] if request.whole else None)


def read_text(stream: BinaryIO, request: Request) -> Iterator[Records]:
    if separator := request.settings.separator:
        return _separated(stream, separator, request)
    data = stream.read(request.settings.max_record_size + 1)
    request.check_size(len(data), "record 1", ("split the text into documents with ", Flag("separator"), ", or "))
    text = utf8(data)
    return batched([(text, {"text": text})], request)
