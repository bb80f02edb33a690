"""An archive gives what its folder would, within stated limits."""

import gzip
import io
import json
import random
import tarfile
import zipfile
from functools import partial

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.folders import archives
from corpus_cli.stages.status import status
from tests.folders import PNG, built, documents, left_out, notes, tar_of, write, zip_of
from tests.servers.base import Server
from tests.support import jsonl, prose

TEXTS = prose(2, 6, (30, 40))
KINDS = {"a.zip": zip_of, "a.tar": tar_of, "a.tar.gz": partial(tar_of, mode="w:gz")}
SHARDS = {"b.jsonl": jsonl(TEXTS[:2]), "a/c.jsonl.gz": gzip.compress(jsonl(TEXTS[2:4]))}
FOLDERS = {
    "shards": SHARDS | {"job.out": "done", "_SUCCESS": "", "z.txt": "Prose."},
    "documents": {"é/渡.c": TEXTS[0], "b.json": '{"a": 1}', "a.py": "{x}", "logo": PNG, "README": "x", "e": ""},
    "dotted": {"vol.1.txt": "b", "vol.0.txt": "a"},
    "versions": {"a.old.txt": "a", "a.txt": "b", "c.txt": "c"},
    "one other": notes(300, "txt") | {"z.md": "z", "zz": PNG},
    "archives": {"1.tar": tar_of(SHARDS), "0.zip": zip_of(notes(3)), "2.tgz": tar_of({"x.txt": "x"}, "w:gz")},
    "large": {"a.jsonl": jsonl(["x" * 9999] * 120), "b.jsonl": jsonl("y")},
}


def archived(tmp_path, name, data, **read):
    return built(tmp_path / "w", write(tmp_path, {name: data}) / name, **read)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FOLDERS)
def test_an_archive_gives_what_its_folder_does(tmp_path, name, kind):
    members = list(FOLDERS[name].items())
    random.Random(0).shuffle(members)
    workspace = archived(tmp_path, kind, KINDS[kind](dict(members)))
    folder = built(tmp_path / "v", write(tmp_path / "in", FOLDERS[name]))
    assert documents(workspace) == documents(folder) != []
    assert left_out(workspace) == left_out(folder)


def test_an_archive_on_a_server_is_read_alike(tmp_path):
    with Server(lambda exchange: exchange.reply(200, zip_of(notes(3)))) as server:
        assert documents(built(tmp_path / "w", f"{server.url}/a.zip?v=1")) == list(notes(3).items())


def test_a_webdataset_keeps_its_samples_and_their_order(tmp_path):
    members = {
        f"{key}.{kind}": content for key in "21" for kind, content in (("jpg", PNG), ("json", "{}"), ("txt", key))
    }
    workspace = archived(tmp_path, "a.tar", tar_of(members))
    assert documents(workspace) == [("2.txt", "2"), ("1.txt", "1")]
    assert list(left_out(workspace)) == ["*.jpg"] and status(workspace).ledger["files_left_out"] == 2
    assert workspace.downloaded().version == 1
    assert documents(archived(tmp_path, "a.tar", tar_of(members), exclude=["2.*"])) == [("1.txt", "1")]


def test_shards_that_are_named_json_are_no_samples(tmp_path):
    files = {"a.json": jsonl("ab"), "b.json": json.dumps([{"text": "c"}]), "c.json": jsonl("d")}
    assert [text for _, text in documents(archived(tmp_path, "a.tar", tar_of(files)))] == list("abcd")


def test_the_separator_splits_a_tar_of_texts(tmp_path):
    workspace = archived(tmp_path, "a.tar", tar_of({"a.txt": "x\ny"}), separator="line")
    assert documents(workspace) == [("a.txt", "x"), ("a.txt", "y")]


