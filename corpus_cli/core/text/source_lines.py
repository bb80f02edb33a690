"""Whether lines of text name sources. A list that passed for a document would train a model on file names."""

import re
from collections.abc import Sequence

_DATA = r"\.(?:jsonl|ndjson|json|parquet|arrow|csv|tsv|txt|tar|tgz|zip|wet|warc|gz|zstd?|xz|bz2)"
_URL = r"[a-z][a-z0-9+.-]{0,20}://"
_WORD = re.compile(r"[\w.~*?@%+=:\[\]{}\\/-]+")
_PATH = re.compile(
    rf"[\w*\]}}]{_DATA}$"  # part-0.jsonl
    r"|^(?:~|\.\.?|/[\w.-]+)/[\w.*]|^[a-z]:\\"  # ../shards, /data/shards, C:\shards
    r"|[a-z_*].*[/\\](?:\*|.*\w\.[a-z]\w{0,7}$|[a-z]*[-_]?\d+$)",  # en/*, en/a.html, en/part-7
    re.IGNORECASE,
)
# A URL beside a number, a label or a command, or a file's name with spaces in it.
_LOOSE = re.compile(
    rf"(?:[^\s,;]+[\s,;]+){{0,2}}[\"'<]?{_URL}\S+(?:\s+\S+)?|(?:\S+ ){{0,5}}\S*\w{_DATA}\W?", re.IGNORECASE
)
SHA256 = re.compile(r"(.*\S)\s+(?:sha256[:=])?([0-9a-fA-F]{64})")
MAX_LINE = 1 << 13  # No URL is looked for past this many characters.


def entries(text: str) -> list[tuple[int, str]]:
    """The number and content of each line that holds more than a comment."""
    lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    bare = ((number, re.sub(r"(^|\s)#.*", "", line.strip("\ufeff\u200b")).strip()) for number, line in lines if line)
    return [(number, re.sub(r'^"([^"]*)"', r"\1", line)) for number, line in bare if line]


def without_hash(line: str) -> str:
    return match[1] if len(line) < MAX_LINE and (match := SHA256.fullmatch(line)) else line


def is_url(line: str) -> bool:
    return bool(re.match(_URL, line, re.IGNORECASE))


def names_a_source(line: str) -> bool:
    word = without_hash(line)
    return is_url(line) or bool(len(word) < 300 and _WORD.fullmatch(word) and _PATH.search(word))


def resembles_a_source(line: str) -> bool:
    """It counts only where most lines do, since prose has such lines too."""
    return names_a_source(line) or bool(len(line) < 1000 and _LOOSE.fullmatch(line))


def are_sources(lines: Sequence[str]) -> bool:
    return 2 * sum(map(resembles_a_source, lines)) > len(lines)
