"""Fetch a pushed workspace. Every file is checked against its manifest, and the manifests are written last."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.files import write_bytes
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.net.refusals import Refused
from corpus_cli.core.pushed import contents, reading
from corpus_cli.core.pushed.contents import EARLIER, MANIFEST, File
from corpus_cli.core.pushed.places import Place
from corpus_cli.core.pushed.reading import Snapshot
from corpus_cli.core.scratch import sweep
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent, ticker
from corpus_cli.core.unfinished import mark_unfinished
from corpus_cli.core.workspace import Workspace


class Pulled(NamedTuple):
    manifest: TokenizeManifest
    files: int
    files_fetched: int
    bytes_fetched: int


def _snapshot(place: Place, workspace: Workspace) -> Snapshot:
    last = reading.last_manifest(place, workspace.lock)
    if snapshot := reading.with_earlier(place, last):
        return snapshot
    if workspace.lock:  # Of a data set that a later push has replaced, the tokens and their manifest are left.
        return last
    problem = f"the manifests at {place.shown} do not belong together, as while a push is under way"
    raise CorpusError(problem, "pull again when it has finished, or bring the workspace up to date and push it again")


def _refuse_to_overwrite(workspace: Workspace, snapshot: Snapshot, place: Place, replace: bool) -> None:
    root = workspace.root
    here = {path: (root / path).read_bytes() for path in (*EARLIER, MANIFEST) if (root / path).exists()}
    if workspace.raw.exists() and not snapshot.json.items() <= here.items():
        raise CorpusError(f"{root} is a workspace with text of its own", "pull into another --dir")
    if not (replace or workspace.raw.exists() or here.items() <= snapshot.json.items()):
        problem = f"{root} holds another workspace than {place.shown} does, or a damaged manifest"
        raise CorpusError(problem, ("pull into another --dir, or put this one in its place with ", Flag("replace")))
    old = None
    with suppress(CorpusError):
        old = workspace.last(TokenizeManifest)
    if old:
        contents.refuse_clashes(old, snapshot.last, root)


def _take(place: Place, root: Path, file: File) -> int | Refused | None:
    try:
        return reading.take_file(place, root, file)
    except Refused as error:
        if contents.is_optional(file):
            return error
        raise


def pull(
    workspace: Workspace,
    url: str | os.PathLike[str],
    executor: Executor = SERIAL,
    progress: Progress = silent,
    network: Network = Network(),
    *,
    replace: bool = False,
) -> Pulled:
    """Fetch what `push` put at a URL. Files that are here already are checked, and fetched only if they are damaged.

    Args:
        workspace: A new folder, or one that holds the same data set. With a lock, only the locked one is taken.
        url: What `push` takes, or the http(s) URL of a workspace's folder.
        executor: Runs the transfers, such as `Threads()`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        network: How patient a transfer is.
        replace: Let it take the place of another pulled data set. That one's token files stay until `prune`.

    Returns:
        The `manifest`, the number of `files` that it names, `files_fetched` and `bytes_fetched`.
    """
    place, root = Place.of(os.fspath(url), network), workspace.root
    snapshot = _snapshot(place, workspace)
    files = [*contents.files_of(snapshot.manifests), *reading.plain_measures(place, snapshot)]
    if len(snapshot.manifests) == 1:
        files = [file for file in files if not contents.is_shared(file)]
    # Tables have the same names in every data set, so they wait until all the rest is here.
    tables = [file for file in files if contents.is_shared(file)]
    others = [file for file in files if not contents.is_shared(file)]
    with workspace.writing():
        _refuse_to_overwrite(workspace, snapshot, place, replace)
        tick = ticker(progress, "pull", sum(reading.size_of(file) or 0 for file in files))
        taken = executor.map(partial(_take, place, root), others, tick)
        taken += [_take(place, root, table) for table in tables]
        has_text = workspace.raw.exists()
        for path in [] if has_text else set(EARLIER) - set(snapshot.json):
            (root / path).unlink(missing_ok=True)
        for path, data in snapshot.json.items():
            write_bytes(root / path, data)
        if not has_text:
            mark_unfinished(root, {})  # Or a download that failed here would keep these manifests from being used.
        sweep((root / reading.STAGING).glob("*"))
        with suppress(OSError):  # Another node's transfers may be in it.
            (root / reading.STAGING).rmdir()
    if refusals := [error for error in taken if isinstance(error, Refused)]:
        progress(f"{len(refusals):,} files that only where= and --where need were not to be had: {refusals[0]}.")
    sizes = [size for size in taken if isinstance(size, int)]
    return Pulled(snapshot.last, len(files) - len(refusals), len(sizes), sum(sizes))
