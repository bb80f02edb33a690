import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from corpus_cli.cli import make_app
from corpus_cli.commands import display
from corpus_cli.core.settings import parse_size
from corpus_cli.core.tasks import Step
from tests.support import CORPUS, prose, stored_documents, write_shards

TEXTS = prose(1, 30)
APP = make_app()
COMMANDS = get_command(APP).commands


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """This process has threads, so each step's workers would start anew and import everything."""
    monkeypatch.setattr("corpus_cli.executors.local.usable_cores", lambda: 1)


def run(line, status=0):
    done = CliRunner().invoke(APP, line.split() if isinstance(line, str) else line, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def summary(line, status=0):
    return json.loads(run(f"{line} --json", status).stdout)


def settings(stage):
    return json.loads(Path(f"data/manifests/{stage}.json").read_text())["settings"]


def on_terminal(*arguments, typed=b""):
    """The exit status, and all that the command wrote to a terminal."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    process = subprocess.Popen([*CORPUS, *arguments], stdin=terminal, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    os.write(screen, typed)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 65536):
            shown += chunk
    os.close(screen)
    return process.wait(), shown.decode()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("corpus_cli.executors.usable_cores", lambda: 1)
    write_shards(tmp_path / "in", [TEXTS[:20], [*TEXTS[15:], ""]])
    Path("urls.txt").write_text("in/part-000.jsonl\nin/part-001.jsonl\n")


@pytest.fixture
def built():
    run("download urls.txt")
    run("tokenize --tokenizer bytes")


def test_the_main_job_runs_and_each_command_gives_one_json_object():
    fetched = summary("download urls.txt")
    assert (fetched["shards"], fetched["bytes_fetched"], fetched["dedup"]["shards_signed"]) == (2, 0, 2)
    judged = summary("dedup --shingle-width 5")
    assert [judged[key] for key in ("documents", "kept", "removed", "blank", "shards_signed")] == [35, 30, 5, 1, 0]
    tokens = summary("tokenize --tokenizer bytes")
    assert (tokens["documents"], tokens["tokens"]) == (30, sum(len(text) + 1 for text in TEXTS))
    assert stored_documents("data") == [[*text.encode(), 256] for text in TEXTS]

    hashes = [answer["manifest_sha256"] for answer in (fetched, judged, tokens)]
    assert [stage["manifest_sha256"] for stage in summary("status")["stages"].values()] == hashes
    assert list(summary("pin set.lock")["manifests"].values()) == hashes
    assert summary("verify --lock set.lock")["ok"]
    assert summary("build --lock set.lock --dir again")["manifest_sha256"] == hashes[2]
    assert summary("export")["files"] == sorted(map(str, Path("data/export/jsonl").resolve().iterdir()))
    assert summary("prune") == {"files": [], "bytes": 0, "deleted": False}
    assert summary("explain part-001.jsonl:1")["keeper"] == "part-000.jsonl:16"
    assert summary("restore part-001.jsonl:1")["kept"] == 31
    assert Path(summary("report")["file"]).is_file()


def test_a_stage_without_flags_keeps_its_last_settings():
    run("download urls.txt --max-bad-fraction 0.5")
    run("dedup --threshold 0.9 --exact")
    run("tokenize --tokenizer bytes --bos-token <bos>")
    for line in ("download --no-dedup", "download", "dedup --bands 16", "tokenize --validation-fraction 0.1"):
        run(line)
    assert settings("download")["max_bad_fraction"] == 0.5
    assert [settings("dedup")[name] for name in ("threshold", "exact", "bands")] == [0.9, True, 16]
    assert [settings("tokenize")[name] for name in ("tokenizer", "bos_token")] == ["bytes", "<bos>"]


def test_after_no_dedup_tokenize_takes_every_document_and_says_so():
    run("download urls.txt --no-dedup")
    done = run("tokenize --tokenizer bytes")
    assert "--no-dedup" in done.stderr and "Tokenized 35 documents" in done.stdout


def test_download_takes_the_sources_and_settings_of_a_lock(built):
    run("dedup --threshold 0.9")
    run("tokenize")
    pinned = summary("pin set.lock")["manifests"]
    assert summary("download --lock set.lock --dir again")["dedup"]["manifest_sha256"] == pinned["dedup"]
    assert "differ from the lock" in summary("download in/part-000.jsonl --lock set.lock --dir other", 1)["error"]


def test_the_workspace_comes_from_the_flag_or_else_the_environment(monkeypatch):
    monkeypatch.setenv("CORPUS_DIR", "by-variable")
    run("download urls.txt --no-dedup")
    run("download urls.txt --no-dedup --dir by-flag")
    assert {path.parent.name for path in Path().glob("*/manifests")} == {"by-variable", "by-flag"}


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("download", 2, "nothing to download"),
        ("download urls.txt --max-record-size=", 2, "not a size"),
        ("download urls.txt --executor rya", 2, "did you mean 'ray'"),
        ("download urls.txt --ray-address auto", 2, "--executor ray"),
        ("download urls.txt --dir urls.txt", 1, "urls.txt is a file, and a workspace is a folder; name a folder"),
        ("download urls.txt --dir urls.txt/data", 1, "urls.txt is a file"),
        ("dedup --threshold 80", 2, "0.8 means 80%"),
        ("dedup --threshold nan", 2, "--threshold"),
        ("dedup --bands 7", 2, "must divide"),
        ("dedup --memory 2", 2, "give it a unit"),
        pytest.param(f"dedup --memory {'9' * 400}", 2, "not a size", id="huge size"),
        ("build", 2, "give a recipe"),
        ("build absent.toml", 2, "no recipe at absent.toml"),
        ("build --lock absent.lock", 1, "no lock at absent.lock"),
        ("export --format csv", 2, "jsonl"),
        *((line, 1, "corpus download SOURCE") for line in ("dedup", "tokenize", "export", "status", "verify")),
        *((line, 1, "corpus download SOURCE") for line in ("prune", "pin a.lock", "report", "explain a:1")),
    ],
)
def test_a_failure_is_a_message_a_status_and_a_json_error(line, status, words):
    done = run(f"{line} --json", status)
    assert words in json.loads(done.stdout)["error"] and words in done.stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(display, "_results", None)
    assert "pip install" in summary("download urls.txt --executor ray", 1)["error"]


def test_prune_shows_its_files_first_and_asks_on_a_terminal(built):
    old = sorted(Path("data/tokens").glob("*.h5"))
    run("tokenize --bos-token <bos>")
    dry = run("prune --dry-run")
    assert old[0].name in dry.stderr and dry.stdout.startswith("Would delete ")
    status, shown = on_terminal("prune", typed=b"n\n")
    assert status == 0 and shown.index(old[0].name) < shown.index("Delete") and all(map(Path.exists, old))
    assert summary("prune --yes")["deleted"] and not any(map(Path.exists, old))


def test_a_terminal_gets_bars_and_its_cursor_back_and_a_log_gets_plain_lines():
    status, shown = on_terminal("download", "urls.txt")
    assert status == 0 and "━" in shown and shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    log = run("download urls.txt --dir logged").stderr
    assert [line.partition(":")[0] for line in log.splitlines()] == ["download", "sign", "match", "judge"]
    assert log.isascii() and "\x1b" not in log and "\r" not in log


def test_a_long_step_logs_its_rate_and_the_time_left(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    with display.progress() as progress:
        for now in (0, 1, 20, 21, 100):
            progress(Step("sign", now << 20, 100 << 20))
        progress("Next.")
    assert capsys.readouterr().err.splitlines() == [
        "sign: 20.0 MiB of 100.0 MiB, 1.0 MiB/s, 0:01:20 left",
        "sign: 100.0 MiB of 100.0 MiB, 1.0 MiB/s",
        "Next.",
    ]


def test_the_time_left_forgets_the_rush_through_what_was_done_before(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    with display.progress() as progress:
        for now in range(11):
            progress(Step("download", (900 + now) * bool(now) << 20, 1000 << 20))
    assert capsys.readouterr().err.splitlines()[0] == "download: 910.0 MiB of 1000.0 MiB, 1.0 MiB/s, 0:01:30 left"


def test_json_names_a_folder_that_is_not_utf8():
    name = os.fsdecode(b"caf\xe9")
    assert name in summary(f"status --dir {name}", 1)["error"]


def test_the_command_that_pin_suggests_can_be_pasted(built):
    suggested = run(["pin", "my data; v2.lock"]).stdout.split("`")[1]
    assert shlex.split(suggested) == ["corpus", "build", "--lock", "my data; v2.lock"]


def test_names_cannot_steer_the_terminal():
    done = run(["download", "\x1b[2J.jsonl", "--json"], 2)
    assert "\x1b" not in done.output and "[2J" in json.loads(done.stdout)["error"]


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("2GiB", 2**31), ("2g", 2**31), ("1.5 MB", 1_500_000), (" 1kib ", 1024)]
)
def test_sizes_mean_what_their_units_say(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_the_common_flags_and_its_place_in_the_manual(name):
    manual = (Path(__file__).parents[1] / "docs/commands.md").read_text()
    flags = {flag for option in COMMANDS[name].params for flag in option.opts if flag.startswith("--")}
    assert {"--dir", "--json"} <= flags <= set(re.findall(r"--[\w-]+", manual))
    assert f"`corpus {name}" in manual
    shown = run([name, "--help"]).stdout
    assert flags <= set(re.findall(r"--[\w-]+", shown)) and not re.search(r"<\w+>|<=", shown)
    examples = re.findall(rf"^  corpus {name} (.*?)(?: [<>] \S+txt)?$", shown, re.MULTILINE)
    assert examples
    for example in examples:  # The parser refuses an unknown flag, a wrong value or a missing argument.
        COMMANDS[name].make_context(name, shlex.split(example))


def test_help_is_a_command_and_names_each_value_by_its_kind():
    assert run("help").stdout == run("help help").stdout == run("--help").stdout
    shown = run("help dedup").stdout
    assert shown == run("dedup --help").stdout and "--decontaminate FILE" in shown and "--bands N" in shown


def test_a_program_can_import_the_app_with_every_command():
    from corpus_cli import cli
    from corpus_cli.cli import app

    assert app is cli.app and list(get_command(app).commands) == list(COMMANDS)
    assert not hasattr(cli, "ap")


def test_tokenizing_no_documents_is_warned_of():
    Path("header.csv").write_text("id,text\n")
    Path("recipe.toml").write_text(
        '[download]\nsources = "header.csv"\nno-dedup = true\n[tokenize]\ntokenizer = "bytes"'
    )
    for line in ("build recipe.toml", "tokenize"):
        assert "Warning: there are no documents" in run(line).stderr
    run("download urls.txt --no-dedup --dir full")
    assert "Warning" not in run("tokenize --tokenizer bytes --dir full").stderr


def test_bytes_in_capitals_is_not_looked_for_on_the_hub(hub):
    run("download urls.txt --no-dedup")
    assert "did you mean 'bytes'?" in summary("tokenize --tokenizer BYTES", 1)["error"]
