"""`device="cuda"`. These skip without a GPU."""

import subprocess
import sys
import time

import pytest
import torch

from loader import TokenLoader
from tests.support import prepare, prose
from tests.test_torchrun import MODEL, TORCHRUN, TRAIN, losses

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
EXTRAS = {"packing": "best_fit", "position_ids": True, "document_ids": True, "cu_seqlens": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("cuda"), [prose(seed, 200) for seed in range(3)])


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"contiguous": False}, EXTRAS], ids=["plain", "views", "extras"])
def test_a_busy_gpu_gets_the_batches_of_the_cpu(root, options, own_stream):
    """The GPU falls far behind the loop, so memory that was reused too soon would show in the copies."""
    load, copies = torch.randn(4096, 4096, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in TokenLoader(root, 512, 16, steps=400, device="cuda", **options):
            load @ load
            tensors = {name: value for name, value in batch.items() if name != "max_seqlen"}
            assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors.values())
            copies.append({name: tensor.clone() for name, tensor in tensors.items()})
    torch.cuda.synchronize()
    for copy, expected in zip(copies, TokenLoader(root, 512, 16, steps=400, **options), strict=True):
        assert all(torch.equal(tensor.cpu(), expected[name]) for name, tensor in copy.items())


def test_a_graph_can_be_captured_while_the_thread_makes_batches(root):
    ids, total = torch.zeros(8, 1024, dtype=torch.int64, device="cuda"), torch.zeros((), dtype=torch.int64).cuda()
    total += ids.sum()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for number, batch in enumerate(TokenLoader(root, 1024, 8, steps=600, device="cuda", **EXTRAS)):
        if not number:
            with torch.cuda.stream(stream):
                graph.capture_begin()
                total += ids.sum()
                time.sleep(0.5)  # The thread has 255 batches still to make.
                graph.capture_end()
        ids.copy_(batch["input_ids"])
        graph.replay()
    assert total == sum(batch["input_ids"].sum() for batch in TokenLoader(root, 1024, 8, steps=600, **EXTRAS))


def test_training_under_torchrun_with_nccl_resumes_as_the_unbroken_run(root, tmp_path, monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")

    def train(launcher, steps, checkpoint):
        command = [*launcher, TRAIN, root, *MODEL, f"--steps={steps}", f"--checkpoint={tmp_path / checkpoint}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return losses(done.stdout)

    torchrun = [*TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={min(2, torch.cuda.device_count())}"]
    first, second = (train(torchrun, steps, "resumed.pt") for steps in (17, 40))
    assert sorted(second) == list(range(18, 41))
    assert first | second == pytest.approx(train([sys.executable], 40, "unbroken.pt"), abs=0.005)
