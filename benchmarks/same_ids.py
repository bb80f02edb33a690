"""gigatoken against tokenizers on every document: `python -m benchmarks.same_ids EVERY TOKENIZER SHARD...`."""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import floors
from benchmarks.measure import Data, figure, module
from corpus_cli.core import engines
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.vocabulary import find_vocabulary

TOKENIZERS = (
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
)


def same_ids(data: Data) -> None:
    """Every document by both engines, for each tokenizer that gigatoken accepts. EVERY=10 takes a tenth of them."""
    for name in TOKENIZERS:
        found = module("same_ids", os.environ.get("EVERY", 1), name, *data.shards).output
        if "refused" in found:
            print(f"  {name} is left to tokenizers: {found['refused']}")
        else:
            figure(f"{name}: documents that differ, of {found['documents']:,}", found["different"], most=0)


def _compare(every: str, name: str, *shards: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = find_vocabulary(name, None, None, Path(folder))
        fast, reference = (engines.encoder(Path(folder), vocabulary, one, name) for one in ("gigatoken", "tokenizers"))
        try:
            fast([], [])
        except CorpusError as error:
            return {"refused": error.problem}
        documents = different = 0
        # As tokenize calls it, in the main thread, and as the loader does, in another.
        with ThreadPoolExecutor(1) as thread:
            for batch in floors.texts(list(shards)):
                numbers = range(len(texts := batch[:: int(every)]))
                answers = reference(texts, numbers), fast(texts, numbers), thread.submit(fast, texts, numbers).result()
                different += sum(not (np.array_equal(a, b) and np.array_equal(a, c)) for a, b, c in zip(*answers))
                documents += len(texts)
        return {"documents": documents, "different": different}


if __name__ == "__main__":
    print(json.dumps(_compare(*sys.argv[1:])))
