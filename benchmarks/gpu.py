"""How long a GPU waits for its batches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks import made_up
from benchmarks.measure import Data, figure
from examples.train import GPT
from loader import Source, TokenLoader

ROWS, LENGTH, VOCABULARY, WARM_UP, STEPS = 32, 1024, 50_304, 20, 200
MODELS = {"GPT of 12 layers, 768 wide": (768, 12), "GPT of 2 layers, 128 wide": (128, 2)}


def _train(model: GPT, batches: Iterator[dict[str, Any]], reads_loss: bool) -> tuple[float, float]:
    """The share of the GPU's time that passes between one step's end and the next batch's arrival, and a step's ms."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(WARM_UP + STEPS + 1)]
    for asked, arrived in marks:
        asked.record()
        batch = next(batches)
        arrived.record()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if reads_loss:
            loss.item()
    torch.cuda.synchronize()
    total = marks[WARM_UP][0].elapsed_time(marks[-1][0])
    return sum(asked.elapsed_time(arrived) for asked, arrived in marks[WARM_UP:-1]) / total, total / STEPS


def gpu(data: Data) -> None:
    """The share of training time that a GPU waits for batches of 32 x 1024, from three sources with best_fit."""
    if not torch.cuda.is_available():
        print("  skipped: this PyTorch finds no CUDA device")
        return
    print(f"  {torch.cuda.get_device_name()}")
    sources = {str(n): Source(root, n + 1) for n, root in enumerate(made_up.workspaces(data, 3, 10**8, parts=3))}
    for name, shape in MODELS.items():
        model = GPT(VOCABULARY, LENGTH, *shape).cuda()
        for reads_loss in (False, True):
            loader = TokenLoader(sources, LENGTH, ROWS, packing="best_fit", position_ids=True, device="cuda")
            share, step = _train(model, iter(loader), reads_loss)
            _, floor = _train(model, iter([next(iter(loader))] * (WARM_UP + STEPS + 1)), reads_loss)
            figure(f"{name}{', reading the loss at each step' * reads_loss}: waiting", 100 * share, "%")
            figure("  a step", step, "ms")
            figure("  a step on one batch that stays on the GPU", floor, "ms")
