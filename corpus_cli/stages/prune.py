"""Free the files that no manifest names."""

from pathlib import Path

from corpus_cli.core.manifest import DedupManifest, TokenizeManifest
from corpus_cli.core.vocabulary import copy_path
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.contamination import screening_key
from corpus_cli.stages.dedup.signatures import signature_key


def unnamed_files(workspace: Workspace) -> list[Path]:
    """What `prune` would delete. Signatures and receipts that belong to a named file stay."""
    download, dedup = workspace.downloaded(), workspace.last(DedupManifest)
    named: set[Path] = set()
    for shard in download.shards:
        path = workspace.root / shard.path
        named |= {path, path.resolve(), Path(shard.source)}
        named |= {workspace.raw / ".receipts" / f"{path.name}{suffix}" for suffix in (".json", ".lock")}
        if dedup:
            key = workspace.dedup / "signatures" / signature_key(shard, download.settings, dedup.settings)
            named |= {key.with_suffix(suffix) for suffix in (".json", ".minhash", ".documents", ".skipped")}
            sets, width = dedup.evaluation_sets, dedup.settings.decontaminate_width
            key = workspace.dedup / "contamination" / screening_key(shard, download.settings, sets, width)
            named |= {key.with_suffix(".json"), key.with_suffix(".hits")}
    if tokens := workspace.last(TokenizeManifest):
        named.add(copy_path(workspace.tokens, tokens.vocabulary))
        for token_shard in tokens.shards:
            receipt = workspace.tokens / ".receipts" / Path(token_shard.train.path).name
            named |= {receipt.with_suffix(".json"), receipt.with_suffix(".skipped")}
            named |= {workspace.root / file.path for file in token_shard.files}
    # Only names that the stages give, so that a user's own file in one of these folders is never touched.
    digit = "[0-9a-f]"
    ours = {
        workspace.raw: [f"{digit * 12}-*"],
        workspace.dedup: [f"{digit * 24}.*"],
        workspace.tokens: [f"*-{digit * 16}.*", f"tokenizer-{digit * 12}.json"],
    }
    found = {path for folder, patterns in ours.items() for pattern in patterns for path in folder.rglob(pattern)}
    return sorted(path for path in found - named if not path.is_dir())


def prune(workspace: Workspace, files: list[Path] | None = None) -> list[Path]:
    """Delete the unnamed files, or those of `files` that are still unnamed, and return them."""
    with workspace.writing():
        unnamed = unnamed_files(workspace)
        chosen = unnamed if files is None else sorted(set(unnamed) & set(files))
        for path in chosen:
            path.unlink()
        return chosen
