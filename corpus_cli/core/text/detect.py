"""What a file is. Content decides; a name only keeps broken data from passing as one text document."""

import re

from corpus_cli.core.errors import CorpusError

BOM = b"\xef\xbb\xbf"
_BYSTANDER = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?|urls\.txt|_success|(sha256|md5)sums(\.txt)?|.*\.(sha256|md5)"
    r"|dataset_(infos?|dict)\.json|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_FOREIGN = {b"PK\x03\x04": "a zip archive", b"ARROW1": "an Arrow file", b"%PDF-": "a PDF", b"\x89HDF": "an HDF5 file"}
_FORMATS = "JSONL, a JSON array, Parquet, WET, a WebDataset tar, or plain text"


def is_bystander(path: str) -> bool:
    """Whether a file found in a folder is hidden, or is about the data rather than part of it."""
    parts = path.split("/")
    return any(part.startswith(".") or part == "__MACOSX" for part in parts) or bool(_BYSTANDER.fullmatch(parts[-1]))


def _suffix(name: str) -> str:
    match = re.search(r"\.(\w+)$", re.sub(r"(\.(gz|zst|zstd|xz|bz2))+$", "", name.lower()))
    return match[1] if match else ""


def refuse_stand_in(head: bytes, name: str) -> None:
    """Refuse what servers and clones hand out in place of a file."""
    start = head.removeprefix(BOM).lstrip()
    if start.startswith(b"version https://git-lfs"):
        raise CorpusError(f"{name} is a Git LFS pointer, not the data", "run `git lfs pull`, or use its hf:// source")
    is_page = re.match(rb"(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(!doctype html|html|head|body|error)\b", start, re.I | re.S)
    if is_page and _suffix(name) not in ("html", "htm", "xhtml"):
        raise CorpusError(
            f"{name} is an HTML page, such as a login or an error, not data", "check the URL and your access"
        )


def detect(head: bytes, name: str) -> str:
    """The format of decompressed content that begins with `head`."""
    refuse_stand_in(head, name)
    start, suffix = head.removeprefix(BOM).lstrip(), _suffix(name)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head[257:263] in (b"ustar\0", b"ustar "):
        return "tar"
    if re.match(rb"WARC/\d", start):
        return "wet"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or re.match(rb"([^\0]\0){4}|(\0[^\0]){4}", head):
        raise CorpusError("it is UTF-16", "save it as UTF-8", file=name)
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise CorpusError(f"it is {kind}", f"corpus reads {_FORMATS}", file=name)
    if re.match(rb'\[\s*(\{\s*"|\]\s*$)', start) or (suffix == "json" and start.startswith(b"[")):
        return "array"
    lines = [line for line in start.split(b"\n") if line.strip()]
    objects = sum(bool(re.match(rb'\s*\{\s*"', line)) for line in lines)
    if re.match(rb'\{\s*"', start) or suffix in ("jsonl", "ndjson", "json") or 2 * objects > len(lines):
        return "jsonl"
    if suffix in ("csv", "tsv"):
        raise CorpusError(f"it is a {suffix.upper()} table", "convert it to JSONL or Parquet", file=name)
    if suffix in ("parquet", "tar", "tgz", "wet", "warc") or b"\0" in head:
        raise CorpusError("it is damaged, or in another format", f"corpus reads {_FORMATS}", file=name)
    entries = [line for line in lines[:100] if not line.startswith(b"#")]
    if suffix != "txt" and entries and all(re.match(rb"\s*(https?|hf|s3|gs)://", line) for line in entries):
        raise CorpusError(
            "it is a list of sources, not data", "end its name in .txt, or pipe it to `download -`", file=name
        )
    return "text"
