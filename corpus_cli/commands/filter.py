"""`corpus filter`."""

from typing import Annotated, Any

from typer import Option

from corpus_cli.commands import display, summaries
from corpus_cli.commands.flags import DATA, Dir, ExecutorName, Json, RayAddress, Workers, executors, remembered
from corpus_cli.commands.slurm_flags import NO_SLURM, SlurmFlags
from corpus_cli.core.errors import suggestion
from corpus_cli.core.filter_settings import Filters, FilterSettings, listed
from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.settings import DedupSettings, require
from corpus_cli.core.tasks import Executor, Progress
from corpus_cli.core.workspace import Workspace

Several = list[str] | None


def go_on_to_dedup(workspace: Workspace, executor: Executor, progress: Progress, summary: dict[str, Any]) -> str:
    """Run dedup with its last settings, unless it is off. Its result joins the summary, and its text is returned."""
    if not workspace.downloaded().dedup:
        return ""
    from corpus_cli.stages.dedup import dedup

    settings = workspace.last_settings(DedupManifest) or DedupSettings()
    done, follows_filter = dedup(workspace, settings, executor, progress), workspace.filtered.exists()
    summary["dedup"], text = summaries.dedup_result(done, tells_skipped=not follows_filter)
    return f"\n{text}"


def _listed(values: Several, name: str = "") -> tuple[str, ...] | None:
    """None where the flag is not given, so that the last value stays. An empty one turns the step off."""
    if not values:
        return None
    parts = map(str.strip, listed(name, values))
    return tuple(dict.fromkeys(part for part in parts if part))


def _name(limit: str) -> str:
    return limit.partition("=")[0].strip()


def _adjustments(last: FilterSettings, flags: dict[str, Any]) -> dict[str, Any]:
    """Each --set joins the earlier ones. What only adjusted a step that is now off goes with it."""
    from corpus_cli.stages.filter.rules.table import LANGUAGE_SCORE, SET_OF_RULE, SETS

    sets = last.rules if flags["rules"] is None else flags["rules"]
    steps = {family for name in sets for family in SETS.get(name, ())}
    changed: dict[str, Any] = {}
    if "gopher" not in steps and last.stop_words and flags["stop_words"] is None:
        changed["stop_words"] = ()
    if flags["language"] != () or flags["language_model"]:
        steps.add("language")
    elif last.language_model:
        changed["language_model"] = ""
    owners = SET_OF_RULE | {LANGUAGE_SCORE: "language"}
    given = flags["set"]
    for name in map(_name, given or ()):
        require(
            name in owners or f"{name}=default" not in given, f"there is no rule {name!r}; {suggestion(name, owners)}"
        )
    kept = [] if given == () else [typed for typed in last.set if owners.get(_name(typed)) in steps]
    limits = {_name(typed): typed for typed in (*kept, *(given or ()))}
    merged = tuple(typed for typed in limits.values() if typed.partition("=")[2].strip() != "default")
    if given and (earlier := [typed for typed in merged if typed not in given]):
        display.tell(f"Keeping from the last run: --set {' --set '.join(earlier)}")
    return changed | {"set": merged if given or merged != last.set else None}


def filter(
    block_urls: Annotated[Several, Option(metavar="FILE", help="Domains, hosts or URL prefixes to remove.")] = None,
    normalize: Annotated[str | None, Option(metavar="nfc", help="Bring the text to this Unicode form.")] = None,
    language: Annotated[
        Several, Option(metavar="en,de", help="The languages to keep. `any` keeps all, and only adds the columns.")
    ] = None,
    language_model: Annotated[
        str | None, Option(metavar="MODEL", help="A fastText file or Hub name.", show_default="the bundled one")
    ] = None,
    rules: Annotated[Several, Option(metavar="SETS", help="gopher, c4, or fineweb for all of FineWeb's.")] = None,
    set: Annotated[Several, Option(metavar="RULE=VALUE", help="A rule's limit, off, or default. Repeatable.")] = None,
    stop_words: Annotated[Several, Option(metavar="WORDS", help="Gopher's, with commas between.")] = None,
    python: Annotated[Several, Option(metavar="FILE.py:FUNCTION", help="Your own step. Repeatable.")] = None,
    classifier: Annotated[Several, Option(metavar="NAME=MODEL", help="Add a model's score. Repeatable.")] = None,
    where: Annotated[str | None, Option(metavar="SQL", help="Keep what this DuckDB condition accepts.")] = None,
    mask_pii: Annotated[bool | None, Option(help="Replace e-mail addresses and public IP addresses.")] = None,
    subset: Annotated[str | None, Option(help="Give this subset steps of its own.")] = None,
    clear: Annotated[bool, Option("--clear", help="Forget the last steps: all, or those of --subset.")] = False,
    no_dedup: Annotated[bool, Option("--no-dedup", help="Do without dedup; tokenize takes all that is kept.")] = False,
    dir: Dir = DATA,
    workers: Workers = None,
    executor: ExecutorName = "local",
    ray_address: RayAddress = None,
    slurm: SlurmFlags = NO_SLURM,
    as_json: Json = False,
) -> None:
    """Remove and edit documents by rules, then dedup. A step that is not given stays as it was; '' turns one off."""
    from corpus_cli.stages import filter as stage

    workspace = Workspace(dir)
    workspace.downloaded().check_subset(subset)
    filters = stage.last_filters(workspace)
    if clear:
        filters = filters.for_subset(subset, None) if subset else Filters()
    last = filters.own(subset)
    flags: dict[str, Any] = {
        "block_urls": _listed(block_urls),
        "normalize": normalize,
        "language": _listed(language, "language"),
        "language_model": language_model,
        "rules": _listed(rules, "rules"),
        "set": _listed(set, "set"),
        "stop_words": _listed(stop_words, "stop_words"),
        "python": _listed(python),
        "classifier": _listed(classifier),
        "where": where,
        "mask_pii": mask_pii,
    }
    if last or any(value is not None for value in flags.values()):
        flags |= _adjustments(last or FilterSettings(), flags)
        if subset and not last and filters.common:
            display.tell(f"{subset} now gets only the steps named here, and none of the common ones.")
        filters = filters.for_subset(subset, remembered(last, FilterSettings(), **flags))
    elif subset and filters.common:
        display.tell(f"{subset} has no steps of its own, so the common ones serve it; --rules '' would give it none.")
    require(filters.each or clear, "name a step, as in `corpus filter --rules fineweb`; see `corpus filter --help`")
    computing, _ = executors(workspace, executor, ray_address, workers, slurm)
    with display.progress() as progress, workspace.writing():
        if filters.each:
            summary, text = summaries.filter_result(stage.filter(workspace, filters, computing, progress))
            workspace.set_dedup(not no_dedup)
        else:
            stage.clear_filter(workspace)
            workspace.set_dedup(workspace.downloaded().dedup and not no_dedup)
            summary, text = {"removed": 0, "reasons": {}, "shards_measured": 0}, "There is no filter now."
        text += go_on_to_dedup(workspace, computing, progress, summary)
    documents = summary.get("dedup", {}).get("documents")  # With no filter, only dedup has counted them.
    summary = {"documents": documents, "kept": documents, "manifest_sha256": None} | summary
    display.result(as_json, summary, text)
