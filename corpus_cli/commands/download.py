"""`corpus download`, which goes on to the stages that judge."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from corpus_cli.commands import display, summaries
from corpus_cli.commands.filter import go_on_to_dedup
from corpus_cli.commands.flags import (
    DATA,
    TIMEOUT,
    Dir,
    ExecutorName,
    Json,
    LockFile,
    Patience,
    RayAddress,
    Timeout,
    Workers,
    executors,
    remembered,
    setting,
    with_flags,
)
from corpus_cli.commands.slurm_flags import NO_SLURM, SlurmFlags
from corpus_cli.core.files import user_path
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.manifest import FilterManifest
from corpus_cli.core.settings import (
    DEFAULT_SUBSET,
    DownloadSettings,
    Network,
    ReadSettings,
    format_size,
    parse_size,
    require,
)
from corpus_cli.core.workspace import Workspace


def _filters(workspace: Workspace) -> Filters | None:
    """The lock's, which is refused if it runs code, or else the last ones."""
    if workspace.lock:
        from corpus_cli.stages.build import recipe_of

        return recipe_of(workspace.lock).filter
    return workspace.last_settings(FilterManifest)


def download(
    sources: Annotated[
        list[str] | None, Argument(help="Lists (.txt, or - for stdin), URLs, hf:// sources, files, folders or globs.")
    ] = None,
    subset: Annotated[str, Option(help="The subset that these sources and reading flags are for.")] = DEFAULT_SUBSET,
    clear: Annotated[bool, Option("--clear", help="Take the subset out of the workspace.")] = False,
    no_dedup: Annotated[bool, Option("--no-dedup", help="Only fetch; tokenize then takes every document.")] = False,
    text_field: Annotated[str | None, setting(ReadSettings, "text_field", "Dotted, for a nested field.")] = None,
    max_bad_fraction: Annotated[
        float | None, setting(ReadSettings, "max_bad_fraction", "The share of a shard's records that may be bad.")
    ] = None,
    max_record_size: Annotated[str | None, Option(help="Refuse a larger record.", show_default="256MiB")] = None,
    separator: Annotated[
        str | None, Option(help="Split plain text at line, blank-line or any other string; '' turns it off.")
    ] = None,
    include: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Take only such files of folders and archives. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave such files out. Repeatable; '' forgets the last ones.")
    ] = None,
    extract_html: Annotated[
        bool | None, Option("--extract-html/--no-extract-html", help="Take the main text of HTML files or fields.")
    ] = None,
    extractor: Annotated[
        str | None,
        Option(help="For WARC and HTML: resiliparse, or the slower trafilatura.", show_default="resiliparse"),
    ] = None,
    discard_raw: Annotated[
        bool | None, Option("--discard-raw/--keep-raw", help="Let each shard go once it is extracted and filtered.")
    ] = None,
    base_url: Annotated[str | None, Option(help="What the relative lines of lists lead from.")] = None,
    limit: Annotated[int | None, Option(help="Take only the first N shards.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the files and their sizes, and fetch none.")] = False,
    cache_dir: Annotated[Path | None, Option(help="Keep shards here, to share them between workspaces.")] = None,
    resume_only: Annotated[bool, Option("--resume-only", help="Begin no shard from byte zero.")] = False,
    refresh: Annotated[bool, Option("--refresh", help="Ask the Hub and servers whether the sources changed.")] = False,
    allow_partial: Annotated[bool, Option("--allow-partial", help="Take a partial Parquet conversion.")] = False,
    patience: Patience = None,
    retries: Annotated[int | None, Option(help="Give a shard up after so many retries in a row instead.")] = None,
    timeout: Timeout = TIMEOUT,
    lock: LockFile = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    slurm: SlurmFlags = NO_SLURM,
    as_json: Json = False,
) -> None:
    """Fetch and verify shards, then filter and dedup as last time. With no source, take the last ones again."""
    from corpus_cli.stages import download as stage
    from corpus_cli.stages.download.discarding import is_discarding
    from corpus_cli.stages.download.resuming import last_read
    from corpus_cli.stages.emptied import emptied_note

    require(not (clear and (sources or dry_run or lock)), "--clear goes with --subset NAME, and takes no source")
    workspace = Workspace(dir, lock)
    flags: dict[str, Any] = {
        "text_field": text_field,
        "max_bad_fraction": max_bad_fraction,
        "max_record_size": None if max_record_size is None else parse_size(max_record_size),
        "separator": separator,
        "include": tuple(include) if include else None,
        "exclude": tuple(exclude) if exclude else None,
        "extract_html": extract_html,
        "extractor": extractor,
    }
    has_flags = any(value is not None for value in flags.values())
    read = remembered(last_read(workspace, subset, bool(sources), has_flags), ReadSettings(), **flags)
    dedups = not no_dedup and not (workspace.lock and not workspace.lock.dedup)
    cache = str(user_path(cache_dir).resolve()) if cache_dir else None
    network = Network(retries, timeout, patience=patience)
    settings = DownloadSettings(
        tuple(sources or ()), read, dedups, limit, allow_partial, refresh, resume_only, cache, network, subset, base_url
    )
    settings, discards = with_flags(settings, discard_raw=discard_raw), is_discarding(workspace, discard_raw)
    filters = _filters(workspace) if (dedups or discards) and not dry_run else None
    computing, transfers = executors(workspace, executor, ray_address, workers, slurm)
    if dry_run:
        with display.progress() as progress:
            files = stage.list_sources(workspace, settings, transfers, progress)
        total = sum(file.size or 0 for file in files)
        sizes = ["unknown" if file.size is None else format_size(file.size) for file in files]
        packs = [f" ({file.name}, {len(file.members):,} files)" * bool(file.members) for file in files]
        lines = [f"{size:>11}  {file.source}{pack}" for size, file, pack in zip(sizes, files, packs)]
        listed = [{"source": file.source, "bytes": file.size} for file in files]
        summary: dict[str, Any] = {"shards": len(files), "bytes": total, "bytes_fetched": 0, "files": listed}
        lines.append(f"{len(files):,} file{'s' * (len(files) != 1)}, {total:,} bytes.")
        return display.result(as_json, summary, "\n".join(lines))
    with display.progress() as progress, workspace.writing():
        if clear:
            manifest, fetched = stage.clear_subset(workspace, subset)
        else:
            taking = computing if discards else transfers
            manifest, fetched = stage.download(workspace, settings, taking, progress, filters=filters)
        summary = {"shards": len(manifest.shards), "bytes_fetched": fetched, "manifest_sha256": manifest.sha256}
        held = f"{len(manifest.shards):,} verified shard{'s' * (len(manifest.shards) != 1)}"
        place = workspace.root if manifest.discard_raw else workspace.raw
        text = f"Holding {'what is kept of ' * manifest.discard_raw}{held} in {place}; fetched {format_size(fetched)}."
        summary["files_left_out"] = manifest.files_left_out
        if count := manifest.files_left_out:
            text += f"\nLeft out {count:,} file{'s' * (count != 1)}, listed in manifests/left-out.csv."
        if filters and (manifest.dedup or manifest.discard_raw):
            from corpus_cli.stages.filter import filter

            summary["filter"], more = summaries.filter_result(filter(workspace, filters, computing, progress))
            text += f"\n{more}"
        text += go_on_to_dedup(workspace, computing, progress, summary)
        if note := emptied_note(workspace):
            text += f"\n{note}"
    display.result(as_json, summary, text)
