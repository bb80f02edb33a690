"""Load shuffled batches of ready-made tokens with litdata's TokensLoader. Writing its chunks is not timed."""

from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

# The chunk size in litdata's pre-training example is about this many tokens.
CHUNK_TOKENS = 8192 * harness.SEQUENCE_LENGTH


def prepare(ids_file: Path, folder: str) -> None:
    ids = np.memmap(ids_file, np.uint16, mode="r")
    cache = Cache(folder, chunk_size=CHUNK_TOKENS, item_loader=TokensLoader())
    # One item a row, because Zephon infers the row length from the items.
    rows = ids[: len(ids) - len(ids) % harness.SEQUENCE_LENGTH].reshape(-1, harness.SEQUENCE_LENGTH)
    for number, row in enumerate(rows):
        cache[number] = np.array(row)
    cache.done()
    cache.merge()


def batches(folder: str) -> Iterator[torch.Tensor]:
    dataset = StreamingDataset(folder, item_loader=TokensLoader(harness.SEQUENCE_LENGTH), shuffle=True, drop_last=True)
    # No workers: passing a batch between processes costs more than making it.
    loader = StreamingDataLoader(dataset, batch_size=harness.PRETOKENIZED_BATCH, drop_last=True)
    while True:
        for batch in loader:
            yield batch.long()


def main() -> None:
    args = harness.parser(__doc__, "--seconds", "--ids", "--cold").parse_args()
    torch.set_num_threads(1)
    with harness.scratch(args.work) as folder:
        prepare(args.ids, folder)
        if args.cold:
            figures = harness.time_cold(batches(folder), Path(folder).glob("*.bin"), args.cold, args.seconds)
        else:
            figures = harness.time_batches(lambda: batches(folder), harness.PRETOKENIZED_BATCH, args.seconds)
    harness.report(["litdata"], "TokensLoader on uint16 chunks, shuffled, no workers, int64", **figures)


if __name__ == "__main__":
    main()
