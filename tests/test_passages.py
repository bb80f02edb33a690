"""`dedup --passages` cuts exactly the lines that a plain set would, and every reader sees the documents as cut."""

import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import zstandard

from corpus_cli import (
    CorpusError,
    DedupSettings,
    DownloadSettings,
    FilterSettings,
    Processes,
    Recipe,
    Threads,
    TokenizeSettings,
    Workspace,
    build,
    download,
    explain,
    export,
    filter,
    find,
    pin,
    prune,
    recipe_of,
    remove,
    restore,
    show,
    stats,
    status,
    tokenize,
    verify,
)
from corpus_cli.commands.answers import explanation_text, shown_text
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.passes import Documents
from corpus_cli.core.settings import MIB
from corpus_cli.core.shards import current_shards
from corpus_cli.core.text.utf8 import encoded
from corpus_cli.stages import shard_tasks
from corpus_cli.stages.dedup import passages
from corpus_cli.stages.dedup.lines import LINE, LineHashing
from corpus_cli.stages.dedup.signatures import Signing
from tests.support import corpus, prose, stored_documents, summary, write_shards
from tests.test_interruptions import stop
from tests.test_report import funnel, page_of, rows, size
from tests.twins import fetched, judge, names, tombstones, words

LINES = prose(7, 40, (20, 20))
A, B, C, D, E, F, G, H = LINES[:8]
FILLER = prose(8, 12, (60, 60))
BYTES = TokenizeSettings("bytes")


def plainly(documents, width=13, keep_symbols=False):
    """The rule, on the documents that the other steps keep: each one's text now, and its cuts with their holders."""
    holders, kept, cuts = {}, {}, {}
    for name, text in documents.items():
        lines = [(line, line.strip(" \t\r")) for line in text.split("\n")]
        cuts[name] = [(line, holders[key]) for line, key in lines if key in holders]
        rest = "\n".join(line for line, key in lines if key not in holders)
        if not cuts[name] or (5 * size([rest]) >= size([text]) and rest.strip(" \t\r\n")):
            kept[name] = rest
            for _, key in lines:
                if len(words(key, keep_symbols)) >= width:
                    holders.setdefault(key, name)
    return kept, cuts


def pages(seed, count):
    """Pages of new lines, of lines that others have too, and of lines that only look like those."""
    rng, texts = random.Random(seed), []
    shared = (
        prose(seed, count, (1, 20)) + ["漢字" * n for n in range(1, 9)] + ["é " * 13, "🙂 x" * 7, "", " ", "- " * 20]
    )
    fresh = iter(prose(seed + 100, 12 * count, (1, 25)))
    while len(texts) < count:
        novelty, lines = rng.choice([0, 0.1, 0.3, 0.7]), []
        for _ in range(rng.randint(1, 12)):
            line = (
                next(fresh)
                if rng.random() < novelty
                else rng.choice(rng.choice([shared, shared[-16:], lines or shared]))
            )
            lines.append(rng.choice([line] * 8 + [f"\t {line}\r", line.upper(), line[:-1]]))
            shared.insert(0, line)
        texts += ["\n".join(lines)] * any(map(str.strip, lines))
    return texts


def current(workspace):
    return {
        f"{shard.raw.name}:{number}": text
        for shard in current_shards(workspace.chain())
        for batch in shard.documents()
        for number, text in zip(batch.numbers, batch.texts)
    }


def cut(folder, *texts, **settings):
    """The texts that stay of one shard, by record. Only exact copies count as duplicates."""
    judge(workspace := fetched(folder, [texts]), passages=True, threshold=1, **settings)
    return workspace, {int(name.rpartition(":")[2]): text for name, text in current(workspace).items()}


