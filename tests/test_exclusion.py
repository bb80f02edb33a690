"""An excluded document becomes EOS, is not trained, and moves nothing."""

import json
import random
import warnings
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from corpus_cli import DownloadSettings, FilterSettings, TokenizeSettings, Workspace, download, filter, find, tokenize
from loader import CorpusError, Source, TokenLoader
from loader.stored.borders import Borders
from tests.support import corpus, prepare, write_shards

EOS, T, ROWS = 256, 16, 4
MARKS = dict.fromkeys(("position_ids", "document_ids", "cu_seqlens", "mask_across_documents"), True)
# Each document is one letter, repeated, so an id tells its document.
LETTERS = [chr(code) for code in range(48, 120)]
TEXTS = [[c * random.Random(c).choice([1, 2, 5, 15, 31, 17, 40]) for c in LETTERS[s::3]] for s in range(3)]
NAMES = {text[0]: f"part-{s:03}.jsonl:{r}" for s, texts in enumerate(TEXTS) for r, text in enumerate(texts, 1)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("exclusion"), TEXTS)


def served(source, steps=40, **options):
    return list(TokenLoader(source, T, ROWS, steps=steps, **options))


def letters_in(batches):
    return {
        chr(i)
        for batch in batches
        for key in ("input_ids", "labels")
        for i in batch[key].unique().tolist()
        if 0 < i < EOS
    }


def same(left, right):
    assert len(left) == len(right)
    for a, b in zip(left, right):
        assert a.keys() == b.keys() and all(torch.equal(torch.as_tensor(a[k]), torch.as_tensor(b[k])) for k in a)


def without(batches, letters, rows):
    """The batches with these letters' documents blanked. `rows` has the same steps' T + 1 ids of each row."""
    gone, expected = torch.tensor([ord(letter) for letter in letters], dtype=torch.int64), []
    for batch, (ids, shift) in zip(batches, rows):
        hit = torch.isin(ids, gone)
        hit[:, 1:] |= hit[:, :-1].clone() & (ids[:, 1:] == EOS)  # Its own EOS, unless that begins the row.
        inputs, labels = batch["input_ids"].masked_fill(hit[:, :-1], EOS), batch["labels"]
        expected.append(batch | {"input_ids": inputs, "labels": labels.masked_fill(hit[:, shift : shift + T], -100)})
    return expected


@pytest.mark.parametrize("seed", range(16))
def test_an_exclusion_changes_its_own_ids_and_labels_and_nothing_else(root, seed):
    rng = random.Random(seed)
    raw = root.parent / "source"
    source = [root, raw, {"a": root, "b": Source(raw, 2), "c": root}, root][seed % 4]
    base = {"packing": rng.choice(["concat", "best_fit"]), "seed": seed, "tokenizer": "bytes"}
    options = base | rng.choice([{}, MARKS, {"contiguous": False}]) | {"micro_batch_size": ROWS}
    letters = rng.sample(LETTERS, rng.choice([1, 9, 50, len(LETTERS)]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the windows of")
        plain = served(source, **base)
        rows = [(torch.cat([b["input_ids"], b["labels"][:, -1:]], 1), 1) for b in plain]
        found = served(source, exclude=[NAMES[letter] for letter in letters], **options)
        same(found, without(served(source, **options), letters, rows))
    assert letters_in(found) <= set(LETTERS) - set(letters)


def test_unshifted_labels_are_ignored_where_the_ids_are_blank(root):
    names = [NAMES[letter] for letter in LETTERS[::2]]
    loader = TokenLoader(root, T, ROWS, steps=20, shift_labels=False, exclude=names)
    for step, (batch, plain) in enumerate(zip(loader, served(root, shift_labels=False))):
        for stretch in loader.provenance(step):
            assert stretch.get("excluded", False) == (stretch["document"] in names)
            if stretch["document"] in names:
                place = stretch["row"], slice(stretch["start"], stretch["start"] + stretch["tokens"])
                plain["input_ids"][place], plain["labels"][place] = EOS, -100
        same([batch], [plain])


def test_the_list_may_change_on_any_resume(root):
    lists = [None, [NAMES["0"], NAMES["A"]], [NAMES["B"]], []]
    state = TokenLoader(root, T, ROWS).state_dict()
    for turn, names in enumerate(lists):
        loader = TokenLoader(root, T, ROWS, exclude=names)
        loader.load_state_dict(state)
        same(list(islice(loader, 20)), served(root, 80, exclude=names)[20 * turn : 20 * turn + 20])
        state = loader.state_dict()


def test_what_find_writes_is_a_list(root, tmp_path):
    (path := tmp_path / "takedown.txt").write_text(corpus("find", "--regex", "^[A-Z]", "--dir", root).stdout)
    assert letters_in(served(root, packing="best_fit", exclude=path)) == {c for c in LETTERS if not c.isupper()}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("{}\r\n{}\r\n", "utf-8-sig"),
        ("{}\r\n{}\r\n", "utf-16"),
        ("\ufeff{}\r{}", "utf-16-be"),
        ("# ticket:12\n\n  {0}\t\n\n\ufeff{1}\n{0}", "utf-8"),
    ],
)
def test_a_list_means_the_same_however_it_was_saved(root, tmp_path, text, encoding):
    names = [NAMES["0"], NAMES["A"]]
    (path := tmp_path / "takedown.txt").write_bytes(text.format(*names).encode(encoding))
    same(served(root, exclude=str(path)), served(root, exclude=iter(names)))


