"""The stages in order, and the one test of which are current.

A stage is current if its manifest was made from the current manifest of the stage before it, and from the same
overrides. Stages that are off are passed over. So a change anywhere makes all that follows it stale.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from corpus_cli.core import overrides
from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import recall
from corpus_cli.core.lock import Lock
from corpus_cli.core.manifest import (
    DEFAULT_SUBSET,
    DedupManifest,
    DownloadManifest,
    FilterManifest,
    M,
    Manifest,
    Restored,
    TokenizeManifest,
    load,
)
from corpus_cli.core.unfinished import unfinished_downloads

STAGES: tuple[type[Manifest], ...] = (DownloadManifest, FilterManifest, DedupManifest, TokenizeManifest)
CURRENT, STALE, UNFINISHED, NOT_RUN, OFF = "current", "stale", "unfinished", "not run", "off"


class _Head(Struct):
    """As much of a manifest as its state depends on. A loader reads no more of the stages before the last."""

    sha256: str
    parent: str | None
    dedup: bool = True
    restored: list[Restored] | None = None
    overrides: str | None = None


class Chain:
    """A workspace's manifests as they stand now. With a `lock`, it gives out none but the locked ones."""

    def __init__(self, root: Path, lock: Lock | None = None) -> None:
        self.root, self.lock = root, lock
        self._loaded: dict[type[Manifest], Any] = {}
        self._overridden: dict[overrides.Kind, list[Restored]] = {}

    def path(self, kind: type[Manifest], suffix: str = "json") -> Path:
        return self.root / "manifests" / f"{kind.stage}.{suffix}"

    def last(self, kind: type[M]) -> M | None:
        """The manifest that a stage last published, current or not."""
        if kind not in self._loaded:
            self._loaded[kind] = load(self.path(kind), kind) if self.path(kind).exists() else None
        return self._loaded[kind]

    @cached_property
    def has_tokens_alone(self) -> bool:
        """Whether the text was left behind, as it is by `corpus pull`."""
        return self.path(TokenizeManifest).exists() and not (self.root / "raw").exists()

    def _head(self, kind: type[Manifest]) -> Any:
        return self._loaded.get(kind) or recall(self.path(kind), _Head) or self.last(kind)

    def overridden(self, kind: overrides.Kind) -> list[Restored]:
        """The documents of this download that a user restored, or removed."""
        if kind not in self._overridden:
            groups = overrides.recorded(self.root, kind)
            download = groups and self.last(DownloadManifest)
            self._overridden[kind] = overrides.in_force(groups, download) if download else []
        return self._overridden[kind]

    def tell_of_lapses(self, tell: Callable[[str], object]) -> None:
        for kind in overrides.KINDS:
            if lapsed := overrides.lapsed(overrides.recorded(self.root, kind), self.held(DownloadManifest)):
                names = some(f"{entry.shard}:{entry.record}" for entry in lapsed)
                tell(f"Not {kind}, as their shards have changed or left the list: {names}.")

    @cached_property
    def overrides_sha256(self) -> str | None:
        """Of the overrides that no table of tombstones holds."""
        removed = self.overridden("removed")
        restored = self.overridden("restored") if self.path(FilterManifest).exists() else []
        return overrides.sha256_of(removed, restored)

    def _own_state(self, kind: type[Manifest], head: Any, download: Any) -> str | None:
        """What a stage's own rule says, whatever its parent."""
        if kind is DownloadManifest and (not head or unfinished_downloads(self.root)):
            return UNFINISHED
        if kind is FilterManifest and self.path(kind, "unfinished").exists():
            return UNFINISHED  # Later stages must not take text that the interrupted run was to remove or mask.
        if kind is FilterManifest and not head:
            return OFF
        if kind is DedupManifest and not head and download and not download.dedup:
            return OFF
        if kind is DedupManifest and head and head.restored != self.overridden("restored"):
            return STALE
        if kind is TokenizeManifest and head and head.overrides != self.overrides_sha256:
            return STALE
        return None if head else NOT_RUN

    @cached_property
    def states(self) -> dict[type[Manifest], str]:
        states: dict[type[Manifest], str] = {}
        heads = {kind: self._head(kind) for kind in STAGES}
        parent, is_unbroken = None, True
        for kind, head in heads.items():
            state = self._own_state(kind, head, heads[DownloadManifest])
            states[kind] = state or (CURRENT if is_unbroken and head.parent == parent else STALE)
            if states[kind] != OFF:
                parent, is_unbroken = head and head.sha256, states[kind] == CURRENT
        return states

    def is_behind(self, kind: type[Manifest]) -> bool:
        """Whether earlier stages have moved on since this one ran. A folder may hold the last manifest alone."""
        return self.path(STAGES[0]).exists() and self.states[kind] != CURRENT

    def current(self) -> list[Manifest]:
        """The manifests that are current, in order."""
        return [self.held(kind) for kind, state in self.states.items() if state == CURRENT]

    def held(self, kind: type[M]) -> M:
        """The manifest that a stage last published, current or not. There must be one."""
        if not (manifest := self.last(kind)):
            if not self.root.exists():
                raise CorpusError(f"there is no workspace at {self.root}", "check it, or run `corpus download SOURCE`")
            command = f"corpus {kind.stage}" + " SOURCE" * (kind is STAGES[0])
            raise CorpusError(f"{self.root} has no finished {kind.stage}", f"run `{command}`, or check the folder")
        if self.lock:
            self.lock.check(manifest)
        return manifest

    def before(self, kind: type[Manifest]) -> list[Manifest]:
        """What a stage is made from: the manifests of the stages before it that are on. All must be current."""
        return [self._current(earlier) for earlier in STAGES[: STAGES.index(kind)] if self.states[earlier] != OFF]

    def require(self, kind: type[M]) -> M:
        """A stage's manifest, which must be current."""
        self.before(kind)
        return self._current(kind)

    def _current(self, kind: type[M]) -> M:
        if kind is DownloadManifest and (subsets := list(unfinished_downloads(self.root))):
            which = f" (of {some(subsets)})" * (subsets != [DEFAULT_SUBSET])
            back = ", or run it with no source to go back to the last that finished" * self.path(kind).exists()
            problem = f"the last download into {self.root}{which} did not finish"
            raise CorpusError(problem, f"run that `corpus download` again{back}")
        if kind is FilterManifest and self.states[kind] == UNFINISHED:
            back = "with no flag, to go back to the last that did" if self.last(kind) else "with --clear, to do without"
            raise CorpusError(
                f"the last filter of {self.root} did not finish", f"run it again, or `corpus filter` {back}"
            )
        if self.last(kind) and self.states[kind] != CURRENT:
            problem = f"{self.path(kind)} is stale, as what it was made from has changed since"
            raise CorpusError(problem, f"run `corpus {kind.stage}`")
        return self.held(kind)
