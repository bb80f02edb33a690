"""Re-hash everything that the manifests vouch for, and pin a verified workspace in a lock."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from corpus_cli.core import lock, token_files
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import RawShard, TokenFile, TokenizeManifest, Vocabulary
from corpus_cli.core.tasks import SERIAL, Executor, Progress, advance, silent, ticker
from corpus_cli.core.vocabulary import copy_path, has_copy
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.status import survey
from corpus_cli.stages.tables import intact


def _fault(workspace: Workspace, task: RawShard | tuple[TokenFile, Vocabulary]) -> str | None:
    if isinstance(task, RawShard):
        advance(task.raw_bytes)
        try:
            workspace.checked_shard(task)
        except CorpusError as error:
            return str(error)
        return None
    advance(task[0].layout.file_bytes)
    if token_files.is_intact(workspace.root, *task):
        return None
    return f"{workspace.root / task[0].path} has changed or is missing; run `corpus tokenize` to mend it"


def verify(workspace: Workspace, executor: Executor = SERIAL, progress: Progress = silent) -> int:
    """The number of files checked. It raises one error that names every fault."""
    download = workspace.downloaded()
    if workspace.lock:
        workspace.tokenized()
    chain, stages = survey(workspace)
    for name, stage in stages.items():
        if stage.state == "stale":
            progress(f"The {name} manifest is stale; run `corpus {name}` to bring it up to date.")
    tokens = workspace.last(TokenizeManifest)  # Stale or not, a loader would read its files.
    files = [(file, tokens.vocabulary) for shard in tokens.shards for file in shard.files] if tokens else []
    total = sum(shard.raw_bytes for shard in download.shards) + sum(file.layout.file_bytes for file, _ in files)
    tasks: list[RawShard | tuple[TokenFile, Vocabulary]] = [*download.shards, *files]
    faults = executor.map(partial(_fault, workspace), tasks, ticker(progress, "verify", total))

    tables = [(chain.dedup.tombstones, "dedup"), (chain.dedup.skipped, "dedup")] if chain.dedup else []
    tables += [(chain.tokenize.skipped, "tokenize")] if chain.tokenize and chain.tokenize.skipped else []
    others = [(workspace.root / table.path, stage, intact(workspace, table)) for table, stage in tables]
    if tokens:
        copy = copy_path(workspace.tokens, tokens.vocabulary)
        others.append((copy, "tokenize", has_copy(workspace.tokens, tokens.vocabulary)))
    faults += [None if ok else f"{path} has changed or is missing; run `corpus {stage}`" for path, stage, ok in others]
    if found := list(filter(None, faults)):
        raise CorpusError(f"{len(found):,} of {len(faults):,} files failed:" + "".join(f"\n  {f}" for f in found))
    return len(faults)


def pin(workspace: Workspace, path: str | Path) -> lock.Lock:
    path, download, tokens = Path(path), workspace.downloaded(), workspace.tokenized()
    if path.exists():
        try:
            lock.read_lock(path)
        except CorpusError:
            raise CorpusError(f"{path} exists and is not a lock; choose another name, or delete it") from None
    dedup, vocabulary = workspace.judged(download), tokens.vocabulary
    pinned = lock.Lock(
        version=lock.VERSION,
        manifests={manifest.stage: manifest.sha256 for manifest in (download, dedup, tokens) if manifest},
        download=download.settings,
        dedup=dedup.settings if dedup else None,
        tokenize=replace(tokens.settings, tokenizer=vocabulary.source, eos_token=vocabulary.eos_token),
        tokenizer_sha256=vocabulary.sha256,
        restored=dedup.restored if dedup else [],
        shards=[lock.LockedShard(shard.source, shard.sha256) for shard in download.shards],
    )
    lock.write_lock(path, pinned)
    return pinned
