"""The trainers on one GPU, against a plain loop on the CPU. These skip without a GPU.

Each run is a process of its own under torchrun, with nccl: once CUDA has started, the other tests could not fork.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.utils import parameters_to_vector

from tests.test_torchrun import TORCHRUN
from tests.trainers import test_lightning as lightning
from tests.trainers import test_transformers as transformers
from tests.trainers.support import Witness, global_batches, rows_by_step

# Unlike is_available(), counting the devices does not start CUDA.
pytestmark = [pytest.mark.trainers, pytest.mark.skipif(not torch.cuda.device_count(), reason="no CUDA device")]
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
PACKED = {"packing": "best_fit", "mask_across_documents": True}


def on_gpu(work, *arguments):
    """What `work(*arguments)` returns in a new process."""
    Path("call").write_bytes(pickle.dumps((work, arguments)))
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = {"CUDA_VISIBLE_DEVICES": GPU, "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=1", "-m", __name__]
    subprocess.run(command, env=os.environ | environment | {"PYTHONPATH": paths}, check=True, timeout=300)
    return pickle.loads(Path("result").read_bytes())


def whole_weights(model):
    assert next(model.parameters()).is_cuda and torch.distributed.get_backend() == "nccl"
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


def assert_same_update(weights, expected, start, tolerance):
    """The error is a share of how far training has moved the weights."""
    got, expected, start = (
        parameters_to_vector(each[name] for name in start.state_dict())
        for each in (weights, expected.state_dict(), start.state_dict())
    )
    assert (got - expected).norm() < tolerance * (expected - start).norm()


def train_transformers(data, args, options, checkpoint):
    witness, args = Witness(), {"use_cpu": False} | args
    trainer = transformers.trainer_of(data, witness, args=args, eval_dataset=data, **PACKED, **options)
    trainer.train(checkpoint)
    assert trainer.is_fsdp_enabled == ("fsdp" in args)
    return witness.steps(), trainer.evaluate()["eval_loss"], whole_weights(trainer.model_wrapped)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ({}, {}),
        ({"bf16": True}, {"device": "cuda"}),
        ({"bf16": True, "fsdp": True, "fsdp_config": {"version": 1}}, {}),
        ({"bf16": True, "fsdp": True, "fsdp_config": {"version": 2}}, {}),
    ],
    ids=["ddp", "ddp-bf16", "fsdp1-bf16", "fsdp2-bf16"],
)
def test_transformers_trains_and_resumes_as_the_plain_loop(data, args, options):
    batches = global_batches(data, 6, document_ids=True, **PACKED)
    expected, tolerance = transformers.plainly_trained(batches), 0.1 if args else 1e-3
    for first, checkpoint in ((0, None), (2, "out/checkpoint-2")):
        rows, loss, weights = on_gpu(train_transformers, data, args, options, checkpoint)
        assert rows == rows_by_step(batches, first)
        assert_same_update(weights, expected, transformers.llama(), tolerance)
        assert loss == pytest.approx(transformers.validation_loss(expected, data, **PACKED), rel=tolerance / 10)


def train_lightning(data, strategy, options, checkpoint):
    class Kept(lightning.Bigrams):
        def loss(self, batch):  # A product runs in bfloat16, where a look-up would not.
            logits = F.one_hot(batch["input_ids"], 257).to(self.table.weight) @ self.table.weight
            assert logits.dtype == torch.bfloat16
            return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten())

        def on_train_end(self):  # Lightning then moves the model to the CPU.
            self.weights = whole_weights(self.trainer.model)

    settings = {"accelerator": "cuda", "precision": "bf16-mixed", "strategy": strategy, "val_check_interval": 8}
    model = lightning.fit(data, lightning.trainer_of(**settings), checkpoint, Kept(), validation=data, **options)
    assert model.validated
    return model.witness.steps(), model.weights


@pytest.mark.parametrize(("strategy", "options"), [("ddp", {"device": "cuda"}), ("fsdp", {})], ids=["ddp", "fsdp"])
def test_lightning_trains_and_resumes_as_the_plain_loop(data, strategy, options):
    batches = global_batches(data, 6)
    for first, checkpoint in ((0, None), (2, "step=2.ckpt")):
        rows, weights = on_gpu(train_lightning, data, strategy, options, checkpoint)
        assert rows == rows_by_step(batches, first)
        assert_same_update(weights, lightning.plainly_trained(batches), lightning.Bigrams(), 0.02)


if __name__ == "__main__":
    work, arguments = pickle.loads(Path("call").read_bytes())
    Path("result").write_bytes(pickle.dumps(work(*arguments)))