def exported(workspace, out, **options):
    files = export(workspace, "jsonl", out, **options)
    return [json.loads(line) for path in files for line in zstandard.open(path, "rb").read().splitlines()]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("seed", "run", "settings"),
    [
        (0, 1 << 19, {}),
        (1, 60, {}),
        (2, 200, {"passage_width": 1}),
        (3, 150, {"passage_width": 7, "keep_symbols": True}),
    ],
)
def test_the_cuts_and_their_holders_are_those_of_a_plain_set(tmp_path, monkeypatch, seed, run, settings):
    monkeypatch.setattr(passages, "MIN_RUN", 1)
    monkeypatch.setattr(passages, "USUAL_RUN", run)
    texts = pages(seed, 400)
    texts += texts[::9]
    shards = [texts[:150], [], ["Short."], texts[150:151], texts[151:]]
    came = dict(zip(names(shards), (text for shard in shards for text in shard)))
    workspace = fetched(tmp_path, shards)
    judge(workspace, keep_symbols=settings.get("keep_symbols", False))
    duplicates = tombstones(workspace)
    judge(workspace, passages=True, **settings)

    others = {name: text for name, text in came.items() if name not in duplicates}
    kept, cuts = plainly(others, settings.get("passage_width", 13), settings.get("keep_symbols", False))
    assert current(workspace) == kept
    gone = {name: "repeated_passages" for name in others if name not in kept} | dict.fromkeys(duplicates, "duplicate")
    assert {name: row["reason"] for name, row in tombstones(workspace).items()} == gone
    for name in random.Random(seed).sample(sorted(others), 25):
        assert [(each.text, each.holder) for each in explain(workspace, name).cuts] == cuts[name]
    expected = {
        "repeated_passages": len(others) - len(kept),
        "kept": len(kept),
        "cut_documents": sum(bool(cuts[name]) for name in kept),
        "cut_lines": sum(len(cuts[name]) for name in kept),
        "cut_bytes": size(map(came.get, kept)) - size(kept.values()),
    }
    assert expected.items() <= status(workspace).ledger.items() and min(expected.values()) > 10


@pytest.mark.kernels
def test_lines_are_hashed_by_murmur3_whatever_lies_around_them(tmp_path):
    [shard] = current_shards(cut(tmp_path, A)[0].chain())

    def hashes(*texts):
        batch = Documents(range(1, len(texts) + 1), list(texts))
        found = np.frombuffer(LineHashing(1, False).rows(shard, batch, encoded(texts)), LINE)
        return [f"{high:016x}{low:016x}" for high, low in found[["high", "low"]].tolist()]

    assert hashes("The quick brown fox jumps over the lazy dog") == ["e34bbc7bbc071b6c7a433ca9c49a9347"]
    assert hashes("hello") == ["cbd8a7b341bd9b025b1e906a48ae1d19"]
    lines = [f"{'a' * i}{letter}{'a' * j}" for i in range(20) for j in range(20) for letter in "b\0" if i or j]
    assert len(set(alone := [hashes(line)[0] for line in lines])) == len(lines)
    assert hashes("\n".join(lines)) == hashes(*lines) == alone


def test_hashes_that_agree_in_one_half_are_told_apart():
    high, low = np.array([[5, 5, 1, 5], [8, 9, 8, 8]], np.uint64)
    order, repeats = passages._sorted(high, low, stable=True)
    assert (order.tolist(), repeats.tolist()) == ([2, 0, 3, 1], [False, True, False])


def test_a_document_that_loses_too_much_holds_nothing_so_no_line_vanishes(tmp_path):
    first = "\n".join(LINES[8:20])
    texts = first + "\n" + FILLER[0], f"{A}\n{first}", f"{A}\n{FILLER[1]}", f"{FILLER[2]}\n{A}"
    workspace, kept = cut(tmp_path, *texts)
    assert kept == {1: texts[0], 3: texts[2], 4: FILLER[2]}
    assert [each.holder for each in explain(workspace, "0:4").cuts] == ["part-000.jsonl:3"]


