"""One workspace holds several subsets, each with its own sources and reading flags."""

import json

import numpy as np
import pytest
import zstandard

from corpus_cli import (
    CorpusError,
    DownloadSettings,
    ReadSettings,
    Workspace,
    build,
    clear_subset,
    dedup,
    download,
    export,
    pin,
    read_recipe,
    recipe_of,
    status,
    verify,
)
from tests.servers.base import Server
from tests.support import corpus, jsonl, prose, summary, write_shards

WEB, CODE, BOOKS = prose(1, 12), prose(2, 7), prose(3, 4)
RECIPE = """
[subsets.web]
sources = "web"
[subsets.source]  # Its name is one of the keys that version 1 leaves out of hashes.
sources = "code"
text-field = "content"
[tokenize]
tokenizer = "bytes"
"""


@pytest.fixture
def folder(tmp_path):
    write_shards(tmp_path / "web", [WEB[:6], WEB[6:]])
    write_shards(tmp_path / "books", [BOOKS])
    [path] = write_shards(tmp_path / "code", [[*CODE, WEB[0]]])
    path.write_bytes(path.read_bytes().replace(b'"text"', b'"content"'))
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return tmp_path


@pytest.fixture
def workspace(folder):
    build(workspace := Workspace(folder / "data"), read_recipe(folder / "recipe.toml"))
    return workspace


def kept(workspace):
    return {name: ledger["kept"] for name, ledger in status(workspace).subsets.items()}


def test_commands_and_a_recipe_give_the_same_subsets_and_the_earlier_keeps_a_shared_document(folder, workspace):
    here = ("--dir", folder / "typed")
    corpus("download", folder / "web", "--subset", "web", *here)
    corpus("download", folder / "code", "--subset", "source", "--text-field", "content", *here)
    assert summary("tokenize", "--tokenizer", "bytes", *here)["manifest_sha256"] == workspace.tokenized().sha256
    assert kept(workspace) == {"web": 12, "source": 7}
    assert "part-000~2.jsonl:8,duplicate,part-000.jsonl:1," in (workspace.manifests / "tombstones.csv").read_text()
    assert ["kept", "12", "7", "19"] in map(str.split, corpus("status", *here).stdout.splitlines())


def test_a_download_replaces_one_subset_in_its_place_and_redoes_no_other(folder, workspace):
    download(workspace, DownloadSettings((folder / "books", folder / "web"), subset="web"))
    assert dedup(workspace).shards_signed == 1
    assert kept(workspace) == {"web": 16, "source": 7}
    download(workspace, DownloadSettings((folder / "books",)))
    assert dedup(workspace).shards_signed == 0
    assert list(kept(workspace).items()) == [("web", 16), ("source", 7), ("default", 0)]
    clear_subset(workspace, "web")
    dedup(workspace)
    assert kept(workspace) == {"source": 8, "default": 4}


def test_a_download_with_no_source_mends_every_subset(workspace):
    before = status(workspace)
    for path in workspace.raw.glob("*.jsonl"):
        path.unlink()
    download(workspace)
    assert status(workspace) == before and verify(workspace)
    with pytest.raises(CorpusError, match="--subset which of web, source"):
        download(workspace, DownloadSettings(read=ReadSettings("body")))


def test_one_subsets_failed_download_is_not_forgotten_when_anothers_finishes(folder, workspace):
    with Server(lambda exchange: exchange.reply(404)) as server, pytest.raises(CorpusError, match="404"):
        download(workspace, DownloadSettings((f"{server.url}/a.jsonl",), subset="news"))
    download(workspace, DownloadSettings((folder / "books",), subset="books"))
    with pytest.raises(CorpusError, match=r"\(of news\) did not finish"):
        dedup(workspace)
    clear_subset(workspace, "news")
    dedup(workspace)
    assert kept(workspace) == {"web": 12, "source": 7, "books": 4}


def test_one_lock_rebuilds_them_all_and_tells_their_names_and_flags_apart(folder, workspace):
    pin(workspace, folder / "all.lock")
    locked = Workspace(folder / "new", folder / "all.lock")
    assert build(locked, recipe_of(locked.lock)).manifest.sha256 == workspace.tokenized().sha256
    for old, new in (("subsets.web", "subsets.pages"), ('"content"', '"content"\nmax-bad-fraction = 0.5')):
        (folder / "other.toml").write_text(RECIPE.replace(old, new))
        with pytest.raises(CorpusError, match="from the lock"):
            build(locked, read_recipe(folder / "other.toml"))


def test_a_recipe_takes_out_the_subsets_that_it_does_not_name(folder, workspace):
    (folder / "fewer.toml").write_text('[download]\nsources = "books"\n[tokenize]\ntokenizer = "bytes"')
    built = build(workspace, read_recipe(folder / "fewer.toml"))
    assert built.manifest == build(Workspace(folder / "fresh"), read_recipe(folder / "fewer.toml")).manifest
    assert kept(workspace) == {"default": 4} and built.manifest.version == 1


def test_exports_go_by_subset(folder, workspace):
    texts = {"web": [], "source": []}
    for path in export(workspace, "jsonl", folder / "out"):
        texts[path.parent.name] += [json.loads(line).popitem()[1] for line in zstandard.open(path).read().splitlines()]
    assert texts == {"web": WEB, "source": CODE}
    [ids] = export(workspace, "nanogpt", folder / "ids", subset="source")
    assert np.fromfile(ids, np.uint16).tolist() == [byte for text in CODE for byte in (*text.encode(), 256)]
    with pytest.raises(CorpusError, match=r"train\.bin, which would pass"):
        export(workspace, "nanogpt", folder / "ids")
    with pytest.raises(CorpusError, match="did you mean 'web'"):
        export(workspace, "jsonl", folder / "out", subset="wbe")


def test_one_subset_is_not_exported_beside_its_earlier_copy(folder, workspace):
    export(workspace, "jsonl", folder / "out")
    with pytest.raises(CorpusError, match=r"web/part-00000.* would pass"):
        export(workspace, "jsonl", folder / "out", subset="web")


def test_status_names_the_subset_whose_download_is_to_be_finished(folder, workspace):
    with pytest.raises(CorpusError, match="no field"):
        download(workspace, DownloadSettings((folder / "books",), ReadSettings("body"), subset="books"))
    assert "corpus download SOURCE... --subset books" in repr(status(workspace))


def test_a_later_shards_error_advises_the_flag_for_its_subset(folder, workspace):
    (folder / "code/z.jsonl").write_bytes(jsonl(BOOKS))
    download(workspace, DownloadSettings((folder / "code",), ReadSettings("content"), subset="source"))
    with pytest.raises(CorpusError, match="corpus download --subset source --text-field text"):
        dedup(workspace)


def test_two_subsets_cannot_differ_only_in_case(folder, workspace):
    with pytest.raises(CorpusError, match="differ only in case"):
        download(workspace, DownloadSettings((folder / "books",), subset="Web"))


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "-x"])
def test_a_subsets_name_is_safe_as_a_folders(name):
    with pytest.raises(CorpusError, match="cannot be called"):
        DownloadSettings(subset=name)
