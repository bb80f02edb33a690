"""A workspace: its folders, its chain of manifests, and the lock that lets one command write at a time."""

import fnmatch
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from corpus_cli.core import manifest as manifests
from corpus_cli.core import overrides
from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.files import locked, user_path, write_bytes, write_json
from corpus_cli.core.lock import Lock, read_lock
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, M, Manifest, TokenizeManifest
from corpus_cli.core.scratch import SCRATCH_PATTERN, sweep, unique_name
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
        self.scratch = self.dedup / "scratch" / unique_name()
        self.listings = self.root / "listings"
        self._writing = False

    def __reduce__(self) -> tuple[type, tuple[Path], dict[str, Path]]:
        return Workspace, (self.root,), {"scratch": self.scratch}  # Tasks need the folders alone.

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

    @property
    def is_read_only(self) -> bool:
        return self.root.is_dir() and not os.access(self.root, os.W_OK)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer, and clear what a killed one left behind."""
        if self._writing:
            yield
            return
        if file := next((path for path in (self.root, *self.root.parents) if path.is_file()), None):
            raise CorpusError(f"{file} is a file, and a workspace is a folder", ("name a folder with ", Flag("dir")))
        if self.is_read_only:
            raise CorpusError(f"{self.root} is read-only, and this command writes there", "work on a copy of it")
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
            self.scratch = self.scratch.with_name(unique_name())  # A task that outlives its command keeps the old one.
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

    @contextmanager
    def studying(self) -> Iterator[Chain]:
        """`continuing`, for a command that publishes nothing. A read-only workspace has its scratch files elsewhere."""
        if not self.is_read_only:
            with self.continuing() as chain:
                yield chain
            return
        if (chain := self.chain()).has_tokens_alone:
            raise lacks_text(self.root)
        chain.require(DownloadManifest)
        with tempfile.TemporaryDirectory(prefix="corpus-") as folder, ExitStack() as stack:
            stack.callback(setattr, self, "scratch", self.scratch)
            self.scratch = Path(folder, "scratch")
            yield chain

    def _adopt_overrides(self, lock: Lock) -> None:
        for kind in overrides.KINDS:
            if getattr(lock, kind) and not overrides.recorded(self.root, kind):
                overrides.record(self.root, kind, getattr(lock, kind))

    def _sweep(self) -> None:
        sweep([*self.dedup.glob("scratch/*"), *self.root.glob("offers*.scratch")])
        for folder in (self.raw, self.pages, self.filter, self.dedup, self.tokens, self.manifests):
            for parent, _, names in os.walk(folder):  # Unlike `rglob`, it bears with folders that another node deletes.
                sweep(Path(parent, name) for name in fnmatch.filter(names, SCRATCH_PATTERN))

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
