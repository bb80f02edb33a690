from collections import Counter

import pytest
from selectolax.lexbor import LexborHTMLParser

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import TokenizeSettings
from corpus_cli.stages.audit import restore
from corpus_cli.stages.report import findings, report
from corpus_cli.stages.tokenize import tokenize
from tests.support import prose, summary
from tests.twins import brute_force, families, fetched, judge, names, tombstones, true_jaccard

TEXTS = families(0, 400)
SHARDS = [TEXTS[:150], [], TEXTS[150:]]


def page_of(workspace):
    return LexborHTMLParser(report(workspace).read_text(encoding="utf-8"))


def rows(page, table):
    return [[cell.text() for cell in row.css("td")] for row in page.css("table")[table].css("tr")[1:]]


def number(text):
    return int(text.replace(",", ""))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    judge(workspace := fetched(tmp_path_factory.mktemp("report"), SHARDS), threshold=0.75, bands=64)
    tokenize(workspace, TokenizeSettings("bytes"))
    return workspace


@pytest.fixture(scope="module")
def page(workspace):
    return page_of(workspace)


def test_the_ledger_runs_from_records_to_tokens(page):
    removed, ledger = brute_force(TEXTS, threshold=0.75), {name.lstrip("− "): value for name, value in rows(page, 0)}
    tokens = sum(len(text.encode()) + 1 for i, text in enumerate(TEXTS) if i not in removed)
    expected = {"records": 400, "duplicates": len(removed), "kept": 400 - len(removed), "tokens": tokens}
    assert {name: number(ledger[name]) for name in expected} == expected


def test_the_counts_at_other_thresholds_are_those_of_real_runs(page):
    assert [row[0] for row in rows(page, 1)] == ["0.6", "0.7", "0.75", "0.8", "0.9", "0.95", "1"]
    assert page.css_first(".current td").text() == "0.75"
    for threshold, count, _, share in rows(page, 1):
        removed = [TEXTS[i] for i in brute_force(TEXTS, threshold=float(threshold))]
        assert number(count) == len(removed)
        assert share == f"{len(''.join(removed).encode()) / len(''.join(TEXTS).encode()):.1%}"


def test_the_plots_count_every_document(page, workspace):
    def counts(plot, kind):
        return [number(bar.text().split()[-2]) for bar in page.css("svg")[plot].css(f"rect.{kind}")]

    removed = tombstones(workspace)
    kept = Counter(len(text.encode()).bit_length() for name, text in zip(names(SHARDS), TEXTS) if name not in removed)
    assert list(filter(None, counts(0, "kept"))) == [kept[bits] for bits in sorted(kept)]
    assert sum(counts(0, "removed")) == sum(counts(1, "removed")[24:]) == len(removed)
    assert not any(counts(1, "kept")[24:])


def test_the_largest_clusters_are_those_of_the_tombstones(page, workspace):
    sizes = Counter(row["keeper"] for row in tombstones(workspace).values())
    largest = sorted(names(SHARDS), key=lambda name: -sizes[name])[:10]
    assert [(name, number(size)) for name, size, _ in rows(page, 2)] == [(name, sizes[name]) for name in largest]


def test_pairs_from_both_sides_of_the_threshold_stand_side_by_side(page, workspace):
    removed, text, articles = tombstones(workspace), dict(zip(names(SHARDS), TEXTS)), page.css("article")
    shown = [float(article.css_first("h3").text().split()[1]) for article in articles]
    assert shown[:4] == pytest.approx(sorted(float(row["similarity"]) for row in removed.values())[:4], abs=6e-4)
    assert len(shown) == 8 and all(0.7 < value < 0.75 for value in shown[4:])
    for index, article in enumerate(articles):
        keeper, document = (heading.text().split()[0] for heading in article.css("h4"))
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
    assert rows(page, 2)[0][2].startswith(markup)
    assert [side.text().startswith(markup) for side in page.css("article p")] == [True, True]
    assert [mark.text().strip() for mark in page.css("mark")] == ["<b>old</b>", "<u onclick='a'>new"]


def test_a_restored_document_counts_as_kept(tmp_path):
    judge(workspace := fetched(tmp_path, [["same"] * 3]), exact=True)
    restore(workspace, ["0:2"])
    page = page_of(workspace)
    assert {row[1] for row in rows(page, 1)} == {"1"}
    assert rows(page, 2) == [["part-000.jsonl:1", "1", "same"]]


@pytest.mark.parametrize("texts", [[], ["a"]])
def test_a_corpus_without_duplicates_has_a_report(tmp_path, texts):
    judge(workspace := fetched(tmp_path, [texts]))
    assert page_of(workspace).css_first("h1").text() == f"0 of {len(texts)} documents removed"


def test_long_texts_are_read_one_at_a_time_and_give_the_same_page(workspace, page, monkeypatch):
    asked, read_texts = [], findings.read_texts
    monkeypatch.setattr(findings, "MAX_HELD", 0)
    monkeypatch.setattr(findings, "read_texts", lambda *call: asked.append(len(call[-1])) or read_texts(*call))
    assert page_of(workspace).html == page.html
    assert set(asked) == {1}
