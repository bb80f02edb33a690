"""The report's numbers are those of an independent count, and its page holds nothing but text and plots."""

import csv
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from selectolax.lexbor import LexborHTMLParser

from corpus_cli import (
    CorpusError,
    DownloadSettings,
    FilterSettings,
    Threads,
    TokenizeSettings,
    Workspace,
    download,
    filter,
    status,
    tokenize,
)
from corpus_cli.core import overrides
from corpus_cli.core.manifest import Restored
from corpus_cli.core.shards import Shard
from corpus_cli.stages.audit import restore
from corpus_cli.stages.filter.rules.table import RULES, Rule
from corpus_cli.stages.report import examples, findings, quotes, report, tally
from corpus_cli.stages.report.limits import Spread
from tests import release_1
from tests.support import jsonl, prose, summary
from tests.twins import brute_force, families, fetched, judge, names, tombstones, true_jaccard

TEXTS = families(0, 400)
SHARDS = [TEXTS[:150], [], TEXTS[150:]]


def page_of(workspace):
    return LexborHTMLParser(report(workspace).read_text(encoding="utf-8"))


def rows(page, table):
    return [[cell.text() for cell in row.css("td")] for row in page.css_first(f"table.{table}").css("tr")[1:]]


def number(text):
    return int(text.replace(",", "").replace("−", "") or 0)


def funnel(node):
    """Each row's count and bytes. Every total must be the one above it, less the rows between."""
    found, left = {}, None
    for row in node.css_first("table.funnel").css("tr")[1:]:
        title, data = row.css_first("td").text(), row.css_first("data")
        found[title] = count, size = number(row.css("td")[1].text()), int(data.attributes["value"]) if data else 0
        if "loss" in row.attributes["class"]:
            left = left[0] - count, left[1] - size
        elif title != "Tokens":
            assert left in (None, (count, 0 if title == "Documents" else size)), title
            left = count, size
    return found


def bars(plot, kind):
    """The documents in each bin that has any."""
    titles = (bar.text().split(": ") for bar in plot.css(f"rect.{kind}"))
    return {span: number(rest.split()[0]) for span, rest in titles}


def top(node, table):
    return [(value, number(kept), number(removed)) for value, kept, removed, _ in rows(node, table)]


def cards(node):
    return {card.css_first("h3 bdi").text(): card for card in node.css(".rule")}


def shown(card, side):
    return [[item.css_first(tag).text() for tag in ("cite", "b", "p")] for item in card.css(f".side-{side} li")]


def size(texts):
    return sum(len(text.encode()) for text in texts)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    judge(workspace := fetched(tmp_path_factory.mktemp("report"), SHARDS), threshold=0.75, bands=64)
    tokenize(workspace, TokenizeSettings("bytes"))
    return workspace


@pytest.fixture(scope="module")
def page(workspace):
    return page_of(workspace)


def test_the_funnel_of_a_workspace_without_a_filter_runs_from_records_to_tokens(page, workspace):
    removed = brute_force(TEXTS, threshold=0.75)
    kept = [text for i, text in enumerate(TEXTS) if i not in removed]
    assert funnel(page) == {
        "Records": (400, 0),
        "Documents": (400, size(TEXTS)),
        "duplicates": (len(removed), size(TEXTS[i] for i in removed)),
        "Kept": (len(kept), size(kept)),
        "Tokens": (size(kept) + len(kept), 0),
    }
    assert "filter" not in status(workspace).stages and not page.css(".rule, .notice, .subset")


def test_the_counts_at_other_thresholds_are_those_of_real_runs(page):
    assert [row[0] for row in rows(page, "thresholds")] == ["0.6", "0.7", "0.75", "0.8", "0.9", "0.95", "1"]
    assert page.css_first(".current td").text() == "0.75"
    for threshold, count, _, share in rows(page, "thresholds"):
        removed = [TEXTS[i] for i in brute_force(TEXTS, threshold=float(threshold))]
        assert number(count) == len(removed)
        assert share == f"{len(''.join(removed).encode()) / len(''.join(TEXTS).encode()):.1%}"


