"""`show`, `find`, `stats` and `explain` say what a plain reading of the sources says, and change nothing."""

import json
import os
import pty
import random
import re
import shutil
import subprocess
import unicodedata
from collections import Counter
from datetime import date
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli import (
    CorpusError,
    DedupSettings,
    DownloadSettings,
    FilterSettings,
    Threads,
    TokenizeSettings,
    UsageError,
    Workspace,
    dedup,
    download,
    explain,
    export,
    filter,
    find,
    remove,
    restore,
    show,
    stats,
    status,
    tokenize,
)
from corpus_cli.core.files import locked
from tests.support import CORPUS, corpus, prose, summary
from tests.test_filter import downloaded, page, write
from tests.test_layers import imported_by

TEXTS = prose(3, 60, (30, 60))
TEXTS[4] += ' Grüße, "Needle" \x1b[31m'
TEXTS[35] += " a NEEDLE"
TEXTS[50] = TEXTS[4]
RECORDS = [{"text": text, "url": f"https://www.s{n % 3}.org/{n}", "score": n % 5} for n, text in enumerate(TEXTS)]
NAMES = [f"{n // 20}.jsonl:{n % 20 + 1}" for n in range(60)]
SHARDS = [RECORDS[:20], RECORDS[20:40], [*RECORDS[40:], " "]]


def names(workspace, *executor, **conditions):
    return [found.document for found in find(workspace, *executor, **conditions)]


def rows(workspace, *by, **conditions):
    return [(row.value, row.documents, row.bytes, row.tokens) for row in stats(workspace, *by, **conditions).rows]


@pytest.fixture(params=["plain", "deduplicated", "filtered"])
def case(request, tmp_path):
    """A workspace, and the reason of each removed document by its index."""
    workspace, gone = downloaded(tmp_path, *SHARDS, dedup=request.param != "plain"), {7: "removed_by_hand"}
    if request.param == "filtered":
        filter(workspace, FilterSettings(where="score != 1"))
        gone |= dict.fromkeys(range(1, 60, 5), "where")
    if request.param != "plain":
        dedup(workspace)
        gone[50] = "duplicate"
    remove(workspace, [NAMES[7]])
    return workspace, gone


def test_find_and_stats_agree_with_the_sources_and_leave_every_stage_as_it_was(case):
    workspace, gone = case
    kept = [n for n in range(60) if n not in gone]
    assert rows(workspace) == [("default", len(kept), sum(len(TEXTS[n].encode()) for n in kept), None)]
    tokenize(workspace, TokenizeSettings("bytes", validation_fraction=0.3))
    before = status(workspace)
    for conditions, wanted in [
        ({}, lambda n: True),
        ({"text": 'ße, "Needle"'}, lambda n: n in (4, 50)),
        ({"text": "needle", "ignore_case": True}, lambda n: n in (4, 35, 50)),
        ({"regex": r"^[a-f]\w+ \w{5} "}, lambda n: re.match(r"[a-f]\w+ \w{5} ", TEXTS[n])),
        ({"where": "domain = 's1.org' AND score > 0"}, lambda n: n % 3 == 1 and n % 5),
        ({"where": "text LIKE '%ab%'", "text": "z "}, lambda n: "ab" in TEXTS[n] and "z " in TEXTS[n]),
    ]:
        assert names(workspace, **conditions) == [NAMES[n] for n in kept if wanted(n)]
        assert names(workspace, removed=True, **conditions) == [NAMES[n] for n in sorted(gone) if wanted(n)]
    assert names(workspace, limit=23) == [NAMES[n] for n in kept[:23]]
    assert names(workspace, removed=True, where="reason = 'removed_by_hand'") == [NAMES[7]]
    assert {row[0]: row[1] for row in rows(workspace, "reason", removed=True)} == Counter(gone.values())
    sizes = {f"s{k}.org": [len(TEXTS[n].encode()) for n in kept if n % 3 == k and n % 5 < 4] for k in range(3)}
    expected = [(domain, len(its), sum(its), sum(its) + len(its)) for domain, its in sizes.items()]
    assert rows(workspace, "domain", where="score < 4") == sorted(expected, key=lambda row: row[1:], reverse=True)
    counted = stats(workspace, "[url]", limit=2)
    assert (len(counted.rows), counted.values, counted.total.tokens) == (2, len(kept), before.ledger["tokens"])
    assert rows(workspace, where="score > 9") == []
    shown = show(workspace, RECORDS[7]["url"])
    assert (shown.document, shown.verdict, shown.text) == (NAMES[7], "removed_by_hand", TEXTS[7])
    assert shown.fields == {"url": RECORDS[7]["url"], "score": 2} and shown.measures["domain"] == "s1.org"
    assert status(workspace) == before


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_phrase_is_found_however_json_spells_it(tmp_path, is_edited):
    rng = random.Random(1)
    texts = ["".join(rng.choices('ab /"\\\n\x7fu0é漢🙂e\u0301', k=rng.randint(1, 12))) for _ in range(240)]

    def line(text, share):
        escaped = ("\\u" + c.encode("utf-16-be").hex(" ", 2).upper().replace(" ", "\\u") for c in text)
        plain = (json.dumps(c, ensure_ascii=False)[1:-1].replace("/", rng.choice(["/", "\\/"])) for c in text)
        return '{"text": "' + "".join(a if rng.random() < share else b for a, b in zip(escaped, plain)) + '"}\n'

    (tmp_path / "in").mkdir()
    for index, share in enumerate((0, 0.2, 1)):
        lines = "".join(line(text, share) for text in texts[80 * index : 80 * index + 80])
        (tmp_path / f"in/{index}.jsonl").write_text(
            lines + '{"text": null}\n{"text": " "}\n{"text": ["ab"]}\n' + 200 * '{"text": "-"}\n'
        )
    workspace = downloaded(tmp_path)
    if is_edited:
        filter(workspace, FilterSettings(normalize="nfc"))
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    for phrase in [" ", "ab", "é", "e", *(rng.choice(texts)[:3] for _ in range(25))]:
        wanted = [f"{n // 80}.jsonl:{n % 80 + 1}" for n, text in enumerate(texts) if phrase in text and text.strip()]
        assert names(workspace, text=phrase) == wanted


