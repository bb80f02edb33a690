"""Work that is done once for each shard, and kept: signing, screening, measuring and tokenizing."""

import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Struct

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.folders.shards import check_folders
from corpus_cli.core.manifest import Manifest
from corpus_cli.core.receipts import cached, read_receipt
from corpus_cli.core.scratch import unique_name
from corpus_cli.core.settings import MIB
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, advance, ticker
from corpus_cli.core.web.pages import extract, stored_pages
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.offers import Offers
from corpus_cli.stages.parts import Job, Parts, delete_parts, help_with, make_in_parts

R = TypeVar("R", bound=Struct)
PART_BYTES = 32 * MIB  # Of decompressed content.
MIN_PARTS = 2  # A file is cut if it is as large as this many parts.
USUAL_COMPRESSION = 4


class ShardTask(Generic[R]):
    """A frozen record of settings that can go to a worker. `R` is its receipt."""

    step: ClassVar[str]  # On the progress bar.
    receipt: ClassVar[type[Any]]
    checks_when_reused: ClassVar[bool] = True  # Whether the shard is hashed even if it need not be read.

    def receipt_path(self, shard: Shard) -> Path:
        """It is named by a hash of all that the result depends on."""
        raise NotImplementedError

    def make(self, shard: Shard, receipt_path: Path) -> R:
        """Do the work, and write its files atomically."""
        raise NotImplementedError

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[R]) -> R:
        """Write what `make` would for the whole shard, from what it wrote for each part. Their receipts have `counts`.

        For a part, `make` gets a shard with a `part`, and must name its files by the receipt and put them beside it.
        """
        raise NotImplementedError

    def is_intact(self, root: Path, receipt: R) -> bool:
        raise NotImplementedError

    def finish(self, root: Path, receipt: R) -> None:
        """Add what follows from the task's files alone, and so has no receipt. It is called for reused work too."""

    def agrees(self, receipt: R, entry: Any) -> bool:
        """Whether a shard's entry in the last manifest bears out a receipt of version 1, which has no checksum."""
        return False


class Done(NamedTuple, Generic[R]):
    receipts: list[R]
    made: int  # The shards whose work was not there already.


class _Own(NamedTuple):
    """The task of a shard. It has `offers` if the shard is large."""

    shard: Shard
    entry: Any  # In the stage's last manifest.
    offers: Offers | None
    shows_reuse: bool  # On the progress bar.


class _Help(NamedTuple):
    """The task of a worker that has no shard left to begin."""

    number: int
    jobs: list[Job[Any]]

    @property
    def is_optional(self) -> bool:
        """An executor may leave it out, or end it early."""
        return True


def _own(task: ShardTask[R], part_bytes: int, item: _Own) -> tuple[R, bool]:
    shard, entry, offers, shows_reuse = item
    job = Job(task, shard, offers) if offers else None
    with ExitStack() as opened:
        if offers:
            opened.enter_context(offers.open())
        path = task.receipt_path(shard)

        def make() -> R:
            if job and (joined := make_in_parts(job, path, part_bytes)) is not None:
                return joined
            opened.close()
            shard.check(whole=False)
            return task.make(shard, path)

        is_intact, vouched = partial(task.is_intact, shard.root), entry and partial(task.agrees, entry=entry)
        try:
            receipt, is_new = cached(path, task.receipt, make, is_intact, vouched)
        except (CorpusError, OSError):
            # A builder on another node, which our lock did not stop, deletes the parts once it has joined them.
            if not (job and (theirs := read_receipt(path, task.receipt)) and is_intact(theirs)):
                raise
            receipt, is_new = theirs, False
    task.finish(shard.root, receipt)
    if job:
        delete_parts(job.prefix(path))
    if not is_new:
        if task.checks_when_reused:
            shard.check(whole=False)
        advance(shard.raw.raw_bytes * shows_reuse)
    return receipt, is_new


def _run(task: ShardTask[R], part_bytes: int, item: _Own | _Help) -> Any:
    return _own(task, part_bytes, item) if isinstance(item, _Own) else help_with(item.jobs, item.number)


def _helpers(task: ShardTask[R], owners: list[_Own], workers: int) -> list[_Help]:
    """They come after the last shard, when those still at work are among the last or the largest."""
    jobs = [Job(task, owner.shard, owner.offers) for owner in owners if owner.offers]
    jobs[:-workers] = sorted(jobs[:-workers], key=lambda job: job.shard.raw.raw_bytes)[-workers:]
    most = sum(job.shard.raw.raw_bytes for job in jobs) * USUAL_COMPRESSION // PART_BYTES
    return [_Help(number, jobs) for number in range(min(workers - 1, most))]


def run_on_shards(
    task: ShardTask[R], shards: list[Shard], executor: Executor, progress: Progress, last: Manifest | None = None
) -> Done[R]:
    """Each shard's receipt. `last` is the stage's last manifest."""
    lacking = [shard for shard in shards if not task.receipt_path(shard).exists()]
    extract_shards(lacking, executor, progress)
    entries = {entry.name: entry for entry in last.entries} if last else {}
    # Finished shards pass in no time, so beside others they would make the time left look too short.
    tick = ticker(progress, task.step, sum(shard.raw.raw_bytes for shard in lacking or shards))
    run, owners = f"offers-{unique_name()}.scratch", []  # No other command's tasks may meet these offers.
    for index, shard in enumerate(shards):
        is_large = shard.is_read_raw and shard.raw.raw_bytes >= MIN_PARTS * PART_BYTES
        offers = Offers(shard.root / run / str(index)) if is_large and not Workspace(shard.root).is_read_only else None
        owners.append(_Own(shard, entries.get(shard.raw.name), offers, not lacking))
    items = [*owners, *_helpers(task, owners, executor.workers)]
    try:
        results = executor.map(partial(_run, task, PART_BYTES), items, tick)[: len(owners)]
    finally:
        for folder in {owner.offers.folder.parent for owner in owners if owner.offers}:
            shutil.rmtree(folder, ignore_errors=True)
    counts: list[Any] = [getattr(receipt, "counts", None) for receipt, _ in results]
    if all(counts):
        check_folders(shards, counts)
    return Done([receipt for receipt, _ in results], sum(is_new for _, is_new in results))


def extract_shards(shards: list[Shard], executor: Executor, progress: Progress) -> None:
    """Any reader extracts the pages that it lacks. It is most of the work, so it gets a step of its own."""
    if lacking := [shard for shard in shards if shard.raw.extractor and not (shard.kept or stored_pages(shard))]:
        executor.map(extract, lacking, ticker(progress, "extract", sum(shard.raw.raw_bytes for shard in lacking)))


def _check(shard: Shard) -> None:
    shard.check(whole=False)
    advance(shard.raw.raw_bytes)


def check_shards(shards: list[Shard], executor: Executor, progress: Progress) -> None:
    executor.map(_check, shards, ticker(progress, "check", sum(shard.raw.raw_bytes for shard in shards)))
