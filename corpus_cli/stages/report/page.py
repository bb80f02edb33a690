"""The report's HTML. It has no script and loads nothing, and all text from the corpus is escaped."""

from html import escape
from pathlib import Path

import numpy as np

from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.settings import format_size
from corpus_cli.stages.audit import compare_words
from corpus_cli.stages.report.findings import SIMILARITY_BINS, Findings, Pair

WIDTH, HEIGHT, LEFT, BOTTOM = 520, 220, 52, 24
CONTEXT, MOST_MARKED, MOST_STRETCHES, LONGEST_STRETCH = 14, 60, 16, 600


def _table(head: list[str], rows: list[list[str]], current: int | None = None) -> str:
    """The cells are plain text."""
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in head) + "</tr>"]
    for index, row in enumerate(rows):
        mark = ' class="current"' if index == current else ""
        lines.append(f"<tr{mark}>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>")
    return f"<table>{''.join(lines)}</table>"


def _histogram(counts: np.ndarray, edges: list[str], every: int, line: float | None = None) -> str:
    """Stacked bars of kept and removed documents. `edges` label the bins' borders."""
    top, step, floor = max(2, int(counts.sum(axis=0).max())), (WIDTH - LEFT - 24) / counts.shape[1], HEIGHT - BOTTOM
    scale, parts = (floor - 16) / top, []
    for value in (0, top // 2, top):
        y = floor - value * scale
        parts.append(f'<path class="grid" d="M{LEFT} {y:.1f}H{WIDTH - 24}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{value:,}</text>')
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


def _pair(pair: Pair, findings: Findings, fate: str) -> str:
    stretches = compare_words(findings.texts[pair.keeper], findings.texts[pair.document])
    sides = []
    for side, place, label in ((1, pair.keeper, "earlier, kept"), (2, pair.document, fate)):
        parts = []
        for stretch in stretches[:MOST_STRETCHES]:
            same, words = stretch[0], stretch[1] if side == 1 else stretch[2]
            most = CONTEXT if same else MOST_MARKED // 2
            shown = words if len(words) <= 2 * most else [*words[:most], "…", *words[-most:]]
            text = escape(" ".join(shown)[:LONGEST_STRETCH])
            parts.append(text if same or not text else f"<mark>{text}</mark>")
        more = " …" * (len(stretches) > MOST_STRETCHES)
        sides.append(f'<div><h4>{escape(str(place))} · {label}</h4><p dir="auto">{" ".join(parts)}{more}</p></div>')
    return f'<article><h3>Similarity {pair.similarity:.3f}</h3><div class="two">{"".join(sides)}</div></article>'


def render(dedup: DedupManifest, ledger: dict[str, int], findings: Findings) -> str:
    settings, documents = dedup.settings, max(1, dedup.documents)
    lines = [
        [name.replace("_", " "), format_size(value) if name.endswith("bytes") else f"{value:,}"]
        for name, value in ledger.items()
    ]
    at = [[f"{t:g}", f"{count:,}", f"{count / documents:.2%}"] for t, count in findings.duplicates_at.items()]
    clusters = [
        [str(place), f"{size:,}", " ".join(findings.texts[place][:2000].split())[:200]]
        for size, place in findings.clusters
    ]
    edges = [f"{index / SIMILARITY_BINS:.3g}" for index in range(SIMILARITY_BINS + 1)]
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
{_table(["Threshold", "Duplicates", "Share"], at, list(findings.duplicates_at).index(settings.threshold))}
<p class="note">Each row is a whole run of the rule. Apply one with <code>corpus dedup --threshold</code>.</p></section>
<section><h2>Document lengths</h2>{_lengths(findings)}
<p class="note"><i class="kept"></i> kept <i class="removed"></i> removed</p></section>
<section><h2>Similarity to the nearest earlier keeper</h2>
{_histogram(findings.similarities, edges, 8, settings.threshold * SIMILARITY_BINS)}
<p class="note">Documents that share no band with a keeper are left out. The line is the threshold.</p></section>
</div>
<section class="clusters"><h2>Largest clusters</h2>
{_table(["Keeper", "Displaced", "Its text begins"], clusters) if clusters else none}</section>
<section><h2>Removed, nearest the threshold</h2>
{"".join(_pair(pair, findings, "removed") for pair in findings.barely_removed) or none}</section>
<section><h2>Kept, nearest the threshold</h2>
{"".join(_pair(pair, findings, "also kept") for pair in findings.barely_kept) or none}</section>
</body></html>
"""