def test_a_loss_of_80_percent_is_allowed_and_blank_lines_alone_are_no_document(tmp_path):
    line = "w " * 39 + "w"
    kept = cut(
        tmp_path, line, f"{line}\n{'x' * 20}", f"{line}\n{'y' * 19}", f"{line}\n{' ' * 90}\nz", f"{line}." + "\n" * 90
    )
    assert kept[1] == {1: line, 2: "x" * 20, 4: " " * 90 + "\nz"}
    assert list(cut(tmp_path / "blank", f"{A}\n{B}", A + "\n" * 900)[1]) == [1]


def test_there_may_be_no_long_line_or_none_in_a_kept_document(tmp_path):
    workspace, kept = cut(tmp_path, "Short.", "Short too.")
    assert len(kept) == 2 and "0 were cut" in page_of(workspace).css_first("#passages").text()
    filter(workspace := fetched(tmp_path / "long", [[A, B], ["Short."]]), FilterSettings(where="bytes < 10"))
    judge(workspace, Threads(2), passages=True)
    assert list(current(workspace).values()) == ["Short."]


def test_a_line_may_repeat_within_its_first_holder_and_nowhere_later(tmp_path):
    texts = f"{A}\n{FILLER[0]}\n{A}", f"{A}\n{FILLER[1]}\n{A}\n{A}"
    assert cut(tmp_path, *texts)[1] == {1: texts[0], 2: FILLER[1]}


def test_filtered_duplicate_and_contaminated_documents_hold_nothing(tmp_path):
    (exam := tmp_path / "exam.txt").write_text(D)
    long, last = " ".join(FILLER[:8]), f"{A}\n{B}\n{C}\n{E}"
    workspace = fetched(tmp_path, [[f"{A}\nspam", f"{long}\n{E}", f"{long}\n{B}", f"{C}\n{D}"], [last]])
    filter(workspace, FilterSettings(where="text NOT LIKE '%spam'"))
    judge(workspace, passages=True, decontaminate=(str(exam),))
    assert current(workspace) == {"part-000.jsonl:2": f"{long}\n{E}", "part-001.jsonl:1": f"{A}\n{B}\n{C}"}


def test_a_conversation_may_hold_a_line_and_is_never_cut(tmp_path):
    talk = [{"role": "user", "content": f"{A}\n{B}"}, {"role": "assistant", "content": FILLER[1]}]
    workspace, _ = cut(tmp_path, f"{A}\n{FILLER[0]}", talk, f"{B}\n{FILLER[2]}")
    assert [record["text"] for record in exported(workspace, tmp_path / "out")][1:] == [talk, FILLER[2]]


@pytest.mark.parametrize("within", [False, True])
def test_within_subsets_compares_no_two_subsets(tmp_path, within):
    workspace, texts = Workspace(tmp_path / "data"), [f"{A}\n{FILLER[0]}", FILLER[3], FILLER[3]]
    for subset, more in (("web", []), ("books", [f"{A}\n{FILLER[1]}"]), ("code", [f"{A}\n{FILLER[2]}"])):
        [path] = write_shards(tmp_path / subset, [more + texts])
        download(workspace, DownloadSettings((str(path.rename(path.with_stem(subset))),), subset=subset))
    judge(workspace, passages=True, within_subsets=within, exact=True)
    expected = {"web.jsonl:1": texts[0], "web.jsonl:2": FILLER[3]}
    for subset, own in (("books", FILLER[1]), ("code", FILLER[2])):
        its = {1: f"{A}\n{own}", 2: FILLER[0], 3: FILLER[3]} if within else {1: own}
        expected |= {f"{subset}.jsonl:{record}": text for record, text in its.items()}
    assert current(workspace) == expected


