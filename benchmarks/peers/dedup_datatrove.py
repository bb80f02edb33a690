"""Remove near-duplicates with datatrove's four MinHash stages, on one worker."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import harness
from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.readers import JsonlReader
from datatrove.utils.text import TextNormConfig
from datatrove.utils.word_tokenizers import WhitespaceTokenizer

# The bands set the threshold: (1/9) ** (1/13) is 0.84, where the default 14 x 8 gives 0.72.
# Folding digits and accents costs time, and merges documents that the score counts as different.
CONFIG = MinhashConfig(
    n_grams=harness.SHINGLE_WIDTH,
    num_buckets=9,
    hashes_per_bucket=13,
    norm_config=TextNormConfig(norm_numbers=False, norm_unicode_diacritics=False),
)


class SplitWords(WhitespaceTokenizer):
    """Spares the signature stage spaCy, which its stock tokenizers call."""

    def word_tokenize(self, text: str) -> list[str]:
        return text.split()


def deduplicate(shards: list[Path], kept: Path, work: str, words: str | SplitWords) -> None:
    def run(stage: str, *steps: Any, tasks: int = 1) -> None:
        LocalPipelineExecutor(list(steps), tasks=tasks, workers=1, logging_dir=f"{work}/logs/{stage}").run()

    def write_ids(documents: Iterable[Document], rank: int, world_size: int) -> None:
        harness.write_ids(kept, (document.id for document in documents))

    listing = Path(work, "shards.txt")
    listing.write_text("".join(f"{shard.resolve()}\n" for shard in shards))
    reader = JsonlReader("/", paths_file=str(listing))
    signatures, pairs, removals = f"{work}/signatures", f"{work}/pairs", f"{work}/removals"
    run("sign", reader, MinhashDedupSignature(signatures, CONFIG, language=words))
    run("match", MinhashDedupBuckets(signatures, pairs, config=CONFIG, lines_to_buffer=-1), tasks=CONFIG.num_buckets)
    run("cluster", MinhashDedupCluster(pairs, removals, CONFIG, lines_to_buffer=-1))
    run("filter", reader, MinhashDedupFilter(removals), write_ids)


def main() -> None:
    parser = harness.parser(__doc__, "--kept", "shards")
    parser.add_argument("--split-words", action="store_true", help="replace the stock word tokenizer by str.split")
    args = parser.parse_args()
    with harness.scratch(args.work) as work:
        deduplicate(args.shards, args.kept, work, SplitWords() if args.split_words else "en")
    words = "a custom str.split word tokenizer" if args.split_words else "its stock spaCy word tokenizer"
    bands = f"{CONFIG.num_buckets} x {CONFIG.hashes_per_bucket} bands"
    harness.report(["datatrove"], f"{bands}, digits and accents kept, {words}, one worker")


if __name__ == "__main__":
    main()
