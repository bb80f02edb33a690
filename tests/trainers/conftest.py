import os

import pytest

from tests.support import prepare, prose


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    """Documents of about a row, so that most rows hold a border, and best_fit pads."""
    shards = [prose(seed, 60, words=(1, 8)) for seed in range(2)]
    return str(prepare(tmp_path_factory.mktemp("trainers"), shards, validation_fraction=0.1))


@pytest.fixture(autouse=True)
def alone_on_a_cpu(tmp_path, monkeypatch):
    """The trainers write into the working folder and the environment. A thread pool would not survive a fork."""
    import torch

    environment, threads = os.environ.copy(), torch.get_num_threads()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", CUDA_VISIBLE_DEVICES="")
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    os.environ.clear()
    os.environ.update(environment)
