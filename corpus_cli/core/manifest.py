"""Manifests: what each stage made, and the two hashes that vouch for it.

`sha256` names the data set. It leaves out where things came from and where they lie, so it holds on any machine.
`checksum` covers those too, and shows any edit.
"""

from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.settings import DedupSettings, ReadSettings, TokenizeSettings

VERSION = 1
CIRCUMSTANCES = frozenset(
    {"source", "path", "layout", "dedup", "memory", "decontaminate", "tokenizer", "eos_token", "bos_token", "engine"}
)


class RawShard(Struct, frozen=True):
    name: str
    source: str
    path: str
    sha256: str
    raw_bytes: int


class Counts(Struct, frozen=True):
    """What one pass over a shard found: records = documents + blank + bad."""

    records: int
    documents: int
    blank: int
    bad: int
    decompressed_bytes: int


class Stored(Struct, frozen=True):
    path: str
    sha256: str


class Slice(Struct, frozen=True):
    """The bytes of a table that hold one shard's rows."""

    start: int
    length: int
    sha256: str


class Layout(Struct, frozen=True):
    """Where the three arrays lie in an HDF5 file, and the hash of every byte of it that is not an id."""

    file_bytes: int
    tokens: int
    offsets: int
    records: int
    sha256: str


class TokenFile(Struct, frozen=True):
    path: str
    token_count: int
    document_count: int
    sha256: str
    index_sha256: str
    layout: Layout


class Vocabulary(Struct, frozen=True):
    """A tokenizer as it shapes the ids. `sha256` is that of its tokenizer.json, or "bytes" for the built-in one."""

    source: str
    sha256: str
    size: int
    eos_token: str
    eos_id: int
    bos_token: str | None = None
    bos_id: int | None = None

    @property
    def dtype(self) -> str:
        return "<u2" if self.size <= 1 << 16 else "<u4"

    @property
    def identity(self) -> str:
        return fingerprint(self.sha256, self.eos_id, self.bos_id)


class JudgedShard(Struct, frozen=True):
    name: str
    source: str
    counts: Counts
    duplicates: int
    contaminated: int
    tombstones: Slice

    @property
    def removed(self) -> int:
        return self.duplicates + self.contaminated


class TokenShard(Struct, frozen=True):
    name: str
    source: str
    counts: Counts
    train: TokenFile
    validation: TokenFile | None = None

    @property
    def files(self) -> list[TokenFile]:
        return [self.train, self.validation] if self.validation else [self.train]


class Restored(Struct, frozen=True):
    """A document that a user brought back, tied to the content of its shard."""

    shard: str
    shard_sha256: str
    record: int


class Manifest(Struct, frozen=True):
    stage: ClassVar[str]
    version: int = VERSION
    sha256: str = ""
    checksum: str = ""
    parent: str | None = None
    libraries: dict[str, str] = {}


class DownloadManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "download"
    settings: ReadSettings
    dedup: bool
    shards: list[RawShard]


class DedupManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "dedup"
    settings: DedupSettings
    evaluation_sets: list[Stored]
    restored: list[Restored]
    tombstones: Stored
    skipped: Stored
    shards: list[JudgedShard]

    @property
    def documents(self) -> int:
        return sum(shard.counts.documents for shard in self.shards)

    @property
    def removed(self) -> int:
        return sum(shard.removed for shard in self.shards)


class TokenizeManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "tokenize"
    settings: TokenizeSettings
    vocabulary: Vocabulary
    skipped: Stored | None  # Only without dedup, when this is the first pass that reads the shards.
    shards: list[TokenShard]

    def files(self, split: str) -> list[TokenFile]:
        return [file for shard in self.shards if (file := getattr(shard, split))]

    @property
    def documents(self) -> int:
        return sum(file.document_count for shard in self.shards for file in shard.files)

    @property
    def tokens(self) -> int:
        return sum(file.token_count for shard in self.shards for file in shard.files)


M = TypeVar("M", bound=Manifest)


def _content(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _content(item) for key, item in value.items() if key not in CIRCUMSTANCES}
    return [_content(item) for item in value] if isinstance(value, list | tuple) else value


def _name(stage: str, fields: dict[str, Any]) -> str:
    hashed = {key: value for key, value in fields.items() if key not in ("sha256", "checksum", "libraries")}
    return fingerprint(stage, _content(hashed))


def _checksum(fields: dict[str, Any]) -> str:
    return fingerprint({key: value for key, value in fields.items() if key not in ("checksum", "libraries")})


def seal(manifest: M) -> M:
    """The manifest with both of its hashes filled in."""
    # Through the types and back, so that a threshold given as 1 is hashed as 1.0.
    manifest = msgspec.convert(msgspec.to_builtins(manifest), type(manifest))
    fields = msgspec.to_builtins(manifest)
    fields["sha256"] = _name(manifest.stage, fields)
    return replace(manifest, sha256=fields["sha256"], checksum=_checksum(fields))


def check_version(path: Path | str, found: object, known: int) -> None:
    if isinstance(found, int) and found > known:
        raise CorpusError(f"{path} has format version {found}, and this release reads up to {known}; upgrade corpus")


def load(path: Path, kind: type[M]) -> M:
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        check_version(path, fields.get("version"), VERSION)
        if fields.get("checksum") == _checksum(fields) and fields.get("sha256") == _name(kind.stage, fields):
            return msgspec.convert(fields, kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    raise CorpusError(
        f"{path} was edited or is damaged: it does not match its own hash. "
        f"Put the original back, or delete it and run `corpus {kind.stage}` again; finished work is reused"
    )
