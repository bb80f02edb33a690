"""The ledger from records to tokens, and which stages are stale."""

from typing import NamedTuple

from msgspec import Struct

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, TokenizeManifest
from corpus_cli.core.workspace import Workspace


class Chain(NamedTuple):
    """The manifests that are current."""

    download: DownloadManifest | None
    dedup: DedupManifest | None
    tokenize: TokenizeManifest | None


class Stage(Struct, frozen=True):
    state: str  # current, stale, unfinished, off, or not run
    manifest_sha256: str | None


class Status(Struct, frozen=True):
    stages: dict[str, Stage]
    ledger: dict[str, int]
    next: str | None


def survey(workspace: Workspace) -> tuple[Chain, dict[str, Stage]]:
    if not workspace.raw.is_dir() and not workspace.manifests.is_dir():
        raise CorpusError(f"{workspace.root} is no workspace; start one with `corpus download SOURCE`, or check --dir")
    last = Chain(workspace.last(DownloadManifest), workspace.last(DedupManifest), workspace.last(TokenizeManifest))
    download = None if workspace.unfinished_download.exists() else last.download
    is_off = bool(download and not download.dedup and not last.dedup)
    dedup = last.dedup if download and last.dedup and last.dedup.parent == download.sha256 else None
    parent = download if is_off else dedup
    tokens = last.tokenize if parent and last.tokenize and last.tokenize.parent == parent.sha256 else None
    chain = Chain(download, dedup, tokens)
    stages = {
        name: Stage("current" if current else "stale" if held else "not run", held.sha256 if held else None)
        for name, current, held in zip(Chain._fields, chain, last)
    }
    if not download:
        stages["download"] = Stage("unfinished", None)
    if is_off:
        stages["dedup"] = Stage("off", None)
    return chain, stages


def ledger(chain: Chain) -> dict[str, int]:
    """records = blank + bad + documents, and documents = duplicates + contaminated + kept."""
    download, dedup, tokens = chain
    lines: dict[str, int] = {}
    if download:
        lines |= {"shards": len(download.shards), "raw_bytes": sum(shard.raw_bytes for shard in download.shards)}
    if first_pass := dedup or tokens:
        for name in ("decompressed_bytes", "records", "blank", "bad", "documents"):
            lines[name] = sum(getattr(shard.counts, name) for shard in first_pass.shards)
        if dedup:
            lines["duplicates"] = sum(shard.duplicates for shard in dedup.shards)
            lines["contaminated"] = sum(shard.contaminated for shard in dedup.shards)
        lines["kept"] = lines["documents"] - (dedup.removed if dedup else 0)
    if tokens:
        lines["tokens"] = tokens.tokens
        if held_out := tokens.files("validation"):
            lines["validation_documents"] = sum(file.document_count for file in held_out)
            lines["validation_tokens"] = sum(file.token_count for file in held_out)
    return lines


def status(workspace: Workspace) -> Status:
    chain, stages = survey(workspace)
    waiting = [name for name, stage in stages.items() if stage.state not in ("current", "off")]
    # Without its sources, `download` would go back to those of the last download that finished.
    following = waiting and f"corpus {waiting[0]}{' SOURCE...' * (waiting[0] == 'download')}"
    return Status(stages, ledger(chain), following or None)
