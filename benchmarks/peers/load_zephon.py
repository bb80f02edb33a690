"""Load batches with Zephon from JSONL shards, tokenizing and packing on the fly.

In the `zephon` environment this uses Zephon's own tokenize step, which goes through transformers and so through
tokenizers 0.23. In `zephon-tuned` a custom step calls tokenizers 1.0, which shows how much is owed to that library.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import tokenizers
import torch
from zephon import Dataset, Pipeline, StaticMixtureWorkSource
from zephon.build_index import build_index

STOCK = tokenizers.__version__.startswith("0.")
if STOCK:
    from transformers import PreTrainedTokenizerFast

# Each fetch scans its JSONL shard from the top, so the default of 64 is slow. Far more delay the first batch.
FETCH = 256 if STOCK else 1024


def with_stock_tokenizer(pipeline: Pipeline, path: Path) -> Pipeline:
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path), eos_token=harness.EOS)
    return pipeline.tokenize(
        tokenizer, field="text", special_tokens="eos", add_attention_mask=False, return_tensors="np", parallelism=1
    )


def with_new_tokenizer(pipeline: Pipeline, path: Path) -> Pipeline:
    tokenizer = tokenizers.Tokenizer.from_file(path).compile()

    def encode(record: dict[str, str]) -> dict[str, np.ndarray]:
        return {"input_ids": np.from_dlpack(tokenizer.encode(record["text"] + harness.EOS).ids_dlpack).astype(np.int64)}

    return pipeline.map_transform(encode, parallelism=1)


def batches(folder: str, tokenizer_file: Path) -> Iterator[torch.Tensor]:
    source = StaticMixtureWorkSource([Dataset.from_path("text", folder)], {"text": 1.0}, exhausted_policy="repeat")
    documents = Pipeline(source).fetch(parallelism=1, max_batch=FETCH)
    encoded = (with_stock_tokenizer if STOCK else with_new_tokenizer)(documents, tokenizer_file)
    rows = encoded.pack_flat(harness.SEQUENCE_LENGTH, algorithm="wrap", emit_positions=False)
    # On two cores the inline runner is faster than the thread and process runners.
    for batch in rows.batch(harness.ON_THE_FLY_BATCH).options(runner="inline", shutdown_mode="hard"):
        yield batch.to_training()["input_ids"]


def main() -> None:
    args = harness.parser(__doc__, "--seconds", "--tokenizer", "shards").parse_args()
    torch.set_num_threads(1)
    with harness.scratch(args.work) as folder:
        os.environ["ZEPHON_CATALOG_DIR"] = f"{folder}/catalog"
        # Zephon reads a whole folder, and decompresses each shard into it.
        for number, shard in enumerate(args.shards):
            Path(folder, f"{number:05}-{shard.name}").symlink_to(shard.resolve())
        # Untimed, because a user builds the index once. Without it each start counts the lines of every shard.
        build_index("jsonl", folder, progress=False)
        figures = harness.time_batches(lambda: batches(folder, args.tokenizer), harness.ON_THE_FLY_BATCH, args.seconds)
    step = "its own tokenize step" if STOCK else "a custom tokenize step"
    harness.report(["zephon", "tokenizers"], f"{step}, inline runner, index prebuilt, only shards shuffled", **figures)


if __name__ == "__main__":
    main()
