"""A large shard in parts: cut by the task that owns it, worked on by idle workers too, and joined in order.

1. The owner reads the shard once. It hashes the bytes, counts the lines, and ends a part every `part_bytes`.
2. While helpers have little to do, it offers them the part. Otherwise it does the part itself.
3. It hands finished parts to the task's `join` as they come, so that joining overlaps the rest.

A compressed stream cannot be entered in the middle. So it is decompressed once, by the owner, and only the few parts
that are on offer are copied to disk. Each part has a receipt, which lasts until the shard has its own.
"""

import dataclasses
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, unsynced
from corpus_cli.core.manifest import Counts
from corpus_cli.core.receipts import cached, read_receipt
from corpus_cli.core.shard_parts import parts_of
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import advance, advancing, silent
from corpus_cli.core.text.parts import Part
from corpus_cli.stages.offers import Offer, Offers

if TYPE_CHECKING:
    from corpus_cli.stages.shard_tasks import ShardTask

R = TypeVar("R", bound=Struct)
OFFERS_PER_HELPER = 4  # Made and not yet joined. A helper must not run dry while the owner does a part itself.
MIN_PAUSE, MAX_PAUSE = 0.005, 0.2  # Seconds between an idle helper's looks for an offer.
PATIENCE = 10  # Seconds that a helper gives an owner to begin.


@dataclasses.dataclass(frozen=True)
class Job(Generic[R]):
    """One task on one large shard."""

    task: "ShardTask[R]"
    shard: Shard
    offers: Offers

    def prefix(self, receipt_path: Path) -> Path:
        """How the parts' files begin. `prune` knows them by the receipt's name; twin shards keep theirs apart."""
        root = self.shard.root
        folder = root / receipt_path.relative_to(root).parts[0] / "parts"
        return folder / f"{receipt_path.stem}.{fingerprint(self.shard.raw.name)[:8]}"

    def finished(self, prefix: Path, part: Part) -> R | None:
        receipt = read_receipt(_receipt_path(prefix, part), self.task.receipt)
        return receipt if receipt is not None and self.task.is_intact(self.shard.root, receipt) else None

    def do(self, prefix: Path, offer: Offer) -> R:
        path = _receipt_path(prefix, offer.part)

        def make() -> R:
            part = self.offers.readable(offer).part
            shard = dataclasses.replace(self.shard.unjudged(), counts=None, removed=offer.removed, part=part)
            return self.task.make(shard, path)

        with unsynced():  # A part is hashed before it is used, so one that a power cut tore is only made again.
            return cached(path, self.task.receipt, make, lambda made: self.task.is_intact(self.shard.root, made))[0]

    def take_offer(self, prefix: Path) -> bool:
        """Do a part that is on offer, if there is one. Its faults are left for the owner to meet, in their order."""
        with self.offers.taking() as offer:
            if offer:
                with suppress(CorpusError, OSError):
                    self.do(prefix, offer)
        return bool(offer)


def _receipt_path(prefix: Path, part: Part) -> Path:
    return prefix.with_name(f"{prefix.name}{part.key[:24]}.json")


class _Pending(NamedTuple):
    offer: Offer
    receipt: Any  # None if it is on offer.


