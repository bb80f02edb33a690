"""Block lists of domains and URL prefixes.

A list becomes an index of sorted 64-bit hashes, each with its line number, which workers map and share. A URL is looked
up as its host and each parent domain. A host that has prefixes in the list also has a marker there, and only for such a
host are the prefixes of the path tried, at each length that the list holds.
"""

import io
import os
import re
import shutil
import struct
import tempfile
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import numpy as np

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.files import atomic_file, sha256_of
from corpus_cli.core.net.urls import public
from corpus_cli.core.query.hosts import split_url, without_www
from corpus_cli.core.text.compression import decompressed

VERSION = 1  # Of the index, and of what a line blocks.
MAX_LINE = 1 << 16  # Characters.
PARTS = 64  # Hashes are spilled by their top bits, and one part is sorted at a time.
SPILL_EVERY = 1 << 18  # Keys.

_MAGIC = b"corpusBL"
_HEADER = struct.Struct("<8sQQQ")  # Magic, version, keys, prefix lengths. Then the hashes, lines and lengths.
_HASHER = blake2b(digest_size=8)
_KEY = np.dtype([("hash", "<u8"), ("line", "<u4")])
_PLAIN_LINE = re.compile(
    r"(?:0\.0\.0\.0\s|127\.0\.0\.1\s|https?://|\|\||\*\.|)([a-z0-9_-]++(?:\.[a-z0-9_-]++)++)[/^]?\n"
)
_COMMENT = re.compile(r"^(?:[!;]|//(?!\S)|\[adblock).*|(?:^|\s)#.*", re.IGNORECASE)
_ADDRESS = re.compile(r"\d+\.\d+\.\d+\.\d+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*(?:%\w+)?")
_WILDCARD = re.compile(r"^(?:[a-z*]+://)?\*?\.|^\*://")
_ONE_A_LINE = "write one domain, host or URL prefix on each line, and # before a comment"


@dataclass(frozen=True)
class BlockListFile:
    path: str
    sha256: str


def index_path(root: Path, sha256: str) -> Path:
    return root / "filter" / "block-lists" / f"{sha256[:24]}.{VERSION}.index"


def describe_block_list(path: str | Path) -> BlockListFile:
    """Find and hash a list. Its lines are checked when it is indexed."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    if not (path.is_file() and (sha256 := sha256_of(path))):
        problem = "it is not a plain file" if path.exists() else "there is no such file"
        raise CorpusError(problem, ("give ", Flag("block_urls"), " a file with a domain on each line"), file=path)
    return BlockListFile(str(path), sha256)


def _ascii(host: str) -> str:
    """The host as DNS spells it. Python's idna codec is of 2003, and would take faß.de for fass.de."""
    if host.isascii():
        return host
    labels = unicodedata.normalize("NFKC", host).lower().replace("。", ".").split(".")
    return ".".join(label if label.isascii() else "xn--" + label.encode("punycode").decode() for label in labels)


def _path(rest: str) -> str:
    return unquote(rest if rest.startswith("/") else "/" + rest).lower()


def _hash(key: str) -> bytes:
    digest = _HASHER.copy()  # Twice as fast as making one.
    digest.update(key.encode("utf-8", "surrogatepass"))
    return digest.digest()


def _lines(path: str | Path) -> Iterator[str]:
    with open(path, "rb") as file:
        text = io.TextIOWrapper(decompressed(file, str(path))[1], "utf-8-sig", errors="replace")
        yield from iter(partial(text.readline, MAX_LINE), "")


def _bare(line: str) -> str:
    """The line less its comment, and the quotes and empty cells that a spreadsheet adds."""
    line = line.strip().strip("\ufeff\u200b").rstrip(",;\t ")
    if len(line) > 1 and line[0] == line[-1] and line[0] in "\"'":
        line = line[1:-1]
    return _COMMENT.sub("", line.strip()).strip()


def _entries(line: str) -> list[tuple[str, str]]:
    """The hosts that a line blocks, each with the prefix of its paths, or with "" for the whole domain."""
    if len(line) >= MAX_LINE:
        raise CorpusError(f"the line has {MAX_LINE:,} characters or more", _ONE_A_LINE)
    bare = _bare(line)
    if "\0" in line or "\ufffd" in bare:
        raise CorpusError("it is not UTF-8 text (it may be UTF-16, or an archive)", "save the list as UTF-8")
    words = bare.lower().split()
    if len(words) > 1 and _ADDRESS.fullmatch(words[0]) and not _ADDRESS.fullmatch(words[1].replace("0.0.0.0", "")):
        words = [word for word in words[1:] if "." in word]  # A hosts file. Its names without a dot are local.
    elif len(words) > 1:
        words = [""]
    entries = []
    for word in words:
        word = word[2:].removesuffix("^") if word.startswith("||") else word
        parts = split_url(_WILDCARD.sub("//", word).removesuffix("*"))
        if not parts or re.search(r"\*|[,;]https?://", parts[1]):
            fix = "if it is a table, save only the column of domains" if re.search("[,;\t]", bare) else _ONE_A_LINE
            raise CorpusError(f"{public(bare)[:100]!r} is not one domain, host or URL prefix", fix)
        if re.fullmatch(r"[\d.]+/\d\d?", word):
            raise CorpusError(f"{word} is a range of addresses, which a list cannot hold", "write each on its own line")
        host, rest = _ascii(parts[0]), parts[1]
        if rest in ("", "/") or rest[0] == "#":
            entries.append((host, ""))
        elif "*." in word:
            raise CorpusError("a URL prefix is for one host, so it takes no `*.`", "write a line for each host")
        else:
            entries.append((without_www(host), _path(rest)))
    return entries


