"""What all manifests share: the records of their files, and the two hashes that vouch for them.

`sha256` names the data set. It leaves out where things came from and where they lie, so it holds on any machine.
`checksum` covers those too, and shows any edit.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, force_setattr, replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, sha256_of
from corpus_cli.core.origin import Origin
from corpus_cli.core.settings import DEFAULT_SUBSET, always

VERSION = 2
# Version 1's rule: these keys are left out of `sha256` at any depth. A new stage states its own identity instead.
CIRCUMSTANCES = frozenset(
    {"source", "path", "layout", "dedup", "memory", "decontaminate", "tokenizer", "eos_token", "bos_token", "engine"}
    | {"chat_template"}
)


class Record(Struct, frozen=True, omit_defaults=True):
    """As in `Settings`, a field at its default is neither stored nor hashed, unless that default is `always(...)`."""


class InSubset(Record, frozen=True, kw_only=True):
    subset: str = DEFAULT_SUBSET

    def __post_init__(self) -> None:
        force_setattr(self, "subset", sys.intern(self.subset))  # msgspec knows a default by its identity.


class RawShard(InSubset, frozen=True):
    name: str
    source: str
    path: str
    sha256: str
    raw_bytes: int
    origin: Origin | None = None  # Not hashed, like `source`.
    reading: str = ""
    files_left_out: int | None = None  # Of the whole subset, on its first shard. Not hashed.
    left_out_sha256: str = ""  # Of the rows that list those files. Not hashed.
    extractor: str = ""  # If it holds web pages: the release that extracts them.

    @property
    def can_be_discarded(self) -> bool:
        """A folder's documents cannot be fetched again one shard at a time."""
        return not (self.origin and self.origin.shares_limit)

    def ledger(self) -> dict[str, int]:
        left_out = {"files_left_out": self.files_left_out} if self.files_left_out else {}
        return {"shards": 1, "raw_bytes": self.raw_bytes, **left_out}


class Counts(Record, frozen=True):
    """What one pass over a shard found: records = documents + blank + bad."""

    records: int
    documents: int
    blank: int
    bad: int
    decompressed_bytes: int
    textless: tuple[tuple[str, int], ...] = ()  # Those of the blank records that are web captures, by reason.

    def ledger(self) -> dict[str, int]:
        lines = asdict(self)
        return lines | dict(lines.pop("textless"))


class Stored(Record, frozen=True):
    path: str
    sha256: str

    def is_intact(self, root: Path) -> bool:
        return sha256_of(root / self.path) == self.sha256


class Slice(Record, frozen=True):
    """The bytes of a table that hold one shard's rows."""

    start: int
    length: int
    sha256: str


class Table(NamedTuple):
    """One shard's rows in a stage's table of tombstones."""

    stage: str
    path: str
    place: Slice


class Layout(Record, frozen=True):
    """Where the arrays lie in an HDF5 file, and the hash of every byte of it that is not an id."""

    file_bytes: int
    tokens: int
    offsets: int
    records: int
    sha256: str
    mask: int | None = None


class Mask(Record, frozen=True):
    """The ids of a token file that are not trained: in how many ranges they lie, and how many they are."""

    ranges: int
    tokens: int


class TokenFile(Record, frozen=True):
    path: str
    token_count: int
    document_count: int
    sha256: str
    index_sha256: str
    layout: Layout
    mask: Mask | None = None  # Only in a file that holds a conversation. `index_sha256` covers its ranges.


class Vocabulary(Record, frozen=True):
    """A tokenizer as it shapes the ids. `sha256` is that of its tokenizer.json, or "bytes" for the built-in one."""

    source: str
    sha256: str
    size: int
    eos_token: str
    eos_id: int
    bos_token: str | None = always(None)
    bos_id: int | None = always(None)

    @property
    def dtype(self) -> str:
        return "<u2" if self.size <= 1 << 16 else "<u4"

    @property
    def identity(self) -> str:
        return fingerprint(self.sha256, self.eos_id, self.bos_id)


class Restored(Record, frozen=True):
    """A document that a user brought back or removed, tied to the content of its shard."""

    shard: str
    shard_sha256: str
    record: int


Vouched = RawShard | Stored | Vocabulary | tuple[TokenFile, Vocabulary]  # A file whose hash a manifest holds.


class Manifest(Record, frozen=True, kw_only=True):
    """Each kind also has `settings`, and `shards`: one entry for each raw shard, with its lines of the `ledger()`."""

    stage: ClassVar[str]
    is_shown_when_off: ClassVar[bool] = True
    circumstances: ClassVar[frozenset[str]] = CIRCUMSTANCES
    version: int = always(1)
    sha256: str = always("")
    checksum: str = always("")
    parent: str | None = always(None)
    libraries: dict[str, str] = always({})

    @classmethod
    def identity(cls, fields: dict[str, Any]) -> Any:
        """What `sha256` hashes, of the manifest's fields as JSON has them."""
        return _without(cls.circumstances, fields)

    @property
    def entries(self) -> Sequence[Any]:
        return self.shards  # type: ignore[attr-defined]

    @property
    def needs_version(self) -> int:
        """The first version that has all the fields in use. A manifest that needs no new one keeps its old hash."""
        return 1

    def vouched(self) -> list[Vouched]:
        """The files that `verify` checks and `prune` keeps."""
        raise NotImplementedError

    def pinned(self) -> dict[str, Any]:
        """This stage's fields of a lock."""
        raise NotImplementedError

    def applied(self, index: int) -> dict[str, Any]:
        """What this stage did to the documents of a shard, as fields of `core.shards.Shard`."""
        return {}


M = TypeVar("M", bound=Manifest)


def _without(keys: frozenset[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(keys, item) for key, item in value.items() if key not in keys}
    return [_without(keys, item) for item in value] if isinstance(value, list | tuple) else value


def _name(kind: type[Manifest], fields: dict[str, Any]) -> str:
    hashed = {key: value for key, value in fields.items() if key not in ("sha256", "checksum", "libraries")}
    return fingerprint(kind.stage, kind.identity(hashed))


def _checksum(fields: dict[str, Any]) -> str:
    return fingerprint({key: value for key, value in fields.items() if key not in ("checksum", "libraries")})


def seal(manifest: M) -> M:
    """The manifest with its version and both of its hashes filled in."""
    # Through the types and back, so that a threshold given as 1 is hashed as 1.0.
    manifest = msgspec.convert(msgspec.to_builtins(replace(manifest, version=manifest.needs_version)), type(manifest))
    fields = msgspec.to_builtins(manifest)
    fields["sha256"] = _name(type(manifest), fields)
    return replace(manifest, sha256=fields["sha256"], checksum=_checksum(fields))


def check_version(path: Path | str, found: object, known: int) -> None:
    if isinstance(found, int) and found > known:
        raise CorpusError(f"{path} has format version {found}, and this release reads up to {known}", "upgrade corpus")


def decode(data: bytes, kind: type[M], name: Path | str) -> M | None:
    """The manifest, or None if it does not match its own hashes."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        check_version(name, fields.get("version"), VERSION)
        if fields.get("checksum") == _checksum(fields) and fields.get("sha256") == _name(kind, fields):
            return msgspec.convert(fields, kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError):
        pass
    return None


def load(path: Path, kind: type[M]) -> M:
    if manifest := decode(path.read_bytes(), kind, path):
        return manifest
    raise CorpusError(
        f"{path} was edited or is damaged: it does not match its own hash. "
        f"Put the original back, or delete it and run `corpus {kind.stage}` again; finished work is reused"
    )