def test_the_plots_count_every_document(page, workspace):
    removed, (lengths, similarities) = tombstones(workspace), page.css("svg")
    kept = Counter(len(text.encode()).bit_length() for name, text in zip(names(SHARDS), TEXTS) if name not in removed)
    assert list(bars(lengths, "kept").values()) == [kept[bits] for bits in sorted(kept)]
    assert sum(bars(lengths, "removed").values()) == sum(bars(similarities, "removed").values()) == len(removed)
    for kind in ("kept", "removed"):
        assert {float(span.split()[0]) >= 0.75 for span in bars(similarities, kind)} == {kind == "removed"}


def test_the_largest_clusters_are_those_of_the_tombstones(page, workspace):
    sizes = Counter(row["keeper"] for row in tombstones(workspace).values())
    largest = sorted(names(SHARDS), key=lambda name: -sizes[name])[:10]
    assert [(name, number(size)) for name, size, _ in rows(page, "clusters")] == [
        (name, sizes[name]) for name in largest
    ]


def test_pairs_from_both_sides_of_the_threshold_stand_side_by_side(page, workspace):
    removed, text, articles = tombstones(workspace), dict(zip(names(SHARDS), TEXTS)), page.css("article")
    values = [float(article.css_first(".pair").text().split()[1]) for article in articles]
    assert values[:4] == pytest.approx(sorted(float(row["similarity"]) for row in removed.values())[:4], abs=6e-4)
    assert len(values) == 8 and all(0.7 < value < 0.75 for value in values[4:])
    for index, article in enumerate(articles):
        keeper, document = (heading.text().split()[0] for heading in article.css(".two h4"))
        assert (keeper in removed, document in removed) == (False, index < 4)
        assert f"{float(true_jaccard(text[keeper], text[document])):.3f} by true" in article.text()
        assert any("edit" in mark.text() for mark in article.css("mark"))


def test_the_command_writes_the_same_page_anywhere_and_changes_no_manifest(page, workspace, tmp_path):
    before = {path: path.read_bytes() for path in workspace.manifests.iterdir()}
    out = tmp_path / "new/page.html"
    assert summary("report", "--dir", workspace.root, "--out", out, "--workers", 2) == {"file": str(out)}
    assert out.read_bytes() == (workspace.root / "report.html").read_bytes()
    assert str(workspace.root.parent) not in page.html
    assert {path: path.read_bytes() for path in workspace.manifests.iterdir()} == before
    with pytest.raises(CorpusError, match="is a folder"):
        report(workspace, tmp_path)


def test_markup_in_the_corpus_stays_text_and_the_page_loads_nothing(tmp_path):
    markup, body = "</p></td><script>go()</script><img src=x> &lt; <!--", prose(0, 1, (400, 400))[0]
    judge(workspace := fetched(tmp_path, [[f"{markup} {body} <b>old</b>", f"{markup} {body} <u onclick='a'>new"]]))
    page = page_of(workspace)
    assert not page.css("script, img, b, u, link, [src], [href], [onclick]")
    assert rows(page, "clusters")[0][2].startswith(markup)
    assert [side.text().startswith(markup) for side in page.css("article p")] == [True, True]
    assert [mark.text().strip() for mark in page.css("mark")] == ["<b>old</b>", "<u onclick='a'>new"]


def test_a_restored_document_counts_as_kept(tmp_path):
    judge(workspace := fetched(tmp_path, [["same"] * 3]), exact=True)
    restore(workspace, ["0:2"])
    page = page_of(workspace)
    assert {row[1] for row in rows(page, "thresholds")} == {"1"}
    assert rows(page, "clusters") == [["part-000.jsonl:1", "1", "same"]]


