"""The token shards of a workspace."""

import warnings
from dataclasses import dataclass

from corpus_cli.core.errors import UsageError
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.settings import require_choice
from corpus_cli.core.workspace import Workspace
from loader.source import StrPath
from loader.stored.token_array import ShardFile, TokenArray

SPLITS = ("train", "validation")


@dataclass(frozen=True)
class Prepared:
    """One split of a tokenized workspace."""

    workspace: Workspace
    manifest_sha256: str
    array: TokenArray


def open_workspace(root: StrPath, split: str = "train", lock: StrPath | None = None) -> Prepared:
    """It checks the manifest's hash and the files' sizes. `corpus verify` checks every byte."""
    require_choice("split", split, SPLITS)
    workspace = Workspace(root, lock)
    manifest = workspace.require(TokenizeManifest)
    if workspace.chain().is_behind(TokenizeManifest):
        warnings.warn(f"{workspace.root} has changed since it was tokenized; run `corpus tokenize`", stacklevel=3)
    shards = [ShardFile(workspace.root, file, s.name, s.source) for s in manifest.shards if (file := getattr(s, split))]
    if not shards:
        raise UsageError(f"{workspace.root} has no validation split; run `corpus tokenize --validation-fraction 0.01`")
    for shard in shards:
        shard.check_size()
    return Prepared(workspace, manifest.sha256, TokenArray(shards, manifest.vocabulary))
