"""Data sets on the Hugging Face Hub: both spellings of hf://, pinned to a commit and listed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from corpus_cli.core.errors import CorpusError, Flag, UsageError, suggestion
from corpus_cli.core.net import http, splits
from corpus_cli.core.net.hub_repo import WILDCARD, Repo, require_online
from corpus_cli.core.net.refusals import Refused
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.settings import Network
from corpus_cli.core.text.detect import is_bystander

CONVERSION = "refs/convert/parquet"
_PARTIAL = (
    "the Hub's Parquet conversion is partial, about the first 5 GB",
    ("take it anyway with ", Flag("allow_partial")),
)
_CONVERTED = re.compile(r"[^/]+/(.+?)(?:-part(\d+))?/[^/]+\.parquet")
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/convert/[\w-]+|refs/pr/\d+|[^/~]*)"
_BY_PATH = re.compile(rf"hf://datasets/{_REPO}(?:@{_REVISION}(?:~(?P<files>parquet))?)?(?:/(?P<path>.*))?")
_BY_SPLIT = re.compile(
    rf"hf://{_REPO}(?:@{_REVISION}(?:~(?P<files>original|parquet))?)?(?:/(?P<config>.+))??/(?P<split>[^/]+)/?"
)


@dataclass(frozen=True)
class HubPath:
    repo: str
    revision: str
    files: str | None = None  # "original" or "parquet", if the source says which.
    path: str | None = None  # None in the spelling by split.
    config: str | None = None
    split: str = ""


def parse(source: str) -> HubPath:
    by_path = source.startswith("hf://datasets/")
    match = (_BY_PATH if by_path else _BY_SPLIT).fullmatch(source)
    if not match:
        raise UsageError(
            f"{source} is not a Hub source; write hf://datasets/ORG/NAME[@REV]/PATH or hf://ORG/NAME[@REV]/[CONFIG/]SPLIT"
        )
    repo, revision, files = match["repo"], unquote(match["revision"] or ""), match["files"]
    if by_path:
        return HubPath(repo, revision or (CONVERSION if files else "main"), path=(match["path"] or "").strip("/"))
    files = "parquet" if revision == CONVERSION else files
    return HubPath(repo, revision or "main", files, config=match["config"], split=match["split"])


def at_commit_of(source: str, files: Sequence[str]) -> str:
    """The source at the commit that these files of its data set have, if it names no revision of its own."""
    repo = parse(source).repo
    commit = next((parse(file).revision for file in files if file.startswith(f"hf://datasets/{repo}@")), None)
    if commit is None or f"{repo}@" in source.replace("@~", "~"):
        return source
    return re.sub(f"{re.escape(repo)}@?", f"{repo}@{commit}", source, count=1)


def file_url(source: str) -> str:
    require_online()
    place = parse(source)
    return f"{http.hub_endpoint()}/datasets/{place.repo}/resolve/{quote(place.revision, '')}/{quote(place.path or '')}"


class Found(NamedTuple):
    """Files in order, and the URLs of those among them that are not taken as data."""

    files: list[SourceFile]
    left_out: list[str]


def _found(files: dict[str, SourceFile], taken: Iterable[str]) -> Found:
    chosen = set(taken)
    others = {path: file for path, file in files.items() if path in chosen or not is_bystander(path)}
    return Found(list(others.values()), [file.url for path, file in others.items() if path not in chosen])


def _script_only(repo: Repo, script: str) -> splits.NotUploaded:
    return splits.NotUploaded(
        f"the data set is made by a loading script, {script}, which corpus never runs, and any files beside it may "
        "only list where the data lies",
        f"download the URLs that the script reads, or if its files are the data, name them as "
        f"hf://datasets/{repo.name}/GLOB",
    )


def _by_path(repo: Repo, commit: str, path: str) -> Found:
    """A file or a glob is taken as it is named. A folder is taken less its metadata."""
    if files := repo.matching(commit, path) if path else {}:
        return Found(list(files.values()), [])
    if WILDCARD.search(path) or not (files := dict(sorted(repo.tree(commit, path).items()))):
        raise CorpusError(f"the data set has no file that matches {path!r}", "check the path")
    script = None if path else repo.script(commit)
    if script and splits.may_be_for_a_script(files):
        raise _script_only(repo, script)
    inner = {name[len(path) :].lstrip("/"): file for name, file in files.items()}
    left_out = [file.url for name, file in inner.items() if name == script or splits.is_metadata(name, inner)]
    return Found(list(files.values()), left_out)


def _uploaded(repo: Repo, place: HubPath, commit: str, card: dict[str, Any]) -> Found:
    config = splits.choose_config(card, place.config)
    files: dict[str, SourceFile] = {}
    taken: list[str] = []
    if patterns := splits.patterns_of(config, place.split):
        for pattern in patterns:
            files |= (matches := repo.matching(commit, pattern))
            is_named = pattern in matches and splits.is_metadata(pattern, matches)
            taken += matches if is_named else splits.commonest(matches)
    else:
        folder = splits.data_dir(config)
        tree = repo.tree(commit, folder)
        # Only the script knows what a config's name stands for.
        if (script := repo.script(commit)) and (
            splits.may_be_for_a_script(tree) or place.config not in (None, "default")
        ):
            raise _script_only(repo, script)
        if config.get("is_folder"):
            if not tree:
                raise splits.NotUploaded(f"there is no config or folder {folder!r}", "check its name")
            if place.revision == commit and not place.files and all(map(_CONVERTED.fullmatch, tree)):
                raise splits.NotUploaded("it is a Parquet conversion")  # As a lock names it: by its commit alone.
        files = {path: tree[path] for path in splits.infer_split(tree, folder, place.split)}
        taken = splits.commonest({path: None for path in splits.data_files(tree) if path in files})
    if not taken:
        raise splits.NotUploaded("it has no uploaded files for that split that corpus reads")
    return _found(files, taken)


def _converted(repo: Repo, place: HubPath, commit: str, config: str, allow_partial: bool) -> list[SourceFile]:
    by_split: dict[str, list[tuple[int, str, SourceFile]]] = {}
    for path, file in repo.tree(commit, config).items():
        if match := _CONVERTED.fullmatch(path):
            by_split.setdefault(match[1], []).append((int(match[2] or 0), path, file))
    files = by_split.get(place.split) or by_split.get(f"partial-{place.split}")
    if not by_split and place.revision not in ("main", CONVERSION):
        raise CorpusError(
            "that revision has no such files that corpus reads, and the Parquet conversion follows main alone; "
            "check the config, or leave out the revision"
        )
    if not by_split:
        raise CorpusError(
            f"the Hub's Parquet conversion has no config {config!r}; name one, as hf://ORG/NAME/CONFIG/SPLIT"
        )
    if not files:
        names = {name.removeprefix("partial-") for name in by_split}
        raise CorpusError(f"there is no split {place.split!r}; {suggestion(place.split, names)}")
    if place.split not in by_split and not allow_partial:
        raise CorpusError(*_PARTIAL)
    return [file for *_, file in sorted(files, key=lambda entry: entry[:2])]


def list_files(source: str, network: Network, allow_partial: bool, answers: dict[str, Any]) -> tuple[str, Found]:
    """A spelling of the source that always gives these files, and the files.

    Sources that share `answers` see one commit of each data set, and spend the Hub's rate limit once.
    """
    place = parse(source)
    repo = Repo(place.repo, network, answers)
    commit, card = repo.pin(place.revision)
    if place.path is not None:
        found = _by_path(repo, commit, place.path)
        unasked = place.revision == CONVERSION and not allow_partial and "partial-" not in place.path
        if unasked and any("/partial-" in str(parse(file.url).path) for file in found.files):
            raise CorpusError(*_PARTIAL)
        return f"hf://datasets/{place.repo}@{commit}/{place.path}", found

    def pinned(commit: str, files: str, config: str | None) -> str:
        return "/".join(filter(None, (f"hf://{place.repo}@{commit}~{files}", config, place.split)))

    failure = None
    if place.files != "parquet":
        try:
            return pinned(commit, "original", place.config), _uploaded(repo, place, commit, card)
        except splits.NotUploaded as error:
            is_commit = place.revision == commit  # It may be one of the conversion's.
            if place.files == "original" or not (place.revision == "main" or is_commit):
                raise
            failure = error
    if place.revision == "main":
        try:
            commit, _ = repo.pin(CONVERSION)
        except Refused:
            raise failure or CorpusError("the Hub has no Parquet conversion of it", "leave out ~parquet") from None
    config = place.config or splits.choose_config(card, None)["config_name"]
    if failure and place.revision != "main" and not repo.tree(commit, config):
        raise CorpusError(
            (failure.problem, ", and the Parquet conversion follows main alone"),
            failure.fix or "leave out the revision",
        )
    return pinned(commit, "parquet", config), Found(_converted(repo, place, commit, config, allow_partial), [])
