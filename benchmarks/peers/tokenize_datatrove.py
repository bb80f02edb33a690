"""Tokenize with datatrove's DocumentTokenizer, on one worker and one thread."""

import os
from pathlib import Path

import harness
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

BATCH = 100


def main() -> None:
    args = harness.parser(__doc__, "--tokenizer", "shards").parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with harness.scratch(args.work) as work:
        listing = Path(work, "shards.txt")
        listing.write_text("".join(f"{shard.resolve()}\n" for shard in args.shards))
        reader = JsonlReader("/", paths_file=str(listing))
        # Shuffling would write every token twice.
        writer = DocumentTokenizer(
            f"{work}/tokens", str(args.tokenizer), eos_token=harness.EOS, batch_size=BATCH, shuffle_documents=False
        )
        LocalPipelineExecutor([reader, writer], tasks=1, workers=1, logging_dir=f"{work}/logs").run()
        tokens = sum(path.stat().st_size for path in Path(work, "tokens").glob("*.ds")) // writer.token_size
    harness.report(["datatrove", "tokenizers"], f"one thread, batches of {BATCH}, no shuffle", tokens=tokens)


if __name__ == "__main__":
    main()
