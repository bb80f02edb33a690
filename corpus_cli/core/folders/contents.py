"""What a file in a folder is, by its name or by its first bytes."""

import io
import re
from codecs import BOM_UTF8, getincrementaldecoder
from typing import BinaryIO

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import ReadSettings
from corpus_cli.core.text import source_lines
from corpus_cli.core.text.compression import COMPRESSED, HEAD_BYTES, decompressed
from corpus_cli.core.text.detect import LIST_SAMPLE, refuse_stand_in
from corpus_cli.core.text.json_records import JsonParser
from corpus_cli.core.text.records import Bad, Request

ARCHIVE_SUFFIXES = frozenset({"tar", "tgz", "tbz2", "txz", "zip"})
DATA_SUFFIXES = ARCHIVE_SUFFIXES | {"jsonl", "ndjson", "json", "parquet", "arrow", "csv", "tsv", "wet", "warc"}
COMPRESSION_SUFFIXES = frozenset({"gz", "zst", "zstd", "xz", "bz2"})
_MEDIA = "avi avif bmp flac gif ico jpeg jpg mkv mov mp3 mp4 ogg opus otf png tif tiff ttf wav webm webp woff woff2"
_OTHER = "7z class dll docx dylib epub exe h5 jar npy npz o pdf pptx pyc safetensors so sqlite whl xls xlsx"
BINARY_SUFFIXES = frozenset(f"{_MEDIA} {_OTHER}".split())
TEXT, DATA, ARCHIVE = "text", "data", "archive"
BINARY, DAMAGED, POINTER = "binary", "damaged", "pointer"
REASONS = {
    ARCHIVE: "an archive among documents; name it as a source to open it",
    BINARY: "binary",
    DAMAGED: "compressed, and damaged",
    POINTER: "a Git LFS pointer",
}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_OBJECT = re.compile(rb'\s*\{\s*".*\}\s*', re.DOTALL)
OPENS_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"')
_ARROW_STREAM = re.compile(rb"\xff{4}...\0.\0\0\0", re.DOTALL)
_MAGIC = re.compile(rb"PAR1|ARROW1|WARC/\d|\xff\xfe|\xfe\xff|%PDF-|version https://git-lfs")


def suffix_of(path: str) -> str:
    """The last suffix, less those of compression. Unlike a source, a path in a folder has no query."""
    stem, dot, suffix = path.rpartition("/")[2].lower().rpartition(".")
    return "" if not dot else suffix_of(stem) if suffix in COMPRESSION_SUFFIXES else suffix


def has_data_name(path: str) -> bool:
    """A compressed file with no suffix of a format counts, as RC_2020-01.zst does."""
    suffix = suffix_of(path)
    is_compressed = path.rpartition(".")[2].lower() in COMPRESSION_SUFFIXES
    return suffix in DATA_SUFFIXES or (is_compressed and not suffix.isalpha())


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]


def is_zip(head: bytes, name: str = "") -> bool:
    """Office documents and wheels are zips too, but they hold no data set, so their suffixes rule them out."""
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and suffix_of(name) not in BINARY_SUFFIXES


def head_of(file: BinaryIO | bytes) -> bytes | None:
    """The first bytes, decompressed; None if they cannot be."""
    if isinstance(file, bytes) and not COMPRESSED.match(file):
        return file[:HEAD_BYTES]
    try:
        return decompressed(io.BytesIO(file) if isinstance(file, bytes) else file, "")[0]
    except CorpusError:
        return None


def _is_utf8(head: bytes) -> bool:
    try:
        getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def content_of(head: bytes | None, path: str) -> str:
    """DATA is a format that is known by its first bytes. TEXT may be JSON or a table, and need not be UTF-8."""
    if head is None:
        return DATA if suffix_of(path) in DATA_SUFFIXES - ARCHIVE_SUFFIXES else DAMAGED  # The reader refuses data.
    magic = match[0] if (match := _MAGIC.match(head)) else b""
    if magic.startswith(b"version"):
        if has_data_name(path):
            refuse_stand_in(head, path)
        return POINTER
    if magic in (b"\xff\xfe", b"\xfe\xff"):  # UTF-16, which makes a bad record.
        return TEXT
    if magic.startswith(b"WARC") and b"\nwarc-type:" in head.lower():
        return DATA
    if b"\0" not in head:
        is_binary = magic == b"%PDF-" or (not head.isascii() and not _is_utf8(head) and _CONTROL.search(head))
        return BINARY if is_binary else TEXT
    if magic in (b"PAR1", b"ARROW1") or (_ARROW_STREAM.match(head) and suffix_of(path) in ("arrow", "")):
        return DATA
    if is_tar(head) or (is_zip(head) and suffix_of(path) in ("zip", "")):
        return ARCHIVE
    return DATA if suffix_of(path) in ("jsonl", "ndjson") and head.lstrip(b"\0").startswith(b"{") else BINARY


def json_lines(head: bytes) -> list[bytes]:
    """The whole lines of the head, if most of them are objects."""
    if not re.match(rb'\s*\{\s*"', head := head.removeprefix(BOM_UTF8)):
        return []
    lines = [line for line in head.split(b"\n")[: -1 if len(head) >= HEAD_BYTES - 3 else None] if line.strip()]
    return lines if 2 * sum(bool(_OBJECT.fullmatch(line)) for line in lines) > len(lines) else []


def opens_with_records(head: bytes, read: ReadSettings) -> bool:
    """Whether it is JSONL with the text field. A first line that is longer than the head need only name the field."""
    if len(head) >= HEAD_BYTES and b"\n" not in head:
        return bool(re.match(rb'(?:\xef\xbb\xbf)?\s*\{\s*"', head)) and names_field(head, read)
    parser = JsonParser(Request("", read)) if (lines := json_lines(head)[:20]) else None
    return bool(parser) and not all(isinstance(parser.text(line), Bad) for line in lines)  # type: ignore[union-attr]


def names_field(head: bytes, read: ReadSettings) -> bool:
    return b'%b"' % read.text_field.rpartition(".")[2].encode() in head


def is_one_record(head: bytes) -> bool:
    return head.removeprefix(BOM_UTF8).lstrip().startswith(b"{") and len(json_lines(head)) < 2


def is_list(head: bytes) -> bool:
    lines = source_lines.entries(head.decode(errors="replace"))[:LIST_SAMPLE]
    return source_lines.are_sources([line for _, line in lines])