@pytest.mark.parametrize("exact", [False, True])
def test_with_symbols_code_that_differs_in_its_operators_is_kept(tmp_path, exact):
    plus = "\n".join(f"x{i} = y{i} + z[{i}];" for i in range(40))
    workspace = fetched(tmp_path, [[plus, plus.replace("+", "*"), plus.replace(" ", "") + "!"]])
    judge(workspace, exact=exact)
    assert len(current(workspace)) == 1
    assert judge(workspace, keep_symbols=True, exact=exact).shards_signed == 1
    assert list(tombstones(workspace)) == ["part-000.jsonl:3"]
    shingles = len(words(plus, keep_symbols=True)) - 4
    assert explain(workspace, "0:3").jaccard == round(shingles / (shingles + 1), 6)


FILTERS = {
    "no filter": None,
    "some edited": FilterSettings(mask_pii=True),
    "all stored": FilterSettings(rules=("c4",), set=("too_few_sentences=off",), mask_pii=True),
}


@pytest.mark.parametrize("steps", FILTERS.values(), ids=FILTERS)
def test_every_reader_sees_the_cuts_and_no_document_crosses_the_split(tmp_path, steps):
    own = [text + " Write to ann@host.org." * (i % 3 == 0) for i, text in enumerate(prose(3, 120, (30, 40)))]
    texts = [f"Head number {i} is here.\n{LINES[i % 8] if i % 5 else LINES[0] + str(i)}\n{own[i]}" for i in range(120)]
    workspace, held_out = (
        fetched(tmp_path, [texts[:50], texts[50:]]),
        TokenizeSettings("bytes", validation_fraction=0.5),
    )

    def tokenized():
        tokenize(workspace, held_out)
        return [
            [bytes(ids[:-1]).decode() for ids in stored_documents(workspace.root, s)] for s in ("train", "validation")
        ]

    judge(workspace)
    sides = [[text.split("\n")[0] for text in side] for side in tokenized()]
    if steps:
        filter(workspace, steps)
        judge(workspace)
    before = current(workspace)
    judge(workspace, passages=True)
    kept, cuts = plainly(before)
    after = tokenized()
    assert [[text.split("\n")[0] for text in side] for side in after] == sides and min(map(len, sides)) > 30
    assert sorted(after[0] + after[1]) == sorted(kept.values()) != sorted(before.values())

    records = exported(workspace, tmp_path / "out", measures=True)
    assert [(r["text"], r["bytes"]) for r in records] == [(text, size([text])) for text in kept.values()]
    assert [r["original_bytes"] for r in records] == [size([text]) for text in texts]
    assert stats(workspace).total.bytes == size(kept.values())
    for phrase in (LINES[1], f"9 is here.\n{own[9][:20]}", f"11 is here.\n{own[11][:20]}", "Head"):
        expected = [name for name, text in kept.items() if phrase in text]
        assert [each.document for each in find(workspace, text=phrase)] == expected != []
    edited = [name for name, text in zip(kept, texts) if kept[name] != text]
    assert [each.document for each in find(workspace, where="edited")] == edited
    shown = show(workspace, name := "part-000.jsonl:10")
    assert (shown.text, shown.original, shown.measures["bytes"]) == (kept[name], texts[9], size([kept[name]]))
    assert [(each.text, each.holder) for each in shown.cuts] == cuts[name] == [(LINES[1], "part-000.jsonl:2")]
    assert "held by part-000.jsonl:2" in shown_text(shown)

    remove(workspace, [name])
    found, count = funnel(page_of(workspace)), sum(map(bool, cuts.values()))
    assert found[f"passages cut from {count} documents"] == (0, size(before.values()) - size(kept.values()))
    assert (found["Documents"], found["removed by hand"]) == ((120, size(texts)), (1, size([kept[name]])))


