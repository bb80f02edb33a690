"""A folder gives its data or its documents, and accounts for every other file."""

import gzip
import json
import os
import shutil
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.folders import packs, rules
from corpus_cli.core.folders.shards import documents_at
from corpus_cli.core.settings import DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.shards import current_shards
from corpus_cli.core.text import records
from corpus_cli.core.workspace import Workspace
from corpus_cli.recipe import read_recipe
from corpus_cli.stages.build import Recipe, build, recipe_of
from corpus_cli.stages.download import download
from corpus_cli.stages.export import export
from corpus_cli.stages.prune import unnamed_files
from corpus_cli.stages.status import status
from corpus_cli.stages.verify import pin, verify
from loader import Source, TokenLoader
from tests.folders import PNG, built, documents, left_out, notes, tar_of, write, zip_of
from tests.support import jsonl, prose, summary

TEXTS = prose(1, 6, (30, 40))
LOOKALIKES = {
    "a/config.json": '{\n  "name": "shapes"\n}\n',
    "a/events.jsonl": '{"level": 1}\n{"level": 2}\n',
    "a/index.php": "<!DOCTYPE html>\n<html><body>Hello</body></html>",
    "a/links.md": "https://example.org/a.json.gz\nhttps://example.org/b.json.gz\n",
    "a/prices.csv": "item,price\ntea,2\n",
    "a/words.json": '["tea", "milk"]',
    "b/__init__.py": "[[1], [2]]\n",
    "b/broken.json": '{"name": ',
    "b/parts.txt": "PAR1 is how Parquet begins. " + TEXTS[0] * 3,
    'c/渡轮, "a"\nb?.txt': "Ferries.",
}


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PACK_FILES", 100)


@pytest.fixture(params=[0, 300], ids=["unpacked", "packed"])
def padding(request, small_packs):
    return notes(request.param)


def test_a_text_file_is_one_document_whatever_it_begins_with(tmp_path, padding):
    workspace = built(tmp_path / "w", write(tmp_path / "in", LOOKALIKES | padding))
    assert documents(workspace) == sorted((LOOKALIKES | padding).items())
    assert len(workspace.downloaded().shards) == (4 if padding else len(LOOKALIKES))
    files = export(workspace, "jsonl", tmp_path / "out")
    exported = [json.loads(line) for path in files for line in zstandard.open(path).read().splitlines()]
    assert exported == [{"text": text, "path": path} for path, text in documents(workspace)]


def test_records_among_documents_are_read_as_records(tmp_path, padding):
    files = {"a.jsonl": jsonl("ab"), "b.json": '{"text": "c", "path": "own"}', "c.csv": "id,Text\n1,d\n"}
    files |= {"d.txt.gz": gzip.compress(b"e"), "e.txt": "f" * 5000}
    pq.write_table(pa.table({"text": ["g"]}), write(tmp_path / "in", files | padding) / "f.parquet")
    paths = ["a.jsonl", "a.jsonl", "own", "c.csv", "d.txt.gz", "e.txt", "f.parquet"]
    assert documents(built(tmp_path / "w", tmp_path / "in"))[:7] == list(zip(paths, [*"abcde", "f" * 5000, "g"]))


def test_the_separator_splits_a_folders_documents(tmp_path, padding):
    workspace = built(tmp_path / "w", write(tmp_path / "in", {"a.py": "{\n\n}\n"} | padding), separator="blank-line")
    assert documents(workspace)[:2] == [("a.py", "{"), ("a.py", "}")]


def test_what_is_left_out_is_counted_and_listed(tmp_path, padding):
    strays = {"README.md": "About.", "z/logo.png": PNG, "z/core": b"\x7fELF\0", "z/a.zip": zip_of({"a": "b"})}
    strays |= {".git/config": "x", "z/cut.txt.gz": gzip.compress(b"abc")[:-9], "z/big": "version https://git-lfs.x"}
    folder = write(tmp_path / "in", {"a.txt": TEXTS[0] * 9} | strays | padding)
    (folder / "gone").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")
    workspace = built(tmp_path / "w", folder)
    expected = {*strays, ".git/", "gone", "pipe"} - {".git/config"}
    for _ in range(2):
        assert left_out(workspace).keys() == expected and left_out(workspace)["z/core"] == "binary"
        assert status(workspace).ledger["files_left_out"] == len(expected)
        download(workspace, DownloadSettings(dedup=False))
    clean = built(tmp_path / "clean", write(tmp_path / "only", {"a.txt": TEXTS[0] * 9} | padding))
    assert documents(workspace) == documents(clean)
    assert padding or workspace.downloaded().sha256 == clean.downloaded().sha256


