"""Fetch one remote file, resumably. It ends in the right bytes or in an error."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from pathlib import Path

from msgspec import Struct

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.files import CHUNK, has_git_oid, sha256_of
from corpus_cli.core.net.partial import Partial
from corpus_cli.core.net.ranges import check_pin, open_range
from corpus_cli.core.net.remote import Reply, SourceFile
from corpus_cli.core.net.retry import FEW_TRIES, Transient, retry
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.settings import Network
from corpus_cli.core.tasks import advance, tell_size
from corpus_cli.core.text.compression import ungzip
from corpus_cli.core.text.detect import refuse_stand_in


class Receipt(Struct, frozen=True):
    """What a finished file was when it arrived."""

    sha256: str
    size: int
    validator: str | None
    version: int = 2


def receipt_path(destination: Path) -> Path:
    return destination.parent / ".receipts" / f"{destination.name}.json"


def held(file: SourceFile, destination: Path) -> Receipt | None:
    """The receipt of an intact, finished copy that is still the version wanted."""
    # Version 1 has no checksum, and needs none: the file is hashed against it below.
    receipt = read_receipt(receipt_path(destination), Receipt, vouched=lambda old: old.version == 1)
    if not receipt:
        return None
    is_wanted = file.sha256 in (None, receipt.sha256) and file.validator in (None, receipt.validator)
    is_intact = is_wanted and sha256_of(destination) == receipt.sha256 and destination.stat().st_size == receipt.size
    return receipt if is_intact else None


def fetch(
    file: SourceFile,
    destination: Path,
    network: Network,
    *,
    resume_only: bool = False,
    received: Callable[[int], None] = advance,
) -> Receipt:
    """The caller holds a lock on `destination`. `received` is told of each chunk before it is written."""
    with closing(Partial(destination, file.source, network.checkpoint_bytes)) as partial:
        transfer = _Transfer(file, partial, network, resume_only, received)
        advance(partial.size)
        try:
            retry(transfer.attempt, network, lambda: transfer.discarded + partial.size)
        except OSError:
            raise  # After a failed write or sync, only the last checkpoint is known to be durable.
        except BaseException:
            partial.save()
            raise
        receipt = Receipt(partial.digest.hexdigest(), partial.size, partial.validator)
        write_receipt(receipt_path(destination), receipt)
        partial.finish()
    return receipt


class _Transfer:
    def __init__(
        self, file: SourceFile, partial: Partial, network: Network, resume_only: bool, received: Callable[[int], None]
    ) -> None:
        self.file, self.partial, self.network = file, partial, network
        self.resume_only, self.received = resume_only, received
        self.hash_is_known = bool(file.sha256 or file.git_oid)
        self.unproven_ends: set[bytes] = set()
        self.min_size = max(partial.size, 1)  # What the server has shown the file to hold.
        self.discarded = 0  # By the first restart alone, so that endless restarts do not pass for progress.
        self.had_wrong_hash = False

    def attempt(self) -> None:
        partial = self.partial
        if self.resume_only and not partial.size:
            raise CorpusError(
                ("there is no checkpoint to go on from, and ", Flag("resume_only"), " forbids starting from byte zero")
            )
        try:
            if partial.size != partial.expected_size:
                self._receive()
        except Transient:
            partial.save()
            raise
        self._verify()

    def _restart(self) -> None:
        if self.resume_only:
            raise CorpusError(
                ("the server cannot go on from the checkpoint, and ", Flag("resume_only"), " forbids starting over")
            )
        self.discarded = self.discarded or self.partial.size
        self.partial.restart()

    def _continues(self, reply: Reply) -> bool:
        """Whether the reply is the next part of the same file. Servers ignore If-Range, so it is judged here."""
        partial = self.partial
        if reply.start != partial.size or (
            None not in (reply.total, partial.expected_size) and reply.total != partial.expected_size
        ):
            return False
        if reply.past_end:
            return reply.total == partial.size and (self.hash_is_known or reply.validator in (None, partial.validator))
        same_version = reply.validator is not None and reply.validator == partial.validator
        return reply.gzipped == partial.gzipped and (same_version or self.hash_is_known)

    def _check_replacement(self, reply: Reply) -> None:
        """A login page, or an answer cut before its body, must not cost the bytes already held."""
        if reply.start == 0 and reply.total != 0:
            if not (head := next(reply.chunks, b"")):
                raise Transient("the connection dropped")
            refuse_stand_in(b"" if self.file.is_document else head[:1024], self.file.name)
            reply.chunks = chain([head], reply.chunks)

    def _receive(self) -> None:
        """Return once the file is complete."""
        partial = self.partial
        validator = None if self.hash_is_known else partial.validator
        with open_range(self.file, self.network, partial.size, validator=validator) as reply:
            check_pin(self.file, reply)
            self.min_size = reply.total or max(self.min_size, partial.size)
            if partial.size and not self._continues(reply):
                self._check_replacement(reply)
                self._restart()
            if reply.start != partial.size or (reply.past_end and reply.total != partial.size):
                raise Transient("the server sent another range or version than the one asked for", tries=FEW_TRIES)
            if reply.past_end:
                return
            partial.validator, partial.gzipped = reply.validator, reply.gzipped
            if reply.total is not None or not partial.size:
                partial.expected_size = reply.total
            if reply.total is not None:
                tell_size(self.file.source, reply.total)
            for chunk in reply.chunks:
                self.received(len(chunk))
                partial.append(chunk)
        if reply.whole or partial.size == partial.expected_size:
            return
        if partial.expected_size is None and reply.start == 0:
            # A body with no length may have been cut. A known hash proves its end; so does asking for more, or,
            # where the server ignores ranges, getting the same bytes twice.
            is_repeat = partial.size >= self.min_size and partial.digest.digest() in self.unproven_ends
            if is_repeat or (self.hash_is_known and self._hash_matches()):
                return
            self.unproven_ends.add(partial.digest.digest())
        raise Transient("the server ended the file early, or cannot show that it did not", tries=FEW_TRIES)

    def _hash_matches(self) -> bool:
        if self.file.git_oid and not self.file.sha256:
            return has_git_oid(self.partial.path, self.file.git_oid)
        return self.file.sha256 in (None, self.partial.digest.hexdigest())

    def _verify(self) -> None:
        partial = self.partial
        try:
            with partial.path.open("rb") as stream:
                refuse_stand_in(b"" if self.file.is_document else stream.read(1024), self.file.name)
            if partial.gzipped and not self._hash_matches():
                self._undo_content_encoding()
        except CorpusError:
            partial.restart()
            raise
        if self._hash_matches():
            return
        found = partial.digest.hexdigest()
        partial.restart()
        if self.had_wrong_hash or self.resume_only:
            wanted = self.file.sha256 or f"that of git object {self.file.git_oid}"
            raise CorpusError(f"its sha256 is {found}, not {wanted}; the file has changed, or the hash is wrong")
        self.had_wrong_hash = True
        raise Transient("the bytes do not have the expected sha256", tries=FEW_TRIES)

    def _undo_content_encoding(self) -> None:
        """A published hash is that of the file, not of what a server that insists on gzip puts on the wire."""
        partial = self.partial
        with partial.path.open("rb") as wire, tempfile.TemporaryFile(dir=partial.path.parent) as plain:
            plain.writelines(ungzip(wire, self.file.name))
            size, validator = plain.tell(), partial.validator
            partial.restart()
            partial.expected_size, partial.validator, partial.gzipped = size, validator, False
            plain.seek(0)
            while chunk := plain.read(CHUNK):
                partial.append(chunk)
