"""A data set on the Hub as the target of a push. huggingface_hub uploads, and our own listing confirms."""

import threading
from collections.abc import Callable
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import has_git_oid, sha256_of
from corpus_cli.core.net import http, hub
from corpus_cli.core.net.hub_repo import Repo, require_online
from corpus_cli.core.net.refusals import Refused, causes, hub_reason, obstacle
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import FEW_TRIES, Transient, retry
from corpus_cli.core.pushed.places import Place
from corpus_cli.core.pushed.targets import Upload

_LOG_IN = "set HF_TOKEN to a token that may write there, or run `hf auth login`"


def _fault(error: Exception, token: str) -> Exception:
    """The library's own messages quote signed URLs."""
    responses = (getattr(cause, "response", None) for cause in causes(error))
    if (response := next((found for found in responses if found is not None), None)) is None:
        fault = Transient(f"the upload failed with {type(error).__name__}", tries=FEW_TRIES)
        return obstacle(error, "SSL_CERT_FILE") or fault
    status = response.status_code
    problem = f"HTTP {status}{hub_reason(response.headers, token)}"
    if status in (408, 412, 429) or status >= 500:  # 412: someone else has just committed.
        return Transient(problem)
    return Refused(f"the Hub refuses the upload, {problem}", _LOG_IN if status in (401, 403) else "")


class HubTarget:
    """It makes the data set, as a private one, if there is none."""

    batch_size = 50  # Files in a commit. A push that is stopped goes on from its last commit.

    def __init__(self, place: Place) -> None:
        require_online()
        if not (token := http.hub_token()):
            raise CorpusError("a push to the Hub needs a login", _LOG_IN)
        self._network, self._where, self._token = place.network, hub.parse(place.url), token
        self._api: Any = HfApi(http.hub_endpoint(), token)
        self._guard = threading.Lock()
        self._listed: dict[str, SourceFile] | None = None
        self._call(lambda: self._api.create_repo(self._where.repo, repo_type="dataset", private=True, exist_ok=True))

    def _call(self, request: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                request()
            except Exception as error:
                raise _fault(error, self._token) from None

        retry(attempt, self._network)

    def _in_repo(self, path: str) -> str:
        return f"{self._where.path}/{path}".lstrip("/")

    def _entry(self, path: str) -> SourceFile | None:
        with self._guard:
            if self._listed is None:
                repo = Repo(self._where.repo, self._network, {})
                self._listed = repo.tree(repo.pin(self._where.revision)[0], self._where.path or "")
            return self._listed.get(self._in_repo(path))

    def holds(self, upload: Upload) -> bool | None:
        if not (entry := self._entry(upload.path)):
            return None
        if entry.sha256:
            return entry.sha256 == sha256_of(upload.file)
        return has_git_oid(upload.file, entry.git_oid or "")

    def _commit(self, operations: Callable[[], list[Any]], message: str) -> None:
        """The library uses an operation up, so each try makes its own."""
        self._listed = None
        repo, options = self._where.repo, {"repo_type": "dataset", "revision": self._where.revision}
        self._call(lambda: self._api.create_commit(repo, operations(), commit_message=message, **options))

    def put(self, uploads: list[Upload]) -> None:
        message = f"Add {uploads[0].path}" + f" and {len(uploads) - 1} more" * (len(uploads) > 1)
        self._commit(lambda: [CommitOperationAdd(self._in_repo(path), file) for path, file in uploads], message)

    def delete(self, paths: list[str]) -> None:
        if there := [self._in_repo(path) for path in paths if self._entry(path)]:
            self._commit(lambda: list(map(CommitOperationDelete, there)), f"Delete {', '.join(there)}")