def test_a_sample_is_uniform_and_the_same_on_any_workers(tmp_path, monkeypatch):
    workspace = downloaded(tmp_path, RECORDS[:5], RECORDS[5:45], RECORDS[45:])
    drawn = Counter(name for seed in range(150) for name in names(workspace, sample=20, seed=seed))
    assert len(drawn) == 60 and drawn.total() == 3000
    assert sum((count - 50) ** 2 / (50 * 2 / 3) for count in drawn.values()) < 100  # Chi-squared, 59 degrees.
    first = names(workspace, sample=9, seed=1)
    monkeypatch.setattr("corpus_cli.stages.looking.find.FIRST_WAVE", 1)
    assert first == names(workspace, Threads(2), sample=9, seed=1) == names(workspace, text=".", sample=9, seed=1)
    assert len(names(workspace, sample=99)) == 60 and names(workspace, limit=7) == names(workspace)[:7]


def test_a_wrong_question_is_refused_before_anything_is_measured(tmp_path):
    workspace = downloaded(tmp_path, *SHARDS)
    for ask, message in [
        (lambda: find(workspace, where="scor > 1"), "did you mean 'score'.*domain"),
        (lambda: find(workspace, where="reason = 'x'"), "no column 'reason'"),
        (lambda: stats(workspace, "langauge"), "--by.*The columns are.*score"),
        (lambda: find(workspace, regex="(?<=a)b"), "RE2"),
        (lambda: find(workspace, text=""), "empty"),
        (lambda: find(workspace, subset="web"), "no subset"),
        (lambda: show(workspace, "nothing"), "not a document"),
    ]:
        with pytest.raises(UsageError, match=message):
            ask()
    assert not workspace.filter.exists()


def test_looking_goes_on_beside_a_writer_unless_it_must_measure(tmp_path, monkeypatch):
    workspace = downloaded(tmp_path, *SHARDS)
    monkeypatch.setattr("time.sleep", lambda _: None)
    with locked(workspace.root / ".lock"):
        assert names(workspace, text="NEEDLE") == [show(workspace, RECORDS[35]["url"]).document]
        with pytest.raises(CorpusError, match="another command"):
            stats(workspace)
    first = stats(workspace)
    with locked(workspace.root / ".lock"):
        assert stats(workspace) == first


def test_the_first_release_s_workspace_can_be_looked_into(tmp_path):
    shutil.copytree(Path(__file__).with_name("release_1") / "workspace", tmp_path / "data")
    before = status(workspace := Workspace(tmp_path / "data"))
    total = stats(workspace).total
    assert (total.documents, total.tokens) == (before.ledger["kept"], before.ledger["tokens"])
    assert len(names(workspace)) == total.documents
    for name in {name.rpartition(":")[0]: name for name in names(workspace)}.values():
        assert name in names(workspace, text=show(workspace, name).text)
    assert status(workspace) == before


