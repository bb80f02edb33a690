"""Load shuffled batches of ready-made tokens with Zephon. Writing the chunks is not timed.

The chunks are in litdata's format, which Zephon reads about twice as fast as Parquet.
"""

import os
from collections.abc import Iterator

import harness
import torch
from load_litdata import prepare
from zephon import Dataset, Pipeline, StaticMixtureWorkSource

FETCH = 1024


def batches(folder: str) -> Iterator[torch.Tensor]:
    dataset = Dataset.from_path("ids", folder)
    source = StaticMixtureWorkSource([dataset], {"ids": 1.0}, exhausted_policy="repeat", shuffle_within_shard=True)
    rows = Pipeline(source).fetch(parallelism=1, max_batch=FETCH)
    for batch in rows.batch(harness.PRETOKENIZED_BATCH).options(runner="inline", shutdown_mode="hard"):
        yield batch.to_training()["input_ids"]


def main() -> None:
    args = harness.parser(__doc__, "--seconds", "--ids").parse_args()
    torch.set_num_threads(1)
    with harness.scratch(args.work) as folder:
        os.environ["ZEPHON_CATALOG_DIR"] = f"{folder}/catalog"
        prepare(args.ids, folder)
        figures = harness.time_batches(lambda: batches(folder), harness.PRETOKENIZED_BATCH, args.seconds)
    harness.report(["zephon"], "uint16 litdata chunks, shuffled within chunks, inline runner, int64", **figures)


if __name__ == "__main__":
    main()
