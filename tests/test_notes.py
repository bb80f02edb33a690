"""Likely mistakes that are no errors get a note."""

import gzip

import pytest

from corpus_cli import (
    DownloadSettings,
    Filters,
    FilterSettings,
    ReadSettings,
    Recipe,
    TokenizeSettings,
    Workspace,
    build,
    download,
    filter,
    pin,
    status,
    tokenize,
)
from corpus_cli.core.errors import UsageError
from tests.folders import built, documents, write, zip_of
from tests.support import corpus, jsonl


def notes_of(call, *arguments):
    told = []
    call(*arguments, progress=told.append)
    return [note for note in told if isinstance(note, str)]


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_text_file_that_lacks_the_separator_is_named(tmp_path, as_folder):
    files = {
        "lacks.txt": "One story.\n<|end|>\nAnother story.",
        "lacks.txt.gz": gzip.compress(b"One story, packed."),
        "late.txt": "word " * 300_000 + "<|eot|> The second story.",
        "ends.txt": "The only story.<|eot|>",
        "records.jsonl": jsonl(["A record."]),
    }
    folder = write(tmp_path / "in", files)
    sources = (str(folder),) if as_folder else tuple(str(folder / name) for name in files)
    settings = DownloadSettings(sources, ReadSettings(separator="<|eot|>"))
    notes = [note for note in notes_of(download, Workspace(tmp_path / "w"), settings) if "was not found" in note]
    assert notes == [
        f"{folder / name} is one document: --separator '<|eot|>' was not found in it."
        for name in ("lacks.txt", "lacks.txt.gz")
    ]


def test_status_and_pin_name_a_block_list_or_function_that_changed_since_the_filter_ran(tmp_path):
    code = "def keep(document):\n    pass\n"
    write(tmp_path, {"a.jsonl": jsonl(["One.", "Two."]), "spam.txt": "spam.com\n", "keep.py": code})
    blocked, function, workspace = tmp_path / "spam.txt", tmp_path / "keep.py", Workspace(tmp_path / "w")
    download(workspace, DownloadSettings((str(tmp_path / "a.jsonl"),), dedup=False))
    filters = Filters(FilterSettings(python=(f"{function}:keep",), block_urls=(blocked,)))
    filter(workspace, filters)
    tokenize(workspace, TokenizeSettings("bytes"))
    assert notes_of(status, workspace) == notes_of(pin, workspace, tmp_path / "a.lock") == []

    blocked.write_text("ads.net\n")
    function.write_text(code + "# Edited.\n")
    notes = notes_of(status, workspace)
    assert [note.partition(" has changed")[0] for note in notes] == [str(blocked), str(function)]
    assert notes_of(pin, workspace, tmp_path / "a.lock") == notes
    assert corpus("status", "--dir", workspace.root).stderr.splitlines() == notes

    filter(workspace, filters)
    blocked.unlink()
    assert notes_of(status, workspace) == []


def test_a_zip_member_named_in_a_legacy_code_page_keeps_its_text_and_is_named_by_cp437(tmp_path):
    name = "物語".encode("shift_jis")
    data = zip_of({"QQQQ.txt": "昔々"}).replace(b"QQQQ", name)
    workspace = built(tmp_path / "w", write(tmp_path, {"a.zip": data}) / "a.zip")
    assert documents(workspace) == [(name.decode("cp437") + ".txt", "昔々")]


def test_a_build_names_the_subsets_that_it_empties_or_takes_out(tmp_path):
    sources = (str(write(tmp_path / "in", {"a.jsonl": jsonl(["One text.", "Quite another."])})),)
    workspace, subsets = Workspace(tmp_path / "w"), [DownloadSettings(sources, subset=name) for name in ("web", "copy")]

    def notes(count):
        recipe = Recipe(tokenize=TokenizeSettings("bytes"), subsets=tuple(subsets[:count]))
        return [note.partition(". ")[0] for note in notes_of(build, workspace, recipe) if "subset" in note]

    assert notes(2) == ["Dedup removed every document of the subset copy"]
    assert "every document of the subset copy." in corpus("download", "--dir", workspace.root, "--workers", "1").stdout
    assert notes(1) == ["Took out the subset copy, which the recipe does not name"]
    assert notes(1) == []


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n"])
def test_an_empty_text_file_is_called_empty(tmp_path, content):
    (path := tmp_path / "t.txt").write_bytes(content)
    with pytest.raises(UsageError, match=r"t\.txt is empty"):
        download(Workspace(tmp_path / "w"), DownloadSettings((str(path),)))


def test_one_shard_and_one_file_are_singular(tmp_path):
    folder = write(tmp_path / "in", {"a.jsonl": jsonl(["A record."] * 9), "README.md": "About."})
    shown = corpus("download", folder, "--no-dedup", "--dir", tmp_path / "w").stdout
    assert "Holding 1 verified shard in" in shown and "Left out 1 file," in shown
