"""From well-formed sources to an ordered list of files."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, UsageError, some
from corpus_cli.core.net import hub, stores
from corpus_cli.core.net.listings import Listings
from corpus_cli.core.net.lists import Entry
from corpus_cli.core.net.refusals import Exhausted
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.urls import STORES, public, scheme_of, unsigned
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import Progress, silent
from corpus_cli.core.text.detect import is_bystander

_OUTPUTS = {"raw", "filter", "dedup", "tokens", "manifests", "listings", "export", "report.html"}  # Of a workspace.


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
    repeats, listings = 0, Listings(pins, network, allow_partial, refresh, progress)
    for source, sha256 in entries:
        scheme, root = scheme_of(source), source
        if limit and len(files) >= limit and scheme in ("hf", *STORES):
            continue
        try:
            if scheme == "hf":
                listing = listings.of(hub.at_commit_of(source, commits), commits)
                found, root, pinned[source] = listing.files, listing.pinned, listing.pinned
            elif scheme in STORES:
                found = stores.list_objects(source, network)
            else:
                found = [SourceFile(source)] if scheme else _local_files(source)
            found = _without_bystanders(found, root, progress)
            if sha256 and (len(found) > 1 or found[0].sha256 not in (None, sha256)):
                raise CorpusError("it is not the one file that has the sha256 given after it")
        except CorpusError as error:
            if not failed or isinstance(error, Exhausted):
                raise error.about(public(source)) from None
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
