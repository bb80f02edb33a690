"""Put a workspace's manifests and token shards on a store, on the Hub or in a folder.

A push adds token files, and never changes or deletes one, so a run that reads an earlier push goes on undisturbed.
Each file is checked here before it is sent, and there afterwards. The manifest of the tokens goes last.
"""

import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from corpus_cli.core import checksums
from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import write_json
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.manifest.base import decode
from corpus_cli.core.net.refusals import Missing
from corpus_cli.core.pushed import contents, reading
from corpus_cli.core.pushed.contents import EARLIER, MANIFEST, MEASURES, UNFINISHED, File
from corpus_cli.core.pushed.places import Place
from corpus_cli.core.pushed.targets import Target, Upload, target_of
from corpus_cli.core.settings import Network
from corpus_cli.core.tables import changed
from corpus_cli.core.tasks import SERIAL, Executor, Progress, advance, silent, ticker
from corpus_cli.core.workspace import Workspace

MAX_SENDS = 3  # Of a file that does not read back as it was sent.


class Pushed(NamedTuple):
    manifest: TokenizeManifest
    files: int
    files_sent: int
    bytes_sent: int


def _bytes(uploads: list[Upload]) -> int:
    return sum(upload.file.stat().st_size for upload in uploads)


class _Push:
    def __init__(self, chain: Chain, place: Place, scratch: Path, executor: Executor, progress: Progress) -> None:
        self.chain, self.place, self.scratch, self.executor, self.progress = chain, place, scratch, executor, progress
        self.target: Target = target_of(place)
        self.files = self.files_sent = self.bytes_sent = 0

    def _read(self, path: str) -> bytes | None:
        with suppress(Missing):
            return self.place.read(path)
        return None

    def old_manifest(self) -> TokenizeManifest | None:
        """None too if it is damaged, as a push is how that is mended."""
        data = self._read(MANIFEST)
        return decode(data, TokenizeManifest, f"{self.place.shown}/{MANIFEST}") if data else None

    def _uploads(self, file: File) -> list[Upload]:
        """A file that matches its manifest, with its checksums if it holds tokens."""
        root, path = self.chain.root, contents.path_of(file)
        if not reading.is_intact(root, file):
            raise CorpusError(changed(root / path, "").problem, "`corpus verify` says how to mend it", file=root)
        if not isinstance(file, tuple):
            return [Upload(path, root / path)]
        sums = checksums.path_of(root, file[0])
        if not checksums.is_intact(sums, file[0]):
            sums = sums if os.access(sums.parent, os.W_OK) else checksums.path_of(self.scratch, file[0])
            checksums.write(root, *file, sums)
        return [Upload(path, root / path), Upload(path + checksums.SUFFIX, sums)]

    def _compare(self, file: File) -> list[tuple[Upload, bool | None]]:
        found = [(upload, self.target.holds(upload)) for upload in self._uploads(file)]
        if isinstance(file, tuple) and all(is_held is False for _, is_held in found):
            head = (self._read(found[1][0].path) or b"")[: checksums.HEADER_BYTES]
            if head.startswith(checksums.MAGIC) and head != checksums.header(file[0]):
                raise contents.clash([file[0].path], self.place.shown)  # It is no damage, but an earlier push.
        advance(reading.size_of(file) or 0)
        return found

    def lacking(self, files: list[File]) -> list[Upload]:
        tick = ticker(self.progress, "check", sum(reading.size_of(file) or 0 for file in files))
        found = [pair for pairs in self.executor.map(self._compare, files, tick) for pair in pairs]
        self.files += len(found)
        return [upload for upload, is_held in found if not is_held]

    def _put(self, uploads: list[Upload]) -> None:
        self.target.put(uploads)
        advance(_bytes(uploads))

    def _unconfirmed(self, uploads: list[Upload]) -> list[Upload]:
        return [upload for upload, held in zip(uploads, self.executor.map(self.target.holds, uploads)) if not held]

    def send(self, uploads: list[Upload], progress: Progress = silent) -> None:
        self.files_sent, self.bytes_sent = self.files_sent + len(uploads), self.bytes_sent + _bytes(uploads)
        size = self.target.batch_size
        for _ in range(MAX_SENDS):
            if not uploads:
                return
            batches = [uploads[start : start + size] for start in range(0, len(uploads), size)]
            (self.executor if size == 1 else SERIAL).map(self._put, batches, ticker(progress, "push", _bytes(uploads)))
            uploads = self._unconfirmed(uploads)
        if uploads:
            paths = some(upload.path for upload in uploads)
            raise CorpusError(f"{paths} did not arrive as sent, {MAX_SENDS} times", "check the network and the store")

    def send_json(self, uploads: list[Upload], first: list[Upload]) -> None:
        self.files += len(uploads)
        self.send(first + self._unconfirmed(uploads))

    def run(self, manifest: TokenizeManifest) -> None:
        root, old = self.chain.root, self.old_manifest()
        if old:
            contents.refuse_clashes(old, manifest, self.place.shown)
        measures = contents.plain_measures(self.chain)
        lacking = self.lacking(files := [*contents.held(self.chain), *(measures.files if measures else [])])
        if not old:  # Without it, a loader would take the files of a first push for raw text.
            write_json(self.scratch / UNFINISHED, {"version": 1})
            self.target.put([Upload(UNFINISHED, self.scratch / UNFINISHED)])
        # Tables have the same names in every push, so they wait until all the rest is there.
        shared = {contents.path_of(file) for file in files if contents.is_shared(file)}
        tables = [upload for upload in lacking if upload.path in shared]
        self.send([upload for upload in lacking if upload.path not in shared], self.progress)
        earlier = [Upload(path, root / path) for path in EARLIER if (root / path).exists()]
        if measures:
            write_json(self.scratch / MEASURES, measures)
            earlier.append(Upload(MEASURES, self.scratch / MEASURES))
        self.send_json([*earlier, Upload(contents.version_path(manifest.sha256), root / MANIFEST)], tables)
        self.target.delete([path for path in EARLIER if not (root / path).exists()])
        self.send_json([Upload(MANIFEST, root / MANIFEST)], [])
        self.target.delete([UNFINISHED])
        if old and old.sha256 != manifest.sha256:
            self.progress(
                f"It takes the place of the data set {old.sha256[:16]}, whose token files stay. Runs that read those "
                "go on; to resume one, give its Source that data set's lock."
            )


