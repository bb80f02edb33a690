"""Write the data set in the forms that other tools read."""

import os
from pathlib import Path

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import user_path
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.settings import require, require_choice
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.export.folder import claimed
from corpus_cli.stages.export.records import measure_schema
from corpus_cli.stages.looking.selection import with_measures

SUFFIXES = {"jsonl": ".jsonl.zst", "parquet": ".parquet", "megatron": ".bin", "nanogpt": ".bin"}


def _export_ids(
    workspace: Workspace, manifest: TokenizeManifest, format: str, out: Path, progress: Progress
) -> list[Path]:
    from corpus_cli.stages.export.ids import export_ids

    names = {"train": "train", "validation": "val" if format == "nanogpt" else "validation"}
    # An empty file cannot be memory-mapped, which is how both trainers open theirs.
    splits = {
        split: out / f"{name}.bin"
        for split, name in names.items()
        if any(file.document_count for file in manifest.files(split))
    }
    if "train" not in splits:
        return []
    with claimed(out, list(splits.values()), progress):
        return export_ids(workspace, manifest, splits, format == "megatron", progress)


def _export_records(
    shards: list[Shard], format: str, out: Path, measures: bool, executor: Executor, progress: Progress
) -> list[Path]:
    digits = max(5, len(str(len(shards))))
    paths = [out / f"part-{index:0{digits}}{SUFFIXES[format]}" for index in range(len(shards))]
    if {os.path.realpath(shard.raw.source) for shard in shards} & set(map(str, paths)):
        raise CorpusError(f"{out} holds this workspace's own sources", "choose another --out")
    schema = measure_schema(shards, progress) if measures else None
    with claimed(out, paths, progress):
        if format == "jsonl":
            from corpus_cli.stages.export.jsonl import export_jsonl

            return export_jsonl(shards, paths, schema, executor, progress)
        from corpus_cli.stages.export.parquet import export_parquet

        return export_parquet(shards, paths, schema, executor, progress)


def _folders(out: Path, subsets: list[str], suffix: str) -> dict[str, Path]:
    """Where each subset goes. A reader that searches `out` must not meet an export of other subsets there."""
    folders = {name: out / name if len(subsets) > 1 else out for name in subsets}
    is_by_subset = len(subsets) > 1 or any((out / subsets[0]).glob(f"*{suffix}"))  # Now, or in an earlier export.
    found = [*out.glob(f"*{suffix}"), *out.glob(f"*/*{suffix}")] if is_by_subset else []
    if strays := sorted(str(path.relative_to(out)) for path in found if path.parent not in folders.values()):
        raise CorpusError(
            f"{out} holds {some(strays)}, which would pass for part of this export", "use an empty folder"
        )
    return folders


def export(
    workspace: Workspace,
    format: str,
    out: str | Path,
    executor: Executor = SERIAL,
    progress: Progress = silent,
    *,
    subset: str | None = None,
    measures: bool = False,
) -> list[Path]:
    """Write the kept records, or their ids, for other tools.

    Args:
        workspace: Its stages must be current; `jsonl` and `parquet` need no `tokenize`.
        format: `jsonl` or `parquet` for records; `megatron` or `nanogpt` for ids.
        out: The folder to write to. Several subsets each get a folder of their name in it.
        executor: Runs the tasks: `Processes()` or `Ray(...)`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        subset: Export only this subset.
        measures: Add each document's measures to its record, as fields.

    Returns:
        The files written. Within a subset, their names sort in corpus order.
    """
    require_choice("--format", format, tuple(SUFFIXES))
    require(not measures or SUFFIXES[format] != ".bin", "--measures goes with --format jsonl or parquet")
    chain, download = workspace.chain(), workspace.downloaded()
    download.check_subset(subset)
    tokens = chain.require(TokenizeManifest) if SUFFIXES[format] == ".bin" else None
    shards, written = [] if tokens else current_shards(chain), {}
    subsets = [subset] if subset else list(download.reads)
    chain.tell_of_lapses(progress)
    if measures:
        shards = with_measures(
            workspace, [shard for shard in shards if shard.raw.subset in subsets], executor, progress
        )
    for name, folder in _folders(user_path(out).resolve(), subsets, SUFFIXES[format]).items():
        if tokens:
            its = replace(tokens, shards=[shard for shard in tokens.shards if shard.subset == name])
            written[name] = _export_ids(workspace, its, format, folder, progress)
        else:
            own = [shard for shard in shards if shard.raw.subset == name]
            written[name] = _export_records(own, format, folder, measures, executor, progress)
    if not any(written.values()):
        what = "no document was kept" + " for training" * bool(tokens)
        raise CorpusError(f"{what}, so there is nothing to export", "see `corpus status`")
    if empty := [name for name, paths in written.items() if not paths]:
        progress(f"These subsets keep no document, and have no files: {some(empty)}.")
    return [path for paths in written.values() for path in paths]
