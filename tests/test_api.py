"""`corpus_cli` is the whole public API."""

import inspect
import re
import resource
import tempfile
from functools import partial

import numpy as np
import pytest

import corpus_cli
from tests.support import corpus, prepare, prose, stored_documents, write_shards


def test_the_main_job_runs_from_the_top_level_names(tmp_path):
    from corpus_cli import DownloadSettings, TokenizeSettings, Workspace, dedup, download, status, tokenize

    texts, workspace = prose(1, 5), Workspace(tmp_path / "data")
    download(workspace, DownloadSettings(sources=tuple(write_shards(tmp_path / "in", [texts, texts[:2]]))))
    assert dedup(workspace).manifest.removed == 2
    tokenize(workspace, TokenizeSettings("bytes"))
    assert stored_documents(workspace.root) == [[*text.encode(), 256] for text in texts]
    assert status(workspace).next is None


@pytest.mark.parametrize("name", [name for name in corpus_cli.__all__ if not name.endswith("Error")])
def test_every_argument_is_documented(name):
    member = getattr(corpus_cli, name)
    documented = re.findall(
        r"^    (\w+): ", inspect.getdoc(member).partition("Args:")[2].partition("\n\n")[0], re.MULTILINE
    )
    assert sorted(documented) == sorted(inspect.signature(member).parameters)


def test_settings_take_paths_and_numpy_numbers_and_refuse_other_types_before_any_work(tmp_path):
    settings = corpus_cli.DedupSettings(5.0, np.float64(0.7), np.int64(64), exact=1, decontaminate=[tmp_path])
    assert repr(settings) == repr(corpus_cli.DedupSettings(5, 0.7, 64, exact=True, decontaminate=(str(tmp_path),)))
    assert corpus_cli.ReadSettings(separator="null").separator == "null"
    for name, value in {"decontaminate": "a.jsonl", "memory": "1GiB", "shingle_width": 2.5, "bands": None}.items():
        with pytest.raises(corpus_cli.UsageError, match=f"{name} must be"):
            corpus_cli.DedupSettings(**{name: value})


def test_a_home_folder_that_does_not_exist_is_named(tmp_path):
    workspace, path = corpus_cli.Workspace(prepare(tmp_path, [prose(0, 3)])), "~no-such-user/data"
    writers = [partial(write, workspace) for write in (corpus_cli.pin, corpus_cli.report)]
    writers.append(partial(corpus_cli.export, workspace, "jsonl"))
    for call in (corpus_cli.Workspace, corpus_cli.read_recipe, partial(corpus_cli.Workspace, tmp_path), *writers):
        with pytest.raises(corpus_cli.UsageError, match="begins with a home folder that does not exist"):
            call(path)


def test_a_full_disk_is_named_by_the_file_and_not_by_the_workspace(tmp_path):
    root, fill = prepare(tmp_path, [prose(0, 3)]), partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10, 10))
    done = corpus("pin", tmp_path / "a.lock", "--dir", root, status=1, preexec_fn=fill)
    assert f"{tmp_path / 'a.lock'}: File too large. The disk is full" in done.stderr


def test_a_full_temporary_folder_is_not_blamed_on_the_workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", partial(open, "/dev/full", "rb"))
    with pytest.raises(corpus_cli.CorpusError, match=r"the temporary folder .* is full"):
        prepare(tmp_path, [prose(0, 3)])


def test_the_version_is_shown():
    assert corpus("--version").stdout == f"corpus {corpus_cli.__version__}\n"
