"""A record's URL and its host, for the column `domain` and for block lists."""

import re
from typing import Any

MAX_HOST = 253
URL_FIELDS = ("url", "URL", "uri")
URL_HOLDERS = ("metadata", "meta")
_LABEL = r"[a-z0-9_\-\xa1-\ud7ff\ue000-\ufffc\U00010000-\U0010ffff]++"
_URL = re.compile(
    r"(?P<scheme>(?:[a-z][a-z0-9+.-]{0,31}:)?//(?:[^/?#\\]*@)?)?"
    rf"(?P<host>{_LABEL}(?:\.{_LABEL})*+|\[[0-9a-f:.]++\])\.?(?::\d*+)?(?P<rest>[/?#\\].*)?",
    re.DOTALL,
)


def url_of(fields: dict[str, Any]) -> str | None:
    """The record's `url`, also where Dolma, RedPajama and datatrove keep it."""
    for holder in (fields, *map(fields.get, URL_HOLDERS)):
        for name in URL_FIELDS if isinstance(holder, dict) else ():
            if isinstance(url := holder.get(name), str):  # type: ignore[union-attr]
                return url
    return None


def split_url(url: object) -> tuple[str, str] | None:
    """The host and all that follows the port, in lower case."""
    match = _URL.fullmatch(url.strip().strip("<>").lower()) if isinstance(url, str) else None
    if not match or len(match["host"]) > MAX_HOST or not (match["scheme"] or "." in match["host"]):
        return None
    return match["host"], match["rest"] or ""


def without_www(host: str) -> str:
    return host[4:] if host.startswith("www.") and "." in host[4:] else host


def domain_of(url: object) -> str | None:
    """The host in lower case, less a leading `www.`; None for what is no URL."""
    parts = split_url(url)
    return without_www(parts[0]) if parts else None