@pytest.mark.parametrize("name", ["part-0.jsonl", "part-00000"])
def test_what_is_about_shards_never_becomes_a_document(tmp_path, name):
    strays = {"_SUCCESS": "", "_spark_metadata/0": "v1\n" * 9999, "job.out": "done", "_a.jsonl": jsonl("x")}
    strays |= {"events.log": '{"Event": 1}\n{"Event": 2}\n', "files.txt": "a/part-0.jsonl\na/part-1.jsonl\n"}
    strays |= {"dataset_info.json": "{}", "state.json": '{"text": "x"}', "cache-0123abcd.arrow": "x"}
    workspace = built(tmp_path / "w", write(tmp_path / "in", {name: jsonl(TEXTS), "z.txt": "Prose."} | strays))
    assert documents(workspace) == [*((None, text) for text in TEXTS), ("z.txt", "Prose.")]
    assert left_out(workspace).keys() == strays.keys()


@pytest.mark.parametrize("name", ["part-0.jsonl", "part-00000"])
def test_shards_with_another_field_are_an_error_and_no_documents(tmp_path, name):
    with pytest.raises(CorpusError, match="--text-field body"):
        built(tmp_path / "w", write(tmp_path / "in", {name: '{"body": "a"}\n{"body": "b"}\n'}))


def test_files_of_one_json_record_are_packed_and_many_shards_are_not(tmp_path):
    files = {f"{n:03}.json": json.dumps({"body": f"Text {n}"}, indent=n % 2 or None) for n in range(300)}
    folder = write(tmp_path / "in", files | {"300.json": '{"body": "cut'})
    with pytest.raises(CorpusError, match="--text-field body"):
        built(tmp_path / "w", folder)
    workspace = built(tmp_path / "w", folder, text_field="body")
    assert documents(workspace) == [(f"{n:03}.json", f"Text {n}") for n in range(300)]
    assert (status(workspace).ledger["shards"], status(workspace).ledger["bad"]) == (1, 1)
    shards = write(tmp_path / "shards", {f"{n}.json": jsonl("ab") for n in range(260)})
    assert len(download(Workspace(tmp_path / "v"), DownloadSettings((str(shards),))).manifest.shards) == 260


@pytest.mark.parametrize("sound", [9, 300])
def test_the_limit_on_bad_records_holds_over_the_whole_folder(tmp_path, small_packs, sound):
    folder = write(tmp_path / "in", notes(sound) | {"z.txt": "café".encode("latin-1")})
    workspace = built(tmp_path / "w", folder, max_bad_fraction=1.01 / (sound + 1))
    assert len(documents(workspace)) == sound and "UTF-8" in (workspace.manifests / "skipped.csv").read_text()
    with pytest.raises(CorpusError, match=rf"in: 1 of {sound + 1} records .*UTF-8 in 'z.txt'.*--max-bad-fraction"):
        built(tmp_path / "w", folder, max_bad_fraction=0.99 / (sound + 1))


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (["*.py"], [], "a.py src/b.py src/tests/c.py"),
        (["*.py", "*.c"], ["tests"], "a.py src/b.py src/d.c"),
        (["src/*.py"], [], "src/b.py"),
        (["./src/"], ["**/c.*"], "src/b.py src/d.c"),
        (["README.md", "/a.py"], [], "README.md a.py"),
    ],
)
def test_globs_choose_among_files(tmp_path, include, exclude, expected):
    names = ["README.md", "a.py", "src/b.py", "src/d.c", "src/tests/c.py"]
    folder = write(tmp_path / "in", dict.fromkeys(names, "x"))
    workspace = built(tmp_path / "w", folder, include=include, exclude=exclude)
    assert [path for path, _ in documents(workspace)] == expected.split()
    assert left_out(workspace).keys() == set(names) - set(expected.split())


def test_a_glob_names_paths_from_the_folder_before_its_wildcard(tmp_path):
    folder = write(tmp_path / "in", {"src/a/b.py": "x", "src/c.py": "y", "src/d.c": "z"})
    assert documents(built(tmp_path / "w", folder / "src/**/*.py")) == [("a/b.py", "x"), ("c.py", "y")]


