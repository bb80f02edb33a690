"""Load batches the usual hand-written way: a per-item torch Dataset on a memmap, shuffled by a DataLoader."""

from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Windows(Dataset[torch.Tensor]):
    def __init__(self, path: Path) -> None:
        # A plain view, because slicing the memmap subclass runs Python code for each item.
        self.ids = np.asarray(np.memmap(path, np.uint16, mode="r"))

    def __len__(self) -> int:
        return len(self.ids) // harness.SEQUENCE_LENGTH

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * harness.SEQUENCE_LENGTH
        return torch.from_numpy(self.ids[start : start + harness.SEQUENCE_LENGTH].astype(np.int64))


def batches(path: Path) -> Iterator[torch.Tensor]:
    # No workers: passing a batch between processes costs more than making it.
    loader = DataLoader(Windows(path), harness.PRETOKENIZED_BATCH, shuffle=True, drop_last=True)
    while True:
        yield from loader


def main() -> None:
    args = harness.parser(__doc__, "--seconds", "--ids", "--cold").parse_args()
    torch.set_num_threads(1)
    if args.cold:
        figures = harness.time_cold(batches(args.ids), [args.ids], args.cold, args.seconds)
    else:
        figures = harness.time_batches(lambda: batches(args.ids), harness.PRETOKENIZED_BATCH, args.seconds)
    harness.report(["torch"], "shuffled, no workers, int64", **figures)


if __name__ == "__main__":
    main()
