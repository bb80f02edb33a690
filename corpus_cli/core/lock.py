"""Lock files: a data set's sources, settings and hashes, small enough to keep in git."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import write_json
from corpus_cli.core.manifest import (
    CIRCUMSTANCES,
    DedupManifest,
    DownloadManifest,
    Manifest,
    Restored,
    TokenizeManifest,
    check_version,
)
from corpus_cli.core.settings import DedupSettings, ReadSettings, TokenizeSettings

VERSION = 1


class LockedShard(Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    sha256: str


class Lock(Struct, frozen=True, forbid_unknown_fields=True):
    """In memory its local paths are absolute. In its file they start with ./ or ../ and lead from the file."""

    version: int
    manifests: dict[str, str]
    download: ReadSettings
    dedup: DedupSettings | None
    tokenize: TokenizeSettings
    tokenizer_sha256: str
    restored: list[Restored]
    shards: list[LockedShard]

    def check(self, manifest: Manifest) -> None:
        """Refuse a manifest that is not the locked one, and say what differs."""
        locked = self.manifests.get(manifest.stage)
        differences = self._differences(manifest)
        if differences or locked != manifest.sha256:
            differences = differences or [f"its hash is {manifest.sha256[:12]}, not {str(locked)[:12]}"]
            raise CorpusError(
                f"{manifest.stage} differs from the lock: {some(differences)}. Rebuild with `corpus build --lock FILE`,"
                " or, if the change is meant, work without the lock and run `corpus pin` again"
            )

    def _differences(self, manifest: Manifest) -> list[str]:
        assert isinstance(manifest, DownloadManifest | DedupManifest | TokenizeManifest)
        settings = getattr(self, manifest.stage)
        if settings is None:
            return ["the lock was made without dedup"]
        differences = [
            f"{name} is {value!r}, not {getattr(settings, name)!r}"
            for name, value in asdict(manifest.settings).items()
            if name not in CIRCUMSTANCES and value != getattr(settings, name)
        ]
        if isinstance(manifest, DownloadManifest):
            if len(manifest.shards) != len(self.shards):
                differences.append(f"there are {len(manifest.shards)} shards, not {len(self.shards)}")
            pairs = zip(manifest.shards, self.shards)
            differences += [f"{ours.source} has other content" for ours, its in pairs if ours.sha256 != its.sha256]
        elif isinstance(manifest, DedupManifest):
            if manifest.restored != self.restored:
                differences.append("other documents are restored")
        elif manifest.vocabulary.sha256 != self.tokenizer_sha256:
            differences.append(f"the tokenizer is {manifest.vocabulary.source}, not {self.tokenize.tokenizer}")
        return differences

    def _moved(self, folder: Path, to_file: bool) -> "Lock":
        def move(place: str) -> str:
            if to_file and place.startswith("/"):
                place = os.path.relpath(place, folder)
                return place if place.startswith("../") else f"./{place}"
            return os.path.normpath(folder / place) if not to_file and place.startswith(("./", "../")) else place

        return replace(
            self,
            dedup=self.dedup and replace(self.dedup, decontaminate=tuple(map(move, self.dedup.decontaminate))),
            tokenize=replace(self.tokenize, tokenizer=move(self.tokenize.tokenizer)),
            shards=[replace(shard, source=move(shard.source)) for shard in self.shards],
        )


def write_lock(path: Path, lock: Lock) -> None:
    write_json(path, lock._moved(path.resolve().parent, to_file=True))


def read_lock(path: str | os.PathLike[str]) -> Lock:
    path = Path(path)
    try:
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        check_version(path, fields.get("version"), VERSION)
        return msgspec.convert(fields, Lock)._moved(path.resolve().parent, to_file=False)
    except FileNotFoundError:
        raise CorpusError(f"there is no lock at {path}; write one with `corpus pin`") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CorpusError(f"{path} is not a valid lock ({error}); take it from git again, or `corpus pin`") from None
