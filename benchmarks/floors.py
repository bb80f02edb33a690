"""The least that a stage must do, as a process of its own: `read SHARD...` or `encode TOKENIZER SHARD...`."""

import io
import os
import sys
from collections.abc import Iterator

import msgspec
import zstandard


class Record(msgspec.Struct, gc=False):
    text: str


def texts(shards: list[str]) -> Iterator[list[str]]:
    decode = msgspec.json.Decoder(Record).decode
    for shard in shards:
        with zstandard.open(shard) if shard.endswith(".zst") else open(shard, "rb", 0) as stream:
            lines = io.BufferedReader(stream, 1 << 20)
            while batch := lines.readlines(1 << 20):
                yield [decode(line).text for line in batch]


def encode(path: str, shards: list[str]) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import numpy as np
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer, tokens = tokenizers.Tokenizer.from_file(path).compile(), 0
    for batch in texts(shards):
        for encoding in tokenizer.encode_batch(batch, add_special_tokens=False, encode_special_tokens=True):
            tokens += len(np.from_dlpack(encoding.ids_dlpack)) + 1
    print(f'{{"tokens": {tokens}}}')


if __name__ == "__main__":
    if sys.argv[1] == "encode":
        encode(sys.argv[2], sys.argv[3:])
    else:
        print(f'{{"documents": {sum(map(len, texts(sys.argv[2:])))}}}')
