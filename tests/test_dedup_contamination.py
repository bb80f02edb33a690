import gzip
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import TokenizeSettings
from corpus_cli.stages.audit import explain, restore
from corpus_cli.stages.report import report
from corpus_cli.stages.tokenize import tokenize
from tests.support import jsonl, prose, summary
from tests.twins import fetched, judge, names, runs, tombstones

QUESTIONS, ANSWERS, PAGES = prose(1, 3, (20, 20)), prose(2, 3, (20, 20)), prose(3, 4, (400, 400))
RECORDS = [{"id": i, "question": q, "answer": {"choices": [a]}} for i, (q, a) in enumerate(zip(QUESTIONS, ANSWERS))]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
WRITERS = {
    "eval.jsonl": lambda path: path.write_text(LINES),
    "eval.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "eval.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "eval.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path, row_group_size=2),
    "eval.txt": lambda path: path.write_text("".join(f"{q} {a}\r\n" for q, a in zip(QUESTIONS, ANSWERS))),
}


def quote(text, count):
    return " ".join(text.split()[3 : 3 + count])


def items(workspace):
    return {name.partition(":")[2]: row["item"] for name, row in tombstones(workspace).items()}


@pytest.mark.parametrize("name", WRITERS)
def test_thirteen_words_of_any_field_remove_a_document_and_name_the_item(tmp_path, name):
    WRITERS[name](tmp_path / name)
    texts = [
        f"{PAGES[0]} {quote(QUESTIONS[0], 12)}",
        f"{PAGES[1]} {quote(QUESTIONS[1], 13)} and so on",
        quote(ANSWERS[2], 13).upper().replace(" ", ",\n"),
        quote(ANSWERS[0], 12),
    ]
    manifest = judge(workspace := fetched(tmp_path, [texts]), decontaminate=(str(tmp_path / name),)).manifest
    assert items(workspace) == {"2": f"{name}:2", "3": f"{name}:3"}
    assert (manifest.shards[0].contaminated, manifest.shards[0].duplicates) == (2, 0)
    assert tokenize(workspace, TokenizeSettings("bytes")).manifest.documents == 2


@pytest.mark.parametrize("width", [1, 4, 7])
def test_the_removed_are_those_that_share_a_run_with_an_item(tmp_path, width):
    rng, lexicon = random.Random(width), [f"w{i}" for i in range({1: 20_000, 4: 12, 7: 4}[width])]
    texts = [" ".join(rng.choices(lexicon, k=rng.randint(1, 30))) for _ in range(700)]
    evaluation, shards = texts[:100], [texts[100:300], texts[300:]]
    (tmp_path / "e.jsonl").write_bytes(jsonl(evaluation))
    workspace = fetched(tmp_path, shards)
    judge(workspace, decontaminate=(str(tmp_path / "e.jsonl"),), decontaminate_width=width)
    first = {run: i for i, text in reversed(list(enumerate(evaluation, 1))) for run in runs(text, width)}
    expected = {
        name: f"e.jsonl:{shared[0]}"
        for name, text in zip(names(shards), texts[100:])
        if (shared := [first[run] for run in runs(text, width) if len(run) == width and run in first])
    }
    assert {name: row["item"] for name, row in tombstones(workspace).items() if row["item"]} == expected
    assert 50 < len(expected) < 550


def test_a_run_in_plain_text_goes_on_across_lines(tmp_path):
    (tmp_path / "e.txt").write_text("Title\n\n---\n" + QUESTIONS[0].replace(" ", "\n"))
    judge(workspace := fetched(tmp_path, [[quote(QUESTIONS[0], 13)]]), decontaminate=(str(tmp_path / "e.txt"),))
    assert items(workspace) == {"1": "e.txt:7"}


