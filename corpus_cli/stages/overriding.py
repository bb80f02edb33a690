"""A user's overrides of verdicts: `restore` and `remove`. Neither changes the verdict on any other document."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from corpus_cli.core import overrides
from corpus_cli.core.chain import OFF, STALE, Chain
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, Restored
from corpus_cli.core.shards import Shard, current_shards, shards_after
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent, ticker
from corpus_cli.core.web.pages import refuse_restored
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import Deduplicated, dedup
from corpus_cli.stages.dedup.amending import amend
from corpus_cli.stages.dedup.contamination import require_same_sets
from corpus_cli.stages.dedup.signatures import Signing
from corpus_cli.stages.looking.names import locate_all
from corpus_cli.stages.looking.passages import cut_records
from corpus_cli.stages.looking.selection import all_records, signing_of

Records = dict[str, set[int]]  # By the name of their shard.


class Removed(NamedTuple):
    changed: int  # How many documents joined the list, or with `undo` left it.
    listed: int  # How many are removed by hand now.


def _names(documents: Iterable[str]) -> Iterable[str]:
    return [documents] if isinstance(documents, str) else documents


def _refuse(shard: Shard, records: set[int], problem: str) -> None:
    if records:
        name = f"{shard.raw.name}:{min(records)}"
        raise CorpusError(f"{name} {problem}", f"see `corpus explain {name}`. Nothing was changed")


def _record(chain: Chain, kind: overrides.Kind, shards: list[Shard], changed: Records) -> None:
    """Entries in force are recorded under their present names, so that an undo finds a renamed shard's."""
    entries = overrides.lapsed(overrides.recorded(chain.root, kind), chain.held(DownloadManifest))
    for shard in shards:
        records = changed.get(shard.raw.name, getattr(shard, kind))
        entries += [Restored(shard.raw.name, shard.raw.sha256, record) for record in sorted(records)]
    overrides.record(chain.root, kind, entries)


def _apply_restores(
    workspace: Workspace, judged: DedupManifest, executor: Executor, progress: Progress
) -> Deduplicated:
    """Bring dedup's table in line with the list of restored documents."""
    if manifest := amend(workspace, judged, workspace.chain().overridden("restored")):
        return Deduplicated(manifest, 0)
    require_same_sets(judged)
    return dedup(workspace, judged.settings, executor, progress)


def _resumed(workspace: Workspace, chain: Chain, executor: Executor, progress: Progress) -> Chain:
    """Finish a restore that was killed once it had written its list."""
    last, parent = chain.last(DedupManifest), chain.before(DedupManifest)[-1]
    if last and chain.states[DedupManifest] == STALE and last.parent == parent.sha256:
        _apply_restores(workspace, last, executor, progress)
        return workspace.chain()
    return chain


def restore(
    workspace: Workspace,
    documents: Iterable[str],
    executor: Executor = SERIAL,
    progress: Progress = silent,
    undo: bool = False,
) -> Deduplicated | None:
    """Keep these documents from now on, whether the filter, dedup or `remove` took them. No other verdict changes.

    A restored document also keeps the lines that `dedup --passages` would cut.

    Args:
        workspace: The stages before `tokenize` must be current.
        documents: Their names, as `SHARD:RECORD`, or their paths or URLs. If one is wrong, nothing changes.
        executor: Runs the tasks. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        undo: Leave the documents to the filter and dedup again.

    Returns:
        What `dedup` would now, or None in a workspace without dedup.
    """
    names = list(_names(documents))  # Before the lock is taken: they may come from a `find` that needs it.
    with workspace.continuing() as chain:
        chain = _resumed(workspace, chain, executor, progress)
        shards = current_shards(chain)
        named = locate_all(shards, names, executor, progress)
        restored: Records = {}
        removed: Records = {}
        for shard in (shard for shard in shards if shard.raw.name in named):
            name, records = shard.raw.name, named[shard.raw.name]
            if undo:
                _refuse(shard, records.difference(shard.restored), "was not restored from the filter or dedup")
                restored[name] = set(shard.restored) - records
                continue
            refuse_restored(shard, records)
            restored[name] = records.intersection(shard.tombstoned()).union(shard.restored)
            restored[name] |= records.intersection(cut_records(shard))
            _refuse(shard, records.difference(restored[name], shard.removed), "was not removed")
            if not records.isdisjoint(shard.removed):
                removed[name] = set(shard.removed) - records
        # In this order, a kill between the two leaves a document out, and the same command goes on from there.
        _record(chain, "restored", shards, restored)
        if removed:
            _record(chain, "removed", shards, removed)
        if chain.states[DedupManifest] == OFF:
            return None
        return _apply_restores(workspace, chain.held(DedupManifest), executor, progress)


def _check_documents(signing: Signing | None, task: tuple[Shard, set[int]]) -> None:
    shard, records = task
    unknown = np.setdiff1d(np.fromiter(records, np.int64), all_records(shard, signing), assume_unique=True)
    _refuse(shard, set(unknown.tolist()), "is no document")


def remove(
    workspace: Workspace,
    documents: Iterable[str],
    executor: Executor = SERIAL,
    progress: Progress = silent,
    undo: bool = False,
) -> Removed:
    """Leave these documents out from now on, under any settings. Copies that they displaced stay removed.

    Args:
        workspace: Its download must have finished.
        documents: Their names, as `SHARD:RECORD`, or their paths or URLs. If one is wrong, nothing changes.
        executor: Runs the tasks. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        undo: Take the documents off the list again, which gives each the verdict that it had before.

    Returns:
        How many documents were `changed`, and how many are `listed` as removed by hand now.
    """
    names = list(_names(documents))  # Before the lock is taken: they may come from a `find` that needs it.
    with workspace.continuing() as chain:
        shards = shards_after(chain, chain.current(), overridden=True)
        named = locate_all(shards, names, executor, progress)
        touched = [(shard, named[shard.raw.name]) for shard in shards if shard.raw.name in named]
        if undo:
            for shard, records in touched:
                _refuse(shard, records.difference(shard.removed), "was not removed by hand")
        else:
            tick = ticker(progress, "check", None)
            executor.map(partial(_check_documents, signing_of(chain)), touched, tick)
        combine = set.difference if undo else set.union
        lists = {shard.raw.name: combine(set(shard.removed), records) for shard, records in touched}
        change = sum(len(lists[shard.raw.name]) - len(shard.removed) for shard, _ in touched)
        if change:
            _record(chain, "removed", shards, lists)
        return Removed(abs(change), sum(len(shard.removed) for shard in shards) + change)
