"""A tokenizer's files from the Hugging Face Hub. Its own client fetches them, so that its cache serves offline."""

import errno
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, list_repo_files, snapshot_download, utils

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import http, refusals

_NO_CACHE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT, errno.ENOSPC, errno.EDQUOT)
_NOT_FOUND = ("it is no file, folder or model on the Hub", "check the name, or set HF_TOKEN if it is private")
_REASONS = {
    errors.GatedRepoError: ("it is gated", "accept its terms on its Hub page, then set HF_TOKEN"),
    errors.LocalEntryNotFoundError: ("the Hub cannot be reached, or has no such model", "check the name"),
    errors.RevisionNotFoundError: ("it has no such revision", "check what follows the @"),
}


def _explain(error: Exception) -> CorpusError:
    if known := error if isinstance(error, CorpusError) else refusals.obstacle(error):
        return known
    reason = ""
    for cause in refusals.causes(error):
        if isinstance(cause, errors.HfHubHTTPError) and (answer := cause.response) is not None:
            login = answer.request.headers.get("Authorization")
            reason = refusals.hub_reason(answer.headers, login)
            if known := refusals.known_refusal(answer.status_code, None, reason, bool(login), from_hub=True):
                return known
            break
    problem, fix = next((words for kind, words in _REASONS.items() if isinstance(error, kind)), _NOT_FOUND)
    return CorpusError(problem + reason, fix)


@contextmanager
def _same_authorities() -> Iterator[None]:
    """Have the client trust what downloads trust. It reads one variable or the other, by its release."""
    bundle = http.hub_endpoint().startswith("https:") and refusals.ca_bundle()
    wanted = {"REQUESTS_CA_BUNDLE": bundle, "SSL_CERT_FILE": bundle} if bundle and os.path.isfile(bundle) else {}
    before = {name: os.environ.get(name) for name in wanted}
    if before == wanted:
        yield
        return
    close_session = getattr(utils, "close_session", lambda: None)  # From 1.0 on, they are read once for a session.
    os.environ.update(wanted)
    close_session()
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
        close_session()


@contextmanager
def hub_client(name: str, kind: str = "tokenizer") -> Iterator[dict[str, Any]]:
    """The arguments that name the model to the client. Within, the client is quiet, and its errors leave as ours."""
    repo, _, revision = name.partition("@")
    were_off = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    utils.tqdm.monitor_interval = 0  # Its watching thread would outlive the download, and keep workers from forking.
    try:
        with _same_authorities():
            yield {"repo_id": repo, "revision": revision or None, "token": None if http.hub_token() else False}
    except Exception as error:  # They differ between its versions and its HTTP libraries.
        why = _explain(error)
        raise type(why)((f"cannot get the {kind} {name}: ", why.problem), why.fix) from None
    finally:
        if not were_off:
            utils.enable_progress_bars()


def model_files(name: str, wanted: Sequence[str]) -> tuple[str, dict[str, bytes]]:
    """The name pinned to a commit, and the content of those wanted files that the model has."""

    def read(model: dict[str, Any], cache: str | None) -> tuple[str, dict[str, bytes]]:
        folder = Path(snapshot_download(**model, allow_patterns=list(wanted), cache_dir=cache))
        paths = [folder / file for file in wanted]
        return f"{model['repo_id']}@{folder.name}", {path.name: path.read_bytes() for path in paths if path.exists()}

    with hub_client(name) as model:
        try:
            if not str(constants.HF_HUB_CACHE).startswith("~"):  # As it stays where there is no home folder.
                return read(model, None)
        except OSError as error:
            if error.errno not in _NO_CACHE:
                raise
        with tempfile.TemporaryDirectory() as cache:
            return read(model, cache)


def file_names(name: str) -> list[str]:
    with hub_client(name) as model:
        return list_repo_files(**model)
