"""Re-hash everything that the manifests vouch for, and pin a workspace in a lock."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from corpus_cli.core import checksums, lock, overrides, token_files
from corpus_cli.core.chain import CURRENT, STAGES, STALE, Chain
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import user_path
from corpus_cli.core.folders import left_out
from corpus_cli.core.manifest import DownloadManifest, RawShard, Stored, Vocabulary, Vouched
from corpus_cli.core.pushed import contents
from corpus_cli.core.tables import changed
from corpus_cli.core.tasks import SERIAL, Executor, Progress, advance, silent, ticker
from corpus_cli.core.vocabulary import copy_path, has_copy
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.runners import runner
from corpus_cli.stages.status import note_changed_files


def _size(file: Vouched) -> int:
    return file.raw_bytes if isinstance(file, RawShard) else file[0].layout.file_bytes if isinstance(file, tuple) else 0


def _fault(workspace: Workspace, task: tuple[str, Vouched]) -> str | None:
    """`task` is a file, and the command that mends it."""
    (command, file), root, what = task, workspace.root, ""
    if isinstance(file, Vocabulary):
        path, is_intact = copy_path(workspace.tokens, file), has_copy(workspace.tokens, file)
    elif isinstance(file, tuple):
        path, is_intact = root / file[0].path, token_files.is_intact(root, *file)
        sums = checksums.path_of(root, file[0])
        if is_intact and sums.exists() and not checksums.is_intact(sums, file[0]):
            return f"{sums} is damaged; run `corpus {command}` to mend it"
    else:
        path, is_intact = root / file.path, Stored(file.path, file.sha256).is_intact(root)
        what = f"shard {file.name}" if isinstance(file, RawShard) else ""
    advance(_size(file))
    return None if is_intact else str(changed(path, command, what))


def _all_files(chain: Chain, progress: Progress) -> list[tuple[str, Vouched]]:
    chain.require(STAGES[-1] if chain.lock else STAGES[0])
    files: dict[Any, tuple[str, Vouched]] = {}
    for kind, state in chain.states.items():
        if state == STALE:
            progress(f"The {kind.stage} manifest is stale; run `corpus {kind.stage}` to bring it up to date.")
        last, vouched = chain.last(kind), runner(kind).vouched
        for file in (vouched(chain) if vouched else last.vouched()) if last else []:
            # A loader still reads stale token files. Other stages may have written a stale table anew.
            if state == CURRENT or not isinstance(file, Stored):
                files.setdefault(file, (kind.stage, file))
    return list(files.values())


def _without_text(chain: Chain, progress: Progress) -> list[tuple[str, Vouched]]:
    files = contents.held(chain)
    shards, tables = (sum(isinstance(file, kind) for file in files) for kind in (tuple, Stored))
    progress(
        f"{chain.root} holds tokens alone. The check covers its manifests, {shards:,} token files with their "
        f"checksums, the tokenizer, and {tables:,} tables. It covers no text, raw or edited."
    )
    return [("pull URL", file) for file in files]


def verify(workspace: Workspace, executor: Executor = SERIAL, progress: Progress = silent) -> int:
    """Hash every file that the manifests name, and return how many they are. One error names all that fail.

    Of a workspace that holds tokens alone, such as a pulled one, it hashes all but the text.

    Args:
        workspace: If it has a lock, every stage must also be current and match the lock.
        executor: Runs the hashing, such as `Threads()`. By default it runs in the caller.
        progress: Is called with each `Step`, and with a sentence for each stale stage or for what is not covered.
    """
    chain = workspace.chain()
    files = (_without_text if chain.has_tokens_alone else _all_files)(chain, progress)
    tick = ticker(progress, "verify", sum(_size(file) for _, file in files))
    faults = list(filter(None, executor.map(partial(_fault, workspace), files, tick)))
    raws = [] if chain.has_tokens_alone else chain.held(DownloadManifest).shards
    if raws and (damaged := left_out.damaged_subsets(chain.root, raws, is_strict=True)):
        faults.append(str(left_out.damage(chain.root, damaged)))
    if faults:
        raise CorpusError(f"{len(faults):,} of {len(files):,} files failed:" + "".join(f"\n  {f}" for f in faults))
    for manifest in [] if chain.has_tokens_alone else chain.current():
        runner(type(manifest)).check(chain)
    return len(files)


def pin(workspace: Workspace, path: str | Path, progress: Callable[[str], object] = silent) -> lock.Lock:
    """Write a lock: the sources, settings and hashes from which this data set is rebuilt.

    Args:
        workspace: Every stage must be current.
        path: The file to write. If it exists, it must be a lock.
        progress: Is called with a sentence for each block list or function that has changed since the filter ran.
    """
    path, chain = user_path(path), workspace.chain()
    chain.require(STAGES[-1])
    if path.exists():
        try:
            lock.read_lock(path)
        except CorpusError:
            raise CorpusError(f"{path} exists and is not a lock", "choose another name, or delete it") from None
    note_changed_files(chain, progress)
    manifests = chain.current()
    fields: dict[str, Any] = {kind.stage: None for kind in STAGES}
    fields["version"] = max(manifest.version for manifest in manifests)
    fields |= {name: value for manifest in manifests for name, value in manifest.pinned().items()}
    fields |= {kind: chain.overridden(kind) for kind in overrides.KINDS}
    fields["manifests"] = {manifest.stage: manifest.sha256 for manifest in manifests}
    if fields["discard_raw"] or any(shard["origin"] for shard in fields["shards"]):
        fields["version"] = max(fields["version"], 2)
    lock.write_lock(path, pinned := msgspec.convert(msgspec.to_builtins(fields), lock.Lock))
    return pinned