@pytest.mark.parametrize(
    ("glob", "expected"), [("*.py", ["0.zip/a.py", "1.zip/a.py"]), ("1.*", ["1.zip/a.py", "1.zip/b.c"])]
)
def test_include_chooses_archives_or_else_their_members(tmp_path, glob, expected):
    folder = write(tmp_path / "in", dict.fromkeys(["0.zip", "1.zip"], zip_of({"a.py": "x", "b.c": "y"})))
    assert [path for path, _ in documents(built(tmp_path / "w", folder, include=[glob]))] == expected


def test_odd_members_are_listed_and_no_name_becomes_a_path(tmp_path):
    link = tarfile.TarInfo("link.md")
    link.type, link.linkname = tarfile.SYMTYPE, str(write(tmp_path, {"secret": "secret"}) / "secret")
    members = [("a.md", "old"), (link, ""), ("../up.md", "x"), (f"{tmp_path}/absolute.md", "y"), ("./a.md", "new")]
    workspace = archived(tmp_path, "a.tar", tar_of(members))
    assert [text for _, text in documents(workspace)] == ["new", "y"]
    assert left_out(workspace).keys() == {"a.md", "link.md", "../up.md"}
    assert not [*tmp_path.rglob("*.md"), *tmp_path.parent.glob("*.md")]


def test_names_in_a_zip_that_does_not_declare_utf8_survive(tmp_path):
    data = zip_of({"123456.md": "x"}).replace(b"123456", "渡轮".encode())
    assert documents(archived(tmp_path, "a.zip", data)) == [("渡轮.md", "x")]


def test_an_encrypted_member_is_refused_by_name(tmp_path):
    data = bytearray(zip_of({"a.md": "x"}))
    data[data.index(b"PK\x01\x02") + 8] |= 1
    with pytest.raises(CorpusError, match=r"a\.zip.*'a\.md' is encrypted"):
        archived(tmp_path, "a.zip", bytes(data))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_archive_is_refused_by_name(tmp_path, kind):
    whole = KINDS[kind]({f"{n}.md": text * 3 for n, text in enumerate(TEXTS)})
    for stop in random.Random(0).sample(range(300, len(whole.rstrip(b"\0"))), 8):
        with pytest.raises(CorpusError, match=f"{kind}.*(truncated|damaged)"):
            archived(tmp_path / str(stop), kind, whole[:stop])


def test_a_damaged_member_of_a_zip_is_refused_by_name(tmp_path):
    data = zip_of({"a.md": "sound"}, zipfile.ZIP_STORED).replace(b"sound", b"wrong")
    with pytest.raises(CorpusError, match=r"a\.zip.*damaged.*a\.md"):
        archived(tmp_path, "a.zip", data)


def test_archives_nest_only_so_deep(tmp_path):
    data = zip_of({"b.tar": tar_of({"c.zip": zip_of({"d.md": "x"})})})
    assert documents(archived(tmp_path, "a.zip", data)) == [("b.tar/c.zip/d.md", "x")]
    with pytest.raises(CorpusError, match="more than 3 deep"):
        archived(tmp_path, "outer.zip", zip_of({"a.zip": data}))


@pytest.mark.parametrize("kind", ["a.zip", "a.tar.gz"])
def test_an_archive_expands_only_so_far(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "MIN_ROOM", 10**6)
    with pytest.raises(CorpusError, match=r"over 200 times its size; .*unpack it"):
        archived(tmp_path, kind, KINDS[kind]({"a.md": "x" * 3 * 10**6}))


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_has_only_so_many_members(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 9)
    with pytest.raises(CorpusError, match="over 9 members"):
        archived(tmp_path, kind, KINDS[kind](notes(10)))


def test_tar_members_whose_names_are_not_utf8_stay_apart(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT, encoding="latin-1") as archive:
        for name, text in (("mère.md", b"Mother."), ("mûre.md", b"Berries")):
            (member := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(member, io.BytesIO(text))
    workspace = built(tmp_path / "w", tmp_path / "a.tar")
    assert documents(workspace) == [(r"m\xe8re.md", "Mother."), (r"m\xfbre.md", "Berries")]