@pytest.mark.parametrize("texts", [[], ["a"]])
def test_a_corpus_without_duplicates_has_a_report(tmp_path, texts):
    judge(workspace := fetched(tmp_path, [texts]))
    assert page_of(workspace).css_first("h1").text() == ("1 of 1 document kept" if texts else "0 of 0 documents kept")


def test_long_texts_are_read_one_at_a_time_and_give_the_same_page(workspace, page, monkeypatch):
    whole, read = [], quotes._read
    monkeypatch.setattr(findings, "MAX_HELD", 0)
    monkeypatch.setattr(quotes, "_read", lambda task: whole.append(len(task[2])) or read(task))
    assert page_of(workspace).html == page.html
    assert max(whole) == 1


def test_a_download_alone_has_a_report_and_no_stage_changes(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(jsonl([*prose(0, 200), " "]) + b"{broken\n")
    download(workspace := Workspace(tmp_path / "data"), DownloadSettings((str(path),)))
    before, page = status(workspace), page_of(workspace)
    found = funnel(page)
    assert [found[row][0] for row in ("Records", "skipped as blank", "skipped as bad")] == [202, 1, 1]
    assert found["Kept"] == (200, size(prose(0, 200)))
    assert "corpus dedup" in page.css_first(".notice").text() and not page.css("#duplicates")
    assert status(workspace) == before


def test_the_first_releases_workspace_has_a_report_that_agrees_with_its_status(tmp_path):
    old = shutil.copytree(Path(release_1.__file__).parent, tmp_path / "old")
    ledger = json.loads((old / "expected.json").read_text())["status"]["ledger"]
    moved = page_of(workspace := Workspace(old / "workspace"))
    found = {title.lower(): count for title, (count, _) in funnel(moved).items()}
    lines = ("records", "documents", "duplicates", "contaminated", "kept", "tokens")
    assert [found[line] for line in lines] == [ledger[line] for line in lines]
    assert "an evaluation set is no longer" in moved.css_first(".notice").text()
    summary("dedup", "--decontaminate", old / "eval.jsonl", "--dir", workspace.root)
    page = page_of(workspace)
    assert funnel(page) == funnel(moved) and rows(page, "clusters") and not page.css(".notice")


def article(seed, sentences):
    halves = [text.rstrip(".") for text in prose(seed, 2 * sentences, (5, 8))]
    return "\n".join(f"So {left} with the {right} of it." for left, right in zip(halves[::2], halves[1::2]))


def web_pages(seed, count):
    rng, pages = random.Random(seed), []
    for index in range(count):
        text = article(1000 * seed + index, rng.randint(1, 12)) + rng.choice(["", "", "\nMenu", "\nIt is {odd} here."])
        url = f"https://www.site{int(rng.expovariate(0.3))}.example/{index}"
        pages.append({"text": text, "url": url, "language": rng.choice(["en", "en", "de"]), "stars": rng.randrange(9)})
    return pages + pages[:8]


def add(workspace, subset, shards):
    """Returns the records by their documents' names."""
    paths = [workspace.root.parent / f"{subset}-{index}.jsonl" for index in range(len(shards))]
    for path, records in zip(paths, shards):
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    download(workspace, DownloadSettings(tuple(map(str, paths)), subset=subset))
    return {f"{path.name}:{n}": record for path, its in zip(paths, shards) for n, record in enumerate(its, 1)}


def refusals(workspace):
    with workspace.filtered.open(newline="") as table:
        return {row["document"]: row["reason"] for row in csv.DictReader(table)}


class Mixed:
    """Three subsets with different filters, dedup, and overrides. `fates` says what became of each document."""

    def __init__(self, folder):
        self.workspace = workspace = Workspace(folder / "data")
        self.subsets = {
            "web": add(workspace, "web", [web_pages(1, 60), [], web_pages(2, 60)]),
            "forum": add(workspace, "forum", [web_pages(3, 40)]),
            "books": add(workspace, "books", [[{"text": text} for text in prose(4, 5)]]),
        }
        self.records = {name: record for its in self.subsets.values() for name, record in its.items()}
        filter(workspace, FilterSettings(rules=("fineweb",), set=("gopher_short_doc=40",)), subset="web")
        filter(workspace, FilterSettings(where="stars > 2"), subset="forum")
        refused, shards = refusals(workspace), {shard.name: shard for shard in workspace.downloaded().shards}
        restored, also_refused = list(refused)[10:12]
        by_hand = [also_refused, "books-0.jsonl:2"]
        for kind, chosen in (("restored", [restored]), ("removed", by_hand)):
            places = (name.split(":") for name in chosen)
            overrides.record(workspace.root, kind, [Restored(at, shards[at].sha256, int(n)) for at, n in places])
        judge(workspace)
        tokenize(workspace, TokenizeSettings("bytes"))
        del refused[restored]
        self.refused = refused
        self.fates = dict.fromkeys(by_hand, "removed by hand") | dict.fromkeys(tombstones(workspace), "duplicates")
        self.fates = dict.fromkeys(self.records, "Kept") | self.fates | refused
        self.page = page_of(workspace)
        self.views = {view.css_first("summary b").text(): view for view in self.page.css(".subset")}

    def text(self, name):
        text = self.records[name]["text"]
        return text.removesuffix("\nMenu") if name.startswith("web") else text


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return Mixed(tmp_path_factory.mktemp("mixed"))


@pytest.mark.parametrize("subset", [None, "web", "forum", "books"])
def test_each_funnel_agrees_with_the_documents_and_with_status(mixed, subset):
    found = funnel(mixed.views[subset] if subset else mixed.page.css_first("#all"))
    records, known = mixed.subsets[subset] if subset else mixed.records, status(mixed.workspace)
    ledger = known.subsets[subset] if subset else known.ledger
    came = {name: record["text"] for name, record in records.items()}
    assert found.pop("Documents") == (ledger["documents"], size(came.values()))
    assert (found.pop("Records")[0], found.pop("Tokens")[0]) == (ledger["records"], ledger["tokens"])
    for title in ("Kept", "duplicates", "removed by hand"):
        assert found.get(title, [0])[0] == ledger.get(title.lower().replace(" ", "_"), 0)
    assert found.pop("Passed the filter", [len(came)])[0] == len(came) - ledger["filtered"]

    expected = {}
    for fate in {mixed.fates[name] for name in came}:
        its = [name for name in came if mixed.fates[name] == fate]
        expected[fate] = len(its), size(came[name] if name in mixed.refused else mixed.text(name) for name in its)
    if edited := [name for name in came if name not in mixed.refused and mixed.text(name) != came[name]]:
        expected[f"edits to {len(edited)} documents"] = 0, len(edited) * len("\nMenu")
    assert found == expected
    assert subset or {"duplicates", "removed by hand", "where", "curly_bracket", "gopher_short_doc"} < set(found)


def test_the_top_domains_and_languages_are_counted_kept_and_removed(mixed):
    def counts(value_of):
        values = [(value_of(record), mixed.fates[name]) for name, record in mixed.records.items() if "url" in record]
        kept, every = Counter(value for value, fate in values if fate == "Kept"), Counter(value for value, _ in values)
        return [(value, kept[value], every[value] - kept[value]) for value in sorted(every)]

    node, domains = mixed.page.css_first("#all"), counts(lambda record: record["url"].split("/")[2][4:])
    assert top(node, "domains-kept") == sorted(domains, key=lambda row: -row[1])[:10]
    assert top(node, "domains-removed") == sorted(domains, key=lambda row: -row[2])[:10]
    assert top(node, "languages") == counts(lambda record: record["language"])[::-1]
    assert not mixed.views["books"].css(".top")


def test_each_rule_shows_its_spread_and_the_documents_either_side_of_its_limit(mixed):
    measures, found = {}, cards(mixed.views["web"])
    for shard in json.loads((mixed.workspace.manifests / "filter.json").read_text())["shards"]:
        if shard["name"].startswith("web"):
            table = pq.read_table(mixed.workspace.root / shard["measures"]["path"]).to_pylist()
            measures |= {f"{shard['name']}:{row['record']}": row for row in table}
    assert set(found) == {rule.name for rule in RULES}
    assert "corpus filter --subset web --set" in mixed.views["web"].text()
    for rule in RULES:
        card, limit = found[rule.name], 40 if rule.name == "gopher_short_doc" else rule.limit
        values = {name: row[rule.column] for name, row in measures.items()}
        passed = [name for name in values if name not in mixed.refused]
        removed = [name for name in values if mixed.refused.get(name) == rule.name]
        totals = [sum(bars(card, kind).values()) for kind in ("kept", "removed", "other")]
        assert totals == [len(passed), len(removed), len(values) - len(passed) - len(removed)]
        assert card.css_first(".limit").text() == f"limit {limit:,}"
        assert (card.parent.tag == "details") == (not removed)
        within = [name for name in passed if (values[name] <= limit if rule.drops == ">" else values[name] >= limit)]
        for side, its in (("passed", within), ("removed", removed)):
            nearest = sorted(its, key=lambda name: abs(values[name] - limit))[:3]
            assert [name for name, _, _ in shown(card, side)] == nearest
            for name, value, excerpt in shown(card, side):
                assert float(value.replace(",", "")) == pytest.approx(values[name], rel=0.01)
                assert mixed.text(name).startswith(excerpt.rstrip("…↵ ").replace(" ↵ ", "\n"))
    sentences = Counter(row["sentences"] for name, row in measures.items() if mixed.fates[name] == "too_few_sentences")
    assert bars(found["too_few_sentences"], "removed") == {str(value): count for value, count in sentences.items()}


def test_a_step_without_a_limit_shows_some_of_what_it_removed(mixed):
    [(reason, card)] = cards(mixed.views["forum"]).items()
    few = [(name, str(record["stars"])) for name, record in mixed.subsets["forum"].items() if record["stars"] <= 2]
    assert (reason, [(name, value) for name, value, _ in shown(card, "removed")]) == ("where", few[:3])
    assert not cards(mixed.views["books"])


def test_workers_and_batches_do_not_change_the_page(mixed, monkeypatch):
    monkeypatch.setattr(tally.view, "BATCH_ROWS", 23)
    monkeypatch.setattr(tally, "SHARDS_AT_ONCE", 2)
    assert LexborHTMLParser(report(mixed.workspace, executor=Threads(2)).read_text()).html == mixed.page.html


@pytest.mark.parametrize("is_count", [False, True])
@pytest.mark.parametrize("drops", "<>")
def test_no_bin_holds_values_from_both_sides_of_any_limit(drops, is_count):
    rng = random.Random(0)
    for limit in [0, 1, 0.1, 0.67, 2.5, 100_000, 1e-320, 1e308, *(10 ** rng.uniform(-4, 6) for _ in range(30))]:
        near = [0, limit, np.nextafter(limit, 0), np.nextafter(limit, np.inf), limit / 2, min(limit, 1e9) + 1]
        values = np.minimum(near, 1e15).astype(int) if is_count else np.array(near)
        spread = Spread.empty(rule := Rule("", "", "", drops, limit), is_count)
        spread.add(rule, values, np.zeros(len(values), int))
        below = values <= limit if drops == ">" else values < limit
        assert (spread.counts[0, : spread.limit_at].sum(), spread.counts.sum()) == (below.sum(), len(values))
        assert len(spread.borders) < 100


def test_only_a_few_shards_are_read_once_each_and_a_rare_rule_still_has_an_example(tmp_path, monkeypatch):
    shards = [[{"text": article(10 * i + k, 3 + k)} for k in range(5)] for i in range(examples.MAX_QUOTED_SHARDS + 4)]
    shards[-1].append({"text": article(999, 9) + "\nLorem ipsum dolor sit amet."})
    add(workspace := Workspace(tmp_path / "data"), "web", shards)
    filter(workspace, FilterSettings(rules=("fineweb",)))
    read, documents = [], Shard.documents
    monkeypatch.setattr(Shard, "documents", lambda shard: read.append(shard.raw.name) or documents(shard))
    page = page_of(workspace)
    assert "corpus filter --set" in page.text()
    assert len(read) <= examples.MAX_QUOTED_SHARDS
    assert sorted(read) == sorted({cite.text().split(":")[0] for cite in page.css("cite")})
    assert shown(cards(page)["lorem_ipsum"], "removed")[0][0] == f"web-{len(shards) - 1}.jsonl:6"
    assert funnel(page)["Kept"][0] == status(workspace).ledger["kept"]


def test_among_too_many_domains_the_common_ones_stay_within_the_stated_error(tmp_path, monkeypatch):
    hosts = [f"rare{i}.example" if i % 2 else f"common{i % 3}.example" for i in range(300)]
    records = [{"text": "a", "url": f"http://{host}/"} for host in hosts]
    add(workspace := Workspace(tmp_path / "data"), "web", [records[:100], records[100:]])
    monkeypatch.setattr(tally, "MAX_VALUES", 20)
    page = page_of(workspace)
    assert top(page, "domains-kept")[:3] == [(f"common{i}.example", 50, 0) for i in range(3)]
    assert "a count may be short by up to" in page.text()


def test_reasons_domains_and_conditions_stay_text_and_the_users_code_is_not_needed(tmp_path):
    markup = "</td><script>go()</script><img src=x>\"'&lt;"
    records = [
        {"text": f"{markup} \u202e ann@mail.org {n}", "domain": markup, "language": markup, "n": n} for n in range(3)
    ]
    add(workspace := Workspace(tmp_path / "data"), "web", [records])
    (code := tmp_path / "drop.py").write_text(f"def drop(d):\n    return d if d.fields['n'] else {markup!r}")
    where = "n < 2 or domain = '<u>'"
    filter(workspace, FilterSettings(python=(f"{code}:drop",), where=where, mask_pii=True))
    code.unlink()
    page = page_of(workspace)
    assert not page.css("script, img, u, link, [src], [href]")
    assert funnel(page)[markup][0] == 1 and markup in page.css_first(".lead").text()
    assert top(page, "domains-kept") == top(page, "languages") == [(markup, 1, 2)]
    assert shown(cards(page)[markup], "removed")[0][2].startswith(markup)
    assert markup in shown(cards(page)["where"], "removed")[0][1] and f"--where {where}" in page.text()
    assert not any(hidden in page.html for hidden in ("ann@mail.org", "\u202e", str(tmp_path)))


def test_a_stale_dedup_is_left_out_and_a_stale_or_damaged_filter_is_refused(tmp_path):
    add(workspace := Workspace(tmp_path / "data"), "web", [[{"text": text} for text in ("same", "same", "x")]])
    judge(workspace)
    manifest = filter(workspace, FilterSettings(where="bytes > 1")).manifest
    page = page_of(workspace)
    assert funnel(page)["Kept"] == (2, 8) and "dedup is stale" in page.css_first(".notice").text()
    (workspace.root / manifest.shards[0].measures.path).write_bytes(b"PAR1")
    with pytest.raises(CorpusError, match=r"has changed.*corpus filter"):
        report(workspace)
    add(workspace, "more", [[{"text": "new"}]])
    with pytest.raises(CorpusError, match=r"stale.*corpus filter"):
        report(workspace)
