"""Load batches with Hugging Face datasets in streaming mode, tokenizing and packing on the fly."""

from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
from datasets import load_dataset
from tokenizers import Tokenizer

DOCUMENTS_PER_CALL = 1000
# datasets finishes the last line of each compressed chunk a byte at a time, so few chunks are faster.
CHUNK_BYTES = 64 << 20


def batches(shards: list[Path], tokenizer_file: Path, work: str) -> Iterator[np.ndarray]:
    tokenizer = Tokenizer.from_file(tokenizer_file).compile()
    eos = np.array([tokenizer.token_to_id(harness.EOS)], np.int64)

    def pack(documents: pa.Table) -> pa.Table:
        encodings = tokenizer.encode_batch(documents["text"].to_pylist(), padding=None, truncation=None)
        ids = np.concatenate([part for encoding in encodings for part in (np.from_dlpack(encoding.ids_dlpack), eos)])
        # As in the transformers examples, each call drops its last partial row.
        whole = ids[: len(ids) - len(ids) % harness.SEQUENCE_LENGTH]
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(whole, harness.SEQUENCE_LENGTH)})

    files = [str(shard) for shard in shards]
    stream = load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir=work, chunksize=CHUNK_BYTES
    )
    # The Arrow format spares datasets a Python dict for each document and each row.
    rows = stream.with_format("arrow").map(pack, batched=True, batch_size=DOCUMENTS_PER_CALL)
    while True:
        for batch in rows.iter(harness.ON_THE_FLY_BATCH, drop_last_batch=True):
            yield batch["input_ids"].combine_chunks().flatten().to_numpy().reshape(len(batch), -1)


def main() -> None:
    args = harness.parser(__doc__, "--seconds", "--tokenizer", "shards").parse_args()
    with harness.scratch(args.work) as work:
        figures = harness.time_batches(
            lambda: batches(args.shards, args.tokenizer, work), harness.ON_THE_FLY_BATCH, args.seconds
        )
    harness.report(["datasets", "tokenizers"], "streaming, batched Arrow map, all cores encode, no shuffle", **figures)


if __name__ == "__main__":
    main()
