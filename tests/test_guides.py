"""The guides run as written, but for the places that they name on the internet."""

import os
import re
import subprocess
import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pytest

from tests import warcs
from tests.servers.buckets import moto_s3
from tests.servers.crawl import Crawl

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.integration


def follow(name, folder, places=None, inside=()):
    """Run a guide's blocks in order, and return what they print. A Python block goes on from the one before it."""
    text = (ROOT / "docs/guides" / f"{name}.md").read_text()
    for pattern, place in (places or {}).items():
        text, count = re.subn(pattern, place, text)
        assert count
    for shared in ("examples", "configs", "manifests"):
        (folder / shared).symlink_to(ROOT / shared)
    path, printed = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", ""
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}  # Threads that spin slow the tests beside them.
    for language, blocks in groupby(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL), itemgetter(0)):
        code = "".join(code for _, code in blocks)
        command = {"sh": ["sh", "-ec", code], "python": [sys.executable, "-c", code]}[language]
        done = subprocess.run([*inside, *command], cwd=folder, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        assert set(re.findall(r"print\(.*\)  # (.*)", code)) <= set(done.stdout.splitlines())
        printed += done.stdout
    return printed


def test_from_my_own_files_to_a_first_model(tmp_path):
    printed = follow("first-model", tmp_path)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", printed)]
    assert "duplicate" in printed and len(losses) == 20 and losses[-1] < losses[0] - 1


def test_from_common_crawl(tmp_path):
    with Crawl(warcs.crawl(3)) as server:
        printed = follow("common-crawl", tmp_path, {r"https://\S+paths\.gz": server.list_url})
    assert "blocked_url" in printed and len(server.seen) == 3 and not list(tmp_path.glob("data/raw/*.gz"))


def test_a_mix_of_subsets(tmp_path):
    assert re.search(r"essays.*\n.*web", follow("subsets", tmp_path))


def test_after_a_loss_spike(tmp_path):
    printed = follow("loss-spike", tmp_path)
    assert re.findall(r"step (\d+) loss", printed) == list(map(str, range(1, 21)))
    assert len((tmp_path / "takedown.txt").read_text().split()) > 1


def test_handing_data_to_a_colleague(tmp_path):
    with moto_s3() as client:
        client.create_bucket(Bucket="my-bucket")
        assert "Every manifest matches the lock" in follow("colleague", tmp_path)
