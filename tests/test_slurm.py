"""A real Slurm on loopback."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from corpus_cli import Slurm, UsageError, Workspace, build, read_recipe, status
from corpus_cli.executors.slurm.exchange import Exchange, Worked
from corpus_cli.executors.slurm.scheduler import sbatch_options
from loader import TokenLoader
from tests.servers.slurm import running_slurm
from tests.streams import wait_for
from tests.support import corpus, prose, write_shards
from tests.test_guides import follow
from tests.test_ray import GATED_SERVER, SERVER, finish, recipe, running

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[1]
DRIVER = "import corpus_cli, tests.slurm_tasks as t; t.hurry(); {}; from corpus_cli.cli import main; main()"


@pytest.fixture(scope="module")
def slurm():
    if not importlib.util.find_spec("submitit"):
        pytest.skip("the extra `slurm` is not installed")
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(running_slurm())
        except OSError as error:
            pytest.skip(f"Slurm is not tested, as it cannot start here ({error})")
        yield cluster


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Shards with copies across them, and their build in this process."""
    folder, texts = tmp_path_factory.mktemp("local"), [f"{text} me@mail.com" for text in prose(1, 200)]
    shards = write_shards(folder / "source", [texts[i * 50 : i * 50 + 60] for i in range(4)])
    build(workspace := Workspace(folder / "data"), read_recipe(plain_recipe(folder / "recipe.toml", shards)))
    assert status(workspace).ledger["duplicates"] > 10 < status(workspace).ledger["filtered"]
    return shards, workspace


def plain_recipe(path, sources):
    lines = recipe(path, sources).read_text().splitlines()  # Less two passes, each of which would wait for its jobs.
    path.write_text("\n".join(line for line in lines if not line.startswith(("exact", "passage"))))
    return path


def python(slurm, *arguments):
    command = [*slurm.inside, sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT)


def command(slurm, *arguments, first="pass"):
    return python(slurm, "-c", DRIVER.format(first), *arguments, "--executor", "slurm", "--json")


def mapping(slurm, folder, *items, **options):
    return python(slurm, "-m", "tests.slurm_tasks", folder, json.dumps(options), *items)


def tries(path):
    """The job and the process of each try at an item."""
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def active(slurm):
    return slurm.jobs("pending,running,completing")


def test_a_build_gives_the_local_hashes_even_if_a_job_is_cancelled(slurm, local, tmp_path):
    shards, workspace = local
    served, before = (
        plain_recipe(tmp_path / "served.toml", [f"{SERVER}/{shard.name}" for shard in shards]),
        slurm.jobs(),
    )
    everything_on_nodes = "import corpus_cli.core.tasks as t; t.MAX_DOCUMENTS_IN_DRIVER = 0"
    flags = ["--slurm-time", "5", "--slurm-memory", "1GiB", "--slurm-option", "comment=our test", "--workers", 2]
    with running([*slurm.inside, sys.executable, "-c", GATED_SERVER], cwd=shards[0].parent) as server:
        driver = command(slurm, "build", served, "--dir", tmp_path / "a b", *flags, first=everything_on_nodes)
        assert [server.stdout.readline() for _ in range(2)] == ["asked\n"] * 2
        [job] = active(slurm)
        assert slurm("squeue", "-h", "-j", job, "-o", "%l %m %C %k") == "5:00 1G 2 our test\n"
        slurm("scancel", job)
        wait_for(lambda: job not in active(slurm))
        print(file=server.stdin, flush=True)
        code, answer = finish(driver)
    assert code == 0, answer
    assert status(Workspace(tmp_path / "a b")).stages == status(workspace).stages
    names = [name for job, name in slurm.jobs().items() if job not in before]
    assert len(names) == len(set(names)) + 1 > 6  # One job for each map, and one in place of the cancelled one.
    assert not [*tmp_path.rglob("*.partial*"), *tmp_path.rglob("*.scratch"), *tmp_path.glob("a b/slurm/*")]


def test_small_steps_stay_in_the_driver_and_large_shards_are_shared(slurm, local, tmp_path):
    workspace, before = Workspace(shutil.copytree(local[1].root, tmp_path / "data")), slurm.jobs()
    shutil.rmtree(workspace.dedup)
    (workspace.manifests / "dedup.json").unlink()
    in_parts = "import corpus_cli.stages.shard_tasks as s; s.PART_BYTES = 4000"
    code, _ = finish(
        command(slurm, "dedup", "--dir", workspace.root, "--workers", 9, "--slurm-cpus", 2, first=in_parts)
    )
    assert (code, status(workspace).stages, (workspace.dedup / "parts").exists()) == (0, status(local[1]).stages, True)
    assert len(slurm.jobs()) - len(before) == 2  # They sign four shards. The helpers ask for no job.


def test_a_lost_jobs_finished_tasks_are_not_redone_and_their_work_counts_once(slurm, tmp_path):
    items = ["one", "two", "gated", "help-1", "help-2"]
    driver = mapping(slurm, tmp_path, *items, workers=2)
    wait_for(lambda: tries(tmp_path / "help-1") and len((tmp_path / "work").read_text()) == 26)
    [(job, _)] = tries(tmp_path / "gated")
    slurm("scancel", "--signal=KILL", "--full", job)
    wait_for(lambda: len(tries(tmp_path / "gated")) == 2)
    (tmp_path / "gate").touch()
    assert finish(driver) == (0, ["ONE", "TWO", "GATED", None, None])  # The helpers would never end by themselves.
    assert [len(tries(tmp_path / item)) for item in items[:3]] == [1, 1, 2]
    assert len((tmp_path / "work").read_text()) == 30


