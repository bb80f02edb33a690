"""Dedup decodes JSON strings in a kernel. It must see the documents that every other stage sees."""

import io
import random
import sys

import numpy as np
import pytest

from corpus_cli.core.settings import ReadSettings
from corpus_cli.core.text import json_lines
from corpus_cli.core.text.json_records import JsonParser
from corpus_cli.core.text.records import Request
from corpus_cli.core.text.utf8 import decoded as texts_of
from corpus_cli.stages.dedup.unquoting import unquote

pytestmark = pytest.mark.kernels
SOUND = [
    b"a",
    b"plain words ",
    b"/",
    b"\x7f",
    b" ",
    *(text.encode() for text in "é\u07ff\u0800明\ud7ff\uffff🦠\U0010ffff"),
]
SOUND += [rb"\n", rb"\t", rb"\"", rb"\\", rb"\/", rb"\b", rb"\f", rb"\r", rb"\u0000", rb"\u00E9", rb"\u660e"]
SOUND += [rb"\u007f", rb"\u0080", rb"\u07ff", rb"\u0800", rb"\ud83e\udda0", rb"\uDBFF\uDFFF"]
BROKEN = [rb"\ud83e", rb"\udda0", rb"\x", rb"\u12", rb"\u12g4", b"\\", b'"', b"\t", b"\x00", b"\x80", b"\xc3", b"\xff"]
BROKEN += [b"\xc0\x80", b"\xe0\x80\x80", b"\xed\xa0\x80", b"\xf0\x80\x80\x80", b"\xf4\x90\x80\x80", b"\xe6\x98"]
PARSER = JsonParser(Request("fuzz", ReadSettings(), unquote=unquote))


def decoded(lines):
    utf8 = PARSER.utf8(lines)
    return utf8 and [part.tobytes().decode() for part in np.split(utf8.text, utf8.ends[:-1])]


def line(rng, pieces):
    return b'{"id": 1, "text": "%b", "n": [2]}\n' % b"".join(rng.choices(pieces, k=rng.randint(0, 12)))


def test_sound_strings_decode_as_they_do_in_the_ordinary_reader():
    rng = random.Random(0)
    lines = [line(rng, SOUND).replace(b'"text": "', b'"text": "x') for _ in range(5000)]
    assert decoded(lines) == list(map(PARSER.text, lines))


def test_whatever_the_kernel_accepts_the_ordinary_reader_reads_the_same():
    rng, accepted = random.Random(1), 0
    for _ in range(20_000):
        lines = [line(rng, SOUND * 5 + BROKEN)]
        if texts := decoded(lines):
            assert texts == list(map(PARSER.text, lines)), lines
            accepted += 1
    assert 5000 < accepted < 15_000


@pytest.mark.parametrize("value", [b"null", b"5", b'["a"]', b'{"a": "b"}', b'""'])
def test_what_is_no_text_is_left_to_the_ordinary_reader(value):
    assert decoded([b'{"text": "fine"}', b'{"text": %b}' % value]) is None


def test_no_blank_text_passes_for_a_document():
    for space in filter(str.isspace, map(chr, range(sys.maxunicode + 1))):
        assert decoded([b'{"text": " \\u%04x"}' % ord(space)]) is None


AROUND = [
    b'"id": 1',
    b'"text": "other"',
    b'"text":null',
    b'"meta": {"text": "inner"}',
    b'"a\\"text": "b"',
    b'"text": "\xff"',
]
AROUND += [
    b'"s": "\\"text\\": \\"x\\""',
    b'"n": NaN',
    b'"te\\u0078t": "spelled"',
    b'"k": "text"',
    b'"bad": "\xff"',
    b"",
]
AROUND += [b'"deep": ' + b"[" * 600 + b"]" * 600, b'"open": "', b'"id": 1} {"id": 2']


@pytest.mark.parametrize("field", ["text", "meta.text"])
def test_whatever_is_lifted_from_whole_lines_the_ordinary_reader_reads_the_same(field):
    rng, accepted, parser = random.Random(2), 0, JsonParser(Request("fuzz", ReadSettings(field), unquote=unquote))
    for _ in range(10_000):
        lines = []
        for _ in range(rng.randint(1, 2)):
            text = b"".join(rng.choices(SOUND * 10 + BROKEN + [b"\n"], k=rng.randint(0, 8)))
            own = b'"text":%b"%b"' % (rng.choice([b"", b" "] * 5 + [b"  "]), text)
            members = [own if field == "text" else b'"meta": {%b}' % own, *rng.sample(AROUND, rng.randint(0, 2))]
            rng.shuffle(members)
            lines.append(b"{%b}%b" % (b", ".join(members), rng.choice([b"\n"] * 9 + [b"\r\n", b"", b"\n\n"])))
        data = b"".join(lines)[: rng.choice([None] * 9 + [rng.randrange(40)])]
        if utf8 := parser.lifted([data[:5], data[5:]]):
            assert texts_of(utf8) == list(map(parser.text, io.BytesIO(data).readlines())), data
            accepted += 1
    assert 1000 < accepted < 9000


def test_lines_keep_their_numbers_where_only_some_chunks_can_be_lifted(monkeypatch):
    rng = random.Random(3)
    lines = [line(rng, SOUND).replace(b'"text": "', b'"text": "x') for _ in range(2000)]
    for number in range(100, 2000, 150):
        lines[number] = rng.choice([b"\n", b"{}\n", b'{"text": " "}\n', b'{"text": "%b"}\n' % (b"long " * 300)])
    monkeypatch.setattr(json_lines, "CHUNK", 500)
    monkeypatch.setattr(JsonParser, "utf8", lambda *_: None)  # So only what was lifted comes as bytes.

    def read(unquote):
        request = Request("file", ReadSettings(), unquote=unquote)
        batches = list(json_lines.read_lines(io.BytesIO(b"".join(lines).rstrip()), request))
        pairs = [pair for b in batches for pair in zip(b.numbers, texts_of(b.utf8) if b.utf8 else b.texts, strict=True)]
        return pairs, sum(bool(batch.utf8) for batch in batches) / len(batches)

    (plain, _), (lifted, share) = read(None), read(unquote)
    assert lifted == plain and 0.8 < share < 1
