"""Sources and lists of sources as people type them."""

import glob
import io
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote, urlsplit

from corpus_cli.core.errors import CorpusError, Flag, UsageError, Words, some
from corpus_cli.core.net import hub
from corpus_cli.core.net.fetch import fetch
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.urls import STORES, is_http, public, scheme_of
from corpus_cli.core.settings import KIB, MIB, Network, format_size
from corpus_cli.core.tasks import Progress, silent
from corpus_cli.core.text import source_lines
from corpus_cli.core.text.compression import decompressed

MAX_LIST = 256 * MIB
SAMPLE = 256 * KIB  # Of a .txt file, to tell a list from data.


class Entry(NamedTuple):
    """One source that is known to be well formed: a URL, or an absolute path or glob."""

    source: str
    sha256: str | None = None


def _entry(text: str, folder: Path | None) -> Entry:
    """`folder` is where relative paths lead from; None in a list from a server, which may not name local files."""
    source, sha256 = text, None
    if match := source_lines.SHA256.fullmatch(text):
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


class _Enough(Exception):
    """Stops a transfer."""


def _content(source: str, network: Network, most: int) -> bytes:
    """The file's content, unpacked. It is longer than `most` if and only if the file is."""
    with ExitStack() as stack:
        file: BinaryIO
        if scheme_of(source):  # Fetched as a shard is, since a cut list loses shards unseen.
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "list")
            partial = path.with_suffix(".partial")

            def received(_: int) -> None:
                if partial.stat().st_size > most + MIB:
                    raise _Enough

            with suppress(_Enough):
                fetch(SourceFile(source), path, network, received=received)
            file = stack.enter_context((path if path.exists() else partial).open("rb"))
        else:
            file = sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb"))
            if source == "-" or not file.seekable():
                file = io.BytesIO(file.read(most + 1))
        return decompressed(file, "")[1].read(most + 1)


def _root_of(source: str) -> str | None:
    """Common Crawl's *.paths.gz lead from the root of the server or the bucket that they lie on."""
    is_rooted = _is_paths(source) and (is_http(source) or scheme_of(source) in STORES)
    return "/".join(source.split("/")[:3]) if is_rooted else None


def _is_paths(source: str) -> bool:
    return (source.partition("?")[0] if is_http(source) else source).lower().endswith(".paths.gz")


def may_be_list(source: str) -> bool:
    """Whether its name allows it. The lines of a .txt file then decide."""
    if is_http(source):
        return _is_paths(source) or bool(re.search(r"\.txt(\?|$)", source, re.IGNORECASE))
    is_file = os.path.isfile(source) or not (glob.has_magic(source) or os.path.isdir(source))
    return source == "-" or (is_file and (_is_paths(source) or source.lower().endswith(".txt")))


