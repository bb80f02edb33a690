"""One run of the filter: check the steps, measure, judge, and publish."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from corpus_cli.core import block_lists
from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import read_range, sha256_of
from corpus_cli.core.filter_settings import Filters, FilterSettings, SubsetFilter
from corpus_cli.core.manifest import DownloadManifest, FilteredShard, FilterManifest, Restored, Slice, Stored
from corpus_cli.core.query import view
from corpus_cli.core.query.columns import SHADOWED
from corpus_cli.core.query.sql import Expression, evaluator
from corpus_cli.core.receipts import cached
from corpus_cli.core.settings import format_size
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tables import StoredWriter, changed, stored_file, write_skipped
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent, ticker, unless_small
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download.discarding import Condense, fetch_again
from corpus_cli.stages.filter.judging import Judge
from corpus_cli.stages.filter.keeping import Condenser, Held, Judged
from corpus_cli.stages.filter.measuring import Measure, MeasuredShard
from corpus_cli.stages.filter.steps import Steps, steps_of
from corpus_cli.stages.filter.tombstones import HEADER
from corpus_cli.stages.shard_tasks import run_on_shards

MAX_SAMPLED_SHARDS = 4  # Of each subset.
MIN_FOREIGN_SHARE = 0.05  # Of English web pages, under 1% lack stop words.


def _check_types(expression: Expression, schema: pa.Schema) -> None:
    with evaluator(expression) as sql:
        (sql.accepts if expression.flag == "where" else sql.values)(expression.columns(schema).empty_table(), 0)


def check_columns(
    expressions: list[Expression],
    shards: list[Shard],
    measure: Measure,
    given: dict[str, pa.DataType] | None = None,
    command: str = "corpus filter",
) -> None:
    """Refuse a wrong column or type before the long work, by the first records of a few shards.

    `given` has the columns that the caller adds, and `command` is the one that measures.
    """
    if all(measure.receipt_path(shard).exists() for shard in shards):
        return  # There is no long work.
    sampled: list[Shard] = []
    for subset in dict.fromkeys(shard.raw.subset for shard in shards):
        its = [shard for shard in shards if shard.raw.subset == subset]
        sampled += its[:: -(-len(its) // MAX_SAMPLED_SHARDS)]
    if any(shard.is_let_go for shard in sampled):
        return
    schema = view.with_columns(view.unified(map(measure.sample_schema, sampled)), given or {})
    for expression in expressions:
        try:
            expression.columns(schema)
        except CorpusError as error:
            more = f". These are in the first records; to find a rarer field, run `{command}` once without this"
            raise type(error)(error.problem, (error.fix, more)) from None
        if pa.null() not in expression.columns(schema).types:  # Later records may give such a column any type.
            _check_types(expression, schema)


def _index_block_lists(root: Path, steps: list[Steps]) -> None:
    for block_list in {each for one in steps for each in one.judging.block_lists}:
        path = block_lists.index_path(root, block_list.sha256)
        make = partial(_index, root, path, block_list)
        cached(path.with_suffix(".json"), Stored, make, lambda index: index.is_intact(root))


def _index(root: Path, path: Path, block_list: block_lists.BlockListFile) -> Stored:
    block_lists.index_block_list(block_list.path, path, block_list.sha256)
    return Stored(str(path.relative_to(root)), str(sha256_of(path)))


def _judge(
    judges: dict[str, Judge], condenser: Condenser, folder: Path, task: tuple[int, Shard, MeasuredShard | Held]
) -> Judged:
    index, shard, made = task
    judge, scratch = judges[shard.raw.subset], folder / f"filtered-{index}"
    if isinstance(made, Held):
        return condenser.judge(fetch_again, shard, made, judge, scratch)
    return Judged(made, judge(replace(shard, counts=made.counts, edits=made.edits, measures=made.measures), scratch))


def _append(table: StoredWriter, root: Path, rows: Stored) -> Slice:
    with (root / rows.path).open("rb") as file:
        place = table.write_slice(read_range(file, 0, 1 << 62))
    if place.sha256 != rows.sha256:
        raise changed(root / rows.path, "filter")
    return place


def _advise(subset: str, steps: Steps, schema: pa.Schema, tally: Counter[str], progress: Progress) -> None:
    """`subset` is empty where there is only one."""
    where, reading, judging = subset and f" in {subset}", steps.reading, steps.judging
    others = [language for language in judging.languages if language.partition("_")[0] not in ("en", "eng")]
    fix = (
        "Give other languages a subset with its own --stop-words and --set limits, or keep English with --language en."
    )
    if reading.rules.families and not steps.pinned.stop_words:
        if others:
            progress(f"These rules are for English, and will remove good text in {some(others)}. {fix}")
        elif tally["foreign"] > MIN_FOREIGN_SHARE * tally["long"]:
            share = tally["foreign"] / tally["long"]
            progress(
                f"These rules are for English, and {share:.0%} of the longer documents{where} seem not to be. {fix}"
            )
    if count := tally["without_url"]:
        progress(f"{count:,} documents{where} have no url field, so --block-urls cannot apply to them.")
    for name in judging.condition.names if judging.condition else ():
        if other := next((column for column in schema.names if column.lower() == SHADOWED + name), None):
            progress(f"In --where, {name} is not the records' field {other.removeprefix(SHADOWED)}. That is {other}.")


def _steps(workspace: Workspace, filters: Filters, subsets: Iterable[str]) -> tuple[dict[str, Steps], Filters, Filters]:
    """Each subset's steps; the filters with their places pinned; and the subsets' steps with hashes for places."""
    described = {settings: steps_of(settings) for settings in {*filters.each, *map(filters.of, subsets)}}
    steps = {subset: described[filters.of(subset)] for subset in subsets}
    hashed = Filters(subsets=tuple(SubsetFilter(subset, its.hashed) for subset, its in steps.items()))
    if workspace.lock:  # Before any of the code that it names runs.
        workspace.lock.check_steps(hashed)
    _index_block_lists(workspace.root, list(steps.values()))
    return steps, filters.mapped(lambda settings: described[settings].pinned), hashed


def _condenser(steps: dict[str, Steps], restored: Iterable[Restored] = ()) -> Condenser:
    records = defaultdict(list)
    for entry in restored:
        records[entry.shard].append(entry.record)
    measure = Measure({subset: its.reading for subset, its in steps.items()})
    return Condenser(measure, {subset: its.judging for subset, its in steps.items()}, dict(records))


def _gpu_safe(executor: Executor, measure: Measure) -> Executor:
    """A classifier on a GPU runs in this process: CUDA does not survive a fork, and one process fills the GPU."""
    uses_gpu = any(classifier.uses_gpu for reading in measure.readings.values() for classifier in reading.classifiers)
    return SERIAL if uses_gpu and hasattr(executor, "forks") else executor


def early_filter(
    workspace: Workspace, filters: Filters, subsets: list[str], executor: Executor
) -> tuple[Condense, Executor]:
    """What a download under --discard-raw does with each shard, and the executor that can do it."""
    condenser = _condenser(_steps(workspace, filters, subsets)[0])
    condenser.measure.preload()
    return condenser.condense, _gpu_safe(executor, condenser.measure)


def _measure(
    workspace: Workspace, condenser: Condenser, shards: list[Shard], executor: Executor, progress: Progress
) -> tuple[list[Any], int]:
    """Each shard's `MeasuredShard`, or its `Held` if it is let go; and how many had to be read."""
    staying, going = ([shard for shard in shards if shard.discards_raw == goes] for goes in (False, True))
    lacking = [shard for shard in going if not condenser.receipt_path(shard).exists()]
    if lacking or not all(condenser.measure.receipt_path(shard).exists() for shard in staying):
        workspace.begin(FilterManifest)
        condenser.measure.preload()
    if sizes := [shard.raw.raw_bytes for shard in lacking if shard.is_let_go]:
        progress(f"These steps need text that was let go: fetching {len(sizes):,} shards ({format_size(sum(sizes))}).")
    executor = _gpu_safe(executor, condenser.measure)
    measured, made = run_on_shards(condenser.measure, staying, executor, progress) if staying else ([], 0)
    tick = ticker(progress, "measure", sum(shard.raw.raw_bytes for shard in going)) if going else silent
    held = executor.map(partial(condenser.hold, fetch_again), going, tick)
    results = iter(measured), (receipt for receipt, _ in held)
    return [next(results[shard.discards_raw]) for shard in shards], made + sum(is_new for _, is_new in held)


