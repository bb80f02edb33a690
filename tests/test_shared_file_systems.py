"""Locks that cross nodes, locks that do not, and folders that cannot be written."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from corpus_cli import Workspace, build, read_recipe, report, status, verify
from corpus_cli.core import file_locks, scratch
from corpus_cli.core.files import locked
from loader.streamed import leases
from tests.nodes import ROOT, ended, on_node, read_only
from tests.servers.base import Server
from tests.streams import SHARDS, wait_for
from tests.support import CORPUS, jsonl, prose, stored_documents, write_shards

pytestmark = pytest.mark.integration
HOLD = """
from pathlib import Path
from corpus_cli.core.files import locked
try:
    with locked(Path(sys.argv[1]), wait=False):
        print("held", flush=True)
        sys.stdin.read()
except BlockingIOError:
    print("taken", flush=True)
"""
# A command that stops, until it is given a line, before it first renames a file whose new path matches a pattern.
PAUSING = """
import re
words, paused = sys.argv.pop(1), []
def watch(event, arguments):
    if event == "os.rename" and re.search(words, str(arguments[1])) and not paused:
        paused.append(print("paused", flush=True))
        sys.stdin.readline()
sys.addaudithook(watch)
import corpus_cli.stages.shard_tasks as tasks; tasks.PART_BYTES = 8000
from corpus_cli.cli import main; main()
"""
COMMAND = "from corpus_cli.cli import main; main()"


@pytest.mark.parametrize(
    ("locks", "node", "answer"),
    [("gpfs", "b", "taken"), ("local", "b", "held"), ("refused", "a", "taken"), ("refused", "b", "held")],
)
def test_a_lock_holds_as_far_as_the_file_system_allows_and_dies_with_its_holder(tmp_path, locks, node, answer):
    with on_node("a", locks, tmp_path, HOLD, tmp_path / "lock") as first:
        assert first.stdout.readline() == "held\n"
        assert ended(on_node(node, locks, tmp_path, HOLD, tmp_path / "lock")) == answer + "\n"
        first.kill()
    assert ended(on_node(node, locks, tmp_path, HOLD, tmp_path / "lock")) == "held\n"


def test_the_first_releases_flock_and_our_lock_exclude_each_other(tmp_path):
    with (tmp_path / "lock").open("ab") as old:
        with locked(tmp_path / "lock"), pytest.raises(BlockingIOError):
            fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError), locked(tmp_path / "lock", wait=False):
            pass


def test_the_lock_that_crosses_nodes_belongs_to_its_holder_and_not_to_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with locked(tmp_path / "lock"):
        for _ in range(2):  # Closing any descriptor of the file would end a classic lock.
            with pytest.raises(BlockingIOError), locked(tmp_path / "lock", shared=True, wait=False):
                pass


def test_no_lock_waits_for_itself_where_flock_is_made_of_fcntl(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: fcntl.lockf(file, operation))
    with locked(tmp_path / "lock", wait=False), (tmp_path / "lock").open("ab") as other, pytest.raises(BlockingIOError):
        file_locks._fcntl(other.fileno(), fcntl.F_WRLCK, False)


def test_a_sweep_takes_our_leftovers_at_once_and_another_nodes_after_a_day(tmp_path, monkeypatch):
    names = {"ours": scratch.unique_name(), "first release": "0123456789abcdef", "theirs": "0badcafe-00c0ffee-12"}
    paths = {}
    for whose, name in names.items():
        paths[whose] = [tmp_path / f"tokens/.{name}.scratch", tmp_path / f"dedup/scratch/{name}/keys-0"]
        for path in paths[whose]:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    for seconds, left in ((60, paths["theirs"]), (-1, [])):
        monkeypatch.setattr(scratch, "ABANDONED_AFTER", seconds)
        with Workspace(tmp_path).writing():
            assert [path for its in paths.values() for path in its if path.exists()] == left


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A recipe, and its build."""
    folder, texts = tmp_path_factory.mktemp("built"), prose(1, 100)
    sources = json.dumps(list(map(str, write_shards(folder / "source", [texts[:60], texts[50:]]))))
    (recipe := folder / "recipe.toml").write_text(f'[download]\nsources = {sources}\n[tokenize]\ntokenizer = "bytes"\n')
    build(workspace := Workspace(folder / "data"), read_recipe(recipe))
    return recipe, workspace


