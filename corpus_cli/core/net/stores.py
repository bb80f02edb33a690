"""Object stores, through fsspec."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from glob import has_magic
from typing import Any
from urllib.parse import quote

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net.hosts import Host
from corpus_cli.core.net.refusals import Refused, obstacle, quoted
from corpus_cli.core.net.remote import Reply, SourceFile
from corpus_cli.core.net.retry import Transient, counted, retry
from corpus_cli.core.net.urls import scheme_of
from corpus_cli.core.settings import MIB, Network

PIECE = 8 * MIB
# gcsfs logs each error with its traceback before it raises it. With no handler at all, that would reach the terminal.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def _denial(scheme: str, error: Exception) -> Refused | None:
    """gcsfs tells its refusals apart by their text: a 403 is a plain OSError, and requester-pays a ValueError."""
    text, kind = str(error), type(error).__name__
    if scheme == "s3":
        fix = "check your credentials, or set FSSPEC_S3_ANON=true for a public bucket"
        return Refused("access is denied", fix) if isinstance(error, PermissionError) or "Credentials" in kind else None
    if "requester pays" in text.lower():
        return Refused(
            "the bucket bills its readers (requester pays)",
            "to accept that, log in and set FSSPEC_GS_REQUESTER_PAYS to the project that pays",
        )
    if getattr(error, "code", None) == 401 or kind == "RefreshError" or "Credentials" in kind:
        return Refused(
            "Google Cloud Storage wants a login, or no longer accepts yours (HTTP 401)",
            "run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS, "
            "and keep FSSPEC_GS_TOKEN=anon for public buckets",
        )
    if isinstance(error, PermissionError) or text.startswith("Forbidden"):
        reason = quoted("Google Cloud Storage", text.partition("\n")[2])
        return Refused(
            f"access is denied, HTTP 403{reason}",
            "ask for the role Storage Object Viewer on the bucket, or log in as an account that has it",
        )
    return None


def _as_url(url: str) -> str:
    """A bucket counts as a host. Its names and globs may hold what a URL may not."""
    return f"{scheme_of(url)}://{quote(url.partition('://')[2])}"


@contextmanager
def _store(url: str) -> Iterator[Any]:
    """The store's file system. Its errors come in as many types as there are clients, and leave as ours."""
    import fsspec

    scheme = scheme_of(url)
    try:
        yield fsspec.filesystem(scheme, use_listings_cache=False)
    except ImportError:
        extra = "s3" if scheme == "s3" else "gcs"
        raise CorpusError(f"{scheme}:// needs the extra `{extra}`; run `pip install {extra}fs`") from None
    except FileNotFoundError:
        raise CorpusError("there is no such bucket or object; check its name") from None
    except Exception as error:
        refusal = obstacle(error, "AWS_CA_BUNDLE" if scheme == "s3" else "SSL_CERT_FILE") or _denial(scheme, error)
        fault = Transient(f"the store failed with {type(error).__name__}")
        fault.url = _as_url(url)
        raise (counted(refusal, fault.url, "refusal") if refusal else fault) from None


def _validator(details: dict[str, Any]) -> str | None:
    version = details.get("ETag") or details.get("generation") or details.get("etag")
    return str(version) if version else None


def list_objects(url: str, network: Network) -> list[SourceFile]:
    """The object, or those under a prefix or matching a glob, in order of name."""

    def attempt() -> dict[str, dict[str, Any]]:
        with _store(url) as store:
            if has_magic(url):
                return store.glob(url, detail=True)
            details = store.info(url)
            return {details["name"]: details} if details["type"] == "file" else store.find(url, detail=True)

    return [
        SourceFile(f"{scheme_of(url)}://{name}", details["size"], validator=_validator(details))
        for name, details in sorted(retry(attempt, network).items())
        if details["type"] == "file" and not name.endswith("/")
    ]


@contextmanager
def open_range(url: str, start: int, stop: int | None) -> Iterator[Reply]:
    with _store(url) as store:
        details = store.info(url)
    size, validator = details["size"], _validator(details)

    def chunks() -> Iterator[bytes]:
        end = min(stop or size, size)
        for position in range(start, end, PIECE):
            with _store(url) as store:
                piece = store.cat_file(url, start=position, end=min(position + PIECE, end))
                unchanged = _validator(store.info(url)) == validator
            if not unchanged or len(piece) != min(PIECE, end - position):
                raise Transient("the object changed while it was read")
            Host(_as_url(url)).note_served()
            yield piece

    yield Reply(start, size, validator, chunks(), past_end=start > 0 and start >= size)
