"""Train a small GPT on a tokenized workspace. Stop it, and run it again on any number of processes: it goes on.

    torchrun --standalone --nproc-per-node 2 examples/train.py data --steps 200

Plain `python examples/train.py data` runs one process. It uses GPUs if there are any, and else the CPU.

The run can be steered. The first command below doubles the batch at step 100. The second resumes it without the
documents that hold a phrase, and with another doubling that was not planned. No token is repeated or skipped.

    python examples/train.py data --steps 200 --ramp 100:64
    corpus find --dir data --text "a phrase" > takedown.txt
    python examples/train.py data --steps 400 --ramp 100:64 300:128 --remix --exclude takedown.txt
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn import functional as F

from loader import CorpusError, TokenLoader

HEAD_WIDTH = 32
WARMUP_STEPS = 10


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocab_size: int, context_length: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(torch.randn(context_length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(ids) + self.positions))


def step_and_size(text: str) -> tuple[int, int]:
    step, size = text.split(":")
    return int(step), int(size)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a tokenized workspace")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"), help="resumed from, if it exists")
    parser.add_argument("--save-every", type=int, default=50, help="in steps")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop at")
    parser.add_argument("--context-length", type=int, default=128)
    parser.add_argument("--global-batch-size", type=int, default=32, help="rows in a step, over all processes")
    parser.add_argument("--ramp", type=step_and_size, nargs="+", default=[], metavar="STEP:SIZE", help="later sizes")
    parser.add_argument("--remix", action="store_true", help="on resuming, accept other sizes than the checkpoint's")
    parser.add_argument("--exclude", type=Path, help="a file with the names of documents to take out")
    parser.add_argument("--micro-batch-size", type=int, default=4, help="rows in a forward pass")
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    return parser.parse_args()


def save(parts: dict, path: Path) -> None:
    """Under another name first, so that a kill leaves the last checkpoint whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(path.name + ".tmp")
    torch.save({name: part.state_dict() for name, part in parts.items()}, scratch)
    scratch.replace(path)


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    batches = TokenLoader(
        args.data,
        args.context_length,
        {0: args.global_batch_size, **dict(args.ramp)},
        micro_batch_size=args.micro_batch_size,
        steps=args.steps,
        exclude=args.exclude,  # It is no part of the state, so it may change on any resume.
        device=device,
    )
    torch.manual_seed(0)
    model = GPT(batches.vocab_size, args.context_length, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    # The loader's state is the same on every rank, so one file serves any number of them.
    parts = {"model": model, "optimizer": optimizer, "loader": batches}
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.load_state_dict(saved["loader"], remix=args.remix)
        if batches.step >= args.steps and batches.rank == 0:
            print(f"{args.checkpoint} is at step {batches.step} already; raise --steps to go on")
    parallel = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else None

    for step, micro_batches in batches.by_step():
        # Excluded tokens have the label -100, so the loss is a sum over the others, divided by their count.
        labels = sum((batch["labels"] != -100).sum() for batch in micro_batches)
        if parallel:
            distributed.all_reduce(labels)
        step_loss = torch.zeros((), device=device)
        for batch in micro_batches:
            with parallel.no_sync() if parallel and batch is not micro_batches[-1] else nullcontext():
                logits = (parallel or model)(batch["input_ids"])
                loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")
                loss = loss * batches.world_size / labels.clamp(min=1)  # The ranks' gradients are averaged.
                loss.backward()
            step_loss += loss.detach()

        done = step + 1
        optimizer.param_groups[0]["lr"] = args.learning_rate * min(1, done / WARMUP_STEPS)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if parallel:
            distributed.all_reduce(step_loss)
        if batches.rank == 0:
            print(f"step {done} loss {step_loss.item() / batches.world_size:.4f}", flush=True)
            if done % args.save_every == 0 or done == args.steps:
                save(parts, args.checkpoint)

    if parallel:
        distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except CorpusError as error:
        raise SystemExit(f"Error: {error}") from None
