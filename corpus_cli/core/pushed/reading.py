"""Bring the manifests and files of a pushed workspace here. Nothing takes its name before it is checked."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from corpus_cli.core import checksums, overrides, token_files
from corpus_cli.core.chain import CURRENT, STAGES, Chain
from corpus_cli.core.errors import CorpusError, Words
from corpus_cli.core.files import sha256_of, write_bytes
from corpus_cli.core.lock import Lock
from corpus_cli.core.manifest import FilterManifest, M, Manifest, Stored, TokenizeManifest, check_version
from corpus_cli.core.manifest.base import decode
from corpus_cli.core.net.ranges import Changed
from corpus_cli.core.net.refusals import Missing, Refused
from corpus_cli.core.pushed import contents
from corpus_cli.core.pushed.contents import MANIFEST, File
from corpus_cli.core.pushed.places import Place
from corpus_cli.core.scratch import this_node
from corpus_cli.core.tasks import advance

STAGING = "pull.partial"  # The folder of transfers in flight, in the workspace.
MANIFEST_START = b'{\n  "version": '


class NotPushed(CorpusError):
    """There is no workspace at a URL, or none that this user may read."""


class Snapshot(NamedTuple):
    """Manifests that belong together, and the JSON files that hold them, by their paths. The last is tokenize's."""

    manifests: list[Manifest]
    json: dict[str, bytes]

    @property
    def last(self) -> TokenizeManifest:
        assert isinstance(self.manifests[-1], TokenizeManifest)
        return self.manifests[-1]


def parse(place: Place, path: str, data: bytes, kind: type[M]) -> M:
    name = f"{place.shown}/{path}"
    if not (manifest := decode(data, kind, name)):
        raise CorpusError(f"{name} was edited or is damaged: it does not match its own hash", "push it again")
    contents.check_paths(manifest, name)
    return manifest


def _optional(place: Place, path: str) -> bytes | None:
    """A bucket that may not be listed refuses to say that a file is missing."""
    with suppress(Refused):
        return place.read(path, b"{")
    return None


def last_manifest(place: Place, lock: Lock | None = None) -> Snapshot:
    """The newest manifest of the tokens, or the one that a lock names, if that was ever pushed there."""
    reason: Words = "what stands there is no manifest"
    try:
        data = place.read(MANIFEST, MANIFEST_START)
    except Refused as error:
        data, reason = None, error.problem if isinstance(error, Missing) else (error.problem, "; ", error.fix)
    if data is None:
        problem = (f"there is no pushed workspace to be read at {place.shown} ({MANIFEST}: ", reason, ")")
        raise NotPushed(problem, "check that it is the URL of the folder, and that `corpus push` has finished")
    manifest = parse(place, MANIFEST, data, TokenizeManifest)
    if lock and (wanted := lock.manifests.get(manifest.stage, "")) != manifest.sha256:
        path = contents.version_path(wanted)
        if wanted.isalnum() and (older := _optional(place, path)):
            data, manifest = older, parse(place, path, older, TokenizeManifest)
    if lock:
        lock.check(manifest)
    return Snapshot([manifest], {MANIFEST: data})


def with_earlier(place: Place, snapshot: Snapshot) -> Snapshot | None:
    """The same with the manifests that it was made from. None if the place now holds those of another push."""
    first = f"manifests/{STAGES[0].stage}.json"
    if not (data := _optional(place, first)):
        return snapshot  # A folder may hold the last manifest alone.
    download, found, later = parse(place, first, data, STAGES[0]), {first: data}, list(snapshot.manifests)
    for kind in reversed(STAGES[1:-1]):
        path = f"manifests/{kind.stage}.json"
        if later[0].parent != download.sha256 and (data := _optional(place, path)):
            later.insert(0, parse(place, path, data, kind))
            found[path] = data
    if snapshot.last.overrides or any(getattr(manifest, "restored", None) for manifest in later):
        paths = (f"manifests/{name}.json" for name in overrides.KINDS)
        found |= {path: data for path in paths if (data := _optional(place, path))}
    manifests, found = [download, *later], found | snapshot.json
    with tempfile.TemporaryDirectory() as folder:
        for path, data in found.items():
            write_bytes(Path(folder, path), data)
        return Snapshot(manifests, found) if Chain(Path(folder)).states[TokenizeManifest] == CURRENT else None


def plain_measures(place: Place, snapshot: Snapshot) -> list[Stored]:
    """The files that the push of an unfiltered workspace listed."""
    is_filtered = any(isinstance(manifest, FilterManifest) for manifest in snapshot.manifests)
    if is_filtered or not (data := _optional(place, contents.MEASURES)):
        return []
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        listed = msgspec.json.decode(data, type=contents.MeasureList)
        check_version(f"{place.shown}/{contents.MEASURES}", listed.version, 1)
        if all(contents.is_measures(file.path) for file in listed.files):
            return listed.files if listed.download == snapshot.manifests[0].sha256 else []
    raise CorpusError(f"{place.shown}/{contents.MEASURES} was edited or is damaged", "push the workspace again")


def size_of(file: File) -> int | None:
    return file[0].layout.file_bytes if isinstance(file, tuple) else None


def is_intact(root: Path, file: File) -> bool:
    if isinstance(file, tuple):
        return token_files.is_intact(root, *file)
    return sha256_of(root / contents.path_of(file)) == file.sha256


def _is_sound(staging: Path, root: Path, file: File) -> bool:
    """A token file's checksums are made here, by the pass that checks it."""
    if not isinstance(file, tuple):
        return is_intact(staging, file)
    try:
        checksums.write(staging, *file, checksums.path_of(root, file[0]))
    except checksums.DamagedTokens:
        return False
    return True


def stage_file(place: Place, root: Path, file: File) -> Path:
    """Fetch a file into the staging folder, check it, and return its path. The caller holds the workspace's lock."""
    path, staging = contents.path_of(file), root / STAGING / this_node()  # A lock may hold within one node alone.
    if (staging / path).exists() and _is_sound(staging, root, file):
        return staging / path
    for _ in range(2):  # The first try may have gone on from the bytes of another version.
        with suppress(Changed):
            place.fetch(path, size_of(file), staging / path)
            if _is_sound(staging, root, file):
                return staging / path
            (staging / path).unlink()
    raise CorpusError(f"{place.shown}/{path} does not match its manifest's hash", "push the workspace again to mend it")


def take_file(place: Place, root: Path, file: File) -> int | None:
    """Make the workspace hold a file. It returns the file's size if it had to be fetched."""
    if is_intact(root, file):
        if isinstance(file, tuple):
            checksums.ensure(root, *file)
        advance(size_of(file) or 0)
        return None
    staged, destination = stage_file(place, root, file), root / contents.path_of(file)
    destination.parent.mkdir(parents=True, exist_ok=True)
    return staged.replace(destination).stat().st_size
