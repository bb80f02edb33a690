"""Manifests: what each stage made. Each file here tells the chain all that it needs to know of one stage."""

from corpus_cli.core.manifest.base import (
    DEFAULT_SUBSET,
    Counts,
    Layout,
    M,
    Manifest,
    Mask,
    RawShard,
    Restored,
    Slice,
    Stored,
    Table,
    TokenFile,
    Vocabulary,
    Vouched,
    check_version,
    load,
    seal,
)
from corpus_cli.core.manifest.dedup import DedupManifest, JudgedShard
from corpus_cli.core.manifest.download import DownloadManifest, Subset
from corpus_cli.core.manifest.filter import FilteredShard, FilterManifest
from corpus_cli.core.manifest.tokenize import TokenizeManifest, TokenShard

__all__ = [
    "DEFAULT_SUBSET",
    "Counts",
    "DedupManifest",
    "DownloadManifest",
    "FilterManifest",
    "FilteredShard",
    "JudgedShard",
    "Layout",
    "M",
    "Manifest",
    "Mask",
    "RawShard",
    "Restored",
    "Slice",
    "Stored",
    "Subset",
    "Table",
    "TokenFile",
    "TokenShard",
    "TokenizeManifest",
    "Vocabulary",
    "Vouched",
    "check_version",
    "load",
    "seal",
]
