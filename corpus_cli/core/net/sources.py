"""From sources as people type them to an ordered list of files."""

import glob
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, UsageError, some
from corpus_cli.core.files import fingerprint, locked, recall, write_json
from corpus_cli.core.net import http, hub, stores
from corpus_cli.core.net.fetch import fetch
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.urls import STORES, is_http, public, scheme_of, unsigned
from corpus_cli.core.settings import MIB, Network, format_size
from corpus_cli.core.tasks import Progress, silent
from corpus_cli.core.text.compression import decompressed
from corpus_cli.core.text.detect import is_bystander

LONGEST_LIST = 256 * MIB
_OUTPUTS = {"raw", "dedup", "tokens", "manifests", "listings", "export", "report.html"}  # Of a workspace.


class Entry(NamedTuple):
    """One source that is known to be well formed: a URL, or an absolute path or glob."""

    source: str
    sha256: str | None = None


class Listing(Struct, frozen=True):
    """The files of a Hub source, kept on disk so that the Hub is asked once."""

    pinned: str
    files: list[SourceFile]
    version: int = 1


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


def read_entries(sources: Sequence[str], network: Network, folder: Path | None = None) -> list[Entry]:
    """Open the lists among the sources, and check every source before anything is fetched."""
    entries: list[Entry] = []
    for typed in map(os.fspath, sources):
        if not typed.strip():
            raise UsageError("a source is empty; give a list, a URL, a file, a folder or a glob")
        entry = Entry(typed) if typed == "-" else _entry(typed, folder or Path.cwd())
        if _is_list(entry.source):
            entries += _read_list(entry.source, network)
        else:
            entries.append(entry)
    if not entries:
        raise UsageError(f"there is no source in {some(map(public, sources))}; write one on each line")
    return entries


def _walk(path: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    if not os.path.isdir(path):
        yield path
        return
    for folder, folders, names in os.walk(path, onerror=fail, followlinks=True):
        if Path(folder).resolve() in Path(folder).parent.resolve().joinpath("_").parents:  # A link back up the tree.
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in names)


def _local_files(source: str) -> list[SourceFile]:
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    paths = sorted({path for match in matches for path in _walk(match)})
    for path in paths:
        if not os.path.isfile(path):
            raise CorpusError(f"{path} is not a regular file; save its content to one")
        if re.search("[\ud800-\udfff]", path):
            raise CorpusError(f"the name of {path!r} is not UTF-8; rename it")
    return [SourceFile(path, os.path.getsize(path)) for path in paths]


def _hub_listing(
    pins: Path, network: Network, allow_partial: bool, refresh: bool, answers: dict, source: str
) -> Listing:
    def path_of(spelling: str) -> Path:
        return pins / f"{fingerprint(http.hub_endpoint(), spelling, allow_partial)[:32]}.json"

    with locked(path_of(source).with_suffix(".lock")):
        listing = None if refresh else recall(path_of(source), Listing)
        if listing is None:
            listing = Listing(*hub.list_files(source, network, allow_partial, answers))
            for spelling in (listing.pinned, source):
                write_json(path_of(spelling), listing)
        return listing


def resolve(
    entries: Sequence[Entry],
    pins: Path,
    network: Network,
    *,
    allow_partial: bool = False,
    refresh: bool = False,
    commits: Sequence[str] = (),
    limit: int | None = None,
    failed: Callable[[str], None] | None = None,
    progress: Progress = silent,
) -> tuple[list[SourceFile], dict[str, str]]:
    """The files in order, each once, and the pinned spelling of each Hub source. Hub listings are kept in `pins`.

    A Hub source that names no revision takes that of the first file in `commits` from the same data set.
    With `failed`, a source that cannot be listed is told to it, and does not stop the others.
    """
    files: dict[str, SourceFile] = {}
    pinned: dict[str, str] = {}
    repeats, hub_listing = 0, partial(_hub_listing, pins, network, allow_partial, refresh, {})
    for source, sha256 in entries:
        scheme, root = scheme_of(source), source
        if limit and len(files) >= limit and scheme in ("hf", *STORES):
            continue
        try:
            if scheme == "hf":
                listing = hub_listing(hub.at_commit_of(source, commits))
                found, root, pinned[source] = listing.files, listing.pinned, listing.pinned
            elif scheme in STORES:
                found = stores.list_objects(source, network)
            else:
                found = [SourceFile(source)] if scheme else _local_files(source)
            found = _without_bystanders(found, root, progress)
            if sha256 and (len(found) > 1 or found[0].sha256 not in (None, sha256)):
                raise CorpusError("it is not the one file that has the sha256 given after it")
        except CorpusError as error:
            if not failed:
                raise CorpusError(f"{public(source)}: {error}") from None
            failed(f"{public(source)}: {error}")
            continue
        for file in found:
            key = unsigned(file.url) if scheme else os.path.realpath(file.url)
            repeats += key in files
            first = files.setdefault(key, file)
            if sha256:
                if first.sha256 not in (None, sha256):
                    raise UsageError(f"{file.source} is listed twice with different hashes; keep one")
                files[key] = replace(first, sha256=sha256)
    if repeats:
        progress(f"Files that are listed more than once are taken once ({repeats:,} repeats).")
    return list(files.values())[:limit], pinned


def _without_bystanders(found: list[SourceFile], source: str, progress: Progress) -> list[SourceFile]:
    """Leave out READMEs and the like, unless the source names that very file, and what a workspace has made."""

    @cache
    def is_output(path: str) -> bool:
        parent, name = os.path.split(path)
        if len(path) <= start + 1 or parent == path:
            return False
        return (name in _OUTPUTS and os.path.exists(f"{parent}/.lock")) or is_output(parent)

    start = len(re.split(r"[*?\[]", source)[0].rpartition("/")[0])
    if source.startswith("hf://"):
        start = max(start, len("/".join(found[0].url.split("/")[:5]))) if "//datasets/" in source else 0
    elif os.path.isdir(source):
        start = len(source)
    left_out = {
        file.url
        for file in found
        if file.url != source
        and (is_bystander(file.url[start:].lstrip("/")) or (file.is_local and is_output(file.url)))
    }
    if left_out:
        progress(f"Left out of {public(source)}, as not data: {some(sorted(map(os.path.basename, left_out)))}.")
    if len(left_out) == len(found):
        raise CorpusError("it holds no data files; check the path")
    return [file for file in found if file.url not in left_out]
