"""Remove near-duplicates: sign each shard, find shared buckets, judge, cut passages, and write the tombstones."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from corpus_cli.core.chain import CURRENT, OFF, STAGES, Chain
from corpus_cli.core.errors import some
from corpus_cli.core.manifest import DedupManifest, Stored
from corpus_cli.core.settings import DedupSettings
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tables import stored_file, write_skipped
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent, ticker, unless_small
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import amending
from corpus_cli.stages.dedup.buckets import find_buckets
from corpus_cli.stages.dedup.contamination import Screen, evaluation_sets, screen_shards
from corpus_cli.stages.dedup.cut_table import NAME, cut_table
from corpus_cli.stages.dedup.exact import collect_sets
from corpus_cli.stages.dedup.groups import Evidence, find_groups
from corpus_cli.stages.dedup.lines import LineHashing
from corpus_cli.stages.dedup.narrowing import without_filtered
from corpus_cli.stages.dedup.passages import find_cuts, preload_lines
from corpus_cli.stages.dedup.shingles import preload_signing
from corpus_cli.stages.dedup.signatures import Signing, misnumbered, require_right_numbers, sign_shards
from corpus_cli.stages.dedup.tombstones import write_tombstones
from corpus_cli.stages.dedup.verdicts import judge
from corpus_cli.stages.runners import HEX, Run, Runner, others
from corpus_cli.stages.shard_tasks import ShardTask, check_shards, run_on_shards


class Deduplicated(NamedTuple):
    manifest: DedupManifest
    shards_signed: int


@contextmanager
def gather_evidence(
    workspace: Workspace, shards: list[Shard], settings: DedupSettings, executor: Executor, progress: Progress
) -> Iterator[tuple[Evidence, int]]:
    """The evidence, which lives in scratch files until the block ends, and how many shards had to be signed."""
    try:
        preload_signing(settings.keep_symbols)
        if settings.passages:
            preload_lines()
        sets = evaluation_sets(settings)
        screening = screen_shards(workspace, shards, sets, settings.decontaminate_width, executor, progress)
        corpus, signed = sign_shards(workspace, shards, settings, executor, progress)
        matching = unless_small(executor, corpus.starts[-1])
        corpus, screening = without_filtered(corpus, screening, shards, matching)
        buckets = find_buckets(corpus, settings, matching, progress)
        shingles = None
        if settings.exact:
            shingles = collect_sets(corpus, shards, buckets, settings, executor, progress)
        yield Evidence(corpus, buckets, screening, shingles), signed
    finally:
        shutil.rmtree(workspace.scratch, ignore_errors=True)


def _advise_on_bands(settings: DedupSettings, progress: Progress) -> None:
    def missed(bands: int) -> float:
        return (1 - settings.threshold ** (settings.num_perm // bands)) ** bands

    if missed(settings.bands) > 0.05:
        enough = (bands for bands in range(1, 129) if settings.num_perm % bands == 0 and missed(bands) <= 0.05)
        fix = next((f"use --bands {bands}" for bands in enough), "raise --threshold")
        progress(f"These bands miss {missed(settings.bands):.0%} of the pairs at the threshold; to find them, {fix}.")


def _has_verdicts(last: DedupManifest, parent: str, settings: DedupSettings, sets: list[Stored]) -> bool:
    """Whether the last run judged the same documents in the same way, wherever its evaluation sets lay."""
    same_settings = replace(last.settings, memory=settings.memory, decontaminate=settings.decontaminate) == settings
    was, now = ([(Path(file.path).name, file.sha256) for file in files] for files in (last.evaluation_sets, sets))
    return last.parent == parent and same_settings and was == now


def dedup(
    workspace: Workspace,
    settings: DedupSettings = DedupSettings(),
    executor: Executor = SERIAL,
    progress: Progress = silent,
) -> Deduplicated:
    """Give a tombstone to each document that an earlier kept one resembles, or that quotes an evaluation set.

    With `passages`, it then cuts from the others each long line that an earlier kept document holds.

    Args:
        workspace: The stages before this one must be current.
        settings: The shingles, the threshold, the evaluation sets and the memory budget.
        executor: Runs the tasks: `Processes()`, `Ray(...)` or `Slurm(...)`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.

    Returns:
        The `manifest`, and `shards_signed`: how many had no signatures yet.
    """
    settings = replace(settings, decontaminate=tuple(dict.fromkeys(map(os.path.abspath, settings.decontaminate))))
    with workspace.continuing() as chain:
        shards, parent = current_shards(chain, DedupManifest), chain.before(DedupManifest)[-1]
        sets, restored, last = evaluation_sets(settings), chain.overridden("restored"), chain.last(DedupManifest)
        chain.tell_of_lapses(progress)
        _advise_on_bands(settings, progress)
        if last and last.parent == parent.sha256 and (names := misnumbered(last, shards)):
            progress(f"The last dedup named the wrong records of {some(names)}, so the corpus is judged again.")
            workspace.set_dedup(True)
            chain.path(DedupManifest).replace(chain.path(DedupManifest, "set-aside"))  # No kill may leave it current.
            last = None
        if (
            last
            and _has_verdicts(last, parent.sha256, settings, sets)
            and last.skipped.is_intact(workspace.root)
            and (last := amending.amend(workspace, last, restored))
        ):
            check_shards(shards, executor, progress)
            judged = [replace(entry, source=shard.raw.source) for entry, shard in zip(last.shards, shards)]
            manifest = replace(last, settings=settings, evaluation_sets=sets, shards=judged)
            return Deduplicated(workspace.publish(manifest), 0)

        workspace.begin(DedupManifest)
        with gather_evidence(workspace, shards, settings, executor, progress) as (evidence, signed):
            judging = unless_small(executor, evidence.buckets.documents)
            groups = find_groups(evidence, settings.memory, judging, progress)
            tick = ticker(progress, "judge", evidence.buckets.documents, "documents")
            verdicts = judge(evidence, groups, settings.threshold, settings.memory, judging, tick)
            found = None
            if hashing := LineHashing.of(settings):
                hashed = run_on_shards(hashing, shards, executor, progress).receipts
                found = find_cuts(evidence.corpus, hashed, verdicts, settings.memory, judging, progress)
            lists = [(shard.raw.name, its.skipped) for shard, its in zip(shards, evidence.corpus.shards)]
            listed = getattr(parent, "skipped", None)  # By the first stage that read the shards.
            # The tables take their names only once the lock, if there is one, has accepted the manifest.
            with (
                stored_file(workspace.root, workspace.manifests / "tombstones.csv") as tombstones,
                cut_table(workspace, settings.passages) as cuts,
                nullcontext(listed) if listed else write_skipped(workspace.root, lists) as skipped,
            ):
                judged, spared = write_tombstones(tombstones, cuts, shards, evidence, verdicts, found, restored)
                manifest = DedupManifest(
                    parent=parent.sha256,
                    settings=settings,
                    evaluation_sets=sets,
                    restored=restored,
                    tombstones=tombstones.stored,
                    skipped=skipped,
                    shards=judged,
                    cuts=cuts.stored if cuts else None,
                )
                workspace.seal(manifest)
        return Deduplicated(amending.publish(workspace, manifest, spared), signed)


def _build(run: Run) -> Deduplicated | None:
    return dedup(run.workspace, run.recipe.dedup, run.computing, run.progress) if run.recipe.download.dedup else None


def _unused(chain: Chain) -> list[Path]:
    if any(chain.states[kind] not in (CURRENT, OFF) for kind in STAGES[: STAGES.index(DedupManifest)]):
        return []  # It is not yet known which texts the next run will sign.
    stems = set()
    if last := chain.last(DedupManifest):
        settings = last.settings
        tasks: list[ShardTask[Any]] = [Signing.of(settings), *filter(None, [LineHashing.of(settings)])]
        tasks.append(Screen(last.evaluation_sets, settings.decontaminate_width))
        stems = {task.receipt_path(shard).stem for shard in current_shards(chain, DedupManifest) for task in tasks}
    old_cuts = [] if last and last.cuts else (chain.root / "dedup").glob(NAME)
    return [*others(chain.root / "dedup", f"{HEX * 24}.*", stems), *old_cuts]


def _check(chain: Chain) -> None:
    require_right_numbers(chain.held(DedupManifest), current_shards(chain, DedupManifest))


RUNNER = Runner(
    settings=lambda recipe: recipe.dedup if recipe.download.dedup else None, build=_build, unused=_unused, check=_check
)