def test_a_path_or_url_that_several_documents_have_names_them(tmp_path):
    records = [{"text": text, "path": path, "url": "http://a.org/"} for text, path in zip(TEXTS, ("a/b.py", "c.py"))]
    workspace = downloaded(tmp_path, records)
    assert explain(workspace, "c.py").document == "0.jsonl:2"
    with pytest.raises(CorpusError, match=r"names 2 documents; choose from 0.jsonl:1, 0.jsonl:2"):
        show(workspace, "http://a.org/")
    with pytest.raises(CorpusError, match="no document has the URL"):
        remove(workspace, ["c.py", "http://b.org/"])
    assert len(names(workspace)) == 2


def test_a_file_of_a_folder_is_named_by_its_path(tmp_path):
    (tmp_path / "notes/old").mkdir(parents=True)
    for name, text in zip(("a.md", "old/a.md", "old/b.txt"), TEXTS):
        (tmp_path / "notes" / name).write_text(text)
    download(workspace := Workspace(tmp_path / "data"), DownloadSettings((tmp_path / "notes",), dedup=False))
    assert show(workspace, "old/a.md").text == TEXTS[1]
    remove(workspace, ["old/a.md"])
    assert [show(workspace, name).text for name in names(workspace)] == [TEXTS[0], TEXTS[2]]


def test_an_empty_shard_and_values_of_any_type_are_counted(tmp_path):
    workspace = downloaded(tmp_path, [" "], [{"text": "a", "none": None, "day": "2020-01-02", "meta": {"n": 1}}])
    for by, value in [("none", None), ("meta", {"n": 1}), ("day::DATE", date(2020, 1, 2)), ("meta.n / 4", 0.25)]:
        assert rows(workspace, by) == [(value, 1, 1, None)]
    assert names(workspace, where="none IS NULL") == names(workspace) == ["1.jsonl:1"]
    assert len(export(workspace, "parquet", tmp_path / "out", measures=True)) == 1


def test_a_damaged_file_of_measures_is_named_and_never_believed(tmp_path):
    [entry] = filter(workspace := downloaded(tmp_path, RECORDS), FilterSettings(where="score > 0")).manifest.shards
    path = workspace.root / entry.measures.path
    whole = path.read_bytes()
    for damaged in (whole[:50] + bytes(9) + whole[59:], whole[:50]):
        path.write_bytes(damaged)
        for ask in (stats, lambda it: show(it, "0:1"), lambda it: explain(it, "0:1")):
            with pytest.raises(CorpusError, match=r"has changed.*corpus filter"):
                ask(workspace)


def test_a_filter_s_cuts_masks_and_rules_are_shown_without_running_the_user_s_code(tmp_path):
    (tmp_path / "list").write_text("# Bad\nother.org\nspam.org\n")
    (tmp_path / "own.py").write_text("def judge(document):\n    return 'odd' if 'ODD' in document.text else None\n")
    mail = f"{page(1)}\nSo write to ann@uni.edu with the news of it."
    records = [
        {"text": f"{mail}\nPlease turn on JavaScript now."},
        {"text": page(2, 2) + " ODD", "url": "http://a.spam.org/"},
        {"text": page(3, 2)},
        " ",
    ]
    workspace, lists, code = downloaded(tmp_path, records), (tmp_path / "list",), (f"{tmp_path}/own.py:judge",)
    limits = ("top_4_gram=off", "top_3_gram=off", "top_2_gram=off")
    filter(workspace, FilterSettings(lists, rules=("fineweb",), set=limits, python=code, mask_pii=True))
    (tmp_path / "own.py").unlink()
    shown = show(workspace, "0:1")
    [masked], [cut] = shown.masked, shown.cuts
    assert (cut.text.strip(), cut.rule, masked.text) == ("Please turn on JavaScript now.", "javascript", "ann@uni.edu")
    assert shown.text == mail.replace("ann@uni.edu", masked.replacement) and shown.original == records[0]["text"]
    assert names(workspace, text="ann@uni.edu") == [] and names(workspace, text=masked.replacement) == ["0.jsonl:1"]
    short = explain(workspace, "0:3")
    assert (short.verdict, short.reason) == ("filtered", "gopher_short_doc")
    assert (short.value, short.limit) == (len(page(3, 2).split()), 50)
    blocked = explain(workspace, "0:2")
    assert (blocked.reason, blocked.value, blocked.entry) == ("blocked_url", "http://a.spam.org/", "spam.org")
    assert {"gopher_short_doc", "odd"} <= {failure.rule for failure in blocked.also_fails}
    assert "line 3, which says spam.org" in corpus("explain", "0:2", "--dir", workspace.root).stdout
    (tmp_path / "list").write_text("a\nb\nc\n")
    assert explain(workspace, "0:2").entry is None
    assert explain(workspace, "0:4").verdict == "skipped"
    assert restore(workspace, ["0:3"]) is None
    restored = explain(workspace, "0:3")
    assert (restored.verdict, restored.also_fails[0].rule) == ("restored", "gopher_short_doc")


