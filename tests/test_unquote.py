"""Dedup decodes JSON strings in a kernel. It must see the documents that every other stage sees."""

import random
import sys

import numpy as np
import pytest

from corpus_cli.core.settings import ReadSettings
from corpus_cli.core.text.json_records import JsonParser
from corpus_cli.core.text.records import Request
from corpus_cli.stages.dedup.shingles import unquote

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
