"""Whether a URL is a pushed workspace or raw text. The manifest of the tokens decides."""

import re
from contextlib import ExitStack, suppress
from pathlib import Path

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import fingerprint, locked, write_json
from corpus_cli.core.net import hub
from corpus_cli.core.net.http import hub_endpoint
from corpus_cli.core.net.refusals import Refused
from corpus_cli.core.net.urls import is_http, public, scheme_of
from corpus_cli.core.pushed.contents import UNFINISHED
from corpus_cli.core.pushed.places import Place
from corpus_cli.core.settings import Network

_DATA_FILE = r"\.(jsonl?|ndjson|parquet|arrow|[ct]sv|txt|md|html?|tar|tgz|wet|warc|paths|gz|zstd?|xz|bz2)$"
_NOT_A_FOLDER = re.compile(rf"[*?\[{{]|\s[0-9a-f]{{64}}$|{_DATA_FILE}", re.IGNORECASE)
_HUB_FOLDER = re.compile(r"hf://(datasets/[^~]*|[^/]+/[^/~]+/?)")  # The rest are splits, and Parquet conversions.


def place_of(url: str, network: Network) -> Place | None:
    """None where the spelling alone shows it to be raw text. Nobody is asked about those."""
    is_split = url.startswith("hf://") and not _HUB_FOLDER.fullmatch(url)
    if not scheme_of(url) or is_split or _NOT_A_FOLDER.search(url):
        return None
    with suppress(UsageError):
        return Place.of(url, network)
    return None


def note_path(cache: Path, place: Place, suffix: str) -> Path:
    return cache / "pushed" / f"{fingerprint(hub_endpoint(), public(place.url))[:32]}.{suffix}"


def refuse_unfinished(place: Place) -> None:
    """Only a store or the Hub can be listed, and so have the files of a push taken for text."""
    with suppress(Refused):
        if not is_http(place.url) and place.read(UNFINISHED, b"{"):
            raise CorpusError(f"the push to {place.shown} has not finished", "wait for it, or run `corpus push` again")


class RawNotes:
    """That a URL is raw is kept in the cache, as its listing is, so one process asks and a warm run needs no server.

    A note is taken back if the loader then fails to open, as the URL may be that of a push that is still to come.
    """

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._used: list[Path] = []

    def has(self, place: Place) -> bool:
        return note_path(self._cache, place, "raw").exists()

    def was_listed(self, place: Place) -> bool:
        """Whether it was streamed from this cache by a release that kept no notes. A web server's are not named."""
        name = f"hf://datasets/{hub.parse(place.url).repo}@" if place.scheme == "hf" else place.url
        listings = (self._cache / "listings").glob("*.json")
        return any(is_http(place.url) or name.encode() in path.read_bytes() for path in listings)

    def asking(self, place: Place) -> ExitStack:
        stack = ExitStack()
        with suppress(OSError):
            stack.enter_context(locked(note_path(self._cache, place, "lock")))
        return stack

    def add(self, place: Place) -> None:
        self._used.append(path := note_path(self._cache, place, "raw"))
        with suppress(OSError):
            write_json(path, {"version": 1})

    def take_back(self) -> None:
        for path in self._used:
            with suppress(OSError):
                path.unlink()
