"""The page's part on dedup: other thresholds, the largest clusters, and the pairs nearest the threshold."""

import re
from itertools import pairwise

from corpus_cli.core.settings import DedupSettings
from corpus_cli.stages.dedup.shingles import jaccard
from corpus_cli.stages.diff import Stretch, compare, shorten
from corpus_cli.stages.looking.names import Place
from corpus_cli.stages.report.findings import SIMILARITY_BINS, Findings, Pair
from corpus_cli.stages.report.markup import histogram, legend, note, row, table, text
from corpus_cli.stages.report.quotes import Quotes

CONTEXT, MAX_MARKED, MAX_STRETCHES = 160, 400, 16


def _side(stretches: list[Stretch], texts: list[str], place: Place, label: str) -> str:
    parts = []
    for stretch, part in zip(stretches[:MAX_STRETCHES], texts):
        shown = text(shorten(part, CONTEXT if stretch.same else MAX_MARKED))
        parts.append(shown if stretch.same else re.sub(r"\S(.*\S)?", r"<mark>\g<0></mark>", shown))
    more = " …" * (len(stretches) > MAX_STRETCHES)
    return f'<div><h4>{text(place)} · {label}</h4><p dir="auto">{"".join(parts)}{more}</p></div>'


def _pair(pair: Pair, quotes: Quotes, settings: DedupSettings, fate: str) -> str:
    texts = quotes.text(pair.keeper), quotes.text(pair.document)
    stretches = compare(*texts)
    old = _side(stretches, [stretch.old for stretch in stretches], pair.keeper, "earlier, kept")
    new = _side(stretches, [stretch.new for stretch in stretches], pair.document, fate)
    true = jaccard(*texts, settings.shingle_width, settings.keep_symbols)
    title = f"Similarity {pair.similarity:.3f} as judged, {true:.3f} by true Jaccard"
    return f'<article><h4 class="pair">{title}</h4><div class="two">{old}{new}</div></article>'


def _similarities(findings: Findings, threshold: float) -> str:
    edges = [f"{index / SIMILARITY_BINS:.3g}" for index in range(SIMILARITY_BINS + 1)]
    bins, ticks = [f"{a} to {b}" for a, b in pairwise(edges)], dict(list(enumerate(edges))[::8])
    line = threshold * SIMILARITY_BINS, f"threshold {threshold:g}"
    return histogram(findings.similarities, bins, ticks, "Documents by similarity", line)


def duplicates_section(findings: Findings | None, quotes: Quotes) -> str:
    if not findings:
        why = "Clusters and pairs are not shown, as an evaluation set is no longer where dedup found it."
        return f'<section><h2>Duplicates</h2><p class="notice">{why}</p></section>'
    settings, documents = findings.dedup.settings, max(1, findings.dedup.documents)
    at = [
        row(
            [f"{threshold:g}", f"{count:,}", f"{count / documents:.1%}", f"{share:.1%}"],
            "current" * (threshold == settings.threshold),
        )
        for threshold, (count, share) in findings.duplicates_at.items()
    ]
    parts = []
    if clusters := [row([text(at), f"{size:,}", text(quotes.excerpts[at])]) for size, at in findings.clusters]:
        parts += ["<h3>Largest clusters</h3>", table("clusters", ["Keeper", "Displaced", "Its text begins"], clusters)]
    sides = ("Removed", findings.barely_removed, "removed"), ("Kept", findings.barely_kept, "also kept")
    for title, pairs, fate in sides:
        parts += [f"<h3>{title}, nearest the threshold</h3>"] * bool(pairs)
        parts += [_pair(pair, quotes, settings, fate) for pair in pairs]
    flags = {"exact": settings.exact, "within subsets": settings.within_subsets, "with symbols": settings.keep_symbols}
    return f"""<section id="duplicates"><h2>Duplicates</h2>
<p class="note">Of the {findings.dedup.documents:,} documents that reached dedup · shingles of {settings.shingle_width}
words · {settings.num_perm} permutations in {settings.bands} bands{"".join(f" · {f}" for f in flags if flags[f])}</p>
<div class="two"><div><h3>At other thresholds</h3>
{table("thresholds", ["Threshold", "Duplicates", "Of documents", "Of bytes"], at)}
{note("Each row is a whole run of the rule, with these bands. Apply one with <code>corpus dedup --threshold</code>.")}
</div><div><h3>Similarity to the nearest earlier keeper</h3>{_similarities(findings, settings.threshold)}
{note(legend(kept="kept", removed="removed") + " Of documents that share a band with one.")}</div></div>
{"".join(parts)}</section>"""
