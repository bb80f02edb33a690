"""Where a push writes: a folder or an object store. The Hub has a module of its own."""

import hashlib
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from corpus_cli.core.errors import UsageError
from corpus_cli.core.files import atomic_path, sha256_of
from corpus_cli.core.net import stores
from corpus_cli.core.net.retry import retry
from corpus_cli.core.net.urls import STORES
from corpus_cli.core.pushed.places import Place


class Upload(NamedTuple):
    path: str  # In the workspace.
    file: Path  # On this machine.


class Target(Protocol):
    """Each file that it is given takes its name whole or not at all."""

    batch_size: int  # The files that one call of `put` takes. If they are several, the calls must take turns.

    def holds(self, upload: Upload) -> bool | None:
        """Whether it has these very bytes at that path, or None if it has nothing there."""
        ...

    def put(self, uploads: list[Upload]) -> None: ...

    def delete(self, paths: list[str]) -> None:
        """Those of them that are there."""
        ...


class Folder:
    batch_size = 1

    def __init__(self, root: Path) -> None:
        self._root = root

    def holds(self, upload: Upload) -> bool | None:
        there = sha256_of(self._root / upload.path)
        return None if there is None else there == sha256_of(upload.file)

    def put(self, uploads: list[Upload]) -> None:
        for path, file in uploads:
            with atomic_path(self._root / path) as scratch:
                shutil.copyfile(file, scratch)

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            (self._root / path).unlink(missing_ok=True)


class Store:
    batch_size = 1

    def __init__(self, place: Place) -> None:
        self._place = place

    def holds(self, upload: Upload) -> bool | None:
        """The store's MD5 proves it. Where that is of something else, as in an encrypted bucket, the bytes are read."""
        url = self._place.url_of(upload.path)

        def attempt() -> bool | None:
            if not (details := stores.details_of(url)):
                return None
            if details["size"] != upload.file.stat().st_size:
                return False
            if stores.has_md5_of(details, upload.file):
                return True
            digest = hashlib.sha256()
            with stores.open_range(url, 0, None) as reply:
                for chunk in reply.chunks:
                    digest.update(chunk)
            return digest.hexdigest() == sha256_of(upload.file)

        return retry(attempt, self._place.network)

    def put(self, uploads: list[Upload]) -> None:
        [(path, file)] = uploads
        retry(partial(stores.put, file, self._place.url_of(path)), self._place.network)

    def delete(self, paths: list[str]) -> None:
        for url in map(self._place.url_of, paths):
            retry(partial(stores.delete, url), self._place.network)


def target_of(place: Place) -> Target:
    if place.scheme == "hf":
        from corpus_cli.core.pushed.hub_target import HubTarget

        return HubTarget(place)
    if place.scheme in STORES:
        return Store(place)
    if place.scheme:
        raise UsageError(f"{place.scheme} can only be read", "push to the folder that it serves, as file:///PATH")
    return Folder(Path(place.url))