def test_a_shard_may_be_named_by_its_place_or_source_and_a_list_may_be_empty(root, tmp_path):
    expected = served(root, exclude=["part-001.jsonl:2"])
    same(served(root, exclude=["1:2"]), expected)
    same(served(root, exclude=[f"{root.parent}/source/part-001.jsonl:2"]), expected)
    (tmp_path / "empty").touch()
    same(served(root, exclude=tmp_path / "empty"), served(root))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("part-00.jsonl:1", "no shard 'part-00.jsonl' in 'data'; did you mean 'part-00"),
        ("part-000.jsonl:25", "has no such record; its records are numbered from 1 to 24"),
        ("part-000.jsonl:0", "has no such record"),
        ("part-000.jsonl", "is not a document's name; write one SHARD:RECORD"),
        ("part-000.jsonl:" + "9" * 30, "is not a document's name"),
        ("https://example.org/a?token=secret", "corpus find --where"),
        ("\x1b[2J" * 10_000, "is not a document's name"),
    ],
    ids=range(7),
)
def test_an_unknown_name_is_refused_with_its_line(root, tmp_path, line, message):
    (path := tmp_path / "takedown.txt").write_text(f"{NAMES['0']}\n\n{line}\n")
    with pytest.raises(CorpusError, match=message) as error:
        served(root, exclude=path)
    assert str(error.value).startswith(f"{path}, line 3: ") and len(str(error.value)) < 1000
    assert "secret" not in str(error.value) and "\x1b" not in str(error.value)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("part-000.jsonl:1", r"cannot be read .* or a list, as in \["),
        (7, "exclude must be a file"),
        ([7], "is a string"),
        ({"dat": []}, "no source 'dat'; did you mean 'data'"),
    ],
)
def test_what_is_no_list_is_refused(root, given, message):
    with pytest.raises(CorpusError, match=message):
        served(root, exclude=given)


def test_a_streamed_source_knows_its_files_by_the_names_that_download_gives(tmp_path):
    for folder, texts in (("de", ["aaaa" * 9, "bbbb" * 9]), ("en", ["cccc" * 9, "dddd" * 9])):
        write_shards(tmp_path / folder, [texts])
    options = {"tokenizer": "bytes", "packing": "best_fit"}
    assert letters_in(served(tmp_path, exclude=["part-000~2.jsonl:1"], **options)) == set("abd")
    with pytest.raises(CorpusError, match="no shard 'part-001"):
        served(tmp_path, exclude=["part-001.jsonl:1"], **options)


@pytest.mark.parametrize("order_version", [1, 2])
def test_streamed_files_of_many_blocks_and_parquet_rows_are_excluded_too(tmp_path, order_version):
    write_shards(tmp_path / "in", TEXTS[:1])
    for number in (1, 2):
        pq.write_table(pa.table({"text": TEXTS[number]}), tmp_path / f"in/part-00{number}.parquet", row_group_size=3)
    names = [name if "000" in name else name.replace("jsonl", "parquet") for name in map(NAMES.get, LETTERS)]
    options = {"tokenizer": "bytes", "block_size": 60, "order_version": order_version, "packing": "best_fit"}
    assert letters_in(served(tmp_path / "in", 60, exclude=names[::2], **options)) == set(LETTERS[1::2])
    with pytest.raises(CorpusError, match="no such record; its records are numbered from 1 to 24"):
        served(tmp_path / "in", exclude=["part-001.parquet:25"], **options)


