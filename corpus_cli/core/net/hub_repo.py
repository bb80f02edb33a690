"""A data set's repository, as the Hub's API lists it."""

import os
import re
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import http, splits
from corpus_cli.core.net.refusals import NoSuchEntry
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import FEW_TRIES, Transient, Unreachable, retry
from corpus_cli.core.settings import Network

WILDCARD = re.compile(r"[*?\[]")


def require_online() -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise Unreachable("it is not on disk yet, and HF_HUB_OFFLINE is set", "unset it")


class Repo:
    def __init__(self, name: str, network: Network, answers: dict[str, Any]) -> None:
        self.name, self.network, self.answers = name, network, answers
        self._trees: dict[tuple[str, str, bool], dict[str, SourceFile]] = {}

    def _ask(self, path: str, kind: type | None) -> tuple[Any, str | None]:
        """The answer, and the query of its next page. Mirrors link back to huggingface.co, so the host is dropped."""
        url = f"{http.hub_endpoint()}/api/datasets/{self.name}/{path}"

        def attempt() -> tuple[Any, str | None]:
            with http.get(url, self.network) as response:
                data = b"".join(http.body(response))
            try:
                following = response.links.get("next", {}).get("url", "")
                return kind and msgspec.json.decode(data, type=kind), urlsplit(following).query or None
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise Transient("the answer is not the Hub's; check HF_ENDPOINT", tries=FEW_TRIES) from None

        require_online()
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
            except NoSuchEntry:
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

    def matching(self, commit: str, pattern: str) -> dict[str, SourceFile]:
        """The files that the pattern names, listing no more of the tree than it needs."""
        folder = WILDCARD.split(pattern)[0].rpartition("/")[0]
        rest, matches = pattern[len(folder) :].lstrip("/"), splits.glob_matcher(pattern)
        scope = (commit, folder, "/" in rest or "**" in rest)
        if scope not in self._trees:
            self._trees[scope] = dict(sorted(self.tree(*scope).items()))
        return {path: file for path, file in self._trees[scope].items() if path == pattern or matches(path)}

    def script(self, commit: str) -> str | None:
        """The name of its loading script, if it has one."""
        return next(iter(self.matching(commit, f"{self.name.partition('/')[2]}.py")), None)
