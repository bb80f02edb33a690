"""Real Ray nodes, in a network namespace that has only loopback, because Ray looks outwards when it starts."""

import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from corpus_cli.core.workspace import Workspace
from corpus_cli.recipe import read_recipe
from corpus_cli.stages.build import build
from corpus_cli.stages.status import status
from tests import warcs
from tests.servers.crawl import Crawl
from tests.support import CORPUS, prose, write_shards
from tests.test_discarding import bulk, write_recipe

pytestmark = pytest.mark.integration
ADDRESS, SERVER = "127.0.0.1:6379", "http://127.0.0.1:8000"
SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_period_ms": "1000",
}
# A head node. Each line of input adds a node, perhaps with a folder hidden from it, or kills the one added last.
NODES = """
import contextlib, ctypes, json, subprocess, sys
from ray.cluster_utils import Cluster
import psutil
size = {"num_cpus": 1, "object_store_memory": 80_000_000}
head = {"gcs_server_port": 6379, "include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
cluster = Cluster(initialize_head=True, head_node_args=size | head)
print("up", flush=True)
for name, hidden in map(json.loads, sys.stdin):
    if hidden:
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS: the nodes that exist keep their view.
        subprocess.run(["mount", "-t", "tmpfs", "none", hidden], check=True)
    if name:
        node = cluster.add_node(node_name=name, **size)
    else:
        workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children()
        cluster.remove_node(node, allow_graceful=False)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
    print("done", flush=True)
"""
# Prints a line for each request, and answers none until its standard input has given a line.
GATED_SERVER = """
import os, signal, sys, threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
gate = threading.Event()
class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        os.write(1, b"asked\\n")
        gate.wait()
        super().do_GET()
server = ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
signal.alarm(600)
print("up", flush=True)
for _ in sys.stdin:
    gate.set()
"""
# Prints its list's URL, and a line for each shard that is asked for. It refuses the third request.
CRAWL = """
import sys
from tests import warcs
from tests.servers.crawl import Crawl
with Crawl(warcs.crawl(3)) as server:
    note = lambda path: "paths" not in path and print("asked", flush=True)
    server.refuse = lambda path: 503 if len(server.seen) == 3 else note(path)
    print("up", server.list_url, sep="\\n", flush=True)
    sys.stdin.read()
"""


@contextmanager
def running(command, **options):
    """A process that says "up", and ends when its standard input closes, as it does if the tests are killed."""
    with tempfile.TemporaryFile("w+") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, text=True, env=os.environ | SETTINGS, **pipes, **options) as process:
            if process.stdout.readline() != "up\n":
                log.seek(0)
                raise ChildProcessError(log.read())
            yield process


class Cluster:
    def __init__(self, holder, folder, stack):
        self.inside = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        self.inside += ["env", f"RAY_TMPDIR={folder}"]
        # In a process namespace of their own, so that the kernel ends all of Ray's processes with the first.
        alone = ["unshare", "--pid", "--fork", "--mount-proc"]
        self._nodes = stack.enter_context(running([*self.inside, *alone, sys.executable, "-c", NODES]))

    def add_node(self, name, hidden=None):
        print(json.dumps([name, hidden]), file=self._nodes.stdin, flush=True)
        assert self._nodes.stdout.readline() == "done\n"

    def kill_node(self):
        self.add_node(None)

    def start(self, *arguments, address=ADDRESS, program=CORPUS):
        command = [
            *self.inside,
            *program,
            *map(str, arguments),
            "--executor",
            "ray",
            "--ray-address",
            address,
            "--json",
        ]
        environment = os.environ | SETTINGS
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))


def finish(process):
    try:
        output, log = process.communicate(timeout=300)
    finally:
        process.kill()
    assert "Traceback" not in log, log
    return process.returncode, json.loads(output)


@pytest.fixture(scope="module")
def cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("the extra `ray` is not installed")
    with ExitStack() as stack:
        script = "ip link set lo up && unshare --pid --fork --mount-proc true && echo up && exec cat"
        try:
            holder = stack.enter_context(running(["unshare", "--map-root-user", "--net", "sh", "-c", script]))
        except OSError as error:
            pytest.skip(f"Ray is not tested: no loopback-only network namespace can be made here ({error})")
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # Short, for the names of its sockets.
        yield Cluster(holder, folder, stack)