def test_the_command_remembers_globs_and_counts_what_they_leave_out(tmp_path):
    folder, here = write(tmp_path / "in", dict.fromkeys("abc", "x")), ("--no-dedup", "--dir", tmp_path / "w")
    assert summary("download", folder, "--exclude", "a", "--exclude", "b", *here)["files_left_out"] == 2
    assert summary("download", folder, *here)["shards"] == 1
    with pytest.raises(UsageError, match="need the sources"):
        download(Workspace(tmp_path / "w"), DownloadSettings(read=ReadSettings(exclude=("c",))))
    assert summary("download", folder, "--exclude", "", *here)["shards"] == 3


def test_a_file_that_was_read_as_a_document_shares_no_work_with_its_other_reading(tmp_path):
    folder = write(tmp_path / "in", {"a.json": '["x", "y"]', "b.txt": TEXTS[0]})
    assert status(built(tmp_path / "w", folder / "a.json")).ledger["documents"] == 2
    assert status(built(tmp_path / "w", folder)).ledger["documents"] == 1 + 1


def test_dedup_names_documents_rightly_past_the_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORDS", 100)
    texts = prose(3, 299)
    folder = write(tmp_path / "in", {f"{n:03}.md": text for n, text in enumerate([*texts, texts[150]])})
    build(
        workspace := Workspace(tmp_path / "w"),
        Recipe(DownloadSettings((str(folder),)), tokenize=TokenizeSettings("bytes")),
    )
    assert "pack-00001:300,duplicate,pack-00001:151," in (workspace.manifests / "tombstones.csv").read_text()
    assert [text for _, text in documents(workspace)] == texts


def test_a_second_run_packs_only_what_changed(tmp_path, small_packs):
    folder = write(tmp_path / "in", notes(300))

    def inodes():
        workspace = built(tmp_path / "w", folder)
        return [(workspace.root / shard.path).stat().st_ino for shard in workspace.downloaded().shards]

    first = inodes()
    assert inodes() == first and not unnamed_files(Workspace(tmp_path / "w"))
    changed, before = folder / "notes/0150.md", (folder / "notes/0150.md").stat()
    changed.write_text(changed.read_text().upper())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [a == b for a, b in zip(first, inodes())] == [True, False, True]
    assert documents(Workspace(tmp_path / "w"))[150][1].startswith("NOTE")


def test_a_damaged_pack_is_found_and_mended(tmp_path, small_packs):
    workspace = built(tmp_path / "w", write(tmp_path / "in", notes(300)))
    (workspace.root / workspace.downloaded().shards[1].path).write_bytes(b"x")
    with pytest.raises(CorpusError, match="pack-00002"):
        verify(workspace)
    download(workspace, DownloadSettings(dedup=False))
    assert verify(workspace) and documents(workspace) == list(notes(300).items())


def test_a_large_file_stands_alone_in_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "MAX_PACKED_FILE", 100)
    files = notes(300) | {"notes/0007.md": TEXTS[0]}
    workspace = built(tmp_path / "w", write(tmp_path / "in", files))
    assert [shard.name for shard in workspace.downloaded().shards] == ["pack-00001", "0007.md", "pack-00002"]
    assert documents(workspace) == list(files.items())


def test_the_format_of_packs_is_pinned(tmp_path):
    workspace = built(tmp_path / "w", write(tmp_path / "in", dict.fromkeys(notes(257), "é")))
    entries = b"".join(b"\0\x0d\0\x02\0\0\0" + name.encode() + "é".encode() for name in notes(257))
    assert (workspace.root / workspace.downloaded().shards[0].path).read_bytes() == b"\0corpus pack 1\n" + entries


@pytest.mark.parametrize("with_recipe", [False, True])
def test_a_lock_rebuilds_a_folder_that_has_moved(tmp_path, padding, with_recipe):
    write(tmp_path / "a/in", LOOKALIKES | padding | {"x.png": PNG})
    recipe = '[download]\nsources = "in"\nexclude = "*.php"\nno-dedup = true\n[tokenize]\ntokenizer = "bytes"'
    write(tmp_path / "a", {"r.toml": recipe})
    build(first := Workspace(tmp_path / "w"), read_recipe(tmp_path / "a/r.toml"))
    lock = pin(first, tmp_path / "a/x.lock")
    assert not padding or "0001.md" not in (tmp_path / "a/x.lock").read_text()
    moved = shutil.move(tmp_path / "a", tmp_path / "b")

    def rebuild(name):
        workspace = Workspace(tmp_path / name, moved / "x.lock")
        build(workspace, read_recipe(moved / "r.toml") if with_recipe else recipe_of(workspace.lock))
        return workspace

    assert rebuild("v").tokenized().sha256 == lock.manifests["tokenize"]
    assert documents(rebuild("v")) == documents(first)
    write(moved / "in", {"a/words.json": "[]"})
    with pytest.raises(CorpusError, match="have changed" if padding else "its sha256 is"):
        rebuild("u")