def test_letting_raw_shards_go_changes_no_cut_and_no_side_of_the_split(tmp_path):
    own = [f"{text} Write to ann@host.org." for text in prose(3, 60, (10, 40))]
    sources = write_shards(tmp_path / "source", [[f"{LINES[i % 8]}\n{text}" for i, text in enumerate(own)]])
    steps = Filters(FilterSettings(mask_pii=True, where="bytes > 300"))
    rest = DedupSettings(passages=True), TokenizeSettings("bytes", validation_fraction=0.5)
    whole, lean = Workspace(tmp_path / "whole"), Workspace(tmp_path / "lean")
    for workspace in (whole, lean):
        taken = DownloadSettings(tuple(map(str, sources)), discard_raw=workspace is lean)
        build(workspace, Recipe(taken, *rest, filter=steps))
    assert status(lean) == status(whole) and status(lean).ledger["cut_lines"] > 20 and not any(lean.raw.glob("*.jsonl"))
    name = list(current(whole))[-1]
    assert explain(lean, name) == explain(whole, name) and show(lean, name).cuts == show(whole, name).cuts != []
    assert list(find(lean, text=A)) == list(find(whole, text=A)) != []
    assert page_of(lean).css_first("#passages").html == page_of(whole).css_first("#passages").html


def test_explain_and_the_report_name_first_holders_and_say_what_became_of_a_keeper(tmp_path):
    first = "\n".join(LINES[:10])
    texts = f"é\n{first}\n{FILLER[0]}", first, first, f"{B}\n{FILLER[1]}\n{B}", f"{C}\n{FILLER[2]}"
    workspace, _ = cut(tmp_path, *texts)
    holder, removed, copy, shortened = (explain(workspace, f"0:{record}") for record in (1, 2, 3, 4))
    assert holder.holds_for == [("part-000.jsonl:2", 10), ("part-000.jsonl:4", 2), ("part-000.jsonl:5", 1)]
    assert (removed.verdict, removed.cut_count, removed.cut_share) == ("repeated_passages", 10, 1)
    assert "100% of it is lines that earlier kept documents hold" in explanation_text(removed)
    assert "part-000.jsonl:2, which was then removed" in explanation_text(copy)
    assert f"part-000.jsonl:1  {B}" in explanation_text(shortened) and shortened.verdict == "kept"
    assert show(workspace, "0:2").text == first
    assert [each.document for each in find(workspace, removed=True, where="reason LIKE 'rep%'")] == [removed.document]
    page = page_of(workspace)
    assert rows(page.css_first("#passages"), "clusters")[:2] == [[holder.document, "3", B], [holder.document, "2", C]]
    assert funnel(page)["mostly repeated passages"] == (1, len(first))


def test_a_restored_document_is_whole_and_changes_no_other_verdict(tmp_path):
    first = "\n".join(LINES[8:20])
    texts = f"{first}\n{A}", f"{first}\n{B}", f"{A}\n{B}\n{FILLER[0]}", f"{A}\n{FILLER[1]}"
    workspace, kept = cut(tmp_path, *texts)
    before = status(workspace)
    assert kept == {1: texts[0], 3: f"{B}\n{FILLER[0]}", 4: FILLER[1]}
    amended = restore(workspace, ["0:2", "0:3"]).manifest
    assert list(current(workspace).values()) == [*texts[:3], FILLER[1]] and not explain(workspace, "0:3").cuts
    assert {"kept": 4, "repeated_passages": 0, "cut_lines": 1}.items() <= status(workspace).ledger.items()
    (workspace.manifests / "dedup.json").unlink()
    assert judge(workspace, passages=True, threshold=1).manifest == amended
    restore(workspace, ["0:2", "0:3"], undo=True)
    assert status(workspace) == before
    remove(workspace, ["0:1"])
    assert list(current(workspace).values()) == [kept[3], kept[4]]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("passages"), pages(5, 900)
    sources = list(map(str, write_shards(folder / "source", [texts[:700], texts[700:], FILLER])))
    recipe = f'[download]\nsources = {sources!r}\n[dedup]\npassages = true\n[tokenize]\ntokenizer = "bytes"'
    (folder / "recipe.toml").write_text(recipe)
    plan = Recipe(DownloadSettings(tuple(sources)), DedupSettings(passages=True), BYTES)
    build(workspace := Workspace(folder / "data"), plan)
    return folder, plan, status(workspace)


