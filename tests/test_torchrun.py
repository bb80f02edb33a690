"""examples/train.py under real torchrun processes, with gloo on loopback."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loader import TokenLoader
from tests.support import prepare, prose

TRAIN = str(Path(__file__).parents[1] / "examples/train.py")
MODEL = ["--context-length=32", "--global-batch-size=8", "--width=32", "--layers=1", "--learning-rate=0.01"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
# Runs the example as it is, and keeps the rows that it takes from the loader.
WITNESS = f"""
import os, runpy, torch
from loader import TokenLoader

seen, iterate = [], TokenLoader.__iter__
TokenLoader.__iter__ = lambda self: (seen.append(batch["input_ids"]) or batch for batch in iterate(self))
runpy.run_path({TRAIN!r}, run_name="__main__")
torch.save(torch.cat(seen), f"rows-{{os.environ['RANK']}}.pt")
"""


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+) loss (\S+)$", output, re.MULTILINE)}


def test_training_on_2_then_1_then_4_ranks_is_the_unbroken_run(tmp_path, monkeypatch, capsys):
    data = str(prepare(tmp_path, [prose(seed, 4) for seed in range(3)]))
    (tmp_path / "witness.py").write_text(WITNESS)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    rows, resumed = [], {}
    for ranks, micro, steps in ((2, 2, 13), (1, 4, 24), (4, 1, 40)):
        launch = [*TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "witness.py"]
        command = [*launch, data, *MODEL, f"--micro-batch-size={micro}", f"--steps={steps}"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        resumed |= losses(done.stdout)
        shares = [torch.load(tmp_path / f"rows-{rank}.pt").view(-1, 8 // ranks, 32) for rank in range(ranks)]
        rows.append(torch.cat(shares, dim=1))

    assert torch.equal(torch.cat(rows), torch.stack([b["input_ids"] for b in TokenLoader(data, 32, 8, steps=40)]))
    monkeypatch.setattr(sys, "argv", [TRAIN, data, *MODEL, "--steps=40", f"--checkpoint={tmp_path / 'unbroken.pt'}"])
    runpy.run_path(TRAIN, run_name="__main__")
    assert resumed == pytest.approx(losses(capsys.readouterr().out), abs=0.005)
    assert resumed[40] < resumed[1] - 1.5
