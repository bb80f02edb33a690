"""Small raw sources, and ways to stream them."""

import io
import multiprocessing
import time
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader import TokenLoader
from tests.support import jsonl, prose

SPLIT = "hf://org/text/train"
LENGTH, EOS = 64, 256
SHARDS = [prose(seed, 12) for seed in range(8)]
FORK = multiprocessing.get_context("fork")


def parquet(texts, rows_per_group=4, **columns):
    file = io.BytesIO()
    table = pa.table({**columns, "text": pa.array(texts, pa.string())})
    pq.write_table(table, file, row_group_size=rows_per_group, compression="none", use_dictionary=False)
    return file.getvalue()


def publish(hub, shards=SHARDS, form="jsonl"):
    write = {"jsonl": jsonl, "parquet": parquet}[form]
    return hub.publish("org/text", {f"data/train-{i:03}.{form}": write(texts) for i, texts in enumerate(shards)})


def stream(source, cache, **options):
    usual = {"context_length": LENGTH, "global_batch_size": 4, "tokenizer": "bytes", "shuffle_window": 2}
    usual["block_size"] = 10_000  # About one of SHARDS.
    return TokenLoader(source, cache_dir=cache, **usual | options)


def row_ids(batch):
    return np.column_stack([batch["input_ids"].numpy(), batch["labels"].numpy()[:, -1]])


def take(loader, batches=None):
    """The next batches, as an array of (batch, row, T + 1)."""
    with closing(iter(loader)) as feed:
        return np.array([row_ids(batch) for batch in islice(feed, batches)])


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
