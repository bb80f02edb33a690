"""Sources and lists of sources as people type them."""

import glob
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from corpus_cli.core.errors import CorpusError, UsageError, some
from corpus_cli.core.net import hub
from corpus_cli.core.net.fetch import fetch
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.urls import STORES, is_http, public, scheme_of
from corpus_cli.core.settings import MIB, Network, format_size
from corpus_cli.core.text.compression import decompressed

LONGEST_LIST = 256 * MIB


class Entry(NamedTuple):
    """One source that is known to be well formed: a URL, or an absolute path or glob."""

    source: str
    sha256: str | None = None


def _entry(text: str, folder: Path | None) -> Entry:
    """`folder` is where relative paths lead from; None in a list from a server, which may not name local files."""
    source, sha256 = text, None
    if match := re.fullmatch(r"(.*\S)\s+(?:sha256[:=])?([0-9a-fA-F]{64})", text):
        source, sha256 = match[1], match[2].lower()
    scheme = scheme_of(source)
    if scheme:
        source = scheme + source[len(scheme) :]
    if scheme == "hf":
        hub.parse(source)
    elif is_http(source):
        try:
            parts = urlsplit(source)
            valid = parts.hostname and parts.port != 0 and not re.search(r"\s|[,;]https?://", source)
        except ValueError:
            valid = False
        if not valid:
            shown = public(re.sub(r"//.*@", "//", source).split()[0])  # A password may be what broke it.
            raise UsageError(
                f"{shown} is not one URL, followed at most by a sha256; percent-encode spaces and passwords"
            )
        source = source.partition("#")[0]
    elif scheme in ("", "file") and folder:
        typed = unquote(re.sub(r"^file://(localhost)?", "", source)) if scheme else os.path.expanduser(source)
        source = os.path.realpath(folder / typed) if ".." in typed else os.path.abspath(folder / typed)
        if not os.path.exists(source):
            source = source.replace(str(folder), glob.escape(str(folder)), 1)
            if not (glob.has_magic(typed) and next(glob.iglob(source, recursive=True), None)):
                raise UsageError(f"{public(text)[:200]!r} is no URL, and no file or folder in {folder}")
    elif scheme not in STORES:
        raise UsageError(f"{public(source)[:200]!r} is not an http(s)://, hf://, s3:// or gs:// source")
    return Entry(source, sha256)


def _check_length(size: int) -> None:
    if size > LONGEST_LIST:
        raise CorpusError(f"a list may have at most {format_size(LONGEST_LIST)}; is it a list of sources?")


def _list_bytes(source: str, network: Network) -> bytes:
    if source == "-":
        return sys.stdin.buffer.read(LONGEST_LIST + 1)
    if not scheme_of(source):
        with open(source, "rb") as file:
            return file.read(LONGEST_LIST + 1)
    size = 0

    def received(count: int) -> None:
        nonlocal size
        _check_length(size := size + count)

    with tempfile.TemporaryDirectory() as folder:  # Fetched as a shard is, since a cut list loses shards unseen.
        path = Path(folder, "list")
        fetch(SourceFile(source), path, network, received=received)
        with path.open("rb") as file:
            return decompressed(file, "it")[1].read(LONGEST_LIST + 1)


def _read_list(source: str, network: Network) -> Iterator[Entry]:
    name = "standard input" if source == "-" else public(source)
    try:
        data = _list_bytes(source, network)
        _check_length(len(data))
        text = data.decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise UsageError(f"{name} is not UTF-8 text (it may be UTF-16); save the list as UTF-8") from None
    except CorpusError as error:
        raise CorpusError(f"{name}: {error}") from None
    folder = None if scheme_of(source) else Path.cwd() if source == "-" else Path(source).parent
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line := re.sub(r"(^|\s)#.*", "", line.strip("\ufeff\u200b")).strip():
            try:
                yield _entry(re.sub(r'^"([^"]*)"', r"\1", line), folder)
            except UsageError as error:
                raise UsageError(f"{name}, line {number}: {error}. A list holds one source on each line") from None


def _is_list(source: str) -> bool:
    if is_http(source):
        return bool(re.search(r"\.txt(\?|$)", source, re.IGNORECASE))
    is_file = os.path.isfile(source) or not (glob.has_magic(source) or os.path.isdir(source))
    return source == "-" or (is_file and source.lower().endswith(".txt"))


def read_entries(sources: Sequence[str], network: Network) -> list[Entry]:
    """Open the lists among the sources, and check every source before anything is fetched."""
    entries: list[Entry] = []
    for typed in map(os.fspath, sources):
        if not typed.strip():
            raise UsageError("a source is empty; give a list, a URL, a file, a folder or a glob")
        entry = Entry(typed) if typed == "-" else _entry(typed, Path.cwd())
        if _is_list(entry.source):
            entries += _read_list(entry.source, network)
        else:
            entries.append(entry)
    if not entries:
        raise UsageError(f"there is no source in {some(map(public, sources))}; write one on each line")
    return entries
