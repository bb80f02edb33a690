"""Open a pushed workspace.

Its manifest and tokenizer are copied to a folder of the cache that is named by the manifest's checksum, so the rest of
the loader sees a workspace that never changes. `where=` adds the columns to it, and the Hub adds the token files.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

from corpus_cli.core import checksums
from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import locked, write_bytes
from corpus_cli.core.lock import Lock, read_lock
from corpus_cli.core.manifest import FilterManifest, Stored, TokenizeManifest, Vocabulary
from corpus_cli.core.net.ranges import open_range
from corpus_cli.core.net.refusals import Refused
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import Unreachable, retry
from corpus_cli.core.net.urls import public
from corpus_cli.core.pushed import contents, reading
from corpus_cli.core.pushed.contents import MANIFEST, File
from corpus_cli.core.pushed.places import Place
from corpus_cli.core.pushed.reading import NotPushed, Snapshot
from corpus_cli.core.tasks import stopping
from corpus_cli.core.workspace import Workspace
from loader.options import Options, cache_errors
from loader.remote import finding
from loader.remote.fetcher import Fetcher
from loader.remote.ranged import RemoteArray, RemoteFile
from loader.source import Source
from loader.stored.checked import CheckedArray, LocalFile
from loader.stored.token_array import ShardFile
from loader.stored.workspaces import Prepared, Workspaces, chosen_files

TRANSFERS = 8  # Whole files at a time.


class _CachedFile(LocalFile):
    __slots__ = ()

    def fault(self, problem: str) -> CorpusError:
        return CorpusError(f"{self.path} {problem}", "delete it, and the loader fetches it again when it next opens")


def _each(task: Callable[[File], object], files: Sequence[File]) -> None:
    stop = threading.Event()

    def one(file: File) -> None:
        with stopping(stop):
            task(file)

    with ThreadPoolExecutor(TRANSFERS, "corpus-pull") as pool:
        try:
            list(pool.map(one, files))
        finally:
            stop.set()


def _hold(place: Place, root: Path, files: Sequence[File]) -> None:
    """One process fetches what the cache lacks, and the others wait. A file is checked before it takes its name."""

    def lacking() -> list[File]:
        return [file for file in files if not (root / contents.path_of(file)).exists()]

    if lacking():
        with locked(root / ".lock"):
            _each(partial(reading.take_file, place, root), lacking())


def _hold_columns(place: Place, root: Path, snapshot: Snapshot) -> None:
    """What `where=` reads. The manifests go last, so they show that the rest is there."""
    is_held = (root / contents.EARLIER[0]).exists()
    if is_held and Chain(root).path(FilterManifest).exists():
        return  # Without a filter, a later push may bring more columns for the same tokens.
    whole = reading.with_earlier(place, snapshot)
    if not whole or len(whole.manifests) == 1:
        if is_held:
            return
        raise CorpusError(
            f"where= needs the manifests and columns that these tokens were made from, and {place.shown} lacks them",
            "push that workspace there again, or wait for the push that is under way",
        )
    files = [*contents.files_of(whole.manifests[:-1]), *reading.plain_measures(place, whole)]
    _hold(place, root, [file for file in files if isinstance(file, Stored) and contents.is_optional(file)])
    for path, data in [] if is_held else reversed(whole.json.items()):
        write_bytes(root / path, data)


def _check_ranges(place: Place, file: ShardFile) -> None:
    """A server that ignores ranges would send half a shard for each row."""
    url = place.url_of(file.file.path + checksums.SUFFIX)

    def attempt() -> int:
        with open_range(SourceFile(url), place.network, 1, 2) as reply:
            return reply.start

    try:
        start = retry(attempt, place.network)
    except Refused as error:
        fix = "run `corpus tokenize` in that workspace, which adds them and redoes nothing, or `corpus push` it"
        raise CorpusError(("its checksums are not to be had (", error.problem, ")"), fix, file=public(url)) from None
    if start != 1:
        raise CorpusError(
            f"the server of {place.shown} does not serve ranges", "use one that does, or `corpus pull` it"
        )


class Remotes:
    """Opens a loader's sources that are URLs. It asks once for each one's manifest, so all its subsets agree."""

    def __init__(self, options: Options, workspaces: Workspaces, is_lone_source: bool) -> None:
        self._options, self._workspaces = options, workspaces
        self._lacks_tokenizer = is_lone_source and not options.tokenizer
        self._fetcher, self._raw = Fetcher(options.network), finding.RawNotes(options.cache_folder)
        self._snapshots: dict[tuple[str, str | None], Snapshot] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._fetcher.close()  # A loader that is not yet looped over has no threads, and is safe to fork.
        if failure:
            self._raw.take_back()

    def _root(self, manifest: TokenizeManifest) -> Path:
        return self._options.cache_folder / "pushed" / manifest.checksum[:32]

    def _ask(self, place: Place, lock: Lock | None) -> Snapshot:
        """What came from the Hub is in the cache, and serves while the Hub is out of reach."""
        last = finding.note_path(self._options.cache_folder, place, "json")
        try:
            snapshot = reading.last_manifest(place, lock)
        except Unreachable as error:
            if place.scheme != "hf" or not last.exists():
                raise
            warnings.warn(f"{error}. The loader takes the data set that it found there last", stacklevel=1)
            manifest = reading.parse(place, MANIFEST, data := last.read_bytes(), TokenizeManifest)
            return Snapshot([manifest], {MANIFEST: data})
        if place.scheme == "hf" and not (last.exists() and last.read_bytes() == snapshot.json[MANIFEST]):
            write_bytes(last, snapshot.json[MANIFEST])
        return snapshot

    def _snapshot(self, place: Place, lock: Lock | None) -> Snapshot:
        key = place.url, lock.manifests.get("tokenize") if lock else None
        if key not in self._snapshots:
            self._snapshots[key] = self._ask(place, lock)
        if lock:
            lock.check(self._snapshots[key].last)
        return self._snapshots[key]

    def _find(self, place: Place, source: Source) -> Snapshot | None:
        lock = read_lock(source.lock) if source.lock else None
        if self._lacks_tokenizer or self._options.split != "train" or source.subset or source.where or lock:
            try:
                return self._snapshot(place, lock)
            except NotPushed as error:
                raw = (
                    ". If it is raw text: a raw source needs a tokenizer, and has no subset, where, lock or validation"
                )
                raise UsageError(error.problem, (error.fix, raw, " split")) from None
        if self._raw.has(place):
            return None
        with self._raw.asking(place):
            if self._raw.has(place):
                return None
            try:
                return self._snapshot(place, lock)
            except NotPushed:
                finding.refuse_unfinished(place)
                self._raw.add(place)
            except Unreachable:
                if not self._raw.was_listed(place):
                    raise
            return None

    def open(self, source: Source) -> Prepared | None:
        """None if it is raw text."""
        options = self._options
        if len(source.places) > 1 or not (place := finding.place_of(source.places[0], options.network)):
            return None
        if not place.scheme:
            is_workspace = Source(place.url).is_workspace
            return self._workspaces.open(place.url, options.split, source.lock, source.subset) if is_workspace else None
        with cache_errors(options.cache_folder):
            snapshot = self._find(place, source)
            return self._prepared(place, snapshot, source) if snapshot else None

    def _prepared(self, place: Place, snapshot: Snapshot, source: Source) -> Prepared:
        manifest, options = snapshot.last, self._options
        root, vocabulary = self._root(manifest), manifest.vocabulary
        chosen = chosen_files(manifest, options.split, source.subset, place.shown)
        if not (root / MANIFEST).exists():
            write_bytes(root / MANIFEST, snapshot.json[MANIFEST])
        _hold(place, root, [file for file in contents.files_of([manifest]) if isinstance(file, Vocabulary)])
        if source.where:
            _hold_columns(place, root, snapshot)
        array: CheckedArray
        if place.scheme == "hf":  # Its rate limits allow a few requests a second.
            _hold(place, root, [(file, vocabulary) for file, *_ in chosen])
            array = CheckedArray([_CachedFile(root, *shard, vocabulary, options) for shard in chosen], vocabulary)
        else:
            files: list[ShardFile] = [RemoteFile(root, *shard, vocabulary, place, self._fetcher) for shard in chosen]
            _check_ranges(place, files[0])
            array = RemoteArray(files, vocabulary, place, self._fetcher)
        return Prepared(Workspace(root), manifest.sha256, array, manifest)
