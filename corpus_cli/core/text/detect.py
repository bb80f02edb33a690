"""What a file is. Content decides; a name only marks a table, and keeps broken data from passing as text."""

import json
import re

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.text import source_lines
from corpus_cli.core.text.compression import HEAD_BYTES
from corpus_cli.core.text.plain import separator_bytes

BOM = b"\xef\xbb\xbf"
HTML_SUFFIXES = ("html", "htm", "xhtml")
LIST_SAMPLE = 200  # Lines.
_BYSTANDER = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?|urls\.txt|_success|(sha256|md5)sums(\.txt)?|.*\.(sha256|md5)"
    r"|dataset_(infos?|dict)\.json|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_FOREIGN = {b"PK\x03\x04": "a zip archive", b"%PDF-": "a PDF", b"\x89HDF": "an HDF5 file"}
_FORMATS = "JSONL, JSON, Parquet, Arrow, CSV, TSV, WARC, WET, a WebDataset tar, or plain text"


def is_bystander(path: str) -> bool:
    """Whether a file found in a folder is hidden, or is about the data rather than part of it."""
    parts = path.split("/")
    return any(part.startswith(".") or part == "__MACOSX" for part in parts) or bool(_BYSTANDER.fullmatch(parts[-1]))


def suffix_of(name: str) -> str:
    """The last suffix of a path or a URL, less those of compression."""
    if name.startswith(("http://", "https://")):
        name, _, query = name.partition("?")
        if exported := re.search(r"(?:^|&)format=([ct]sv)(?:&|$)", query):
            return exported[1]
    match = re.search(r"\.(\w+)$", re.sub(r"(\.(gz|zst|zstd|xz|bz2))+$", "", name.lower()))
    return match[1] if match else ""


def refuse_stand_in(head: bytes, name: str) -> None:
    """Refuse what servers and clones hand out in place of a file."""
    start = head.removeprefix(BOM).lstrip()
    if start.startswith(b"version https://git-lfs"):
        raise CorpusError(f"{name} is a Git LFS pointer, not the data", "run `git lfs pull`, or use its hf:// source")
    is_page = re.match(rb"(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(!doctype html|html|head|body|error)\b", start, re.I | re.S)
    if is_page and suffix_of(name) not in HTML_SUFFIXES:
        raise CorpusError(
            f"{name} is an HTML page, such as a login or an error, not data", "check the URL and your access"
        )


def _json_end(start: bytes, is_cut: bool) -> int:
    """Where the first JSON value ends: 0 if there is none, and the length if it is sound as far as it was read."""
    try:
        return json.JSONDecoder(parse_int=str).raw_decode(start.decode("latin-1"))[1]
    except json.JSONDecodeError as error:
        return len(start) if is_cut and (error.msg.startswith("Unterminated") or error.pos > len(start) - 12) else 0
    except RecursionError:
        return 0


def _json_kind(start: bytes, suffix: str, is_cut: bool) -> str | None:
    if re.match(rb'\[\s*(\{\s*"|\]\s*$)', start) or (suffix == "json" and start.startswith(b"[")):
        return "array"
    if re.match(rb'\[\s*"', start) and not start[_json_end(start, is_cut) :].strip():
        return "array"
    if re.match(rb'\{\s*"', start):
        end = _json_end(start, is_cut)
        spans_lines = re.match(rb"\{[ \t]*[\r\n]", start) or b"\n" in start[:end].rstrip()
        shares_line = b"\n" not in start.rstrip() and end and start[end:].lstrip(b" ,\r").startswith(b"{")
        if spans_lines or shares_line:
            return "objects" if end and start[end:].strip() else "object"
        return "jsonl"
    lines = [line for line in start.split(b"\n") if line.strip()]
    objects = sum(bool(re.match(rb'\s*\{\s*"', line)) for line in lines)
    return "jsonl" if suffix in ("jsonl", "ndjson", "json") or 2 * objects > len(lines) else None


def _refuse_list(start: bytes, name: str) -> None:
    lines = [line for _, line in source_lines.entries(start.decode(errors="replace"))[:LIST_SAMPLE]]
    if source_lines.are_sources(lines):
        way = "name it directly, under a name that ends in .txt, or pipe it to `corpus download -`"
        base = (", and give ", Flag("base_url"), " if its paths lead from a server")
        fix = way if all(map(source_lines.is_url, lines)) else (way, base)
        raise CorpusError("it is a list of sources, not data", fix, file=name)


def _refuse_array_of_sources(start: bytes, name: str) -> None:
    if re.match(rb'\[\s*"', start):
        strings = re.findall(r'"((?:[^"\\]|\\.)*+)"', start.decode(errors="replace"))[:LIST_SAMPLE]
        words = [string.replace("\\/", "/") for string in strings if " " not in string]
        if 2 * sum(map(source_lines.names_a_source, words)) > len(strings):
            fix = "to fetch them, write one on each line of a .txt file, and name that"
            raise CorpusError("it is a list of sources, not data", fix, file=name)


def is_warc(head: bytes) -> bool:
    """Whether it holds captures, and not the text or metadata that WET and WAT files hold in the same format."""
    if not re.match(rb"\s*WARC/\d", head):
        return False
    first = re.search(rb"\nWARC-Type: *(conversion|request|response|resource|revisit)\b", head, re.IGNORECASE)
    return bool(first and first[1].lower() != b"conversion")


def detect(head: bytes, name: str, separator: str | None = None) -> str:
    """The format of decompressed content that begins with `head`."""
    refuse_stand_in(head, name)
    start, suffix = head.removeprefix(BOM).lstrip(), suffix_of(name)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head[257:263] in (b"ustar\0", b"ustar "):
        return "tar"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if re.match(rb"WARC/\d", start):
        return "warc" if is_warc(head) else "wet"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or re.match(rb"([^\0]\0){4}|(\0[^\0]){4}", head):
        raise CorpusError("it is UTF-16", "save it as UTF-8", file=name)
    if suffix in ("xlsx", "xls", "ods") and head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CorpusError("it is a workbook", "save its sheet as CSV UTF-8", file=name)
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise CorpusError(f"it is {kind}", f"corpus reads {_FORMATS}", file=name)
    if json_kind := _json_kind(start.lstrip(b"\0\r\n"), suffix, len(head) >= HEAD_BYTES):
        _refuse_array_of_sources(start, name)
        return json_kind
    if suffix in ("parquet", "arrow", "tar", "tgz", "wet", "warc"):
        raise CorpusError("it is damaged, or in another format", f"corpus reads {_FORMATS}", file=name)
    if suffix in ("csv", "tsv"):
        return "table"
    if b"\0" in head and not (separator and b"\0" in separator_bytes(separator)):
        raise CorpusError("it is damaged or binary, as it holds NUL bytes", f"corpus reads {_FORMATS}", file=name)
    _refuse_list(start, name)
    return "text"
