"""Lock files: a data set's sources, settings and hashes, small enough to keep in git."""

import os
from pathlib import Path

import msgspec
from msgspec import field
from msgspec.structs import asdict, replace

from corpus_cli.core import overrides
from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import user_path, write_json
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.manifest import (
    DedupManifest,
    DownloadManifest,
    FilterManifest,
    Manifest,
    Restored,
    Subset,
    TokenizeManifest,
    check_version,
)
from corpus_cli.core.manifest.base import CIRCUMSTANCES, InSubset, Record
from corpus_cli.core.manifest.download import reads_of
from corpus_cli.core.origin import Origin
from corpus_cli.core.settings import DedupSettings, ReadSettings, Settings, TokenizeSettings

VERSION = 2
_BY_CONTENT = ("block_urls", "language_model", "python", "classifier")


class LockedShard(InSubset, frozen=True, forbid_unknown_fields=True):
    source: str
    sha256: str
    origin: Origin | None = None
    reading: str = ""
    extractor: str = ""


def _refuse(stage: str, differences: list[str]) -> None:
    if differences:
        raise CorpusError(
            f"{stage} differs from the lock: {some(differences)}. Rebuild with `corpus build --lock FILE`,"
            " or, if the change is meant, work without the lock and run `corpus pin` again"
        )


class Lock(Record, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """In memory its local paths are absolute. In its file those that start with ./ or ../ lead from the file."""

    version: int
    manifests: dict[str, str]
    download: ReadSettings
    subsets: list[Subset] = field(default_factory=list)
    filter: Filters | None = None
    filter_steps: Filters | None = None  # With hashes in place of the files and models.
    dedup: DedupSettings | None
    tokenize: TokenizeSettings
    tokenizer_sha256: str
    chat_template_sha256: str | None = None
    restored: list[Restored]
    removed: list[Restored] = field(default_factory=list)
    shards: list[LockedShard]
    discard_raw: bool = False

    @property
    def reads(self) -> dict[str, ReadSettings]:
        return reads_of(self.download, self.subsets, self.shards)

    @property
    def _overrides_sha256(self) -> str | None:
        return overrides.sha256_of(self.removed, self.restored if self.filter else [])

    def check(self, manifest: Manifest) -> None:
        """Refuse a manifest that is not the locked one, and say what differs."""
        stage, locked = manifest.stage, self.manifests.get(manifest.stage)
        self.check_settings(stage, manifest.pinned()[stage])
        _refuse(stage, self._differences(manifest))
        if manifest.parent and manifest.parent not in self.manifests.values():
            _refuse(stage, ["it was made from another download or other verdicts"])
        if manifest.sha256 != locked:
            _refuse(stage, [f"its hash is {manifest.sha256[:12]}, not {str(locked)[:12]}"])

    def check_settings(self, stage: str, settings: Settings | None) -> None:
        """Refuse settings that cannot give the locked manifest. None stands for a stage that is left out."""
        locked = getattr(self, stage)
        if isinstance(settings, Filters) and locked:
            return  # Its files count by their content, so `check_steps` judges it.
        if settings and locked:
            shaping = {name: value for name, value in asdict(settings).items() if name not in CIRCUMSTANCES}
            other = [name for name, value in shaping.items() if value != getattr(locked, name)]
            _refuse(stage, [f"{name} is {shaping[name]!r}, not {getattr(locked, name)!r}" for name in other])
        elif settings or locked:
            _refuse(stage, [f"the lock was made {'with' if locked else 'without'} {stage}"])

    def check_steps(self, steps: Filters) -> None:
        """Refuse a filter whose steps, lists, models or code are not the locked ones."""
        self.check_settings("filter", steps)
        locked, differences = self.filter_steps or Filters(), []
        for subset in self.reads:
            ours, its = asdict(steps.of(subset)), asdict(locked.of(subset))
            whose = f" for {subset}" * (len(self.reads) > 1)
            files = asdict((self.filter or Filters()).of(subset))
            for name in (name for name in ours if ours[name] != its[name]):
                if name in _BY_CONTENT and ours[name] and files[name]:  # Their hashes would tell the user nothing.
                    pinned = files[name] if isinstance(files[name], str) else some(files[name])
                    differences.append(f"{name}{whose} is not {pinned} as it was when pinned")
                else:
                    differences.append(f"{name}{whose} is {ours[name]!r}, not {its[name]!r}")
        _refuse("filter", differences)

    def _differences(self, manifest: Manifest) -> list[str]:
        differences = []
        if isinstance(manifest, DownloadManifest):
            if len(manifest.shards) != len(self.shards):
                differences.append(f"there are {len(manifest.shards)} shards, not {len(self.shards)}")
            pairs = zip(manifest.shards, self.shards)
            differences += [f"{ours.source} has other content" for ours, its in pairs if ours.sha256 != its.sha256]
            if manifest.subsets != self.subsets:
                differences.append("the subsets, or the flags that they are read with, are others")
        elif isinstance(manifest, FilterManifest):
            self.check_steps(manifest.steps)
        elif isinstance(manifest, DedupManifest) and manifest.restored != self.restored:
            differences.append("other documents are restored")
        elif isinstance(manifest, TokenizeManifest) and manifest.vocabulary.sha256 != self.tokenizer_sha256:
            ours, its = manifest.vocabulary.source, self.tokenize.tokenizer
            differences.append(f"the tokenizer is {ours}, not {its}" if ours != its else f"{its} has other tokens")
        elif isinstance(manifest, TokenizeManifest) and manifest.overrides != self._overrides_sha256:
            differences.append("other documents are restored, or removed by hand")
        elif isinstance(manifest, TokenizeManifest) and (template := manifest.template):
            differences += ["the chat template is another"] * (template.sha256 != self.chat_template_sha256)
        return differences

    def _moved(self, folder: Path, to_file: bool) -> "Lock":
        def move(place: str) -> str:
            # A path that shares no folder with the lock, such as a mount, does not move with the checkout.
            if to_file and place.startswith("/") and os.path.commonpath([place, folder]) != "/":
                place = os.path.relpath(place, folder)
                return place if place.startswith("../") else f"./{place}"
            return os.path.normpath(folder / place) if not to_file and place.startswith(("./", "../")) else place

        def moved(shard: LockedShard) -> LockedShard:
            origin = shard.origin and replace(shard.origin, folder=move(shard.origin.folder))
            return replace(shard, source=move(shard.source), origin=origin)

        template = self.tokenize.chat_template
        return replace(
            self,
            filter=self.filter and self.filter.mapped(lambda settings: settings.with_places(move)),
            dedup=self.dedup and replace(self.dedup, decontaminate=tuple(map(move, self.dedup.decontaminate))),
            tokenize=replace(
                self.tokenize, tokenizer=move(self.tokenize.tokenizer), chat_template=template and move(template)
            ),
            shards=list(map(moved, self.shards)),
        )


def write_lock(path: Path, lock: Lock) -> None:
    write_json(path, lock._moved(path.resolve().parent, to_file=True))


def read_lock(path: str | os.PathLike[str]) -> Lock:
    path = user_path(path)
    try:
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        check_version(path, fields.get("version"), VERSION)
        return msgspec.convert(fields, Lock)._moved(path.resolve().parent, to_file=False)
    except (FileNotFoundError, IsADirectoryError):
        raise CorpusError(f"there is no lock at {path}; write one with `corpus pin`") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorpusError(f"{path} is not a valid lock ({error}); take it from git again, or `corpus pin`") from None