@pytest.mark.parametrize("signed_before", [False, True])
def test_workers_memory_and_parts_change_no_hash_and_the_text_is_read_once(built, tmp_path, monkeypatch, signed_before):
    _, plan, expected = built
    workspace, passes = Workspace(tmp_path), []
    monkeypatch.setattr(shard_tasks, "PART_BYTES", 40_000)
    for task in (Signing, LineHashing):
        monkeypatch.setattr(task, "make", lambda *its, make=task.make: passes.append(type(its[0])) or make(*its))
    download(workspace, plan.download)
    if signed_before:
        judge(workspace)
        passes.clear()
    judge(workspace, Threads(3), passages=True, memory=MIB)
    assert set(passes) == {LineHashing if signed_before else Signing} and len(passes) > 6
    tokenize(workspace, BYTES)
    assert status(workspace) == expected


def test_parts_that_a_killed_run_signed_without_their_lines_lose_no_line(built, tmp_path, monkeypatch):
    _, plan, expected = built
    download(workspace := Workspace(tmp_path), plan.download)
    monkeypatch.setattr(shard_tasks, "PART_BYTES", 40_000)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Signing, "join", lambda *its: next(iter(its[-1])) and 1 / 0)
        judge(workspace)
    build(workspace, plan)
    assert status(workspace) == expected


def test_a_kill_between_the_tables_and_the_same_command_give_the_same_hashes(built, tmp_path):
    folder, plan, expected = built
    arguments = "build", folder / "recipe.toml", "--dir", tmp_path, "--workers", 1
    assert stop("*/tombstones.csv", signal.SIGKILL, *arguments).returncode == -signal.SIGKILL
    build(Workspace(tmp_path), plan, Processes(2))
    assert status(Workspace(tmp_path)) == expected and not list(tmp_path.rglob("*.scratch"))


def test_a_lock_rebuilds_the_cuts_and_damage_to_them_is_refused_and_mended(built, tmp_path):
    folder, plan, expected = built
    lock = pin(Workspace(folder / "data"), tmp_path / "corpus.lock")
    build(workspace := Workspace(tmp_path / "data", lock), recipe_of(lock))
    assert lock.version == 2 and not prune(workspace)
    data = bytearray((table := workspace.dedup / "cuts.bin").read_bytes())
    data[20] ^= 1
    table.write_bytes(data)
    for use in (verify, lambda w: tokenize(w, BYTES), lambda w: export(w, "jsonl", tmp_path / "out"), stats):
        with pytest.raises(CorpusError, match=r"cuts\.bin has changed.*corpus dedup"):
            use(workspace)
    next(workspace.dedup.glob("lines/*.lines")).write_bytes(b"")
    build(workspace, plan)
    assert status(workspace) == expected and verify(workspace)


def test_turning_passages_off_gives_the_old_hashes_and_only_cut_shards_are_tokenized_again(tmp_path):
    workspace = fetched(tmp_path, [[f"{A}\n{FILLER[0]}"], [f"{A}\n{FILLER[1]}"], [FILLER[2]]])
    judge(workspace)
    tokenize(workspace, BYTES)
    before, place = status(workspace), ("--dir", workspace.root, "--workers", 1)
    with pytest.raises(CorpusError, match="goes with --passages"):
        DedupSettings(passage_width=5)
    assert DedupSettings(passages=True, passage_width=13) == DedupSettings(passages=True)
    done = summary("dedup", "--passages", "--passage-width", 20, *place)
    assert (done["cut_lines"], done["cut_bytes"], done["shards_signed"]) == (1, len(A) + 1, 0)
    assert tokenize(workspace, BYTES).shards_tokenized == 1
    corpus("dedup", "--no-passages", *place)
    assert tokenize(workspace, BYTES).shards_tokenized == 0 and status(workspace) == before
    assert {Path(path).suffix for path in prune(workspace) if workspace.dedup in path.parents} == {
        ".bin",
        ".lines",
        ".json",
    }