@pytest.mark.parametrize(("locks", "words"), [("refused", "links-0"), ("local", "tokens/parts/.*json")])
def test_a_builder_that_another_node_overtakes_ends_with_the_right_hashes(built, tmp_path, locks, words):
    arguments = "build", built[0], "--dir", tmp_path / "data", "--workers", 1
    first = on_node("a", locks, tmp_path, PAUSING, words, *arguments)
    assert first.stdout.readline() == "paused\n"
    ended(on_node("b", locks, tmp_path, PAUSING, "no such file", *arguments))
    ended(first, "\n")
    verify(workspace := Workspace(tmp_path / "data"))
    assert status(workspace).stages == status(built[1]).stages and not list(workspace.root.rglob("*.scratch"))


def test_two_nodes_that_fetch_one_file_do_not_write_into_each_other(tmp_path):
    data, halfway, released = jsonl(prose(2, 4000)), threading.Event(), threading.Event()
    starts = []

    def answer(exchange):
        start = (exchange.span(len(data)) or [0])[0]
        headers = {"ETag": '"1"', "Content-Length": len(data) - start}
        headers |= {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        if exchange.command == "HEAD" or halfway.is_set():
            starts.append(start)
            return exchange.reply(206 if start else 200, data[start:], headers)
        exchange.reply(200, data[:1_500_000], headers)
        halfway.set()
        released.wait(200)
        exchange.wfile.write(data[1_500_000:])

    script = "import corpus_cli.core.net.partial as p; p.CHECKPOINT_SECONDS = 0\n" + COMMAND
    with Server(answer) as server:
        text = f'[download]\nsources = ["{server.url}/a.jsonl"]\nno-dedup = true\n'
        (recipe := tmp_path / "recipe.toml").write_text(text + '[tokenize]\ntokenizer = "bytes"\n')
        arguments = "build", recipe, "--dir", tmp_path / "data", "--workers", 1
        first = on_node("a", "local", tmp_path, script, *arguments)
        wait_for(lambda: first.poll() is not None or list(tmp_path.glob("data/raw/*.partial.json")))
        ended(on_node("b", "local", tmp_path, script, *arguments))
        released.set()
        ended(first)
    verify(workspace := Workspace(tmp_path / "data"))
    assert workspace.downloaded().shards[0].sha256 == hashlib.sha256(data).hexdigest()
    assert max(starts) > 0 and not list(tmp_path.glob("data/raw/*.partial*"))  # The second went on from a copy.


def test_a_builder_goes_on_when_another_node_lets_its_raw_file_go(tmp_path):
    texts = prose(3, 40)
    with Server(lambda exchange: exchange.reply_file(jsonl(texts), {"ETag": '"1"'})) as server:
        text = f'[download]\nsources = ["{server.url}/a.jsonl"]\nno-dedup = true\ndiscard-raw = true\n'
        text += '[filter]\nwhere = "bytes > 300"\n[tokenize]\ntokenizer = "bytes"\n'
        (recipe := tmp_path / "recipe.toml").write_text(text)
        arguments = "build", recipe, "--dir", tmp_path / "data", "--workers", 1
        first = on_node("a", "local", tmp_path, PAUSING, "filter/measures/.*json", *arguments)
        assert first.stdout.readline() == "paused\n"
        ended(on_node("b", "local", tmp_path, COMMAND, *arguments))
        ended(first, "\n")
    assert stored_documents(tmp_path / "data") == [[*text.encode(), 256] for text in texts if len(text) > 300]


# It uses entries of 1,000 bytes at random, and sees that none changes or goes while it is held.
USE_CACHE = """
import random, time
from contextlib import ExitStack
from pathlib import Path
from loader.streamed import cache
cache.GRACE = 0.05
def entry(digit):
    def build(folder, claim):
        claim(1000)
        with (folder / "work").open("xb") as file:
            time.sleep(0.003)
            file.write(bytes([digit]) * 1000)
        (folder / "work").rename(folder / "data")
    return cache.CacheEntry(str(digit) * 32, lambda folder: next(folder.glob("data"), None), build)
store, rng = cache.Cache(Path(sys.argv[1]), 4500), random.Random(sys.argv[2])
print("up", flush=True)
sys.stdin.readline()
for _ in range(40):
    with ExitStack() as stack:
        paths = store.hold([entry(digit) for digit in rng.sample(range(8), 2)], stack)
        time.sleep(0.003)
        assert all(path.read_bytes() == bytes([int(path.parent.name[0])]) * 1000 for path in paths)
"""


def test_nodes_with_no_common_lock_never_evict_or_build_what_another_holds(tmp_path):
    nodes = [on_node(name, "local", tmp_path, USE_CACHE, tmp_path / "cache", name) for name in "abc"]
    assert [node.stdout.readline() for node in nodes] == ["up\n"] * 3
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ended, nodes))
    assert 0 < len(list(tmp_path.glob("cache/blocks/*/data"))) <= 4 and not list(tmp_path.glob("cache/locks/*/*"))


