"""Object stores, through fsspec."""

import base64
import errno
import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import has_magic
from pathlib import Path
from typing import Any
from urllib.parse import quote

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import digest_ranges
from corpus_cli.core.net.hosts import Host
from corpus_cli.core.net.refusals import Missing, Refused, obstacle, quoted
from corpus_cli.core.net.remote import Reply, SourceFile
from corpus_cli.core.net.retry import FEW_TRIES, Transient, counted, retry
from corpus_cli.core.net.urls import scheme_of
from corpus_cli.core.settings import MIB, Network

PIECE = 8 * MIB
SIGNED_SECONDS = 12 * 3600
MAX_PARTS = 10_000  # Of one upload to S3.
CONNECTIONS = 128  # botocore keeps 10, which is too few for a loader's small reads.
# gcsfs logs each error with its traceback before it raises it. With no handler at all, that would reach the terminal.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def _denial(scheme: str, error: Exception, writes: bool) -> Refused | None:
    """gcsfs tells its refusals apart by their text: a 403 is a plain OSError, and requester-pays a ValueError."""
    text, kind = str(error), type(error).__name__
    if scheme == "s3":
        public = ", or set FSSPEC_S3_ANON=true for a public bucket"
        fix = "check your credentials" + (", and that they may put, get and delete objects there" if writes else public)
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
            f"ask for the role Storage Object {'User' if writes else 'Viewer'} on the bucket, "
            "or log in as an account that has it",
        )
    return None


def _as_url(url: str) -> str:
    """A bucket counts as a host. Its names and globs may hold what a URL may not."""
    return f"{scheme_of(url)}://{quote(url.partition('://')[2])}"


@contextmanager
def _store(url: str, writes: bool = False) -> Iterator[Any]:
    """The store's file system. Its errors come in as many types as there are clients, and leave as ours."""
    import fsspec

    scheme = scheme_of(url)
    options = {}
    if scheme == "s3":
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": CONNECTIONS} | own
    try:
        yield fsspec.filesystem(scheme, use_listings_cache=False, **options)
    except ImportError:
        extra = "s3" if scheme == "s3" else "gcs"
        raise CorpusError(f"{scheme}:// needs the extra `{extra}`; run `pip install {extra}fs`") from None
    except FileNotFoundError:
        raise Missing("there is no such bucket or object", "check its name") from None
    except Exception as error:
        if "Invalid bucket name" in str(error):  # The client's own check. The name is not shown, as it may hold keys.
            raise Refused("that is no name for a bucket", "write s3://BUCKET/PATH, with no keys in it") from None
        refusal = obstacle(error, "AWS_CA_BUNDLE" if scheme == "s3" else "SSL_CERT_FILE") or _denial(
            scheme, error, writes
        )
        is_invalid = getattr(error, "errno", None) == errno.EINVAL or getattr(error, "code", None) == 400
        fault = Transient(f"the store failed with {type(error).__name__}", tries=FEW_TRIES if is_invalid else None)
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


def read_range(url: str, start: int, stop: int) -> bytes:
    """By one request, for a caller that checks the bytes. They are fewer if the object has become shorter."""
    with _store(url) as store:
        try:
            data = store.cat_file(url, start=start, end=stop)
        except Exception as error:
            if "not satisfiable" not in str(error).lower():  # s3fs and gcsfs give HTTP 416 only as text.
                raise
            return b""
    Host(_as_url(url)).note_served()
    return data


def signed(url: str) -> tuple[str, dict[str, str]]:
    """An http(s) URL and headers with which the object can be read for a while. Both are secrets."""
    with _store(url) as store:
        if scheme_of(url) == "s3":
            return store.sign(url, SIGNED_SECONDS), {}
        headers: dict[str, str] = {}
        store.credentials.apply(headers)
        return store.url(url), headers


def details_of(url: str) -> dict[str, Any] | None:
    with suppress(Missing), _store(url, writes=True) as store:
        details = store.info(url)
        return details if details["type"] == "file" else None
    return None


def _part_bytes(size: int) -> int:
    return PIECE * (1 + size // (PIECE * MAX_PARTS))


def has_md5_of(details: dict[str, Any], path: Path) -> bool:
    """Whether the store's hash of an object is that of this file. S3 hashes the hashes of an upload's parts."""
    size, etag = path.stat().st_size, details.get("ETag", "").strip('"')
    step = _part_bytes(size) if "-" in etag else size + 1
    with path.open("rb") as file:
        parts = [digest_ranges(file, (start, step), name="md5").digest() for start in range(0, size or 1, step)]
    if "-" in etag:
        return etag == f"{hashlib.md5(b''.join(parts), usedforsecurity=False).hexdigest()}-{len(parts)}"
    return etag == parts[0].hex() or details.get("md5Hash") == base64.b64encode(parts[0]).decode()


def put(path: Path, url: str) -> None:
    with _store(url, writes=True) as store:
        store.put_file(str(path), url, chunksize=_part_bytes(path.stat().st_size))
    Host(_as_url(url)).note_served()


def delete(url: str) -> None:
    if details_of(url):
        with suppress(Missing), _store(url, writes=True) as store:
            store.rm_file(url)