def push(
    workspace: Workspace,
    url: str | os.PathLike[str],
    executor: Executor = SERIAL,
    progress: Progress = silent,
    network: Network = Network(),
) -> Pushed:
    """Put the manifests, token shards, tables and measures at a URL. No text goes, and nothing that is there already.

    Args:
        workspace: Every stage must be current.
        url: s3://BUCKET/PATH, gs://BUCKET/PATH, hf://datasets/ORG/NAME, file:///PATH, or a folder.
        executor: Runs the transfers, such as `Threads()`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        network: How patient a transfer is.

    Returns:
        The `manifest`, the number of `files` that make it up, `files_sent` and `bytes_sent`.
    """
    place = Place.of(os.fspath(url), network)
    workspace.require(TokenizeManifest)
    with ExitStack() as stack:
        if os.access(workspace.root, os.W_OK):
            stack.enter_context(workspace.writing())
        chain = workspace.chain()
        contents.held(chain)  # It refuses a stale workspace before anything is made at the URL.
        if not place.scheme:
            there = Workspace(place.url)
            if there.root.is_file():
                raise CorpusError(f"{there.root} is a file, and a push writes a folder", "give a new path, or a folder")
            if there.raw.exists() or there.root == workspace.root:
                raise CorpusError(f"{there.root} is a workspace with data of its own", "push to a new folder")
            stack.enter_context(there.writing())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            sending = _Push(chain, place, scratch, executor, progress)
            sending.run(manifest := chain.held(TokenizeManifest))
        except CorpusError as error:
            raise error.about(place.shown) from None
        return Pushed(manifest, sending.files, sending.files_sent, sending.bytes_sent)