class Parts(Generic[R]):
    """The receipts of a shard's parts, in order. Taking them does the work, and ends with every check of one pass.

    Once they have all been taken, `counts` is that of the whole shard.
    """

    def __init__(self, job: Job[R], prefix: Path, parts: Iterator[Part]) -> None:
        self._job, self._prefix, self._parts = job, prefix, parts
        self._pending: deque[_Pending] = deque()
        self._gone = job.shard.gone()
        self._following = next(self._gone, None)
        self._reported = 0
        self.counts = Counts(0, 0, 0, 0, 0)

    def _removed(self, part: Part) -> tuple[int, ...]:
        """The tables are walked once here, and not once for each part."""
        removed = []
        while self._following is not None and self._following < part.stop:
            removed.append(self._following)
            self._following = next(self._gone, None)
        return tuple(removed)

    def _place(self, part: Part) -> None:
        job, offer = self._job, Offer(part, self._removed(part))
        receipt = job.finished(self._prefix, part)
        if receipt is None:
            if sum(pending.receipt is None for pending in self._pending) < OFFERS_PER_HELPER * job.offers.helpers:
                offer = job.offers.post(offer)
            else:
                receipt = job.do(self._prefix, offer)
        self._pending.append(_Pending(offer, receipt))

    def _is_ready(self) -> bool:
        offer, receipt = self._pending[0]
        return receipt is not None or self._job.offers.is_settled(offer.part)

    def _next(self) -> R:
        offer, receipt = self._pending.popleft()
        if receipt is None:
            with self._job.offers.withdrawing(offer.part):
                receipt = self._job.do(self._prefix, offer)
        self.counts = Counts(*map(add, astuple(self.counts), astuple(receipt.counts)))
        self._reported += offer.part.raw_bytes
        advance(offer.part.raw_bytes)
        return receipt

    def __iter__(self) -> Iterator[R]:
        shard, fault = self._job.shard, None
        while True:
            try:
                if (part := next(self._parts, None)) is None:
                    break
                self._place(part)
            except CorpusError as error:
                fault = error  # An earlier part may yet have one too.
                break
            while self._pending and self._is_ready():
                yield self._next()
        while self._pending:
            if self._is_ready() or not self._job.take_offer(self._prefix):
                yield self._next()
        if fault:
            raise fault
        self._check()
        advance(shard.raw.raw_bytes - self._reported)

    def _check(self) -> None:
        shard = self._job.shard
        if shard.counts and shard.edits and shard.edits.is_complete:
            self.counts = shard.counts  # No raw record was read.
        counts = self.counts
        too_many_bad = counts.bad and counts.bad / counts.records > shard.read.max_bad_fraction
        if too_many_bad or shard.counts not in (None, counts) or self._following is not None:
            with advancing(silent):
                deque(shard.documents(), maxlen=0)  # One plain pass fails too, and has the whole message.
            raise RuntimeError(f"the parts of {shard.raw.name} do not add up to it")


def make_in_parts(job: Job[R], receipt_path: Path, part_bytes: int) -> R | None:
    """The shard's receipt, or None if its format cannot be cut."""
    try:
        with parts_of(job.shard, part_bytes) as parts:
            if parts is None:
                return None
            return job.task.join(job.shard, receipt_path, Parts(job, job.prefix(receipt_path), parts))
    except (CorpusError, FileNotFoundError):
        job.shard.check(whole=False)  # If a file has changed, that is the cause to name.
        raise


def delete_parts(prefix: Path) -> None:
    with suppress(FileNotFoundError):
        for name in os.listdir(prefix.parent):
            if name.startswith(prefix.name):
                (prefix.parent / name).unlink(missing_ok=True)


def help_with(jobs: Iterable[Job[Any]], helper: int) -> None:
    """Take offers until the owners of these jobs have all ended."""
    waiting, deadline, pause = list(jobs), time.monotonic() + PATIENCE, MIN_PAUSE
    helped: list[tuple[Job[Any], Path]] = []
    while waiting or helped:
        begun = [job.offers.has_begun for job in waiting]
        for job in (job for job, has_begun in zip(waiting, begun) if has_begun and job.offers.is_open):
            job.offers.enlist(helper)
            helped.append((job, job.prefix(job.task.receipt_path(job.shard))))
        waiting = [job for job, has_begun in zip(waiting, begun) if not has_begun and time.monotonic() < deadline]
        helped = [(job, prefix) for job, prefix in helped if job.offers.is_open]
        if sum(job.take_offer(prefix) for job, prefix in helped):
            pause = MIN_PAUSE
        elif waiting or helped:
            time.sleep(pause)
            pause = min(MAX_PAUSE, 1.2 * pause)
        advance(0)
