"""Which steps a run takes, and which rows of each are this rank's."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from corpus_cli.core.settings import require
from loader.source import MAX_SIZE, whole_number


def _merged(skip: Iterable[tuple[int, int] | range]) -> list[range]:
    usage = "skip must list ranges of steps with the stop left out, as in [(1000, 1010)]"
    require(isinstance(skip, Iterable), usage)
    pairs = [(entry.start, entry.stop) if isinstance(entry, range) and entry.step == 1 else entry for entry in skip]
    require(all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs), usage)
    merged: list[range] = []
    for start, stop in sorted([whole_number("a step in skip", step, 0) for step in pair] for pair in pairs):
        require(start < stop, usage)
        if merged and start <= merged[-1].stop:
            start, stop = merged[-1].start, max(stop, merged.pop().stop)
        merged.append(range(start, stop))
    return merged


@dataclass(frozen=True)
class Share:
    batch_size: int
    micro_batch_size: int
    rank: int
    ranks: int
    end: int | None
    skipped: list[range]  # Sorted, and apart.

    @staticmethod
    def of(
        batch_size: int,
        micro_batch_size: int | None,
        rank: int,
        ranks: int,
        steps: int | None,
        skip: Iterable[tuple[int, int] | range],
    ) -> "Share":
        batch_size = whole_number("global_batch_size", batch_size, 1, MAX_SIZE)
        require(batch_size % ranks == 0, f"world_size {ranks} must divide global_batch_size {batch_size}")
        rows = batch_size // ranks
        micro = rows if micro_batch_size is None else whole_number("micro_batch_size", micro_batch_size)
        require(rows % micro == 0, f"micro_batch_size {micro} must divide a rank's {rows} rows of global_batch_size")
        end = None if steps is None else whole_number("steps", steps, 0)
        return Share(batch_size, micro, rank, ranks, end, _merged(skip or ()))

    @property
    def batches(self) -> int:
        """Micro-batches in a step."""
        return self.batch_size // self.ranks // self.micro_batch_size

    def steps_from(self, step: int, most: int, data_end: int | None) -> range:
        """The next steps in a row that the run takes. None are left if it is empty."""
        step = next((gap.stop for gap in self.skipped if step in gap), step)
        stops = [step + most, self.end, data_end, *(gap.start for gap in self.skipped if gap.start > step)]
        return range(step, min(stop for stop in stops if stop is not None))

    def count(self, data_end: int | None) -> int | None:
        end = min((end for end in (self.end, data_end) if end is not None), default=None)
        return end and end - sum(max(0, min(gap.stop, end) - gap.start) for gap in self.skipped)

    def rows(self, steps: range) -> np.ndarray:
        size = self.batch_size // self.ranks
        return (
            np.arange(steps.start, steps.stop)[:, None] * self.batch_size + self.rank * size + np.arange(size)
        ).ravel()