def _keys(path: str | Path, lengths: set[int]) -> Iterator[np.ndarray]:
    """The list's keys in batches. It adds the length of each prefix to `lengths`."""
    hashes, numbers = bytearray(), array("I")

    def batch() -> np.ndarray:
        keys = np.empty(len(numbers), _KEY)
        keys["hash"], keys["line"] = np.frombuffer(hashes, "<u8"), numbers
        return keys

    for number, line in enumerate(_lines(path), 1):
        if plain := _PLAIN_LINE.fullmatch(line.lower()):  # Most lines, at a fifth of the cost.
            hashes += _hash(plain[1])
            numbers.append(number)
        else:
            try:
                entries = _entries(line)
            except CorpusError as error:
                raise CorpusError(error.problem, error.fix, file=path, place=f"line {number}") from None
            for host, prefix in entries:
                for key in (host + prefix, f"{host} has prefixes") if prefix else (host,):
                    hashes += _hash(key)
                    numbers.append(number)
                lengths.add(len(prefix))
        if len(numbers) >= SPILL_EVERY:
            yield batch()
            hashes, numbers = bytearray(), array("I")
    yield batch()


def _spill(keys: np.ndarray, parts: list[IO[bytes]]) -> None:
    places = (keys["hash"] // np.uint64(2**64 // PARTS)).astype(np.uint8)
    ends = np.bincount(places, minlength=PARTS).cumsum()
    for part, share in zip(parts, np.split(keys[np.argsort(places, kind="stable")], ends)):
        part.write(share.tobytes())


def index_block_list(path: str | Path, out: Path, sha256: str | None = None) -> None:
    """Check every line, and write the index. With `sha256`, a list that no longer has that hash is refused."""
    lengths: set[int] = set()
    with atomic_file(out) as index, ExitStack() as stack:
        lines, *parts = (stack.enter_context(tempfile.TemporaryFile(dir=out.parent)) for _ in range(PARTS + 1))
        for keys in _keys(path, lengths):
            _spill(keys, parts)  # type: ignore[arg-type]
        index.seek(_HEADER.size)
        count = 0
        for part in parts:
            part.seek(0)
            keys = np.frombuffer(part.read(), _KEY)
            hashes, first = np.unique(keys["hash"], return_index=True)
            index.write(hashes.tobytes())
            lines.write(keys["line"][first].tobytes())
            count += len(hashes)
        if not count:
            raise CorpusError("the list blocks nothing", _ONE_A_LINE, file=path)
        if sha256 and sha256_of(Path(path)) != sha256:
            raise CorpusError("it changed while it was read", "run the same command again", file=path)
        lines.seek(0)
        shutil.copyfileobj(lines, index)
        index.write(np.array(sorted(lengths - {0}), "<u4").tobytes())
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, VERSION, count, len(lengths - {0})))


def entry(path: str | Path, line: int) -> str:
    """What the list says on that line, counted from 1, less any comment."""
    return _bare(next(islice(_lines(path), line - 1, None), ""))


class BlockList:
    """An index, mapped."""

    def __init__(self, index: str | Path) -> None:
        with open(index, "rb") as file:
            magic, version, count, lengths = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            size = _HEADER.size + _KEY.itemsize * count + 4 * lengths
            if (magic, version, size) != (_MAGIC, VERSION, os.fstat(file.fileno()).st_size):
                raise CorpusError(
                    "this index of a block list is damaged, or of a later release", "delete it", file=index
                )
            data = np.asarray(np.memmap(file, np.uint8, "r", _HEADER.size))
        self._hashes = data[: 8 * count].view("<u8")
        self._lines = data[8 * count : 12 * count].view("<u4")
        self._lengths = data[12 * count :].view("<u4").tolist()

    def _look_up(self, keys: list[tuple[int, str]]) -> list[tuple[int, int]]:
        """Of pairs of a URL's number and a key, those in the list, with the line in place of the key."""
        hashes = np.frombuffer(b"".join([_hash(key) for _, key in keys]), "<u8")
        places = np.minimum(self._hashes.searchsorted(hashes), len(self._hashes) - 1)
        return [(keys[i][0], int(self._lines[places[i]])) for i in np.flatnonzero(self._hashes[places] == hashes)]

    def lines(self, urls: Sequence[str | None]) -> np.ndarray:
        """For each URL, the first line of the list that blocks it, or 0."""
        split = {i: (without_www(_ascii(parts[0])), parts[1]) for i, parts in enumerate(map(split_url, urls)) if parts}
        keys = []
        for i, (host, _) in split.items():
            domain = "www." + host  # So www.a.com in the list blocks a.com, and none of its other subdomains.
            while domain:
                keys.append((i, domain))
                domain = domain.partition(".")[2]
        if self._lengths:
            for i, _ in self._look_up([(i, f"{host} has prefixes") for i, (host, _) in split.items()]):
                host, path = split[i][0], _path(split[i][1]) + "/"  # So a.com/b/ blocks a.com/b.
                keys += [(i, host + path[:length]) for length in self._lengths if length <= len(path)]
        lines = np.zeros(len(urls), np.int64)
        for i, line in self._look_up(keys):
            lines[i] = min(line, lines[i] or line)
        return lines


@lru_cache(maxsize=16)
def open_block_list(index: str | Path) -> BlockList:
    """The index, mapped once in each process. Name it by the list's hash, so that a path always means one list."""
    return BlockList(index)
