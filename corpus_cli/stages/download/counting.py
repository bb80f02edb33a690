"""The progress of a download, whose sizes may show only as it goes."""

from collections import Counter
from contextlib import AbstractContextManager

from corpus_cli.core.tasks import FileSize, FilesStep, Progress, Step, Tick, advancing, current_tick
from corpus_cli.stages.download.taking import Taken, Wanted


class Tally:
    """The download's `Tick`. A file of unknown size is taken to be as large as the mean of those seen so far."""

    def __init__(self, progress: Progress, wanted: list[Wanted]) -> None:
        self._progress, self._files = progress, len(wanted)
        self._listed = sum(item.file.size or 0 for item in wanted)
        self._unseen = Counter(item.file.source for item in wanted if item.file.size is None)
        self._unlisted = self._unseen.total()
        self._done = self._files_done = self._files_seen = self._bytes_seen = 0
        self(0)

    def __call__(self, amount: int) -> None:
        if isinstance(amount, FileSize):
            self._see(amount.source, amount.size)
        self._done += amount
        if not self._unlisted:
            return self._progress(Step("download", self._done, self._listed))
        step = FilesStep("download", self._done, None if self._unseen else self._listed + self._bytes_seen)
        step.files_done, step.files = self._files_done, self._files
        if self._files_seen:
            step.estimate = self._listed + self._bytes_seen * self._unlisted // self._files_seen
        self._progress(step)

    def _see(self, source: str, size: int) -> None:
        count = self._unseen.pop(source, 0)
        self._files_seen += count
        self._bytes_seen += count * size

    def finished(self, result: Taken | str) -> None:
        if isinstance(result, Taken) and self._unlisted:
            self._files_done += 1
            self._see(result.shard.source, result.shard.raw_bytes)
            self(0)

    def settle(self, results: list[Taken | str]) -> None:
        """An executor of the user's own does not tell of each result."""
        if self._unlisted:
            taken = [result.shard for result in results if isinstance(result, Taken)]
            for shard in taken:
                self._see(shard.source, shard.raw_bytes)
            self._files_done = len(taken)
            self(0)


class Halves:
    """For a shard that is fetched and then extracted. Each of the two counts as half of its size."""

    def __init__(self) -> None:
        self._tick: Tick = current_tick()
        self._work = 0

    def _count(self, amount: int) -> None:
        before, self._work = self._work, self._work + amount
        self._tick(amount if isinstance(amount, FileSize) else self._work // 2 - before // 2)

    def counting(self) -> AbstractContextManager[None]:
        return advancing(self._count)

    def fill(self, size: int) -> None:
        self._tick(max(0, size - self._work // 2))
