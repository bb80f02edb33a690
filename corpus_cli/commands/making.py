"""The commands that make a data set."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from corpus_cli.commands import display, summaries
from corpus_cli.commands.flags import (
    DATA,
    Dir,
    ExecutorName,
    Json,
    LockFile,
    RayAddress,
    SubsetName,
    Workers,
    executors,
    remembered,
    setting,
)
from corpus_cli.commands.slurm_flags import NO_SLURM, SlurmFlags
from corpus_cli.core.errors import UsageError
from corpus_cli.core.manifest import DedupManifest, TokenizeManifest
from corpus_cli.core.settings import (
    PASSAGE_WIDTH,
    DedupSettings,
    TokenizeSettings,
    parse_size,
    require,
)
from corpus_cli.core.workspace import Workspace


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
    passages: Annotated[
        bool | None, Option("--passages/--no-passages", help="Cut long lines that an earlier kept document holds.")
    ] = None,
    passage_width: Annotated[
        int | None, Option(help="Words from which a line is long.", show_default=str(PASSAGE_WIDTH))
    ] = None,
    within_subsets: Annotated[
        bool | None, Option("--within-subsets/--no-within-subsets", help="Compare no two subsets.")
    ] = None,
    keep_symbols: Annotated[
        bool | None, Option("--keep-symbols/--no-keep-symbols", help="Count operators and marks as words, for code.")
    ] = None,
    memory: Annotated[str | None, Option(help="The budget for matching and judging.", show_default="2GiB")] = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    slurm: SlurmFlags = NO_SLURM,
    as_json: Json = False,
) -> None:
    """Judge the downloaded documents again. A setting that is not given keeps its last value."""
    from corpus_cli.stages.dedup import dedup

    require(not (decontaminate and no_decontaminate), "give --decontaminate or --no-decontaminate, not both")
    workspace = Workspace(dir)
    settings = remembered(
        workspace.last_settings(DedupManifest),
        DedupSettings(),
        shingle_width=shingle_width,
        threshold=threshold,
        num_perm=num_perm,
        bands=bands,
        exact=exact,
        decontaminate=() if no_decontaminate else tuple(map(str, decontaminate or ())) or None,
        decontaminate_width=decontaminate_width,
        passages=passages,
        passage_width=PASSAGE_WIDTH if passages is False and passage_width is None else passage_width,
        within_subsets=within_subsets,
        keep_symbols=keep_symbols,
        memory=None if memory is None else parse_size(memory),
    )
    with display.progress() as progress:
        done = dedup(workspace, settings, executors(workspace, executor, ray_address, workers, slurm)[0], progress)
    display.result(as_json, *summaries.dedup_result(done))


def _warn_if_empty(manifest: TokenizeManifest) -> None:
    if not manifest.documents:
        display.tell(
            "Warning: there are no documents, so there is nothing to train on. "
            "`corpus status` shows whether the sources had no records, or which step removed them."
        )


def tokenize(
    tokenizer: Annotated[
        str | None, setting(TokenizeSettings, "tokenizer", "A Hub name, a tokenizer.json, a folder, or bytes.")
    ] = None,
    eos_token: Annotated[str | None, Option(help="Ends each document.", show_default="from its configs")] = None,
    bos_token: Annotated[str | None, Option(help="Begins each document; '' for none.", show_default="none")] = None,
    validation_fraction: Annotated[
        float | None, setting(TokenizeSettings, "validation_fraction", "The share of documents to hold out.")
    ] = None,
    engine: Annotated[str | None, setting(TokenizeSettings, "engine", "auto, tokenizers or gigatoken.")] = None,
    chat_template: Annotated[
        str | None,
        Option(help="Writes conversations: a .jinja file, or a template's name.", show_default="the tokenizer's"),
    ] = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    slurm: SlurmFlags = NO_SLURM,
    as_json: Json = False,
) -> None:
    """Turn the kept documents into HDF5 token shards. A setting that is not given keeps its last value."""
    from corpus_cli.core.vocabulary import absolute
    from corpus_cli.stages.tokenize import tokenize

    workspace = Workspace(dir)
    last = workspace.last_settings(TokenizeManifest) or TokenizeSettings()
    if tokenizer is not None and absolute(tokenizer) != last.tokenizer:  # The last one's tokens mean nothing to it.
        last = TokenizeSettings(tokenizer, validation_fraction=last.validation_fraction, engine=last.engine)
    settings = remembered(
        last,
        TokenizeSettings(),
        tokenizer=tokenizer and last.tokenizer,
        eos_token=eos_token,
        bos_token=bos_token,
        validation_fraction=validation_fraction,
        engine=engine,
        chat_template=chat_template,
    )
    with display.progress() as progress:
        done = tokenize(workspace, settings, executors(workspace, executor, ray_address, workers, slurm)[0], progress)
    _warn_if_empty(done.manifest)
    display.result(as_json, *summaries.tokenize_result(done))


def build(
    recipe: Annotated[Path | None, Argument(help="A TOML recipe. Without one, --lock says what to build.")] = None,
    python: Annotated[
        list[str] | None, Option(metavar="FILE.py:FUNCTION", help="Allow this function of the lock's filter to run.")
    ] = None,
    lock: LockFile = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    slurm: SlurmFlags = NO_SLURM,
    as_json: Json = False,
) -> None:
    """Run every stage of a recipe that is not current."""
    from corpus_cli.recipe import read_recipe
    from corpus_cli.stages.build import build, recipe_of

    workspace = Workspace(dir, lock)
    require(not (recipe and python), "--python is for a lock alone; a recipe names its own functions")
    if recipe:
        plan = read_recipe(recipe)
    elif workspace.lock:
        plan = recipe_of(workspace.lock, python or ())
    else:
        raise UsageError("give a recipe, as in `corpus build configs/demo.toml`, or --lock FILE")
    computing, transfers = executors(workspace, executor, ray_address, workers, slurm)
    with display.progress() as progress:
        done = build(workspace, plan, computing, progress, transfers)
    _warn_if_empty(done.manifest)
    summary, text = summaries.tokenize_result(done)
    display.result(as_json, summary, text + "\nEvery manifest matches the lock." * bool(lock))


def export(
    out: Annotated[Path | None, Option(help="The folder to write to.", show_default="export/FORMAT in --dir")] = None,
    format: Annotated[str, Option(help="jsonl, parquet, megatron, nanogpt or llmc.")] = "jsonl",
    measures: Annotated[bool, Option("--measures", help="Add each document's measures to its record.")] = False,
    drop_mask: Annotated[bool, Option("--drop-mask", help="Write conversations' ids without their mask.")] = False,
    subset: SubsetName = None,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    slurm: SlurmFlags = NO_SLURM,
    as_json: Json = False,
) -> None:
    """Write the kept records, or their ids, for other tools."""
    from corpus_cli.stages.export import export

    workspace = Workspace(dir)
    out = out or workspace.root / "export" / "-".join(filter(None, (format, subset)))
    with display.progress() as progress:
        computing, _ = executors(workspace, executor, ray_address, workers, slurm)
        files = export(
            workspace, format, out, computing, progress, subset=subset, measures=measures, drop_mask=drop_mask
        )
    display.result(as_json, {"files": list(map(str, files))}, f"Wrote {len(files):,} files to {out}.")
