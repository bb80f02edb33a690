"""The commands that make a data set. Each imports its stage when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from corpus_cli import display
from corpus_cli.core.errors import UsageError
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, TokenizeManifest
from corpus_cli.core.settings import (
    DedupSettings,
    DownloadSettings,
    Network,
    ReadSettings,
    TokenizeSettings,
    format_size,
    parse_size,
    require,
)
from corpus_cli.core.workspace import Workspace
from corpus_cli.flags import (
    DATA,
    Dir,
    ExecutorName,
    Json,
    LockFile,
    RayAddress,
    Workers,
    executors,
    setting,
    with_flags,
)


def download(
    sources: Annotated[
        list[str] | None, Argument(help="Lists (.txt, or - for stdin), URLs, hf:// sources, files, folders or globs.")
    ] = None,
    no_dedup: Annotated[bool, Option("--no-dedup", help="Only fetch; tokenize then takes every document.")] = False,
    text_field: Annotated[str | None, setting(ReadSettings, "text_field", "Dotted, for a nested field.")] = None,
    max_bad_fraction: Annotated[
        float | None, setting(ReadSettings, "max_bad_fraction", "The share of a shard's records that may be bad.")
    ] = None,
    max_record_size: Annotated[str | None, Option(help="Refuse a larger record.", show_default="256MiB")] = None,
    limit: Annotated[int | None, Option(help="Take only the first N shards.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the files and their sizes, and fetch none.")] = False,
    cache_dir: Annotated[Path | None, Option(help="Keep shards here, to share them between workspaces.")] = None,
    resume_only: Annotated[bool, Option("--resume-only", help="Begin no shard from byte zero.")] = False,
    refresh: Annotated[bool, Option("--refresh", help="Ask the Hub and servers whether the sources changed.")] = False,
    allow_partial: Annotated[bool, Option("--allow-partial", help="Take a partial Parquet conversion.")] = False,
    retries: Annotated[int, Option(help="Failed tries in a row before a shard is given up.")] = Network().retries,
    timeout: Annotated[float, Option(help="Seconds of silence that count as a stall.")] = Network().timeout,
    lock: LockFile = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Fetch and verify shards, then remove near-duplicates. With no source, take the last ones again."""
    from corpus_cli.stages import download as stage

    workspace = Workspace(dir, lock)
    read = with_flags(
        workspace.last_settings(DownloadManifest) or ReadSettings(),
        text_field=text_field,
        max_bad_fraction=max_bad_fraction,
        max_record_size=None if max_record_size is None else parse_size(max_record_size),
    )
    dedups = not no_dedup and not (workspace.lock and not workspace.lock.dedup)
    cache = str(cache_dir.expanduser().resolve()) if cache_dir else None
    network = Network(retries, timeout)
    settings = DownloadSettings(
        tuple(sources or ()), read, dedups, limit, allow_partial, refresh, resume_only, cache, network
    )
    computing, transfers = executors(workspace, executor, ray_address, workers)
    if dry_run:
        with display.progress() as progress:
            files = stage.list_sources(workspace, settings, transfers, progress)
        total = sum(file.size or 0 for file in files)
        lines = [f"{'unknown' if file.size is None else format_size(file.size):>11}  {file.source}" for file in files]
        listed = [{"source": file.source, "bytes": file.size} for file in files]
        summary: dict[str, Any] = {"shards": len(files), "bytes": total, "bytes_fetched": 0, "files": listed}
        return display.result(as_json, summary, "\n".join([*lines, f"{len(files):,} files, {total:,} bytes."]))
    with display.progress() as progress, workspace.writing():
        manifest, fetched = stage.download(workspace, settings, transfers, progress)
        summary = {"shards": len(manifest.shards), "bytes_fetched": fetched, "manifest_sha256": manifest.sha256}
        text = f"Holding {len(manifest.shards):,} verified shards in {workspace.raw}; fetched {format_size(fetched)}."
        if dedups:
            from corpus_cli.stages.dedup import dedup

            judging = workspace.last_settings(DedupManifest) or DedupSettings()
            summary["dedup"], more = display.dedup_result(dedup(workspace, judging, computing, progress))
            text += f"\n{more}"
    display.result(as_json, summary, text)


