"""Ranks that are forked, so that the trainers are imported once, and the rows that a run should see."""

import importlib.util
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import distributed

from loader import Source, TokenLoader

SIZES = {"context_length": 32, "global_batch_size": 8}
# The batch grows and shrinks, at steps where the count of batches so far is no multiple of the new accumulation.
RAMP = {"global_batch_size": {0: 4, 1: 12, 3: 16, 5: 8}, "context_length": {0: 16, 4: 32}, "max_context_length": 32}
TAKEDOWN = [f"part-000.jsonl:{record}" for record in range(1, 61, 2)]
# For tests that remix a run to `with_new_source`, whose warning is meant.
repeats_data = pytest.mark.filterwarnings("ignore:source .again. is new")


def needs(module):
    """Only a missing trainer is a reason to skip. One that is there and cannot be imported is a failure."""
    if not importlib.util.find_spec(package := module.partition(".")[0]):
        pytest.skip(f"{package} is installed apart; `make with-trainers` runs these tests", allow_module_level=True)
    return importlib.import_module(module)


def global_batches(data, steps, **options):
    """Each step's global batch, from a loader with no trainer."""
    return list(TokenLoader(data, **(SIZES | options), steps=steps, world_size=1))


def with_new_source(data):
    return {"data": data, "again": Source(data, weight=3)}


def trained_plainly(model, optimizer, loss, batches):
    """With no trainer: one update for each global batch."""
    for batch in batches:
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
    return model


class Witness:
    """The rows that reach a model, step by step. They are kept on disk, to outlive a kill."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(dir="."))

    def see(self, step, rows):
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        with (self.folder / str(rank)).open("ab") as file:
            pickle.dump((step, rows.tolist()), file)

    def steps(self):
        seen = {}
        for path in sorted(self.folder.iterdir()):
            with path.open("rb") as file:
                while file.peek(1):
                    step, rows = pickle.load(file)
                    seen.setdefault(step, []).extend(rows)
        return seen


def rows_by_step(batches, first=0):
    return {step: batch["input_ids"].tolist() for step, batch in enumerate(batches) if step >= first}


def expected_rows(data, steps, first=0, **options):
    """What a `Witness` sees of the steps from `first` up to `steps`."""
    return rows_by_step(global_batches(data, steps, **options), first)


def kill_every_rank():
    distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def on_ranks(count, work):
    """The exit codes of `work()` in a process group, which meets in a file and talks on loopback."""
    meeting = Path(tempfile.mkdtemp(dir=".")).resolve() / "group"

    def run(rank):
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(value) for name, value in places.items()}, OMP_NUM_THREADS="1")
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME=loopback)
        distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=count)
        work()
        distributed.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(count)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def assert_killed_on_two_ranks(work):
    assert on_ranks(2, work) == [-signal.SIGKILL] * 2


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=1e-5, rtol=1e-4)


def example(heading, data, **names):
    """Run the Python under a heading of docs/trainers.md, with its sizes scaled down, and return its names."""
    page = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.split(f"\n## {heading}\n")[1].split("\n## ")[0], re.S))
    for large, small in {"=2048": "=32", "=512": "=16", "=1000": "=2"}.items():
        code = code.replace(large, small)
    Path("data").symlink_to(data)
    exec(code, names)
    return names
