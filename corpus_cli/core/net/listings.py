"""The files of each Hub source, kept on disk so that the Hub is asked once and the commit never moves unasked."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import fingerprint, locked
from corpus_cli.core.net import http, hub
from corpus_cli.core.net.refusals import Refused
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import Unreachable
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import Progress


class Listing(Struct, frozen=True):
    pinned: str
    files: list[SourceFile]
    left_out: list[str] = []  # The URLs of those files that are not taken as data.
    version: int = 2


class Listings:
    """Those in one folder. Sources that share an instance see one commit of each data set."""

    def __init__(self, folder: Path, network: Network, allow_partial: bool, refresh: bool, progress: Progress) -> None:
        self._folder, self._network, self._progress = folder, network, progress
        self._allow_partial, self._refresh = allow_partial, refresh
        self._answers: dict[str, Any] = {}

    def of(self, source: str, in_lock: Collection[str] = ()) -> Listing:
        """With only the files to take. One that a lock names is taken, whatever rule would now leave it out."""
        listing = self._stored(source)
        if left_out := set(listing.left_out).difference(in_lock):
            names = some(sorted(url.split("/", 5)[5] for url in left_out))
            self._progress(
                f"Left out of {source}, as not data or not in its commonest format: {names}. "
                "To take such a file, name it as hf://datasets/ORG/NAME/PATH."
            )
        return Listing(listing.pinned, [file for file in listing.files if file.url not in left_out], sorted(left_out))

    def _stored(self, source: str) -> Listing:
        path = self._path(source)
        with locked(path.with_suffix(".lock")):
            if self._refresh or not path.exists():
                return self._keep(source, self._ask(source, self._network))
            if stored := read_receipt(path, Listing, vouched=lambda old: old.version == 1):
                return self._confirm(source, stored) if stored.version == 1 else stored
            return self._mend(source, path)

    def _path(self, spelling: str) -> Path:
        return self._folder / f"{fingerprint(http.hub_endpoint(), spelling, self._allow_partial)[:32]}.json"

    def _ask(self, source: str, network: Network) -> Listing:
        pinned, found = hub.list_files(source, network, self._allow_partial, self._answers)
        return Listing(pinned, *found)

    def _keep(self, source: str, listing: Listing) -> Listing:
        for spelling in (listing.pinned, source):
            write_receipt(self._path(spelling), listing)
        return listing

    def _confirm(self, source: str, stored: Listing) -> Listing:
        """Version 1 had no checksum, so it is asked for again, at its own commit. Without the Hub it has to serve."""
        commit = _commit(stored)
        if not stored.files or not all(commit in file.url for file in stored.files):
            return self._mend(source, self._path(source))
        try:
            listing = self._ask(stored.pinned, replace(self._network, retries=0))
        except (Unreachable, Refused) as error:
            self._progress(f"The listing of {source} has no checksum, and is used unconfirmed: {error}.")
            return stored
        taken = {file.url for file in stored.files}  # A run that has begun keeps its files.
        return self._keep(source, replace(listing, left_out=[url for url in listing.left_out if url not in taken]))

    def _mend(self, source: str, path: Path) -> Listing:
        listing = self._ask(source, self._network)
        if _commit(listing).encode() not in source.encode() + path.read_bytes():
            raise CorpusError(
                f"its listing {path} was edited or is damaged, and the data set may have changed since",
                "name the commit that you want after an @, or delete that file to take the newest",
            )
        return self._keep(source, listing)


def _commit(listing: Listing) -> str:
    return listing.pinned.partition("@")[2].partition("/")[0].partition("~")[0]