def dedup(
    shingle_width: Annotated[int | None, setting(DedupSettings, "shingle_width", "Words in a shingle.")] = None,
    threshold: Annotated[float | None, setting(DedupSettings, "threshold", "The similarity that removes.")] = None,
    num_perm: Annotated[int | None, setting(DedupSettings, "num_perm", "Hashes in a signature.")] = None,
    bands: Annotated[int | None, setting(DedupSettings, "bands", "Bands that propose candidates.")] = None,
    exact: Annotated[bool | None, Option("--exact/--no-exact", help="Confirm each removal by true Jaccard.")] = None,
    decontaminate: Annotated[
        list[Path] | None, Option(help="Remove documents that quote this evaluation set. Repeatable.")
    ] = None,
    no_decontaminate: Annotated[bool, Option("--no-decontaminate", help="Forget the evaluation sets.")] = False,
    decontaminate_width: Annotated[
        int | None, setting(DedupSettings, "decontaminate_width", "Words in a row that count as a quote.")
    ] = None,
    memory: Annotated[str | None, Option(help="The budget for matching and judging.", show_default="2GiB")] = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Judge the downloaded documents again. A setting that is not given keeps its last value."""
    from corpus_cli.stages.dedup import dedup

    require(not (decontaminate and no_decontaminate), "give --decontaminate or --no-decontaminate, not both")
    workspace = Workspace(dir)
    settings = with_flags(
        workspace.last_settings(DedupManifest) or DedupSettings(),
        shingle_width=shingle_width,
        threshold=threshold,
        num_perm=num_perm,
        bands=bands,
        exact=exact,
        decontaminate=() if no_decontaminate else tuple(map(str, decontaminate or ())) or None,
        decontaminate_width=decontaminate_width,
        memory=None if memory is None else parse_size(memory),
    )
    with display.progress() as progress:
        done = dedup(workspace, settings, executors(workspace, executor, ray_address, workers)[0], progress)
    display.result(as_json, *display.dedup_result(done))


def tokenize(
    tokenizer: Annotated[
        str | None, setting(TokenizeSettings, "tokenizer", "A Hub name, a tokenizer.json, a folder, or bytes.")
    ] = None,
    eos_token: Annotated[str | None, Option(help="Ends each document.", show_default="from its configs")] = None,
    bos_token: Annotated[str | None, Option(help="Begins each document; '' for none.", show_default="none")] = None,
    validation_fraction: Annotated[
        float | None, setting(TokenizeSettings, "validation_fraction", "The share of documents to hold out.")
    ] = None,
    engine: Annotated[str | None, setting(TokenizeSettings, "engine", "tokenizers, or gigatoken.")] = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Turn the kept documents into HDF5 token shards. A setting that is not given keeps its last value."""
    from corpus_cli.core.vocabulary import absolute
    from corpus_cli.stages.tokenize import tokenize

    workspace = Workspace(dir)
    last = workspace.last_settings(TokenizeManifest) or TokenizeSettings()
    if tokenizer is not None and absolute(tokenizer) != last.tokenizer:  # The last one's tokens mean nothing to it.
        last = TokenizeSettings(tokenizer, validation_fraction=last.validation_fraction, engine=last.engine)
    settings = with_flags(
        last, eos_token=eos_token, bos_token=bos_token, validation_fraction=validation_fraction, engine=engine
    )
    with display.progress() as progress:
        done = tokenize(workspace, settings, executors(workspace, executor, ray_address, workers)[0], progress)
    display.result(as_json, *display.tokenize_result(done))


def build(
    recipe: Annotated[Path | None, Argument(help="A TOML recipe. Without one, --lock says what to build.")] = None,
    lock: LockFile = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Run every stage of a recipe that is not current."""
    from corpus_cli.recipe import read_recipe
    from corpus_cli.stages.build import build, recipe_of

    workspace = Workspace(dir, lock)
    if recipe:
        plan = read_recipe(recipe)
    elif workspace.lock:
        plan = recipe_of(workspace.lock)
    else:
        raise UsageError("give a recipe, as in `corpus build configs/demo.toml`, or --lock FILE")
    computing, transfers = executors(workspace, executor, ray_address, workers)
    with display.progress() as progress:
        done = build(workspace, plan, computing, progress, transfers)
    summary, text = display.tokenize_result(done)
    display.result(as_json, summary, text + "\nEvery manifest matches the lock." * bool(lock))


def export(
    out: Annotated[Path | None, Option(help="The folder to write to.", show_default="export/FORMAT in --dir")] = None,
    format: Annotated[str, Option(help="jsonl, parquet, megatron or nanogpt.")] = "jsonl",
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Write the kept records, or their ids, for other tools."""
    from corpus_cli.stages.export import export

    workspace = Workspace(dir)
    out = out or workspace.root / "export" / format
    with display.progress() as progress:
        files = export(workspace, format, out, executors(workspace, executor, ray_address, workers)[0], progress)
    display.result(as_json, {"files": list(map(str, files))}, f"Wrote {len(files):,} files to {out}.")


COMMANDS = (download, dedup, tokenize, build, export)