def test_a_task_that_kills_every_job_is_given_up(slurm, tmp_path):
    _, error = finish(mapping(slurm, tmp_path, "fatal"))
    assert "2 jobs in a row finished no task" in error and "more --slurm-memory" in error
    assert len(tries(tmp_path / "fatal")) == len(list(tmp_path.glob("data/slurm/*/*.out"))) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_cancels_our_jobs_and_no_others(slurm, local, tmp_path, number):
    wait_for(lambda: not active(slurm))
    held = slurm("sbatch", "--parsable", "--hold", "--job-name=corpus", "--output=/dev/null", "--wrap=true").strip()
    driver = command(slurm, "download", *local[0], "--dir", tmp_path, "--slurm-option", "begin=now+1hour")
    wait_for(lambda: len(active(slurm)) == 3)
    driver.send_signal(number)
    assert (finish(driver)[0], list(active(slurm))) == (130, [held])
    slurm("scancel", held)


def test_the_jobs_of_a_killed_driver_begin_nothing_and_end(slurm, tmp_path):
    driver = mapping(slurm, tmp_path, "gated", "later", workers=1, orphan_seconds=1.5)
    wait_for(lambda: tries(tmp_path / "gated"))
    driver.kill()
    driver.communicate()
    [(job, _)] = tries(tmp_path / "gated")
    wait_for(lambda: job not in active(slurm))
    assert job in slurm.jobs("completed") and not tries(tmp_path / "later")


def test_faults_of_tasks_nodes_and_flags_are_named(slurm, local, tmp_path):
    workspace = Workspace(shutil.copytree(local[1].root, tmp_path / "data"))
    Path(workspace.root, workspace.downloaded().shards[2].path).unlink()

    def download(name, *flags, **options):
        return command(slurm, "download", local[0][0], "--dir", tmp_path / name, *flags, **options)

    drivers = {
        json.loads(corpus("tokenize", "--dir", workspace.root, "--json", status=1).stdout)["error"]: command(
            slurm, "tokenize", "--dir", workspace.root, "--workers", 1
        ),
        "node blind cannot see the workspace": command(
            slurm, "download", local[0][0], "--dir", slurm.hidden / "data", "--slurm-partition", "blind"
        ),
        "where the driver has 9.9": download("version", first="corpus_cli.__version__ = '9.9'"),
        "no partition 'mian'; did you mean 'main'?": download("partition", "--slurm-partition", "mian"),
        "cannot run this corpus": download("python", first="import sys; sys.executable = '/no/such/python'"),
        "will never start job": download("time", "--slurm-time", "2-0"),
        "Slurm refused a job": download("memory", "--slurm-memory", "1T"),
    }
    for message, driver in drivers.items():
        code, answer = finish(driver)
        assert code and message in answer["error"]
    wait_for(lambda: not active(slurm))


def test_srun_gives_each_rank_its_share(slurm, local):
    script = f"""
import json, os, loader
batches = loader.TokenLoader({str(local[1].root)!r}, 16, 4, steps=3)
os.write(1, json.dumps([batches.rank, [batch["input_ids"].tolist() for batch in batches]]).encode() + b"\\n")
"""
    ranks = dict(map(json.loads, slurm("srun", "-n", 2, f"--chdir={ROOT}", sys.executable, "-c", script).splitlines()))
    whole = [batch["input_ids"].tolist() for batch in TokenLoader(local[1].root, 16, 4, steps=3)]
    assert [first + second for first, second in zip(ranks[0], ranks[1], strict=True)] == whole


def test_the_guide_to_clusters_runs_as_written(slurm, gpt2, tmp_path):
    printed = follow("cluster", tmp_path, inside=[*slurm.inside, "env", "HF_HUB_OFFLINE=1"])
    assert "rank 0 of 2 has 4 rows" in printed and "rank 1 of 2 has 4 rows" in printed


def test_a_journal_that_is_cut_anywhere_gives_its_whole_events(tmp_path):
    exchange, events = Exchange(tmp_path), [Worked(1), Worked(2**70), Worked(3)]
    exchange.write("whole", events)
    data = exchange.journal("whole").read_bytes()
    for cut in range(len(data)):
        exchange.journal("cut").write_bytes(data[:cut] + bytes(cut % 3 * 40))  # NFS may show zeros for what is to come.
        found, offset = exchange.read("cut", 0)
        assert found + exchange.read("whole", offset)[0] == events


def test_options_are_taken_as_people_type_them():
    found = sbatch_options("cpu", 90, "64GiB", None, ["--qos=high", "exclusive", "comment=a=b"])
    assert found == {"partition": "cpu", "time": "90", "mem": "64G", "qos": "high", "exclusive": True, "comment": "a=b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "2h"}, "--slurm-time must be minutes"),
        ({"memory": "lots"}, "--slurm-memory must be"),
        ({"options": ["-p cpu"]}, "a long option of sbatch"),
        ({"options": ["mem=1G"]}, "give mem as --slurm-memory"),
        ({"options": ["array=1-9"]}, "sets array itself"),
        ({"account": "a\necho"}, "one line of text"),
        ({"root": "100%"}, "no %"),
    ],
)
def test_a_wrong_option_is_refused_before_slurm_is_asked(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        Slurm(**{"root": tmp_path} | options)


def test_a_machine_without_slurm_is_told_so(tmp_path):
    done = corpus("download", "a.jsonl", "--executor", "slurm", status=1, cwd=tmp_path, env=os.environ | {"PATH": ""})
    assert "no `sbatch`" in done.stderr or "pip install submitit" in done.stderr
