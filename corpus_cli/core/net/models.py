"""A tokenizer's files from the Hugging Face Hub. Its own client fetches them, so that its cache serves offline."""

import errno
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, list_repo_files, snapshot_download, utils

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net import http

_NO_CACHE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT, errno.ENOSPC, errno.EDQUOT)
_REASONS = {
    errors.GatedRepoError: "it is gated; accept its terms on its Hub page, then set HF_TOKEN",
    errors.LocalEntryNotFoundError: "the Hub cannot be reached, or has no such model; check the name",
    errors.RevisionNotFoundError: "it has no such revision",
    Exception: "it is no file, folder or model on the Hub; check the name, or set HF_TOKEN if it is private",
}


@contextmanager
def hub_client(name: str, kind: str = "tokenizer") -> Iterator[dict[str, Any]]:
    """The arguments that name the model to the client. Within, the client is quiet, and its errors leave as ours."""
    repo, _, revision = name.partition("@")
    were_off = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield {"repo_id": repo, "revision": revision or None, "token": None if http.hub_token() else False}
    except Exception as error:  # They differ between its versions and its HTTP libraries.
        reason = next(text for kind, text in _REASONS.items() if isinstance(error, kind))
        raise CorpusError(f"cannot get the {kind} {name}: {reason}") from None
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
            return read(model, None)
        except (RuntimeError, OSError) as error:  # The first is pathlib's, where there is no home folder.
            if isinstance(error, OSError) and error.errno not in _NO_CACHE:
                raise
        with tempfile.TemporaryDirectory() as cache:
            return read(model, cache)


def file_names(name: str) -> list[str]:
    with hub_client(name) as model:
        return list_repo_files(**model)