def test_documents_are_found_by_path_without_reading_other_shards(tmp_path, padding):
    folder = write(tmp_path / "in", {"a.txt": TEXTS[0], "b.jsonl": jsonl("xy")} | padding)
    write(tmp_path, {"c.zip": zip_of({"a.txt": "z"})})
    shards = current_shards(built(tmp_path / "w", folder, tmp_path / "c.zip").chain())
    if padding:
        with (shards[1].root / shards[1].raw.path).open("r+b") as pack:
            pack.seek(-1, 2), pack.write(b"?")
    assert documents_at(shards, ["a.txt", "b.jsonl", "none"]) == {
        "a.txt": [("pack-00001" if padding else "a.txt", 1), ("c.zip", 1)],
        "b.jsonl": [("pack-00001", 2), ("pack-00001", 3)] if padding else [("b.jsonl", 1), ("b.jsonl", 2)],
    }


@pytest.mark.parametrize("files", [notes(9, "txt"), {"_b.jsonl": jsonl("x"), "a.jsonl": jsonl("yz")}])
def test_a_workspace_from_before_the_rules_stays_as_it_is(tmp_path, monkeypatch, files):
    monkeypatch.setattr(rules, "MAX_UNPACKED", 5)
    folder = write(tmp_path / "in", files)
    workspace = built(tmp_path / "w", *(folder / name for name in files))
    before = {path: path.stat().st_mtime_ns for path in workspace.tokens.glob("*.h5")}, workspace.tokenized()
    for _ in range(2):
        download(workspace, DownloadSettings((str(folder),), dedup=False), progress=(told := []).append)
        assert "a new --dir" in str(told) and "Left out" not in str(told)
        built(tmp_path / "w", folder)
        assert (
            {path: path.stat().st_mtime_ns for path in workspace.tokens.glob("*.h5")},
            workspace.tokenized(),
        ) == before
    assert len(built(tmp_path / "v", folder).downloaded().shards) == 1


def test_verify_sees_any_change_to_the_list_of_what_is_left_out(tmp_path):
    folder = write(tmp_path / "in", {"a.txt": TEXTS[0], "b.png": PNG})
    table = (workspace := built(tmp_path / "w", folder)).manifests / "left-out.csv"
    sound = table.read_bytes()
    for place in (0, len(sound) - 1, sound.index(b"b.png")):
        table.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        with pytest.raises(CorpusError, match=r"left-out.csv has changed.*the sources"):
            verify(workspace)
    download(workspace, DownloadSettings(dedup=False))
    with pytest.raises(CorpusError, match="has changed"):
        verify(workspace)
    assert verify(built(tmp_path / "w", folder)) and table.read_bytes() == sound


@pytest.mark.parametrize("pack", [None, zip_of])
@pytest.mark.parametrize(
    "stray",
    [
        {"requirements.txt": "numpy"},
        {"job.log": "INFO done\n" * 999},
        {"b.jsonl.part": jsonl("xy")},
        {"LICENSE-MIT": "Permission is granted. " * 99},
        {"links.txt": "https://host.example/a.jsonl\n" * 99},
    ],
)
def test_no_likely_stray_becomes_a_document_in_silence(tmp_path, pack, stray):
    files = {"a.jsonl": jsonl(TEXTS)} | stray
    source = write(tmp_path, {"in.zip": pack(files)}) / "in.zip" if pack else write(tmp_path / "in", files)
    download(Workspace(tmp_path / "w"), DownloadSettings((str(source),)), progress=(told := []).append)
    assert [note for note in told if f"{next(iter(stray))!r}. To leave them out" in str(note)]


@pytest.mark.parametrize(("separator", "is_noted"), [("lines", True), ("blank_line", True), ("line", False)])
def test_a_misspelt_separator_is_noted(tmp_path, separator, is_noted):
    settings = DownloadSettings((str(write(tmp_path / "in", {"a.txt": "x\ny"})),), ReadSettings(separator=separator))
    download(Workspace(tmp_path / "w"), settings, progress=(told := []).append)
    assert ("split at the word" in str(told)) == is_noted


