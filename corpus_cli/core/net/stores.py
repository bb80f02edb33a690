"""Object stores, through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager
from glob import has_magic
from typing import Any

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net.remote import Reply, SourceFile
from corpus_cli.core.net.retry import Transient, retry
from corpus_cli.core.net.urls import scheme_of
from corpus_cli.core.settings import MIB, Network

PIECE = 8 * MIB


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
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            raise CorpusError(
                "access is denied; check your credentials, or set FSSPEC_S3_ANON=true or FSSPEC_GS_TOKEN=anon"
                " for a public bucket"
            ) from None
        raise Transient(f"the store failed with {type(error).__name__}") from None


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
            yield piece

    yield Reply(start, size, validator, chunks(), past_end=start > 0 and start >= size)
