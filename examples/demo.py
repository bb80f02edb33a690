"""Draw one shuffled batch from a tokenized workspace, and print it as text.

python examples/demo.py [WORKSPACE]
"""

import sys

from tokenizers import Tokenizer

from corpus_cli.core.vocabulary import BYTES, copy_path
from corpus_cli.core.workspace import Workspace
from loader import CorpusError, SlidingWindowDataset, make_dataloader


def decode(workspace: Workspace, rows: list[list[int]]) -> list[str]:
    """By the workspace's own copy of its tokenizer."""
    vocabulary = workspace.tokenized().vocabulary
    if vocabulary.sha256 == BYTES:
        return [bytes(i for i in row if i < 256).decode(errors="replace") for row in rows]
    tokenizer = Tokenizer.from_file(str(copy_path(workspace.tokens, vocabulary)))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    return [tokenizer.decode(row, skip_special_tokens=False) for row in rows]


def main(root: str = "data") -> None:
    dataset = SlidingWindowDataset(root, context_length=24)
    inputs, targets = next(iter(make_dataloader(dataset, batch_size=4, base_seed=0, epoch=0)))

    print(f"{len(dataset):,} windows. The first batch has the shape {tuple(inputs.shape)}.")
    print(f"inputs[0, :8]  = {inputs[0, :8].tolist()}")
    print(f"targets[0, :8] = {targets[0, :8].tolist()}")
    print("Its rows, decoded:")
    for text in decode(Workspace(root), inputs.tolist()):
        print(f"  {text!r}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except CorpusError as error:
        sys.exit(f"Error: {error}")
