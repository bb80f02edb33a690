"""Write the data set in the forms that other tools read."""

import os
from pathlib import Path

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, Flag, some
from corpus_cli.core.files import user_path
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.settings import require, require_choice
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.export.folder import claimed, refuse_strays
from corpus_cli.stages.export.records import measure_schema
from corpus_cli.stages.looking.selection import with_measures

SUFFIXES = {"jsonl": ".jsonl.zst", "parquet": ".parquet", "megatron": ".bin", "nanogpt": ".bin", "llmc": ".bin"}


def _export_ids(
    workspace: Workspace, manifest: TokenizeManifest, format: str, out: Path, progress: Progress
) -> list[Path]:
    from corpus_cli.stages.export.ids import export_ids
    from corpus_cli.stages.export.llmc import export_llmc, files_of

    names = {"train": "train", "validation": "validation" if format == "megatron" else "val"}
    # An empty file cannot be memory-mapped, which is how both trainers open theirs.
    splits = {
        split: out / f"{name}.bin"
        for split, name in names.items()
        if any(file.document_count for file in manifest.files(split))
    }
    if "train" not in splits:
        return []
    if "validation" not in splits and (manifest.files("validation") or format != "megatron"):
        progress("No document is held out, so there is no validation file; raise tokenize's --validation-fraction.")
    if format == "llmc":
        files = {split: files_of(manifest, split, path) for split, path in splits.items()}
        with claimed(out, [path for its in files.values() for path in its], progress):
            return export_llmc(workspace, manifest, files, progress)
    with claimed(out, list(splits.values()), progress):
        return export_ids(workspace, manifest, splits, format == "megatron", progress)


def _check_masks(manifest: TokenizeManifest, subsets: list[str], format: str) -> None:
    masked = (shard.subset for shard in manifest.shards if any(file.mask for file in shard.files))
    if names := [name for name in dict.fromkeys(masked) if name in subsets]:
        others = ("export another subset with ", Flag("subset"), ", ") if len(names) < len(subsets) else ""
        raise CorpusError(
            f"the format {format} cannot hold the mask of the conversations in the subset {some(names)}, so the "
            "user's turns would be trained too",
            (
                "train with TokenLoader, export the messages as jsonl, ",
                others,
                "or accept that with ",
                Flag("drop_mask"),
            ),
        )


def _export_records(
    shards: list[Shard],
    sources: set[str],
    format: str,
    out: Path,
    measures: bool,
    executor: Executor,
    progress: Progress,
) -> list[Path]:
    """`sources` are the real paths of the workspace's sources, of any subset."""
    digits = max(5, len(str(len(shards))))
    paths = [out / f"part-{index:0{digits}}{SUFFIXES[format]}" for index in range(len(shards))]
    if not sources.isdisjoint(map(str, paths)):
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
    refuse_strays(out, (path for path in found if path.parent not in folders.values()))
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
    drop_mask: bool = False,
) -> list[Path]:
    """Write the kept records, or their ids, for other tools.

    Args:
        workspace: Its stages must be current; `jsonl` and `parquet` need no `tokenize`.
        format: `jsonl` or `parquet` for records; `megatron`, `nanogpt` or `llmc` for ids.
        out: The folder to write to. Several subsets each get a folder of their name in it.
        executor: Runs the tasks: `Processes()`, `Ray(...)` or `Slurm(...)`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        subset: Export only this subset.
        measures: Add each document's measures to its record, as fields.
        drop_mask: Write the ids of conversations, though no format of ids holds their mask.

    Returns:
        The files written. Within a subset, their names sort in corpus order.
    """
    require_choice("--format", format, tuple(SUFFIXES))
    require(not measures or SUFFIXES[format] != ".bin", "--measures goes with --format jsonl or parquet")
    require(not drop_mask or SUFFIXES[format] == ".bin", "--drop-mask goes with --format megatron, nanogpt or llmc")
    chain, download = workspace.chain(), workspace.downloaded()
    download.check_subset(subset)
    tokens = chain.require(TokenizeManifest) if SUFFIXES[format] == ".bin" else None
    shards, written = [] if tokens else current_shards(chain), {}
    subsets = [subset] if subset else list(download.reads)
    if tokens and not drop_mask:
        _check_masks(tokens, subsets, format)
    chain.tell_of_lapses(progress)
    if measures:
        shards = with_measures(
            workspace, [shard for shard in shards if shard.raw.subset in subsets], executor, progress
        )
    out, sources = user_path(out).resolve(), {os.path.realpath(shard.source) for shard in download.shards}
    for name, folder in _folders(out, subsets, SUFFIXES[format]).items():
        if tokens:
            its = replace(tokens, shards=[shard for shard in tokens.shards if shard.subset == name])
            written[name] = _export_ids(workspace, its, format, folder, progress)
        else:
            own = [shard for shard in shards if shard.raw.subset == name]
            written[name] = _export_records(own, sources, format, folder, measures, executor, progress)
        if not written[name] and len(subsets) > 1:  # Its last export would stay, among the new files of the others.
            refuse_strays(out, folder.glob(f"*{SUFFIXES[format]}"))
    if not any(written.values()):
        what = "no document was kept" + " for training" * bool(tokens)
        raise CorpusError(f"{what}, so there is nothing to export", "see `corpus status`")
    if empty := [name for name, paths in written.items() if not paths]:
        progress(f"These subsets keep no document, and have no files: {some(empty)}.")
    return [path for paths in written.values() for path in paths]
