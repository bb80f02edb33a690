"""Data sets on the Hugging Face Hub: both spellings of hf://, pinned to a commit and listed."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec

from corpus_cli.core.errors import CorpusError, Flag, UsageError, suggestion
from corpus_cli.core.net import http, splits
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import Transient, Unreachable, retry
from corpus_cli.core.settings import Network

CONVERSION = "refs/convert/parquet"
_PARTIAL = (
    "the Hub's Parquet conversion is partial, about the first 5 GB",
    ("take it anyway with ", Flag("allow_partial")),
)
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/convert/[\w-]+|refs/pr/\d+|[^/~]*)"
_BY_PATH = re.compile(rf"hf://datasets/{_REPO}(?:@{_REVISION}(?:~(?P<files>parquet))?)?(?:/(?P<path>.*))?")
_BY_SPLIT = re.compile(
    rf"hf://{_REPO}(?:@{_REVISION}(?:~(?P<files>original|parquet))?)?(?:/(?P<config>[^/]+))?/(?P<split>[^/]+)/?"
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


def _require_online() -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise Unreachable("it is not on disk yet, and HF_HUB_OFFLINE is set", "unset it")


def file_url(source: str) -> str:
    _require_online()
    place = parse(source)
    return f"{http.hub_endpoint()}/datasets/{place.repo}/resolve/{quote(place.revision, '')}/{quote(place.path or '')}"


class _Repo:
    def __init__(self, name: str, network: Network, answers: dict[str, Any]) -> None:
        self.name, self.network, self.answers = name, network, answers

    def _ask(self, path: str, kind: type | None) -> tuple[Any, str | None]:
        """The answer, and the query of its next page. Mirrors link back to huggingface.co, so the host is dropped."""
        url = f"{http.hub_endpoint()}/api/datasets/{self.name}/{path}"

        def attempt() -> tuple[Any, str | None]:
            with http.get(url, self.network) as response:
                data = b"".join(http.body(response, self.network))
            try:
                following = response.links.get("next", {}).get("url", "")
                return kind and msgspec.json.decode(data, type=kind), urlsplit(following).query or None
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise Transient("the answer is not the Hub's; check HF_ENDPOINT") from None

        _require_online()
        if url not in self.answers:
            self.answers[url] = retry(attempt, self.network)
        return self.answers[url]

    def pin(self, revision: str) -> tuple[str, dict[str, Any]]:
        """The commit that a revision stands at, and the data set's card."""
        info, _ = self._ask(f"revision/{quote(revision, '')}", dict)
        if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", str(info.get("sha"))):
            raise CorpusError("the answer names no commit; check HF_ENDPOINT")
        if info.get("gated"):
            self._ask("auth-check", None)  # A gated data set lists its files to anyone, with their hashes masked.
        return info["sha"], info.get("cardData") or {}

    def tree(self, commit: str, folder: str, recursive: bool = True) -> dict[str, SourceFile]:
        files: dict[str, SourceFile] = {}
        path = f"tree/{commit}/{quote(folder, '')}".rstrip("/")
        query: str | None = f"recursive={str(recursive).lower()}"
        while query:
            try:
                entries, query = self._ask(f"{path}?{query}", list)
            except http.NoSuchEntry:
                if not files:
                    break
                raise
            for entry in entries:
                if entry["type"] == "file":
                    url, lfs = f"hf://datasets/{self.name}@{commit}/{entry['path']}", entry.get("lfs")
                    if lfs and "*" in lfs["oid"]:
                        raise CorpusError("the Hub hides this data set's hashes; ask for access, and set HF_TOKEN")
                    hashes = {"sha256": lfs["oid"]} if lfs else {"git_oid": entry["oid"]}
                    files[entry["path"]] = SourceFile(url, (lfs or entry)["size"], **hashes)
        return files

    def matching(self, commit: str, patterns: list[str]) -> dict[str, SourceFile]:
        """The files that the patterns name, listing no more of the tree than they need."""
        found: dict[str, SourceFile] = {}
        trees: dict[tuple[str, bool], dict[str, SourceFile]] = {}
        for pattern in patterns:
            folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
            rest = pattern[len(folder) :].lstrip("/")
            scope = (folder, "/" in rest or "**" in rest)
            if scope not in trees:
                trees[scope] = self.tree(commit, *scope)
            matches = splits.glob_matcher(pattern)
            found |= {path: file for path, file in sorted(trees[scope].items()) if path == pattern or matches(path)}
        return found


def _by_path(repo: _Repo, commit: str, path: str) -> list[SourceFile]:
    files = repo.matching(commit, [path]) if path else {}
    if not files and not re.search(r"[*?\[]", path):
        files = repo.tree(commit, path)
    if not files:
        raise CorpusError(f"the data set has no file that matches {path!r}; check the path")
    return [file for _, file in sorted(files.items())]


def _uploaded(repo: _Repo, place: HubPath, commit: str, card: dict[str, Any]) -> list[SourceFile]:
    config = splits.choose_config(card, place.config)
    if patterns := splits.patterns_of(config, place.split):
        files = repo.matching(commit, patterns)
    else:
        folder = splits.data_dir(config)
        tree = repo.tree(commit, folder)
        files = {path: tree[path] for path in splits.infer_split(sorted(tree), folder, place.split)}
    return splits.readable(files)


def _converted(repo: _Repo, place: HubPath, commit: str, config: str, allow_partial: bool) -> list[SourceFile]:
    by_split: dict[str, list[tuple[int, str, SourceFile]]] = {}
    for path, file in repo.tree(commit, config).items():
        if match := re.fullmatch(r"[^/]+/(.+?)(?:-part(\d+))?/[^/]+\.parquet", path):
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


def list_files(
    source: str, network: Network, allow_partial: bool, answers: dict[str, Any]
) -> tuple[str, list[SourceFile]]:
    """A spelling of the source that always gives these files, and the files.

    Sources that share `answers` see one commit of each data set, and spend the Hub's rate limit once.
    """
    place = parse(source)
    repo = _Repo(place.repo, network, answers)
    commit, card = repo.pin(place.revision)
    if place.path is not None:
        files = _by_path(repo, commit, place.path)
        unasked = place.revision == CONVERSION and not allow_partial and "partial-" not in place.path
        if unasked and any("/partial-" in str(parse(file.url).path) for file in files):
            raise CorpusError(*_PARTIAL)
        return f"hf://datasets/{place.repo}@{commit}/{place.path}", files

    def pinned(commit: str, files: str, config: str | None) -> str:
        return "/".join(filter(None, (f"hf://{place.repo}@{commit}~{files}", config, place.split)))

    failure = CorpusError("the Hub has no Parquet conversion of it; leave out ~parquet")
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
        except http.Refused:
            raise failure from None
    config = place.config or splits.choose_config(card, None)["config_name"]
    return pinned(commit, "parquet", config), _converted(repo, place, commit, config, allow_partial)