def recipe(path, sources):
    text = f"[download]\nsources = {json.dumps(list(map(str, sources)))}\n[dedup]\nexact = true\npassages = true\n"
    text += '[filter]\nmask-pii = true\nwhere = "bytes > 300"\n'
    path.write_text(text + '[tokenize]\ntokenizer = "bytes"\nvalidation-fraction = 0.1\n')
    return path


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Shards with copies across them, and the stages of their build in this process."""
    folder, texts = tmp_path_factory.mktemp("local"), [f"{text} me@mail.com" for text in prose(1, 300)]
    texts[::7] = [f"{text}\n{'All rights reserved. ' * 5}" for text in texts[::7]]
    shards = write_shards(folder / "source", [texts[i * 50 : i * 50 + 60] for i in range(6)])
    build(Workspace(folder / "data"), read_recipe(recipe(folder / "recipe.toml", shards)))
    found = status(Workspace(folder / "data"))
    assert found.ledger["duplicates"] > 20 < min(found.ledger["filtered"], found.ledger["cut_lines"])
    return shards, found.stages


def test_two_nodes_give_the_local_hashes_even_if_one_is_killed(cluster, local, tmp_path):
    shards, stages = local
    cluster.add_node("second")
    code, _ = cluster.run("build", recipe(tmp_path / "files.toml", shards), "--dir", tmp_path / "whole")
    assert (code, status(Workspace(tmp_path / "whole")).stages) == (0, stages)

    script = "import runpy, corpus_cli.stages.shard_tasks as s; s.PART_BYTES = 4000; runpy.run_module('corpus_cli')"
    one, root = recipe(tmp_path / "one.toml", shards[:1]), tmp_path / "parts"
    build(uncut := Workspace(tmp_path / "uncut"), read_recipe(one))
    code, _ = cluster.run("build", one, "--dir", root, program=[sys.executable, "-c", script])
    assert (code, status(Workspace(root)).stages, (root / "tokens/parts").exists()) == (0, status(uncut).stages, True)

    served = recipe(tmp_path / "served.toml", [f"{SERVER}/{shard.name}" for shard in shards])
    with running([*cluster.inside, sys.executable, "-c", GATED_SERVER], cwd=shards[0].parent) as server:
        driver = cluster.start("build", served, "--dir", tmp_path / "broken")
        # A node has one CPU, so two open requests mean that each is in the middle of a task.
        assert [server.stdout.readline() for _ in range(2)] == ["asked\n"] * 2
        cluster.kill_node()
        print(file=server.stdin, flush=True)
        code, _ = finish(driver)
        asked_again = server.communicate()[0].count("asked") + 2 - len(shards)
    assert (code, asked_again, status(Workspace(tmp_path / "broken")).stages) == (0, 1, stages)


def test_a_throttled_crawl_gives_the_local_hashes_though_a_node_and_the_driver_are_killed(cluster, tmp_path):
    with Crawl(warcs.crawl(3)) as server:
        build(whole := Workspace(tmp_path / "whole"), read_recipe(write_recipe(tmp_path, server.list_url, False)))
    cluster.add_node("crawling")
    with running([*cluster.inside, sys.executable, "-c", CRAWL], cwd=Path(__file__).parents[1]) as server:
        command = "build", write_recipe(tmp_path, server.stdout.readline().strip()), "--dir", tmp_path / "data"
        with cluster.start(*command) as driver:
            assert [server.stdout.readline() for _ in range(2)] == ["asked\n"] * 2
            cluster.kill_node()
            driver.kill()
        assert cluster.run(*command)[0] == 0
    assert (status(lean := Workspace(tmp_path / "data")), bulk(lean)) == (status(whole), [])


def test_a_fault_in_a_remote_task_reads_as_it_does_locally(cluster, local, tmp_path):
    workspace = Workspace(shutil.copytree(local[0][0].parents[1] / "data", tmp_path / "data"))
    Path(workspace.root, workspace.downloaded().shards[2].path).unlink()
    code, answer = cluster.run("tokenize", "--dir", workspace.root)
    assert code == 1
    assert answer["error"].startswith("shard part-002.jsonl") and "is missing" in answer["error"]


def test_a_wrong_address_is_an_error_and_no_long_wait(cluster, local, tmp_path):
    code, answer = cluster.run("download", *local[0], "--dir", tmp_path, address="127.0.0.1:1")
    assert code == 1 and "--ray-address" in answer["error"]


def test_a_node_that_cannot_see_the_workspace_is_named_before_any_work(cluster, local, tmp_path):
    cluster.add_node("blind", hidden=str(tmp_path))
    code, answer = cluster.run("download", *local[0], "--dir", tmp_path / "data")
    cluster.kill_node()
    assert (code, answer["error"].count("cannot see the workspace")) == (1, 1)
    assert "blind" in answer["error"] and str(tmp_path / "data") in answer["error"]
    assert not list((tmp_path / "data").iterdir())


def test_a_node_with_another_version_is_named_before_any_work(cluster, local, tmp_path):
    script = "import runpy, corpus_cli; corpus_cli.__version__ = '9.9'; runpy.run_module('corpus_cli')"
    code, answer = cluster.run("download", *local[0], "--dir", tmp_path, program=[sys.executable, "-c", script])
    assert code == 1 and "where the driver has 9.9" in answer["error"] and not list(tmp_path.iterdir())
