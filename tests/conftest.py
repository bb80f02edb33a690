import signal
from contextlib import suppress

import pytest
from huggingface_hub import snapshot_download

from corpus_cli.core.net import hosts
from tests.servers.hub import Hub

# A shell starts background jobs with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """One cache for the whole run, so that nothing lands in the user's. Compiled kernels stay for the next run."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if base.name.startswith("popen-") else base
    (kernels := pytestconfig.rootpath / "build/kernels").mkdir(parents=True, exist_ok=True)
    (shared / "cache").mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (shared / "cache/kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORPUS_CACHE", str(shared / "cache"))
        patch.setattr(hosts, "INTERVAL", 0.005)  # In this process, a throttled host is not asked just once a second.
        for name in ("CORPUS_DIR", "RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def gpt2():
    """The folder of GPT-2's tokenizer.json and configs."""
    return snapshot_download("openai-community/gpt2", allow_patterns=["tokenizer*.json", "config.json"])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A loopback Hub that this process and its children use, with no login."""
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "hf-token"))
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server