def test_the_names_of_a_folders_small_files_are_the_same_when_it_is_streamed(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(300):
        (tmp_path / f"in/{number:03}.txt").write_text(LETTERS[number % 3] * 9)
    download(workspace := Workspace(tmp_path / "data"), DownloadSettings((str(tmp_path / "in"),), dedup=False))
    names = [found.document for found in find(workspace, text="1")]
    assert letters_in(served(tmp_path / "in", 50, exclude=names, tokenizer="bytes")) == {"0", "2"}


def test_a_name_that_fits_two_sources_needs_its_source(root, tmp_path):
    sources = {"web": root, "code": prepare(tmp_path, [["y" * 40, "z" * 40]])}
    with pytest.raises(CorpusError, match=r"different documents in the sources 'code', 'web'.*exclude=\{'code': "):
        served(sources, exclude=["part-000.jsonl:2"])
    everything, options = {*LETTERS, "y", "z"}, {"steps": 90, "packing": "best_fit"}
    assert everything - letters_in(served(sources, exclude={"code": ["part-000.jsonl:2"]}, **options)) == {"z"}
    assert everything - letters_in(served(sources, exclude=["part-000.jsonl:3"], **options)) == {"6"}


def test_one_list_serves_every_split_and_subset(tmp_path):
    workspace = Workspace(tmp_path / "data")
    files = write_shards(tmp_path, TEXTS)
    for subset, paths in (("web", files[:2]), ("code", files[2:])):
        download(workspace, DownloadSettings(tuple(map(str, paths)), dedup=False, subset=subset))
    tokenize(workspace, TokenizeSettings("bytes", validation_fraction=0.4))
    letters = LETTERS[:36]
    for split in ("train", "validation"):
        source, options = Source(workspace.root, subset="web"), {"split": split, "packing": "best_fit"}
        with warnings.catch_warnings(action="error"):
            found = letters_in(served(source, exclude=map(NAMES.get, letters), **options))
        assert found and found == letters_in(served(source, **options)) - set(letters)


def test_a_removed_document_is_known_and_warns_that_a_copy_of_it_may_stay(tmp_path):
    kept, removed = (json.dumps({"text": text}) for text in ("a" * 99, "b"))
    (tmp_path / "a.jsonl").write_text(f"\n\n{kept}\n\n\n{removed}\n")  # Empty lines have numbers too.
    download(workspace := Workspace(tmp_path / "data"), DownloadSettings((str(tmp_path / "a.jsonl"),), dedup=False))
    filter(workspace, FilterSettings(where="bytes > 1"))
    tokenize(workspace, TokenizeSettings("bytes"))
    with pytest.warns(UserWarning, match=r"1 of the names to exclude, such as a.jsonl:6, .* still served"):
        assert not letters_in(served(workspace.root, exclude=["a.jsonl:3", "a.jsonl:6"]))
    with pytest.raises(CorpusError, match="from 1 to 6"):
        served(workspace.root, exclude=["a.jsonl:7"])


@pytest.mark.parametrize("seed", range(20))
def test_ranges_are_cut_at_every_border_however_the_borders_cluster(seed):
    rng = np.random.default_rng(seed)
    gaps = rng.choice([1, 2, 3, 50, 10**seed // 10**8 + 1], rng.integers(1, 300), p=rng.dirichlet([0.3] * 5))
    places = np.cumsum([0, *gaps])
    starts = (rng.choice(places, 50) + rng.integers(-2, 3, 50)).clip(0, places[-1] - 1)
    stops = np.minimum(starts + rng.integers(1, 60, 50), places[-1])
    expected = [
        (owner, number, max(start, low), min(stop, high))
        for owner, (start, stop) in enumerate(zip(starts, stops))
        for number, (low, high) in enumerate(pairwise(places))
        if start < high and low < stop
    ]
    assert list(zip(*Borders(places).cut(starts, stops))) == expected
