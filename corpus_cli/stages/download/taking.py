"""Bring one shard into the workspace: by a link to what is there already, or by a transfer."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import link, locked, sha256_of, user_path
from corpus_cli.core.folders.left_out import LeftOut
from corpus_cli.core.folders.packing import stamp_of, write_pack
from corpus_cli.core.manifest import RawShard
from corpus_cli.core.net.fetch import fetch, held
from corpus_cli.core.net.ranges import describe
from corpus_cli.core.net.refusals import Exhausted
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.urls import is_http, is_redacted
from corpus_cli.core.origin import SHARD
from corpus_cli.core.receipts import cached
from corpus_cli.core.settings import DownloadSettings
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import advance
from corpus_cli.core.text.detect import refuse_stand_in
from corpus_cli.core.text.documents import check_start
from corpus_cli.core.text.records import Request, WrongField
from corpus_cli.core.web import pages
from corpus_cli.core.web.extractor import release_of
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download.surveying import Survey, survey


class Wanted(NamedTuple):
    name: str
    file: SourceFile
    settings: DownloadSettings
    earlier: RawShard | None  # A shard of the last manifest that has the hash wanted.
    is_first: bool  # Of its subset.


class Taken(NamedTuple):
    shard: RawShard
    fetched: int  # The bytes that crossed the network for it.
    left_out: list[LeftOut]
    notes: list[str]


class CannotFetch(CorpusError):
    """A raw file that was let go is not to be had as it was."""


class _Packed(Struct, frozen=True):
    stamp: str
    sha256: str
    left_out: list[tuple[str, str]]


def _take_pack(
    file: SourceFile, raw: Path, settings: DownloadSettings, received: Callable[[int], None]
) -> tuple[Path, _Packed]:
    """It is named by its files' sizes and times, so a second run reads none of them, and a changed one shows."""
    stamp = stamp_of(file)
    path = raw / f"{stamp[:12]}-{file.name}"

    def make() -> _Packed:
        return _Packed(stamp, *write_pack(file, path, settings.network, received))

    def is_intact(packed: _Packed) -> bool:
        return packed.stamp == stamp and sha256_of(path) == packed.sha256

    if file.members:
        packed, is_new = cached(raw / ".receipts" / f"{path.name}.json", _Packed, make, is_intact)
        advance(0 if is_new else file.size or 0)
        if file.sha256 in (None, packed.sha256):
            return path, packed
    problem = f"the files of its {file.name} have changed, or others have come or gone"
    raise CorpusError(problem, "put them back, or name the folder, with no lock, to take it as it is now")


def _take_local(file: SourceFile, destination: Path) -> str:
    path = Path(file.url)
    sha256 = sha256_of(path)
    if sha256 is None:
        raise CorpusError("there is no such file", "put it back, or give the sources again")
    if file.sha256 not in (None, sha256):
        problem = f"its sha256 is {sha256}, not {file.sha256}"
        raise CorpusError(problem, "to take it as it is now, list it without a hash")
    with path.open("rb") as stream:
        refuse_stand_in(b"" if file.is_document else stream.read(1024), file.name)
    link(path, destination)
    return sha256


def _take_remote(
    file: SourceFile, destination: Path, settings: DownloadSettings, received: Callable[[int], None]
) -> str:
    if is_redacted(file.url):
        raise CorpusError("its URL held secrets, which are never stored", "give the list of sources again")
    if settings.refresh and is_http(file.url):
        file = describe(file, settings.network)
    store = user_path(settings.cache_dir) / file.stored_name if settings.cache_dir else destination
    with locked(store.parent / ".receipts" / f"{store.name}.lock"):
        unproven = settings.refresh and not (file.validator or file.sha256 or file.git_oid)
        receipt = None if unproven else held(file, destination) or held(file, store)
        if not receipt:
            receipt = fetch(file, store, settings.network, resume_only=settings.resume_only, received=received)
            link(store, destination)
        elif store != destination and not held(file, destination):
            link(store, destination)
        return receipt.sha256


def put_back(shard: Shard, file: SourceFile, settings: DownloadSettings, received: Callable[[int], None]) -> None:
    """See that a raw file which may have been let go is there, with the bytes that it had."""
    file, destination = replace(file, sha256=shard.raw.sha256), shard.root / shard.raw.path
    try:
        if file.is_local:
            _take_local(file, destination)
        elif sha256_of(destination) != file.sha256:
            _take_remote(file, destination, replace(settings, refresh=False), received)
    except CorpusError as error:
        problem = ("it was let go by --discard-raw and is needed again, but ", error.problem)
        other = "if it has changed or gone for good, give `corpus download` the sources as they are now, with --refresh"
        raise CannotFetch(problem, (error.fix, "; " * bool(error.fix), other), file=file.source) from None


def _check_field(path: Path, wanted: Wanted, reading: str) -> None:
    """A wrong text field would fail every shard, so it stops the download. Other faults wait for the first reader."""
    if wanted.file.is_document:
        return
    origin = wanted.file.origin and replace(wanted.file.origin, role=SHARD)
    try:
        check_start(path, Request(wanted.file.source, wanted.settings.read, origin=origin, reading=reading))
    except CorpusError as error:
        if isinstance(error, WrongField):
            raise


def take(workspace: Workspace, wanted: Wanted) -> Taken | str:
    """The shard, or why it failed."""
    name, file, settings, earlier, is_first = wanted
    destination, fetched = workspace.raw / file.stored_name, 0

    def received(count: int) -> None:
        nonlocal fetched
        fetched += count
        advance(count)

    left_out: list[LeftOut] = []
    try:
        if earlier and not file.members and sha256_of(workspace.root / earlier.path) == earlier.sha256:
            sha256 = earlier.sha256
            if earlier.source == file.source or file.pack:
                destination = workspace.root / earlier.path
            link(workspace.root / earlier.path, destination)
        elif file.pack:
            destination, packed = _take_pack(file, workspace.raw, settings, received)
            sha256, left_out = packed.sha256, [LeftOut(file.source, *row) for row in packed.left_out]
        elif file.is_local:
            sha256 = _take_local(file, destination)
        else:
            sha256 = _take_remote(file, destination, settings, received)
        request = Request(file.source, settings.read, origin=file.origin, reading=file.reading)
        found = Survey() if file.pack else survey(destination, sha256, request)
    except Exhausted as error:
        raise error.about(file.source) from None
    except CorpusError as error:
        return str(error.about(file.source))
    reading = found.reading if file.reading is None else file.reading
    if is_first:
        _check_field(destination, wanted, reading)
    size = destination.stat().st_size
    advance(0 if fetched or file.members else size)
    path = workspace.relative(destination)
    extractor = release_of(settings.read.extractor) if found.has_warc or settings.read.extract_html else ""
    shard = RawShard(
        name, file.source, path, sha256, size, file.origin, reading, extractor=extractor, subset=settings.subset
    )
    if extractor:
        pages.drop_if_damaged(Shard(workspace.root, shard, settings.read))
    return Taken(shard, fetched, left_out + found.left_out, found.notes)
