"""`corpus_cli` is the whole public API."""

import inspect
import re

import pytest

import corpus_cli
from tests.support import corpus, prose, stored_documents, write_shards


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


def test_the_version_is_shown():
    assert corpus("--version").stdout == f"corpus {corpus_cli.__version__}\n"
