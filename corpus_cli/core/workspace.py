"""A workspace: its folders, its chain of manifests, and the lock that lets one command write at a time."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from corpus_cli.core import manifest as manifests
from corpus_cli.core import overrides
from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import SCRATCH_PATTERN, locked, user_path, write_bytes, write_json
from corpus_cli.core.lock import Lock, read_lock
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, M, Manifest, TokenizeManifest
from corpus_cli.core.tables import lacks_text


class Workspace:
    """The folder that holds one data set, from its raw shards to its token shards.

    Args:
        root: The folder. The first download makes it.
        lock: A lock file, as `pin` writes them. The workspace then reads and publishes only the locked manifests.
    """

    def __init__(self, root: str | os.PathLike[str], lock: Lock | str | os.PathLike[str] | None = None) -> None:
        self.root = user_path(root).resolve()
        self.lock = lock if lock is None or isinstance(lock, Lock) else read_lock(lock)
        self.raw = self.root / "raw"
        self.pages = self.root / "pages"
        self.filter = self.root / "filter"
        self.dedup = self.root / "dedup"
        self.tokens = self.root / "tokens"
        self.manifests = self.root / "manifests"
        self.filtered = self.manifests / "filtered.csv"
        self.scratch = self.dedup / "scratch"
        self.offers = self.root / "offers.scratch"
        self.listings = self.root / "listings"
        self._writing = False

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Workspace, (self.root,)  # Tasks need the folders alone.

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    def relative(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def chain(self) -> Chain:
        """The manifests as they stand now."""
        return Chain(self.root, self.lock)

    def last(self, kind: type[M]) -> M | None:
        return self.chain().last(kind)

    def require(self, kind: type[M]) -> M:
        """The manifest that a stage last published, current or not. There must be one."""
        return self.chain().held(kind)

    def downloaded(self) -> DownloadManifest:
        """The download's manifest, which must be current."""
        return self.chain().require(DownloadManifest)

    def tokenized(self) -> TokenizeManifest:
        """The manifest of the token shards, which must be current."""
        return self.chain().require(TokenizeManifest)

    def remembered(self, kind: type[M]) -> M | None:
        """A stage's last manifest, even if the stage has been turned off since."""
        aside = self.chain().path(kind, "set-aside")
        return self.last(kind) or (manifests.load(aside, kind) if aside.exists() else None)

    def last_settings(self, kind: type[Manifest]) -> Any:
        """What a stage that is run without flags takes: the lock's settings, else its last ones, else None."""
        return getattr(self.lock, kind.stage) if self.lock else getattr(self.remembered(kind), "settings", None)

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
                raise CorpusError(f"another command is working in {self.root}", "wait for it, or choose another --dir")
            self._sweep()
            self._writing = True
            stack.callback(setattr, self, "_writing", False)
            yield
            self._sweep()  # A task that was retried leaves the files of its first try.

    @contextmanager
    def continuing(self, needs_text: bool = True) -> Iterator[Chain]:
        """`writing`, for a command that needs a finished download. A mistyped folder is not made."""
        if not self.manifests.is_dir():
            self.downloaded()
        if needs_text and self.chain().has_tokens_alone:
            raise lacks_text(self.root)
        with self.writing():
            if self.lock:
                self._adopt_overrides(self.lock)
            (chain := self.chain()).require(DownloadManifest)
            yield chain

    def _adopt_overrides(self, lock: Lock) -> None:
        for kind in overrides.KINDS:
            if getattr(lock, kind) and not overrides.recorded(self.root, kind):
                overrides.record(self.root, kind, getattr(lock, kind))

    def _sweep(self) -> None:
        for folder in (self.scratch, self.offers):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in (self.raw, self.pages, self.filter, self.dedup, self.tokens, self.manifests):
            for leftover in folder.rglob(SCRATCH_PATTERN):
                leftover.unlink(missing_ok=True)

    def begin(self, kind: type[Manifest]) -> None:
        """Mark a stage as under way until it publishes, so that `prune` leaves its finished tasks alone."""
        write_bytes(self.chain().path(kind, "unfinished"), b"")

    def seal(self, manifest: M) -> M:
        manifest = manifests.seal(manifest)
        if self.lock:
            self.lock.check(manifest)
        return manifest

    def publish(self, manifest: M) -> M:
        manifest, chain = self.seal(manifest), self.chain()
        write_json(chain.path(type(manifest)), manifest)
        if not isinstance(manifest, DownloadManifest):  # Its marker lists subsets, which finish one by one.
            chain.path(type(manifest), "unfinished").unlink(missing_ok=True)
        return manifest

    def set_dedup(self, is_on: bool) -> None:
        """Say whether `tokenize` waits for dedup. It changes no manifest's `sha256`."""
        if not is_on:
            self.set_dedup_aside()
        if (download := self.downloaded()).dedup != is_on:
            self.publish(replace(download, dedup=is_on))

    def set_dedup_aside(self) -> None:
        """After --no-dedup, the last verdicts are kept for their settings alone."""
        chain = self.chain()
        if chain.path(DedupManifest).exists() and not (self.lock and self.lock.dedup):
            chain.path(DedupManifest).replace(chain.path(DedupManifest, "set-aside"))