def test_a_lease_lasts_while_it_is_renewed_and_then_lapses(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.01)
    (theirs := tmp_path / "lock.leases/shared.0badcafe-00c0ffee-12").parent.mkdir()
    theirs.touch()
    held = leases.Leases()
    with pytest.raises(BlockingIOError), held.locked(tmp_path / "lock", wait=False):
        pass
    os.utime(theirs, (0, 0))
    with held.locked(tmp_path / "lock", wait=False):
        [ours] = theirs.parent.iterdir()
        os.utime(ours, (0, 0))
        wait_for(lambda: ours.stat().st_mtime)


def test_a_try_for_a_lock_that_is_taken_starts_no_thread(tmp_path, monkeypatch):
    started, start = [], leases.start
    monkeypatch.setattr(leases, "start", lambda *task: started.append(task) or start(*task))
    held = leases.Leases()
    with locked(tmp_path / "lock"), pytest.raises(BlockingIOError), held.locked(tmp_path / "lock", wait=False):
        pass
    assert not started
    with held.locked(tmp_path / "lock", wait=False):
        assert len(started) == 1


READ_CACHES = """
import json, sys, warnings
from loader import Source, TokenLoader
from loader.stored import packing
from tests.streams import stream, take
warnings.simplefilter("ignore")
packing.GROUP = 30
root, raw, tokenizer, cache = sys.argv[1:]
loaders = [
    TokenLoader(Source(root, where="bytes > 300", max_epochs=1), 64, 4, packing="best_fit", cache_dir=cache),
    stream(Source(raw, max_epochs=1), cache),
    stream(Source(raw, max_epochs=1), cache, cache_limit="1GiB", tokenizer=tokenizer),
]
print(json.dumps([take(loader).tolist() for loader in loaders]))
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT, timeout=300, **options)


def test_a_warm_read_only_cache_serves_the_loader(built, tmp_path, gpt2):
    raw = write_shards(tmp_path / "raw", SHARDS[:3])[0].parent
    command = sys.executable, "-c", READ_CACHES, built[1].root, raw, f"{gpt2}/tokenizer.json", tmp_path / "cache"
    (tmp_path / "cache").mkdir()
    prefix = read_only(tmp_path / "cache", built[1].root)
    warming, warm = run(*command), run(*prefix, *command)
    assert (warming.returncode, warm.returncode) == (0, 0), warming.stderr + warm.stderr
    assert warm.stdout == warming.stdout and {"packing", "blocks", "selections"} <= set(os.listdir(tmp_path / "cache"))


def test_a_read_only_workspace_can_be_studied_with_read_only_kernels(built, tmp_path, pytestconfig):
    root = shutil.copytree(built[1].root, tmp_path / "data")
    prefix = [*read_only(root, pytestconfig.rootpath / "build/kernels"), *CORPUS]
    page = tmp_path / "report.html"
    unmeasured = run(*prefix, "stats", "--by", "bytes > 600", "--dir", root)
    assert unmeasured.returncode == 1 and "is read-only" in unmeasured.stderr and "corpus report" in unmeasured.stderr
    expected = report(Workspace(root), tmp_path / "expected.html").read_text()
    commands = [["stats", "--by", "bytes > 600"], ["find", "--where", "bytes > 600"], ["report", "--out", page]]
    for arguments in [*commands, ["export", "--out", tmp_path / "export"], ["verify"]]:
        done = run(*prefix, *arguments, "--dir", root, "--workers", 1)
        assert done.returncode == 0 and done.stdout, done.stderr
    assert page.read_text() == expected
    assert "is read-only, and this command writes there" in run(*prefix, "dedup", "--dir", root).stderr
