"""The token shards of a workspace."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from corpus_cli.core.errors import UsageError, some
from corpus_cli.core.manifest import TokenFile, TokenizeManifest
from corpus_cli.core.net.urls import public, scheme_of
from corpus_cli.core.settings import require_choice
from corpus_cli.core.workspace import Workspace
from loader.options import SPLITS, Options
from loader.source import StrPath
from loader.stored.token_array import ShardFile, TokenArray


@dataclass(frozen=True)
class Prepared:
    """One split of a tokenized workspace, or of one of its subsets."""

    workspace: Workspace
    manifest_sha256: str
    array: TokenArray
    manifest: TokenizeManifest


def chosen_files(
    manifest: TokenizeManifest, split: str, subset: str | None, where: object
) -> list[tuple[TokenFile, str, str]]:
    """The token files of a split, each with its shard's name and source."""
    chosen = [shard for shard in manifest.shards if subset in (None, shard.subset)]
    if subset is not None and not chosen:
        known = some(dict.fromkeys(shard.subset for shard in manifest.shards), 50)
        raise UsageError(f"{where} has no tokenized subset {subset!r}", f"choose from {known}")
    files = [(file, shard.name, shard.source) for shard in chosen if (file := getattr(shard, split))]
    if not files:
        raise UsageError(f"{where} has no validation split", "run `corpus tokenize --validation-fraction 0.01`")
    return files


class Workspaces:
    """Opens workspaces. It parses each one's manifest once, however many sources are taken from it."""

    def __init__(self, options: Options | None = None) -> None:
        self._options = options
        self._manifests: dict[Path, TokenizeManifest] = {}

    def _manifest(self, workspace: Workspace) -> TokenizeManifest:
        if workspace.root not in self._manifests:
            chain = workspace.chain()
            self._manifests[workspace.root] = chain.held(TokenizeManifest)
            if chain.is_behind(TokenizeManifest):
                message = (
                    f"{workspace.root} has changed since it was tokenized, so any document that was removed since is "
                    "still served. For a new run, run `corpus tokenize`. To resume a run, leave the tokens as they "
                    "are, or its state is refused, and name the documents in exclude="
                )
                warnings.warn(message, stacklevel=1)
        elif workspace.lock:
            workspace.lock.check(self._manifests[workspace.root])
        return self._manifests[workspace.root]

    def open(
        self, root: StrPath, split: str = "train", lock: StrPath | None = None, subset: str | None = None
    ) -> Prepared:
        """It checks the manifest's hash and the files' sizes. `corpus verify` checks every byte."""
        require_choice("split", split, SPLITS)
        if scheme_of(str(root)):
            raise UsageError(f"only TokenLoader reads {public(str(root))} where it lies", "fetch it with `corpus pull`")
        workspace = Workspace(root, lock)
        manifest = self._manifest(workspace)
        chosen, vocabulary = chosen_files(manifest, split, subset, workspace.root), manifest.vocabulary
        shards: list[ShardFile]
        if self._options and self._options.verify:
            from loader.stored.checked import CheckedArray, LocalFile

            shards = [LocalFile(workspace.root, *shard, vocabulary, self._options) for shard in chosen]
            array: TokenArray = CheckedArray(shards, vocabulary)
        else:
            array = TokenArray(shards := [ShardFile(workspace.root, *shard) for shard in chosen], vocabulary)
        for shard in shards:
            shard.check_size()
        return Prepared(workspace, manifest.sha256, array, manifest)
