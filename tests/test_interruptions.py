"""Commands that are stopped in the middle, and then run again."""

import signal
import subprocess
import sys
import threading

import pytest

from corpus_cli.core.settings import DownloadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.recipe import read_recipe
from corpus_cli.stages.build import Recipe, build
from corpus_cli.stages.status import status
from corpus_cli.stages.verify import verify
from tests.servers.base import Server
from tests.support import CORPUS, corpus, jsonl, prose, summary, write_shards

pytestmark = pytest.mark.integration
TEXTS = prose(1, 160)
SHARDS = [TEXTS[start : start + 60] for start in (0, 50, 100)]
BYTES = TokenizeSettings("bytes")
# The real command, which signals its own process group just before a file that matches takes its name.
STOPPED_AT = """
import fnmatch, os, sys, time
pattern, number = sys.argv.pop(1), int(sys.argv.pop(1))
def watch(event, arguments):
    if event == "os.rename" and fnmatch.fnmatch(os.fspath(arguments[1]), pattern):
        os.killpg(0, number)
        time.sleep(600)
sys.addaudithook(watch)
from corpus_cli.cli import main
main()
"""
# Another Ctrl-C, whenever the command is about to kill a worker.
AGAIN = "import os, sys\nsys.addaudithook(lambda event, _: event == 'os.kill' and os.killpg(0, 2))\n"


def stop(pattern, number, *arguments, first=""):
    """It returns only when every process of the command has ended, as each holds the pipes open."""
    command = [sys.executable, "-c", first + STOPPED_AT, pattern, str(int(number)), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=300)


def write_recipe(folder, sources):
    (folder / "recipe.toml").write_text(f'[download]\nsources = {sources!r}\n[tokenize]\ntokenizer = "bytes"')
    return folder / "recipe.toml"


def assert_whole(root, unbroken):
    assert status(Workspace(root)) == unbroken and verify(Workspace(root))
    assert not [*root.rglob("*.scratch"), *root.glob("dedup/scratch/*"), *root.rglob("*.partial*")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return list(map(str, write_shards(tmp_path_factory.mktemp("source"), SHARDS)))


@pytest.fixture(scope="module")
def unbroken(sources, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("unbroken"))
    build(workspace, Recipe(DownloadSettings(tuple(sources)), tokenize=BYTES))
    return status(workspace)


@pytest.fixture
def stalling():
    """The URLs of a server that stops in the middle of each shard, with events for "it has" and "go on"."""
    stalled, resume = threading.Semaphore(0), threading.Event()

    def answer(exchange):
        data = jsonl(SHARDS[int(exchange.path[-7])])
        if resume.is_set():
            return exchange.reply_file(data, {"ETag": '"1"'})
        exchange.reply(200, data[: len(data) // 2], {"Content-Length": len(data), "ETag": '"1"'})
        stalled.release()
        resume.wait()

    with Server(answer) as server:
        yield [f"{server.url}/part-00{index}.jsonl" for index in range(3)], stalled, resume
        resume.set()


@pytest.mark.parametrize("workers", [2, 5])
def test_workers_and_folders_change_no_hash(unbroken, tmp_path, workers):
    sources = list(map(str, write_shards(tmp_path / "other place", SHARDS)))
    corpus("build", write_recipe(tmp_path, sources), "--dir", tmp_path / "données", "--workers", workers)
    assert_whole(tmp_path / "données", unbroken)


@pytest.mark.parametrize(
    "pattern",
    [
        "*/raw/*part-001.jsonl",
        "*/download.json",
        "*.minhash",
        "*/signatures/*.json",
        "*/tombstones.csv",
        "*/dedup.json",
        "*/part-001*.h5",
        "*/tokens/.receipts/part-002*.json",
        "*/tokenize.json",
    ],
)
def test_kill_9_at_any_step_and_the_same_command_give_the_same_hashes(sources, unbroken, tmp_path, pattern):
    arguments = "build", write_recipe(tmp_path, sources), "--dir", tmp_path / "data", "--workers", 2
    assert stop(pattern, signal.SIGKILL, *arguments).returncode == -signal.SIGKILL
    assert status(Workspace(tmp_path / "data")).next
    corpus(*arguments)
    assert_whole(tmp_path / "data", unbroken)


@pytest.mark.parametrize("pattern", ["*/filter/text/*.zst", "*/filtered.csv", "*/filter.json"])
def test_kill_9_in_the_filter_lets_no_unfiltered_text_through_and_changes_no_hash(sources, tmp_path, pattern):
    recipe = write_recipe(tmp_path, sources)
    recipe.write_text(
        recipe.read_text() + '\n[filter]\nrules = "c4"\nset = "too_few_sentences=1"\nwhere = "bytes > 500"'
    )
    build(unbroken := Workspace(tmp_path / "unbroken"), read_recipe(recipe))
    arguments = "build", recipe, "--dir", tmp_path / "data", "--workers", 2
    assert stop(pattern, signal.SIGKILL, *arguments).returncode == -signal.SIGKILL
    assert status(Workspace(tmp_path / "data")).next == "corpus filter"
    build(Workspace(tmp_path / "data"), read_recipe(recipe))
    assert_whole(tmp_path / "data", status(unbroken))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_download_that_is_stopped_inside_its_transfers_goes_on(stalling, unbroken, tmp_path, number):
    urls, stalled, resume = stalling
    arguments = "build", write_recipe(tmp_path, urls), "--dir", tmp_path / "data", "--workers", "3"
    with subprocess.Popen([*CORPUS, *arguments], stderr=subprocess.PIPE, text=True) as process:
        assert all(stalled.acquire(timeout=120) for _ in urls)
        process.send_signal(number)
        log = process.communicate()[1]
    if number != signal.SIGKILL:
        assert process.returncode == 130 and "run the same command again" in log and "Traceback" not in log
    resume.set()
    corpus(*arguments)
    assert_whole(tmp_path / "data", unbroken)


@pytest.mark.parametrize(
    ("pattern", "workers", "left", "first"),
    [("*.minhash", 2, 3, ""), ("*/part-002*.h5", 1, 1, ""), pytest.param("*.minhash", 2, 3, AGAIN, id="twice")],
)
def test_ctrl_c_says_how_to_go_on_and_keeps_finished_work(sources, unbroken, tmp_path, pattern, workers, left, first):
    arguments = "build", write_recipe(tmp_path, sources), "--dir", tmp_path / "data", "--workers", workers
    done = stop(pattern, signal.SIGINT, *arguments, first=first)
    assert done.returncode == 130 and "Traceback" not in done.stderr
    assert done.stderr.endswith("run the same command again to go on.\n")
    assert summary(*arguments)["shards_tokenized"] == left
    assert_whole(tmp_path / "data", unbroken)


def test_ctrl_c_inside_a_query_is_no_error(sources, tmp_path):
    script = """
import os, signal, sys, threading, time
def interrupt():
    frames, main = sys._current_frames, threading.main_thread().ident
    def is_querying(frame):
        return frame and (frame.f_code.co_name == "_query" or is_querying(frame.f_back))
    while not is_querying(frames()[main]):
        time.sleep(0.01)
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt, daemon=True).start()
from corpus_cli.cli import main
main()
"""
    corpus("download", *sources, "--no-dedup", "--dir", tmp_path)
    # It takes seconds, so the signal comes long before the end.
    slow = "levenshtein(repeat(text, 5), repeat(reverse(text), 5)) > 0"
    command = [sys.executable, "-c", script, "filter", "--where", slow, "--workers", "1", "--dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 130 and "Traceback" not in done.stderr
