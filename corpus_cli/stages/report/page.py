"""The report's HTML. It has no script and loads nothing, and all text from the corpus is escaped."""

import re
from html import escape
from pathlib import Path

import numpy as np

from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.settings import format_size
from corpus_cli.stages.audit import Place
from corpus_cli.stages.dedup.shingles import jaccard
from corpus_cli.stages.diff import Stretch, compare, shorten
from corpus_cli.stages.report.findings import SIMILARITY_BINS, Findings, Pair

WIDTH, HEIGHT, LEFT, BOTTOM = 520, 200, 52, 24
CONTEXT, MAX_MARKED, MAX_STRETCHES = 160, 400, 16
LOSSES = ("blank", "bad", "duplicates", "contaminated")


def _table(head: list[str], rows: list[list[str]], current: int | None = None) -> str:
    """The cells are plain text."""
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in head) + "</tr>"]
    for index, row in enumerate(rows):
        mark = ' class="current"' if index == current else ""
        lines.append(f"<tr{mark}>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>")
    return f"<table>{''.join(lines)}</table>"


def _label(name: str) -> str:
    return "− " * (name in LOSSES) + name.replace("_", " ")


def _brief(count: int) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count:,}"


def _histogram(counts: np.ndarray, edges: list[str], every: int, line: float | None = None) -> str:
    """Stacked bars of kept and removed documents. `edges` label the bins' borders."""
    top, step, floor = max(1, int(counts.sum(axis=0).max())), (WIDTH - LEFT - 24) / counts.shape[1], HEIGHT - BOTTOM
    scale, parts = (floor - 16) / top, []
    tick = next(digit * 10**power for power in range(10) for digit in (1, 2, 5) if 5 * digit * 10**power >= top)
    for value in range(0, top + 1, tick):
        y = floor - value * scale
        parts.append(f'<path class="grid" d="M{LEFT} {y:.1f}H{WIDTH - 24}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{_brief(value)}</text>')
    for index, (kept, removed) in enumerate(counts.T.tolist()):
        for kind, count, below in (("kept", kept, 0), ("removed", removed, kept)):
            parts.append(
                f'<rect class="{kind}" x="{LEFT + index * step + 1:.1f}" y="{floor - (below + count) * scale:.1f}" '
                f'width="{step - 2:.1f}" height="{count * scale:.1f}">'
                f"<title>{edges[index]} to {edges[index + 1]}: {count:,} {kind}</title></rect>"
            )
    for index in range(0, len(edges), every):
        parts.append(f'<text x="{LEFT + index * step:.1f}" y="{HEIGHT - 6}" text-anchor="middle">{edges[index]}</text>')
    if line is not None:
        parts.append(f'<path class="threshold" d="M{LEFT + line * step:.1f} 8V{floor}"/>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def _lengths(findings: Findings) -> str:
    used = np.flatnonzero(findings.lengths.sum(axis=0)).tolist() or [0]
    edges = [format_size(2**power).replace(".0", "") for power in range(used[0], used[-1] + 2)]
    return _histogram(findings.lengths[:, used[0] : used[-1] + 1], edges, every=1 + len(edges) // 8)


def _side(stretches: list[Stretch], texts: list[str], place: Place, label: str) -> str:
    parts = []
    for stretch, text in zip(stretches[:MAX_STRETCHES], texts):
        shown = escape(shorten(text, CONTEXT if stretch.same else MAX_MARKED))
        parts.append(shown if stretch.same else re.sub(r"\S(.*\S)?", r"<mark>\g<0></mark>", shown))
    more = " …" * (len(stretches) > MAX_STRETCHES)
    return f'<div><h4>{escape(str(place))} · {label}</h4><p dir="auto">{"".join(parts)}{more}</p></div>'


def _pair(pair: Pair, findings: Findings, width: int, fate: str) -> str:
    texts = findings.text(pair.keeper), findings.text(pair.document)
    stretches = compare(*texts)
    old = _side(stretches, [stretch.old for stretch in stretches], pair.keeper, "earlier, kept")
    new = _side(stretches, [stretch.new for stretch in stretches], pair.document, fate)
    title = f"Similarity {pair.similarity:.3f} as judged, {jaccard(*texts, width):.3f} by true Jaccard"
    return f'<article><h3>{title}</h3><div class="two">{old}{new}</div></article>'


def render(dedup: DedupManifest, ledger: dict[str, int], findings: Findings) -> str:
    settings, documents = dedup.settings, max(1, dedup.documents)
    lines = [
        [_label(name), format_size(value) if name.endswith("bytes") else f"{value:,}"] for name, value in ledger.items()
    ]
    at = [
        [f"{threshold:g}", f"{count:,}", f"{count / documents:.1%}", f"{share:.1%}"]
        for threshold, (count, share) in findings.duplicates_at.items()
    ]
    current = list(findings.duplicates_at).index(settings.threshold)
    clusters = [
        [str(place), f"{size:,}", " ".join(findings.text(place)[:2000].split())[:200]]
        for size, place in findings.clusters
    ]
    edges = [f"{index / SIMILARITY_BINS:.3g}" for index in range(SIMILARITY_BINS + 1)]
    removed = "".join(_pair(pair, findings, settings.shingle_width, "removed") for pair in findings.barely_removed)
    kept = "".join(_pair(pair, findings, settings.shingle_width, "also kept") for pair in findings.barely_kept)
    none = "<p>None.</p>"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>corpus report</title><style>{Path(__file__).with_name("style.css").read_text()}</style></head><body>
<h1>{dedup.removed:,} of {dedup.documents:,} documents removed</h1>
<p class="note">Manifest {dedup.sha256[:16]} · shingles of {settings.shingle_width} words · threshold
{settings.threshold:g} · {settings.num_perm} permutations in {settings.bands} bands{" · exact" * settings.exact}</p>
<div class="two">
<section><h2>Ledger</h2>{_table(["From records to tokens", "Count"], lines)}</section>
<section><h2>At other thresholds</h2>
{_table(["Threshold", "Duplicates", "Of documents", "Of bytes"], at, current)}
<p class="note">Each row is a whole run of the rule, with these bands.
Apply one with <code>corpus dedup --threshold</code>.</p></section>
<section><h2>Document lengths</h2>{_lengths(findings)}
<p class="note"><i class="kept"></i> kept <i class="removed"></i> removed</p></section>
<section><h2>Similarity to the nearest earlier keeper</h2>
{_histogram(findings.similarities, edges, 8, settings.threshold * SIMILARITY_BINS)}
<p class="note">Of documents that share a band with one. The line is the threshold.</p></section>
</div>
<section class="clusters"><h2>Largest clusters</h2>
{_table(["Keeper", "Displaced", "Its text begins"], clusters) if clusters else none}</section>
<section><h2>Removed, nearest the threshold</h2>
{removed or none}</section>
<section><h2>Kept, nearest the threshold</h2>
{kept or none}</section>
</body></html>
"""
