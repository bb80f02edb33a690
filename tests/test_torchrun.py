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

pytestmark = pytest.mark.integration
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


def test_training_on_2_then_1_then_4_ranks_with_a_ramp_and_a_takedown_is_the_run_of_one_process(
    tmp_path, monkeypatch, capsys
):
    data = str(prepare(tmp_path, [prose(seed, 4) for seed in range(3)]))
    (tmp_path / "witness.py").write_text(WITNESS)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    (tmp_path / "takedown.txt").write_text("part-001.jsonl:2\npart-002.jsonl:1\n")
    takedown, ramp = ["--exclude", str(tmp_path / "takedown.txt")], ["--ramp", "18:12"]
    launches = ((2, 2, 13, []), (1, 4, 24, [*ramp, "--remix"]), (4, 1, 40, [*ramp, *takedown]))
    plain, taken_down = (
        [batch["input_ids"] for batch in TokenLoader(data, 32, {0: 8, 18: 12}, steps=40, exclude=names)]
        for names in (None, takedown[1])
    )
    assert not torch.equal(torch.cat(plain[24:]), torch.cat(taken_down[24:]))
    expected, resumed = plain[:24] + taken_down[24:], {}
    for ranks, micro, steps, flags in launches:
        launch = [*TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "witness.py"]
        command = [*launch, data, *MODEL, f"--micro-batch-size={micro}", f"--steps={steps}", *flags]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        for rank in range(ranks):
            share = torch.cat([rows.chunk(ranks)[rank] for rows in expected[len(resumed) : steps]])
            assert torch.equal(torch.load(tmp_path / f"rows-{rank}.pt"), share)
        resumed |= losses(done.stdout)

    for flags in (["--steps=24"], ["--steps=40", *takedown]):
        monkeypatch.setattr(sys, "argv", [TRAIN, data, *MODEL, *ramp, *flags, f"--checkpoint={tmp_path / 'alone.pt'}"])
        runpy.run_path(TRAIN, run_name="__main__")
    assert resumed == pytest.approx(losses(capsys.readouterr().out), abs=0.005)
    assert resumed[40] < resumed[1] - 1.5


def test_the_example_names_a_missing_workspace_without_a_traceback(tmp_path):
    done = subprocess.run([sys.executable, TRAIN, tmp_path / "nowhere"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and done.stderr.startswith("Error: ") and "nowhere" in done.stderr