@pytest.mark.parametrize("exact", [False, True])
def test_a_contaminated_document_displaces_nothing(tmp_path, exact):
    (tmp_path / "e.jsonl").write_text(LINES)
    workspace = fetched(tmp_path, [[f"{PAGES[0]} {QUESTIONS[0]}", PAGES[0], PAGES[0], f"{PAGES[0]} {QUESTIONS[0]}"]])
    judge(workspace, decontaminate=(str(tmp_path / "e.jsonl"),), exact=exact)
    assert items(workspace) == {"1": "e.jsonl:1", "3": "", "4": "e.jsonl:1"}
    assert tombstones(workspace)["part-000.jsonl:3"]["keeper"] == "part-000.jsonl:2"


def test_several_sets_are_remembered_until_they_are_dropped(tmp_path):
    for folder, texts in (("a", QUESTIONS), ("b", ANSWERS)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test.jsonl").write_bytes(jsonl(texts))
    workspace = fetched(tmp_path, [[ANSWERS[1], PAGES[0], QUESTIONS[2]]])
    summary("dedup", "--decontaminate", "a/test.jsonl", "--decontaminate", "b/test.jsonl", cwd=tmp_path)
    assert summary("dedup", "--threshold", 0.9, "--dir", workspace.root)["removed"] == 2
    assert items(workspace) == {"1": "test~2.jsonl:2", "3": "test.jsonl:3"}
    assert summary("dedup", "--no-decontaminate", "--dir", workspace.root)["removed"] == 0


def test_a_set_counts_by_its_content_and_not_its_folder(tmp_path):
    workspace, path = fetched(tmp_path, [QUESTIONS]), tmp_path / "e.jsonl"
    path.write_bytes(jsonl(QUESTIONS[:1]))
    before = judge(workspace, decontaminate=(str(path),)).manifest.sha256
    assert judge(workspace, decontaminate=(shutil.copy(path, tmp_path / "source"),)).manifest.sha256 == before
    judge(workspace, decontaminate=(str(path),))
    path.write_bytes(jsonl(QUESTIONS[1:]))
    with pytest.raises(CorpusError, match=r"e\.jsonl has changed since the last dedup"):
        report(workspace)
    restore(workspace, ["0:1"])  # It amends the verdicts, and does not read the set.
    assert items(workspace) == {}
    judge(workspace, decontaminate=(str(path),))
    assert items(workspace) == {"2": "e.jsonl:1", "3": "e.jsonl:2"}


def test_a_contaminated_document_is_explained_and_can_be_restored(tmp_path):
    (tmp_path / "e.jsonl").write_text(LINES)
    judge(workspace := fetched(tmp_path, [[ANSWERS[1]]]), decontaminate=(str(tmp_path / "e.jsonl"),))
    answer = explain(workspace, "0:1")
    assert (answer.verdict, answer.item, answer.keeper) == ("contaminated", "e.jsonl:2", None)
    assert restore(workspace, ["0:1"]).manifest.removed == 0


def test_items_too_short_to_match_are_counted_aloud(tmp_path):
    (tmp_path / "e.jsonl").write_bytes(jsonl(["What is two and two?", QUESTIONS[0], "", "Why?"]))
    events, workspace = [], fetched(tmp_path, [["What is two and two?"]])
    assert judge(workspace, progress=events.append, decontaminate=(str(tmp_path / "e.jsonl"),)).manifest.removed == 0
    assert any("2 items have under 13 words" in event for event in events if isinstance(event, str))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("e.jsonl", None, "there is no evaluation set"),
        ("e.jsonl", b"", "no item of 13 words"),
        ("e.txt", b"--- !!! ---\n", "no item of 13 words"),
        ("e.jsonl", b'{"q": "too short"}\n', "no item of 13 words"),
        ("e.jsonl", LINES.encode() * 100 + b"{oops}\n", "record 301: not valid JSON"),
        ("e.txt", b"caf\xe9 " * 20, "not valid UTF-8"),
        ("e.csv", b"question,answer\n", "no item of 13 words"),
    ],
    ids=range(7),
)
def test_a_set_that_cannot_be_used_whole_is_an_error(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CorpusError, match=message) as error:
        judge(fetched(tmp_path, [PAGES]), decontaminate=(str(tmp_path / name),))
    assert name in str(error.value)