class _List:
    """A file that may be a list."""

    def __init__(self, source: str, network: Network, base_url: str | None) -> None:
        self._source, self._network, self._base = source, network, base_url or _root_of(source)
        self._name = "standard input" if source == "-" else public(source)
        self._folder = None if scheme_of(source) else Path.cwd() if source == "-" else Path(source).parent
        self.is_empty = False  # Known once it is read.

    def read(self, separator: str | None) -> list[Entry] | None:
        """None if it is data: no line looks like a source, or with a separator, most do not."""
        source = self._source
        if _is_paths(source) or not (scheme_of(source) or (source != "-" and os.path.isfile(source))):
            return self._entries(self._lines(self._content(MAX_LIST)))
        data = self._content(SAMPLE)
        sample = data if len(data) <= SAMPLE else data.rpartition(b"\n")[0] or data
        lines = source_lines.entries(sample.decode(errors="replace"))
        named = [self._names_a_source(line, index == 0) for index, (_, line) in enumerate(lines)]
        alike = sum(is_named or source_lines.resembles_a_source(line) for is_named, (_, line) in zip(named, lines))
        if lines and 2 * alike <= len(lines) and not data.startswith((b"\xff\xfe", b"\xfe\xff")):
            if separator or not any(named):
                return None
            self._entries(lines, doubt=lines[named.index(True)][0])
        return self._entries(self._lines(data if len(data) <= SAMPLE else self._content(MAX_LIST)))

    def _content(self, most: int) -> bytes:
        try:
            return _content(self._source, self._network, most)
        except CorpusError as error:
            raise error.about(self._name) from None

    def _names_a_source(self, line: str, is_first: bool) -> bool:
        """A glob is tried only on the first line, as each try reads a folder."""
        path = source_lines.without_hash(line)
        if source_lines.names_a_source(line) or (self._base and re.fullmatch(r"[\w./~-]*\w", path, re.ASCII)):
            return True
        if self._folder and is_first:
            with suppress(UsageError, ValueError, OSError):
                return bool(_entry(line, self._folder))
        return bool(self._folder and re.search(r"\w", path) and os.path.exists(os.path.join(self._folder, path)))

    def _lines(self, data: bytes) -> list[tuple[int, str]]:
        if len(data) > MAX_LIST:
            raise CorpusError(f"a list may have at most {format_size(MAX_LIST)}", "split it", file=self._name)
        self.is_empty = not data.removeprefix(b"\xef\xbb\xbf").strip()
        with suppress(UnicodeError):
            if b"\0" not in data:
                return source_lines.entries(data.decode("utf-8-sig"))
        raise UsageError("it is not UTF-8 text (it may be UTF-16)", "save it as UTF-8", file=self._name)

    def _entries(self, lines: list[tuple[int, str]], doubt: int | None = None) -> list[Entry]:
        """`doubt` is the number of a line that looks like a source, in a file where most do not."""
        entries = []
        for number, line in lines:
            try:
                entries.append(_entry(self._based(line), self._folder))
            except UsageError as error:
                problem = (error.problem, error.fix and ("; ", error.fix))
                raise UsageError(problem, self._fix(line, doubt), file=self._name, place=f"line {number}") from None
        return entries

    def _based(self, line: str) -> str:
        if not self._base or scheme_of(line) or (self._folder and line.startswith(("/", "~"))):
            return line
        path, is_web = source_lines.without_hash(line), is_http(self._base)
        base, mark, query = self._base.partition("?") if is_web and "?" not in path else (self._base, "", "")
        return f"{base.rstrip('/')}/{path.removeprefix('./').lstrip('/')}{mark}{query}{line[len(path) :]}"

    def _fix(self, line: str, doubt: int | None) -> Words:
        fix: Words = "a list holds one source on each line"
        if not (self._base or scheme_of(line)) and source_lines.names_a_source(line):
            fix = (fix, "; if its paths lead from a server, give that with ", Flag("base_url"))
        if doubt is None:
            return fix
        as_text = ("split it, as with ", Flag("separator", "blank-line"), ", or name it in a list to take it whole")
        return f"line {doubt} looks like a source, so this may be a list, and ", fix, ". If it is text, ", as_text


def read_entries(
    sources: Sequence[str],
    network: Network,
    base_url: str | None = None,
    separator: str | None = None,
    progress: Progress = silent,
) -> list[Entry]:
    """Open the lists among the sources, and check every source before anything is fetched."""
    if base_url and scheme_of(base_url) not in ("http", "https", "hf", *STORES):
        raise UsageError((Flag("base_url"), " must begin with http://, https://, hf://, s3:// or gs://"))
    entries: list[Entry] = []
    texts, empty = [], []
    for typed in map(os.fspath, sources):
        if not typed.strip():
            raise UsageError("a source is empty; give a list, a URL, a file, a folder or a glob")
        entry = Entry(typed) if typed == "-" else _entry(typed, Path.cwd())
        if not may_be_list(entry.source):
            entries.append(entry)
        elif (listed := (file := _List(entry.source, network, base_url)).read(separator)) is None:
            entries.append(entry)
            texts.append(public(typed))
        else:
            for inner in listed:
                if _is_paths(inner.source):
                    fix = ("name it directly, with ", Flag("base_url"), " unless it lies on the server of its paths")
                    raise UsageError("it is a list, and a list cannot name another", fix, file=public(inner.source))
            entries += listed
            empty += ["standard input" if typed == "-" else public(typed)] * file.is_empty
    if texts:
        whole = "" if separator else " A plain text is one document, unless --separator splits it."
        progress(f"Taken as data, and not as a list of sources: {some(texts)}.{whole}")
    if empty and len(empty) == len(sources):
        raise UsageError(
            f"{some(empty)} {'is' if len(empty) == 1 else 'are'} empty", "give a text, or a list of sources"
        )
    if not entries:
        raise UsageError(f"there is no source in {some(map(public, sources))}; write one on each line")
    return entries
