"""Remove near-duplicates: sign each shard, find shared buckets, judge, and write the tombstones."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from corpus_cli.core.manifest import DedupManifest, DownloadManifest
from corpus_cli.core.settings import DedupSettings
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent, ticker
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.buckets import find_buckets
from corpus_cli.stages.dedup.contamination import evaluation_sets, screen_shards
from corpus_cli.stages.dedup.exact import collect_sets
from corpus_cli.stages.dedup.restored import restored_in
from corpus_cli.stages.dedup.shingles import preload_signing
from corpus_cli.stages.dedup.signatures import sign_shards
from corpus_cli.stages.dedup.tombstones import write_tombstones
from corpus_cli.stages.dedup.verdicts import Evidence, judge
from corpus_cli.stages.tables import check_shards, intact, stored_file, write_skipped


class Deduplicated(NamedTuple):
    manifest: DedupManifest
    shards_signed: int


@contextmanager
def gather_evidence(
    workspace: Workspace, download: DownloadManifest, settings: DedupSettings, executor: Executor, progress: Progress
) -> Iterator[tuple[Evidence, int]]:
    """The evidence, which lives in scratch files until the block ends, and how many shards had to be signed."""
    try:
        preload_signing()
        sets = evaluation_sets(settings)
        screening = screen_shards(workspace, download, sets, settings.decontaminate_width, executor, progress)
        corpus, signed = sign_shards(workspace, download, settings, executor, progress)
        buckets = find_buckets(corpus, settings, executor, progress)
        shingles = None
        if settings.exact:
            shingles = collect_sets(corpus, download, buckets, settings.shingle_width, executor, progress)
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


def dedup(
    workspace: Workspace, settings: DedupSettings, executor: Executor = SERIAL, progress: Progress = silent
) -> Deduplicated:
    settings = replace(settings, decontaminate=tuple(dict.fromkeys(map(os.path.abspath, settings.decontaminate))))
    workspace.downloaded()
    with workspace.writing():
        download = workspace.downloaded()
        sets, restored = evaluation_sets(settings), restored_in(workspace, download, progress)
        _advise_on_bands(settings, progress)
        last = workspace.last(DedupManifest)
        if (
            last
            and (last.parent, last.evaluation_sets, last.restored) == (download.sha256, sets, restored)
            and replace(last.settings, memory=settings.memory) == settings
            and intact(workspace, last.tombstones, last.skipped)
        ):
            check_shards(workspace, download, executor, progress)
            shards = [replace(shard, source=raw.source) for shard, raw in zip(last.shards, download.shards)]
            return Deduplicated(workspace.publish(replace(last, settings=settings, shards=shards)), 0)

        with gather_evidence(workspace, download, settings, executor, progress) as (evidence, signed):
            tick = ticker(progress, "judge", evidence.buckets.documents, "documents")
            [verdicts] = executor.map(partial(judge, evidence, settings.memory), [settings.threshold], tick)
            # Both tables take their names only once the lock, if there is one, has accepted the manifest.
            with (
                stored_file(workspace, workspace.manifests / "tombstones.csv") as tombstones,
                write_skipped(workspace, download, [shard.skipped for shard in evidence.corpus.shards]) as skipped,
            ):
                shards = write_tombstones(tombstones, download, evidence, verdicts, restored)
                manifest = DedupManifest(
                    parent=download.sha256,
                    settings=settings,
                    evaluation_sets=sets,
                    restored=restored,
                    tombstones=tombstones.stored,
                    skipped=skipped,
                    shards=shards,
                )
                workspace.seal(manifest)
        return Deduplicated(workspace.publish(manifest), signed)
