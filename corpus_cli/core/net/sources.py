"""From well-formed sources to an ordered list of files."""

import glob
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, Flag, UsageError
from corpus_cli.core.folders import local, rules
from corpus_cli.core.folders.left_out import LeftOut, note, printable
from corpus_cli.core.folders.listing import as_file, check_name, shards_of
from corpus_cli.core.net import hub, stores
from corpus_cli.core.net.listings import Listing, Listings
from corpus_cli.core.net.lists import Entry
from corpus_cli.core.net.refusals import Exhausted
from corpus_cli.core.net.remote import Member, SourceFile
from corpus_cli.core.net.urls import STORES, public, scheme_of, unsigned
from corpus_cli.core.settings import Network, ReadSettings
from corpus_cli.core.tasks import Progress, silent


class Selection(NamedTuple):
    """How files are chosen from folders."""

    read: ReadSettings = ReadSettings()
    by_rules: bool = True  # False takes all but bystanders, unpacked, as locks and loader states of version 1 do.
    ignored: tuple[str, ...] = ()  # Local folders, each with its last slash.
    left_out: Callable[[list[LeftOut]], object] = silent


DEFAULT_SELECTION = Selection()


def _members(source: str, found: list[SourceFile]) -> tuple[str, list[Member]]:
    """Remote files, by their paths from the source's folder. A split's lead from the top of its data set."""
    top = "/".join(found[0].url.split("/")[:5]) + "/" if found and scheme_of(source) == "hf" else ""
    root = local.root_of(source) if glob.has_magic(source) else source.rstrip("/") + "/"
    root = root if all(file.url.startswith(root) for file in found) and len(root) >= len(top) else top
    return root, [Member(file.url[len(root) :], file.size or 0, remote=file) for file in found]


def _chosen(source: str, listing: Listing | None, selection: Selection, progress: Progress) -> list[SourceFile]:
    """The shards of a folder, a prefix, a glob or a split. Without a listing, it is local."""
    rows: list[LeftOut] = []
    shown, read = public(source), selection.read

    def leave_out(path: str, reason: str) -> None:
        rows.append(LeftOut(shown, printable(path), reason))

    if listing:
        root, members = _members(source, listing.files)
    else:
        root, members = local.files_under(source, selection.ignored, leave_out)
    is_split = source.startswith("hf://") and not source.startswith("hf://datasets/")
    if selection.by_rules and not is_split:
        files = shards_of(source, root, members, read, leave_out, progress)
    else:
        files = []
        for member in members:
            if reason := rules.reason_by_name(member.path, read):
                leave_out(member.path, reason)
            else:
                check_name(root, member.path)
                files.append(as_file(root, member))
    if rows:
        progress(note(shown, rows))
    if not files:
        globs = (", ", Flag("include"), " and ", Flag("exclude")) if read.include or read.exclude else ""
        raise CorpusError("it holds no data files", ("check the path", globs))
    for url in listing.left_out if listing else ():
        leave_out(url.removeprefix(root), "not data, or not in the data set's commonest format")
    selection.left_out(sorted(set(rows)))
    return files


def _local_file(path: str) -> SourceFile:
    if not os.path.isfile(path):
        raise CorpusError(f"{path} is not a regular file", "save its content to one")
    check_name("", path)
    return SourceFile(path, os.path.getsize(path))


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
    selection: Selection = DEFAULT_SELECTION,
) -> tuple[list[SourceFile], dict[str, str]]:
    """The files in order, each once, and the pinned spelling of each Hub source. Hub listings are kept in `pins`.

    A Hub source that names no revision takes that of the first file in `commits` from the same data set.
    With `failed`, a source that cannot be listed is told to it, and does not stop the others.
    """
    files: dict[tuple[str, int], SourceFile] = {}
    pinned: dict[str, str] = {}
    repeats, listings = 0, Listings(pins, network, allow_partial, refresh, progress)
    for source, sha256 in entries:
        scheme = scheme_of(source)
        if limit and len(files) >= limit and scheme in ("hf", *STORES):
            continue
        listing: Listing | None = None
        try:
            if scheme == "hf":
                listing = listings.of(hub.at_commit_of(source, commits), commits)
                pinned[source] = listing.pinned
            elif scheme in STORES:
                listing = Listing(source, stores.list_objects(source, network))
            elif scheme or (os.path.exists(source) and not os.path.isdir(source)):
                listing = Listing(source, [SourceFile(source) if scheme else _local_file(source)])
            if listing and [file.url for file in listing.files] == [listing.pinned]:
                found = listing.files
            else:
                found = _chosen(listing.pinned if listing else source, listing, selection, progress)
            if sha256 and (len(found) > 1 or found[0].pack or found[0].sha256 not in (None, sha256)):
                raise CorpusError("it is not the one file that has the sha256 given after it")
        except CorpusError as error:
            if not failed or isinstance(error, Exhausted):
                raise error.about(public(source)) from None
            failed(f"{public(source)}: {error}")
            continue
        for file in found:
            key = unsigned(file.url) if scheme else os.path.realpath(file.url), file.pack
            repeats += key in files
            first = files.setdefault(key, file)
            if sha256:
                if first.sha256 not in (None, sha256):
                    raise UsageError(f"{file.source} is listed twice with different hashes; keep one")
                files[key] = replace(first, sha256=sha256)
    if repeats:
        progress(f"Files that are listed more than once are taken once ({repeats:,} repeats).")
    return list(files.values())[:limit], pinned
