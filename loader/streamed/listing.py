"""The files of a raw source. One process asks the servers, and the rest read its answer from the cache."""

import os
import warnings
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.files import digest_ranges, fingerprint, locked
from corpus_cli.core.folders.left_out import LeftOut, note
from corpus_cli.core.folders.listing import as_file
from corpus_cli.core.net.http import hub_endpoint
from corpus_cli.core.net.lists import Entry, may_be_list, read_entries
from corpus_cli.core.net.ranges import describe_all
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.sources import Selection, resolve
from corpus_cli.core.net.urls import is_http, public, scheme_of, unsigned
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.settings import KIB, Network, require
from loader.source import Source

SAMPLE = 64 * KIB
PACK_SAMPLE = 16  # Files.
EXPECTED_REASONS = ("hidden", "about the data", "excluded", "not included", "a workspace's output")
CACHE_FOLDERS = (
    *("blocks", "locks", "listings", "tokenizers", "packing", "selections", "pushed", "checksums"),
    *("hosts", "kernels"),  # The command line shares the default cache.
)


class PinnedFiles(Struct, frozen=True):
    files: list[SourceFile]
    pins: dict[str, str]  # For each Hub source as typed, its spelling with a commit.
    version: int = 2  # Version 1 had no checksum.

    @property
    def identity(self) -> str:
        return fingerprint([_identity(file) for file in self.files])[:32]


def _identity(file: SourceFile) -> object:
    """What tells a file from another, wherever it lies. A local one is sampled, as hashing it would delay the start."""
    if file.pack:
        sample = file.members[:: 1 + len(file.members) // PACK_SAMPLE]
        paths = fingerprint([(member.path, member.size) for member in file.members])
        return paths, [_identity(as_file(file.root, member)) for member in sample]
    if file.is_local:
        with open(file.url, "rb") as stream:
            size = stream.seek(0, 2)
            return size, digest_ranges(stream, (0, SAMPLE), (max(0, size - SAMPLE), SAMPLE)).hexdigest()
    return file.sha256 or file.git_oid or (unsigned(file.url), file.size, file.validator)


def _warn(rows: list[LeftOut]) -> None:
    """There is no table to list them in. Those that anyone would expect to be left out are passed over."""
    if rows := [row for row in rows if row.reason not in EXPECTED_REASONS]:
        warnings.warn(note(rows[0].source, rows), stacklevel=1)


def list_source(
    source: Source, folder: Path, network: Network, pins: dict[str, str], by_rules: bool = True
) -> PinnedFiles:
    """`pins` holds Hub sources to the commits of an earlier run. Without `by_rules`, folders and tars are read as they
    were for a state of version 1."""
    listing = _listing(source, folder, network, pins, by_rules)
    return listing if by_rules else replace(listing, files=[replace(file, reading="") for file in listing.files])


def _listing(source: Source, folder: Path, network: Network, pins: dict[str, str], by_rules: bool) -> PinnedFiles:
    own = tuple(f"{folder.parent / name}/" for name in CACHE_FOLDERS)  # The cache may lie in a source's folder.

    def ask(entries: list[Entry]) -> PinnedFiles:
        spelt = [entry._replace(source=pins.get(entry.source, entry.source)) for entry in entries]
        selection = Selection(source.read, by_rules, tuple(f"{os.path.realpath(place)}/" for place in own), _warn)
        files, pinned = resolve(spelt, folder, network, allow_partial=source.allow_partial, selection=selection)
        files = [file for file in files if not (file.is_local and os.path.realpath(file.url).startswith(own))]
        require(files, f"{source.shown} holds no data files; check the path")
        files = describe_all(files, network, threads=8)
        return PinnedFiles(files, {a.source: pinned[b.source] for a, b in zip(entries, spelt) if b.source in pinned})

    read_lists = partial(read_entries, source.places, network, source.base_url, source.separator)
    has_remote_list = any(scheme_of(place) and may_be_list(place) for place in source.places)
    entries = [] if has_remote_list else read_lists()
    if entries and all(scheme_of(entry.source) in ("", "hf") for entry in entries):
        return ask(entries)  # Local files are looked at each time, and `resolve` keeps the Hub's answers.

    # URLs are stored by a stand-in, so that their secrets are not.
    urls = {fingerprint(unsigned(entry.source)): entry.source for entry in entries if is_http(entry.source)}
    stand_ins = {url: stand_in for stand_in, url in urls.items()}
    typed: list[object] = [(unsigned(entry.source), entry.sha256) for entry in entries]
    typed = typed or [*source.places, *filter(None, [source.base_url])]
    if by_rules and (len(urls) < len(entries) or not entries):  # Some of them may be folders.
        typed.append((source.text_field, source.read.include, source.read.exclude))
    path = folder / f"{fingerprint(hub_endpoint(), typed, pins, source.allow_partial)[:32]}.files.json"
    with locked(path.with_suffix(".lock")):
        # To drop a listing of version 1 could move a run to newer files.
        if stored := read_receipt(path, PinnedFiles, vouched=lambda listing: listing.version == 1):
            return replace(stored, files=[replace(file, url=urls.get(file.url, file.url)) for file in stored.files])
        listing = ask(entries or read_lists())
        files = [replace(file, url=stand_ins.get(file.url, file.url)) for file in listing.files]
        if all(public(file.url) == file.url for file in files):
            write_receipt(path, replace(listing, files=files))
        return listing
