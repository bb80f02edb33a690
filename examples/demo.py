"""Draw one shuffled batch from a tokenized workspace, and print it as text.

python examples/demo.py [WORKSPACE]
"""

import sys

from loader import CorpusError, SlidingWindowDataset, TokenLoader, make_dataloader


def main(root: str = "data") -> None:
    dataset = SlidingWindowDataset(root, context_length=24)
    inputs, targets = next(iter(make_dataloader(dataset, batch_size=4, base_seed=0, epoch=0)))

    print(f"{len(dataset):,} windows. The first batch has the shape {tuple(inputs.shape)}.")
    print(f"inputs[0, :8]  = {inputs[0, :8].tolist()}")
    print(f"targets[0, :8] = {targets[0, :8].tolist()}")
    print("Its rows, decoded:")
    for text in TokenLoader(root, context_length=24, global_batch_size=4).decode(inputs):
        print(f"  {text!r}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except CorpusError as error:
        sys.exit(f"Error: {error}")
