"""Work that is done once for each shard, and kept: signing, screening, measuring and tokenizing."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Struct

from corpus_cli.core.manifest import Manifest
from corpus_cli.core.receipts import cached
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, advance, ticker

R = TypeVar("R", bound=Struct)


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

    def is_intact(self, root: Path, receipt: R) -> bool:
        raise NotImplementedError

    def agrees(self, receipt: R, entry: Any) -> bool:
        """Whether a shard's entry in the last manifest bears out a receipt of version 1, which has no checksum."""
        return False


class Done(NamedTuple, Generic[R]):
    receipts: list[R]
    made: int  # The shards whose work was not there already.


def _run(task: ShardTask[R], item: tuple[Shard, Any]) -> tuple[R, bool]:
    shard, entry = item
    path = task.receipt_path(shard)

    def make() -> R:
        shard.check(whole=False)
        return task.make(shard, path)

    is_intact, vouched = partial(task.is_intact, shard.root), entry and partial(task.agrees, entry=entry)
    receipt, is_new = cached(path, task.receipt, make, is_intact, vouched)
    if not is_new:
        if task.checks_when_reused:
            shard.check(whole=False)
        advance(shard.raw.raw_bytes)
    return receipt, is_new


def run_on_shards(
    task: ShardTask[R], shards: list[Shard], executor: Executor, progress: Progress, last: Manifest | None = None
) -> Done[R]:
    """Each shard's receipt. `last` is the stage's last manifest."""
    entries = {entry.name: entry for entry in last.entries} if last else {}
    tick = ticker(progress, task.step, sum(shard.raw.raw_bytes for shard in shards))
    results = executor.map(partial(_run, task), [(shard, entries.get(shard.raw.name)) for shard in shards], tick)
    return Done([receipt for receipt, _ in results], sum(is_new for _, is_new in results))


def _check(shard: Shard) -> None:
    shard.check(whole=False)
    advance(shard.raw.raw_bytes)


def check_shards(shards: list[Shard], executor: Executor, progress: Progress) -> None:
    executor.map(_check, shards, ticker(progress, "check", sum(shard.raw.raw_bytes for shard in shards)))
