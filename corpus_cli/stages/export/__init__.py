"""Write the data set in the forms that other tools read."""

import os
from pathlib import Path

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import require_choice
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.export.folder import claimed
from corpus_cli.stages.kept import kept_shards

SUFFIXES = {"jsonl": ".jsonl.zst", "parquet": ".parquet", "megatron": ".bin", "nanogpt": ".bin"}


def export(
    workspace: Workspace, format: str, out: str | Path, executor: Executor = SERIAL, progress: Progress = silent
) -> list[Path]:
    """The files written, whose names sort in corpus order."""
    require_choice("--format", format, tuple(SUFFIXES))
    out, download = Path(out).expanduser().resolve(), workspace.downloaded()
    if format in ("megatron", "nanogpt"):
        from corpus_cli.stages.export import ids

        manifest = workspace.tokenized()
        names = {"train": "train", "validation": "val" if format == "nanogpt" else "validation"}
        # An empty file cannot be memory-mapped, which is how both trainers open theirs.
        splits = {
            split: out / f"{name}.bin"
            for split, name in names.items()
            if any(file.document_count for file in manifest.files(split))
        }
        if "train" not in splits:
            raise CorpusError("no document was kept for training, so there is nothing to export; see `corpus status`")
        with claimed(out, list(splits.values()), progress):
            return ids.export_ids(workspace, manifest, splits, format == "megatron", progress)

    shards = kept_shards(workspace, download, workspace.judged(download))
    digits = max(5, len(str(len(shards))))
    paths = [out / f"part-{index:0{digits}}{SUFFIXES[format]}" for index in range(len(shards))]
    if {os.path.realpath(shard.raw.source) for shard in shards} & set(map(str, paths)):
        raise CorpusError(f"{out} holds this workspace's own sources; choose another --out")
    with claimed(out, paths, progress):
        if format == "jsonl":
            from corpus_cli.stages.export.jsonl import export_jsonl

            return export_jsonl(shards, paths, executor, progress)
        from corpus_cli.stages.export.parquet import export_parquet

        return export_parquet(shards, paths, executor, progress)