def test_a_stray_table_among_shards_is_told_how_to_be_left_out(tmp_path):
    folder = write(tmp_path / "in", {"a.jsonl": jsonl(TEXTS), "index.csv": "file,rows\na.jsonl,3\n"})
    with pytest.raises(CorpusError, match=r"index.csv.*--exclude"):
        built(tmp_path / "w", folder)
    assert len(documents(built(tmp_path / "w", folder, exclude=["index.csv"]))) == len(TEXTS)


def test_documents_that_look_like_lists_or_other_data_are_noted(tmp_path):
    files = LOOKALIKES | {"links.txt": LOOKALIKES["a/links.md"]}
    told = []
    download(Workspace(tmp_path / "w"), DownloadSettings((str(write(tmp_path / "in", files)),)), progress=told.append)
    assert [note for note in told if "such as 'a/events.jsonl', 'links.txt'." in str(note)]


@pytest.mark.parametrize("count", [2, 6], ids=["unpacked", "packed"])
def test_a_folder_on_the_hub_follows_the_rules_and_its_lock_rebuilds(tmp_path, hub, monkeypatch, count):
    monkeypatch.setattr(rules, "MAX_UNPACKED", 5)
    documents_there = {"index.php": LOOKALIKES["a/index.php"]} | notes(count)
    files = {f"site/{path}": text.encode() for path, text in documents_there.items()}
    hub.publish("org/set", files | {"site/a.png": PNG, "data/a.jsonl": jsonl(TEXTS), "data/job.out": b"done"})
    workspace = built(tmp_path / "w", "hf://datasets/org/set/site", "hf://datasets/org/set/data")
    assert documents(workspace) == [*documents_there.items(), *((None, text) for text in TEXTS)]
    assert left_out(workspace).keys() == {"a.png", "job.out"}
    assert len(workspace.downloaded().shards) == (4 if count == 2 else 2)
    pin(workspace, tmp_path / "x.lock")
    again = Workspace(tmp_path / "v", tmp_path / "x.lock")
    assert build(again, recipe_of(again.lock)).manifest.sha256 == workspace.tokenized().sha256


def streamed(tmp_path, source, **options):
    source = Source(source, on_exhausted="stop", **options)
    return TokenLoader(source, 2048, 1, tokenizer="bytes", packing="best_fit", cache_dir=tmp_path / "cache")


def texts_in(batches):
    text = "".join(chr(token) for batch in batches for token in batch["input_ids"][0].tolist())
    return sorted(part.encode("latin-1").decode() for part in text.replace("\u0101", "\u0100").split("\u0100") if part)


@pytest.mark.parametrize("pack", [None, tar_of, zip_of])
def test_the_loader_streams_the_documents_that_download_takes(tmp_path, padding, pack):
    files = LOOKALIKES | padding | {"x.png": PNG}
    source = write(tmp_path, {"in": pack(files)}) / "in" if pack else write(tmp_path / "in", files)
    expected = sorted(text for _, text in documents(built(tmp_path / "w", source, exclude=["*.php"])))
    with pytest.warns(UserWarning, match="x.png") if not pack else nullcontext():
        assert texts_in(streamed(tmp_path, source, exclude="*.php")) == expected


def test_the_loader_holds_a_folder_to_the_limit_on_bad_records(tmp_path, padding):
    folder = write(tmp_path / "in", padding | notes(9) | {f"z{n}": b"caf\xe9" for n in range(5)})
    with pytest.raises(CorpusError, match=r"records are bad.*max_bad_fraction"):
        list(streamed(tmp_path, folder))


@pytest.mark.filterwarnings("ignore")
def test_a_state_from_before_the_rules_goes_on_with_its_own_files(tmp_path):
    folder = write(tmp_path / "in", {"a.jsonl": jsonl(TEXTS), "job.out": "Done."})
    state = streamed(tmp_path, [folder / "a.jsonl", folder / "job.out"]).state_dict()
    assert '"folder_rules":true,' in state["sources"]
    state["sources"] = state["sources"].replace('"folder_rules":true,', "")
    for _ in range(2):
        (batches := streamed(tmp_path, folder)).load_state_dict(state)
        state = batches.state_dict()
        assert texts_in(batches) == sorted([*TEXTS, "Done."])
    assert texts_in(streamed(tmp_path, folder)) == sorted(TEXTS)


def test_the_logs_of_a_failed_slurm_job_in_a_workspace_within_the_folder_are_no_documents(tmp_path):
    folder = write(tmp_path / "in", notes(3) | {"data/slurm/run/7_0_log.out": "Killed."})
    assert documents(built(folder / "data", folder)) == list(notes(3).items())