@pytest.mark.parametrize("name", ["set.jsonl", "set.txt"])
def test_a_contaminated_document_shows_the_shared_words_as_it_spells_them(tmp_path, name):
    other, item = prose(9, 2, (30, 30))
    quote = "Né 漢字 " + ", ".join(item.upper().split()[:15])
    lines = [other, "né 漢字 " + item]
    (tmp_path / name).write_text("\n".join(line if name == "set.txt" else json.dumps({"q": line}) for line in lines))
    workspace = downloaded(tmp_path, [f"{TEXTS[0]} «{quote}» {TEXTS[1]}"], dedup=True)
    dedup(workspace, DedupSettings(decontaminate=(str(tmp_path / name),)))
    assert explain(workspace, "0:1").shared_words == quote
    (tmp_path / name).unlink()
    assert explain(workspace, "0:1").shared_words is None


def test_find_gives_excerpts_to_a_terminal_and_names_to_a_pipe(tmp_path):
    here = ("--dir", downloaded(tmp_path, *SHARDS).root)
    reader, terminal = pty.openpty()
    subprocess.run([*CORPUS, "find", "--text", "Needle", *here], stdout=terminal, check=True)
    os.close(terminal)
    with open(reader, "rb", 0) as screen:
        lines = screen.read(4096).decode().splitlines()
    assert [line.split()[0] for line in lines] == [NAMES[4], NAMES[50]] and lines[0].endswith(r'"Needle" \x1b[31m')
    found = corpus("find", "--text", "Needle", *here).stdout
    assert found == f"{NAMES[4]}\n{NAMES[50]}\n"
    assert summary("remove", "-", *here, input="\ufeff" + found.replace("\n", "\r\n\n"))["changed"] == 2
    assert summary("find", "--removed", *here) == {"documents": [NAMES[4], NAMES[50]]}
    assert summary("stats", "--by", "score = 0", *here)["rows"][1]["documents"] == 11
    assert summary("show", NAMES[4], *here)["text"] == TEXTS[4]


def test_a_search_for_a_phrase_imports_nothing_heavy_and_ends_quietly_at_a_closed_pipe(tmp_path):
    dedup(workspace := downloaded(tmp_path, *SHARDS, dedup=True))
    command = ["find", "--text", ".", "--dir", workspace.root]
    assert not imported_by("-m", "corpus_cli", *command) & {"numba", "pyarrow", "duckdb"}
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*CORPUS, *command], stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_a_subset_is_searched_and_counted_alone(tmp_path):
    workspace = Workspace(tmp_path / "data")
    for name, records in (("web", RECORDS[:5]), ("code", TEXTS[5:7])):
        download(workspace, DownloadSettings((write(tmp_path / name, records),), dedup=False, subset=name))
    assert [row[:2] for row in rows(workspace)] == [("web", 5), ("code", 2)]
    assert [show(workspace, name).text for name in names(workspace, subset="code")] == TEXTS[5:7]
    assert [row[:2] for row in rows(workspace, "score IS NULL")] == [(False, 5), (True, 2)]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_an_export_with_measures_loses_no_field(tmp_path, format, is_filtered):
    records = [record | {"bytes": "many"} for record in RECORDS[:9]]
    workspace = downloaded(tmp_path, records[:4], records[4:])
    if is_filtered:
        filter(workspace, FilterSettings(where="score != 1", mask_pii=True))
    remove(workspace, ["0:3"])
    paths = export(workspace, format, tmp_path / "out", measures=True)
    if format == "jsonl":
        found = [json.loads(line) for path in paths for line in zstandard.open(path).read().splitlines()]
    else:
        found = [record for path in paths for record in pq.read_table(path).to_pylist()]
    kept = [n for n in range(9) if n != 2 and not (is_filtered and n % 5 == 1)]
    assert len(found) == len(kept)
    for n, record in zip(kept, found):
        size = len(TEXTS[n].encode())
        measures = {"domain": f"s{n % 3}.org", "original_bytes": size, "measure_bytes": size, "edited": False}
        assert record == records[n] | measures | ({"emails": 0, "ip_addresses": 0} if is_filtered else {})
