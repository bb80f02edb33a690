"""A workspace: its folders, its chain of manifests, and the lock that lets one command write at a time."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from corpus_cli.core import manifest as manifests
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import SCRATCH_PATTERN, locked, recall, sha256_of, write_json
from corpus_cli.core.lock import Lock, read_lock
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, M, Manifest, RawShard, Stored, TokenizeManifest


class Workspace:
    """With a `lock`, it refuses to read or publish any manifest but the locked one."""

    def __init__(self, root: str | os.PathLike[str], lock: Lock | str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root).expanduser().resolve()
        self.lock = lock if lock is None or isinstance(lock, Lock) else read_lock(lock)
        self.raw = self.root / "raw"
        self.dedup = self.root / "dedup"
        self.tokens = self.root / "tokens"
        self.manifests = self.root / "manifests"
        self.scratch = self.dedup / "scratch"
        self.unfinished_download = self.manifests / "download.unfinished"
        self.dedup_set_aside = self.manifests / "dedup.set-aside"  # After --no-dedup, for its settings alone.
        self.listings = self.root / "listings"
        self._writing = False

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Workspace, (self.root,)  # Tasks need the folders alone.

    def relative(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer, and clear what a killed one left behind."""
        if self._writing:
            yield
            return
        with ExitStack() as stack:
            for _ in range(30):  # The workers of a killed command take a moment to follow it.
                try:
                    stack.enter_context(locked(self.root / ".lock", wait=False))
                    break
                except BlockingIOError:
                    time.sleep(0.1)
            else:
                raise CorpusError(f"another command is working in {self.root}; wait for it, or choose another --dir")
            self._sweep()
            self._writing = True
            stack.callback(setattr, self, "_writing", False)
            yield
            self._sweep()  # A task that was retried leaves the files of its first try.

    def _sweep(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.raw, self.dedup, self.tokens, self.manifests):
            for leftover in folder.rglob(SCRATCH_PATTERN):
                leftover.unlink(missing_ok=True)

    def manifest_path(self, kind: type[Manifest]) -> Path:
        return self.manifests / f"{kind.stage}.json"

    def last(self, kind: type[M]) -> M | None:
        """The manifest that a stage last published, current or not."""
        path = self.manifest_path(kind)
        return manifests.load(path, kind) if path.exists() else None

    def last_settings(self, kind: type[Manifest]) -> Any:
        """What a stage that is run without flags takes: the lock's settings, else its last ones, else None."""
        if self.lock:
            return getattr(self.lock, kind.stage)
        last: Any = self.last(kind)
        if not last and kind is DedupManifest and self.dedup_set_aside.exists():
            last = manifests.load(self.dedup_set_aside, kind)
        return last and last.settings

    def require(self, kind: type[M], parent: Manifest | None = None) -> M:
        manifest = self.last(kind)
        if manifest is None:
            command = "download SOURCE" if kind is DownloadManifest else kind.stage
            if not self.root.exists():
                raise CorpusError(f"there is no workspace at {self.root}; check it, or run `corpus download SOURCE`")
            raise CorpusError(f"{self.root} has no finished {kind.stage}; run `corpus {command}`, or check the folder")
        if parent and manifest.parent != parent.sha256:
            raise CorpusError(
                f"{self.manifest_path(kind)} is stale, as {parent.stage} has changed since; run `corpus {kind.stage}`"
            )
        if self.lock:
            self.lock.check(manifest)
        return manifest

    def downloaded(self) -> DownloadManifest:
        if self.unfinished_download.exists():
            raise CorpusError(f"the last download into {self.root} did not finish; run that `corpus download` again")
        return self.require(DownloadManifest)

    def judged(self, download: DownloadManifest) -> DedupManifest | None:
        """The verdicts on this download, or None after --no-dedup."""
        if not download.dedup and not self.manifest_path(DedupManifest).exists():
            return None
        manifest = self.require(DedupManifest, download)
        self.checked_table(manifest.tombstones, "dedup")
        return manifest

    def tokenized(self) -> TokenizeManifest:
        download = self.downloaded()
        return self.require(TokenizeManifest, self.judged(download) or download)

    def is_behind(self, tokens: TokenizeManifest) -> bool:
        """Whether an earlier stage has moved on since. It reads no more than the hashes, as loaders ask it."""
        download, dedup = (recall(self.manifest_path(kind), Manifest) for kind in (DownloadManifest, DedupManifest))
        if dedup and download and dedup.parent != download.sha256:
            return True
        parent = dedup or download
        return bool(parent and parent.sha256 != tokens.parent)

    def seal(self, manifest: M) -> M:
        manifest = manifests.seal(manifest)
        if self.lock:
            self.lock.check(manifest)
        return manifest

    def publish(self, manifest: M) -> M:
        manifest = self.seal(manifest)
        write_json(self.manifest_path(type(manifest)), manifest)
        return manifest

    def checked_shard(self, shard: RawShard) -> Path:
        """The path of a raw shard whose bytes are the ones that the manifest vouches for."""
        return self._checked(shard.path, shard.sha256, f"shard {shard.name}", "download")

    def checked_table(self, table: Stored, stage: str) -> Path:
        return self._checked(table.path, table.sha256, "the table", stage)

    def _checked(self, relative: str, sha256: str, what: str, stage: str) -> Path:
        path = self.root / relative
        found = sha256_of(path)
        if found != sha256:
            state = "is missing" if found is None else "has changed: its sha256 is not the manifest's"
            raise CorpusError(f"{what} ({path}) {state}; run `corpus {stage}` to mend it")
        return path
