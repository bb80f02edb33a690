"""What of a URL may be shown, and what of it names the file."""

import re
from urllib.parse import urlsplit, urlunsplit

HIDDEN = "REDACTED"
STORES = ("s3", "gs", "gcs")
_HARMLESS = {"download", "dl", "raw", "format", "alt", "ref", "rev", "revision", "version", "versionid", "generation"}
_HARMLESS |= {"part", "page", "shard", "split", "file", "filename", "name"}
_SIGNATURE = re.compile(r"(x-amz-|x-goog-)?signature|sig")
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|sig|s[etpvr]|spr|sk\w+"
)


def scheme_of(source: str) -> str:
    """The lower-cased scheme, or "" for a path."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", source)
    return match[1].lower() if match else ""


def is_http(source: str) -> bool:
    return scheme_of(source) in ("http", "https")


def origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def public(source: str) -> str:
    """The source without its password, and without any query value that could be a secret."""
    if scheme_of(source) == "hf" or source.startswith("/"):
        return source
    place, _, query = source.partition("?")
    if "=" not in query and not is_http(source):
        place, query = source, ""  # There, a question mark is a wildcard.
    place = re.sub(r"//[^/]*@", "//", place, count=1)
    shown = []
    for name, equals, value in (pair.partition("=") for pair in query.split("&") if pair):
        shown.append(f"{name}={value if name.lower() in _HARMLESS else HIDDEN}" if equals else HIDDEN)
    return f"{place}?{'&'.join(shown)}" if shown else place


def is_redacted(source: str) -> bool:
    return is_http(source) and bool(re.search(rf"[?&=]{HIDDEN}(&|$)", source))


def unsigned(source: str) -> str:
    """The source less its credentials, so that a freshly signed URL goes on where the expired one stopped."""
    if not is_http(source):
        return source
    parts = urlsplit(source)
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in parts.query.split("&")]
    if any(_SIGNATURE.fullmatch(name) for name, _ in pairs):
        pairs = [(name, pair) for name, pair in pairs if not _SIGNING.fullmatch(name)]
    query = "&".join(pair for _, pair in pairs)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, query, ""))
