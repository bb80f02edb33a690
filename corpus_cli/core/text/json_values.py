"""JSON whose records do not go by lines."""

from collections.abc import Iterator
from typing import BinaryIO

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text.json_records import TOKEN, JsonParser
from corpus_cli.core.text.records import Records, Request, batched


def _elements(stream: BinaryIO, request: Request) -> Iterator[bytes]:
    """The elements of a top-level array, holding one at a time."""
    buffer, start, scanned, depth, number = b"", 0, 0, 0, 1
    while chunk := stream.read(max(CHUNK, min(len(buffer), request.settings.max_record_size // 8))):
        buffer += chunk
        for token in TOKEN.finditer(buffer, scanned):
            mark = buffer[token.start()]
            if mark == 0x22 and token.end() - token.start() == 1:
                break
            scanned = token.end()
            depth += (mark in b"[{") - (mark in b"]}")
            if depth == 1 and mark == 0x5B:
                start = scanned
            elif depth == 0 or (depth == 1 and mark == 0x2C):
                request.check_size(token.start() - start, f"record {number}")
                if element := buffer[start : token.start()].strip():
                    yield element
                    number += 1
                start = scanned
                if depth == 0:
                    if buffer[scanned:].strip() or any(rest.strip() for rest in iter(lambda: stream.read(CHUNK), b"")):
                        raise CorpusError(
                            "it goes on after its JSON array", "use one array, or JSONL", file=request.name
                        )
                    return
        buffer, scanned, start = buffer[start:], scanned - start, 0
        request.check_size(len(buffer), f"record {number}")
    raise request.truncated(f"its JSON array, at record {number}")


def read_array(stream: BinaryIO, request: Request) -> Iterator[Records]:
    parser = JsonParser(request)
    pairs = ((text := parser.text(element), parser.fields(element, text)) for element in _elements(stream, request))
    return batched(pairs, request)