def run_filters(
    workspace: Workspace, chain: Chain, filters: Filters, executor: Executor, progress: Progress
) -> tuple[FilterManifest, int]:
    """The manifest, and how many shards had to be measured."""
    root, download = workspace.root, chain.held(DownloadManifest)
    for gone in [entry.subset for entry in filters.subsets if entry.subset not in download.reads]:
        filters = filters.for_subset(gone, None)
    steps, pinned, hashed = _steps(workspace, filters if filters.each else Filters(FilterSettings()), download.reads)
    condenser = _condenser(steps, chain.overridden("restored") if download.discard_raw else ())
    shards = list(map(condenser.with_lists, current_shards(chain, FilterManifest)))
    # Subsets with the same steps share their columns, so one condition may name a field that only some of them have.
    groups = {its: [i for i, shard in enumerate(shards) if steps[shard.raw.subset] is its] for its in steps.values()}
    for its, members in groups.items():
        if its.judging.condition:
            check_columns([its.judging.condition], [shards[i] for i in members], condenser.measure)
    made, count = _measure(workspace, condenser, shards, executor, progress)

    measured = [one.measured if isinstance(one, Held) else one for one in made]
    schemas = {
        its: view.stored_schema(root / measured[i].measures.path for i in members) for its, members in groups.items()
    }
    for its, schema in schemas.items():
        if its.judging.condition:
            _check_types(its.judging.condition, schema)
    workspace.begin(FilterManifest)
    judges = {subset: Judge(its.judging, schemas[its]) for subset, its in steps.items()}
    tick = ticker(progress, "judge", documents := sum(m.counts.documents for m in measured), "documents")
    executor = _gpu_safe(executor, condenser.measure) if download.discard_raw else unless_small(executor, documents)
    try:
        tasks = list(zip(range(len(shards)), shards, made))
        results = executor.map(partial(_judge, judges, condenser, workspace.scratch), tasks, tick)
        measured, verdicts = [one.measured for one in results], [one.verdicts for one in results]
        # Both tables take their names only once the lock, if there is one, has accepted the manifest.
        with (
            stored_file(root, workspace.filtered) as table,
            write_skipped(root, [(shard.raw.name, m.skipped) for shard, m in zip(shards, measured)]) as skipped,
        ):
            table.write(HEADER)
            entries = [
                FilteredShard(
                    name=shard.raw.name,
                    source=shard.raw.source,
                    counts=m.counts,
                    edited=m.edited,
                    reasons=judged.reasons,
                    tombstones=_append(table, root, judged.rows),
                    measures=m.measures,
                    edits=m.edits,
                    block_lists=shard.block_lists,
                    kept=kept,
                )
                for shard, (m, judged, kept, _) in zip(shards, results)
            ]
            manifest = FilterManifest(
                parent=download.sha256,
                settings=pinned,
                steps=hashed,
                tombstones=table.stored,
                skipped=skipped,
                shards=entries,
            )
            workspace.seal(manifest)
    finally:
        shutil.rmtree(workspace.scratch, ignore_errors=True)
    for subset, its in steps.items():
        tally = sum(
            (judged.tally for shard, judged in zip(shards, verdicts) if shard.raw.subset == subset), Counter[str]()
        )
        _advise(subset * (len(steps) > 1), its, schemas[its], tally, progress)
    manifest = workspace.publish(manifest)
    if error := next(filter(None, (one.unrestored for one in results)), None):
        raise error
    return manifest, count
