"""What a download shows while it runs."""

import re

import pytest

import corpus_cli as api
from corpus_cli.commands import display
from tests import warcs
from tests.servers.crawl import Crawl
from tests.support import jsonl


def steps_of(folder, urls, *executor, **settings):
    told = []
    api.download(api.Workspace(folder), api.DownloadSettings(tuple(urls), **settings), *executor, progress=told.append)
    return [step for step in told if isinstance(step, api.Step)]


@pytest.fixture(scope="module")
def six():
    with Crawl({f"{n}.jsonl": jsonl([str(n) * 1011]) for n in range(6)}) as server:
        yield server


def test_a_list_of_urls_shows_its_files_and_an_estimate_of_the_rest(six, tmp_path, monkeypatch, capsys):
    steps, size, now = steps_of(tmp_path, six.urls), len(six.files["0.jsonl"]), 0
    assert (next(step for step in steps if step.done).estimate, steps[0].total) == (6 * size, None)
    monkeypatch.setattr("time.monotonic", lambda: now)
    with display.progress() as progress:
        for step in steps:
            now = 10 * step.files_done
            progress(step)
    lines = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"download: 3 of 6 files, 3.0 KiB of ~6.0 KiB, .*/s, ~0:00:\d\d left", lines[2])
    assert lines[-1].startswith("download: 6 of 6 files, 6.0 KiB of 6.0 KiB")


@pytest.mark.parametrize("executor", [api.Threads(2), api.Processes(2)])
def test_files_are_counted_one_by_one_and_a_step_keeps_its_four_fields(six, tmp_path, executor):
    steps, total = steps_of(tmp_path, six.urls, executor), 6 * len(six.files["0.jsonl"])
    assert {step.files_done for step in steps} == set(range(7))
    assert steps[-1] == ("download", total, total, "bytes")


@pytest.mark.parametrize("filters", [None, api.Filters(api.FilterSettings(where="true"))])
def test_the_bar_moves_while_a_warc_is_extracted(tmp_path, filters):
    name, data = next(iter(warcs.crawl(1).items()))
    workspace, seen = api.Workspace(tmp_path), []

    def note(step):
        if isinstance(step, api.Step):
            seen.append((step.done, any(tmp_path.glob("raw/*.gz"))))

    with Crawl({name: data}) as server:
        settings = api.DownloadSettings(tuple(server.urls), discard_raw=True)
        api.download(workspace, settings, progress=note, filters=filters)
    while_here = [done for done, is_here in seen if is_here]
    assert (while_here[0], while_here[-1], seen[-1][0]) == (len(data) // 2, len(data), len(data))


def test_the_time_left_is_steady_between_lumps_and_grows_in_a_stall(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    monkeypatch.setattr(display, "LOG_SECONDS", 1)
    with display.progress() as progress:
        for now in range(101):  # 2 MiB every 5 seconds, for 40 seconds.
            progress(api.Step("tokenize", min(now, 40) // 5 * 2 << 20, 100 << 20))
    rates = [float(rate) for rate in re.findall(r"([\d.]+) KiB/s", capsys.readouterr().err)]
    assert set(rates[:40]) == {409.6} and rates[-2] < 200
