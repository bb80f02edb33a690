"""The page's parts: text, numbers, tables and plots. Whatever a user wrote or a corpus holds goes through `text`."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from corpus_cli.core.settings import format_size
from corpus_cli.stages.report.limits import round_step

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 440, 190, 46, 22, 22, 22
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LEGEND = {"kept": "kept", "removed": "removed", "other": "removed by another step"}


def text(value: object) -> str:
    """Control characters are replaced too, since a right-to-left override would reverse the page's own words."""
    return html.escape(_CONTROLS.sub("\ufffd", str(value)))


def name(value: object) -> str:
    return f"<bdi>{text(value).replace('_', '_<wbr>')}</bdi>"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: int) -> str:
    return f'<data value="{count}" title="{abs(count):,} bytes">{format_size(abs(count))}</data>'


def share(part: int, whole: int) -> str:
    """Only none and all are shown as 0% and 100%."""
    if not 0 < part < whole:
        return f"{part / whole:.0%}" if whole else ""
    return "&lt;0.1%" if part < whole / 1000 else "&gt;99.9%" if part > whole * 0.999 else f"{part / whole:.1%}"


def brief(number: float) -> str:
    for unit, mark in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= unit:
            return f"{number / unit:.3g}{mark}"
    return f"{number:.4g}"


def note(markup: str) -> str:
    return f'<p class="note">{markup}</p>' if markup else ""


def legend(**labels: str) -> str:
    return " ".join(f'<span class="key"><i class="{kind}"></i>{label}</span>' for kind, label in labels.items())


def bar(whole: int, start: int = 0, **parts: int) -> str:
    """Stretches side by side, each with its class."""
    scale = 100 / max(1, whole)
    spans = "".join(f'<i class="{kind}" style="width:{part * scale:.2f}%"></i>' for kind, part in parts.items() if part)
    return f'<div class="bar"><span style="width:{start * scale:.2f}%"></span>{spans}</div>'


def row(cells: Iterable[str], kind: str = "") -> str:
    """The cells are markup."""
    return (f'<tr class="{kind}">' if kind else "<tr>") + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def table(kind: str, head: Sequence[str], rows: Iterable[str]) -> str:
    return f'<table class="{kind}"><tr>{"".join(f"<th>{cell}</th>" for cell in head)}</tr>{"".join(rows)}</table>'


def histogram(
    counts: np.ndarray, bins: list[str], ticks: Mapping[Any, str], label: str, line: tuple[float, str] | None = None
) -> str:
    """Stacked bars, from a row of counts for kept documents, one for removed ones, and perhaps one for others.

    `ticks` and `line` are placed by the number of bins to their left. A bar at either end that dwarfs the rest is
    cut short and given its number: most documents score 0 on most rules, and the last bin has no end.
    """
    totals, floor = counts.sum(axis=0).tolist(), HEIGHT - BOTTOM
    inner, tallest = max(totals[1:-1], default=0), max(totals)
    top = max(1, inner * 3 // 2 + 1 if tallest > 4 * inner > 0 else tallest)
    step, scale, parts = (WIDTH - LEFT - RIGHT) / len(totals), (floor - TOP) / top, []
    for value in range(0, top + 1, int(round_step(max(1, top / 4)))):
        y = floor - value * scale
        parts.append(f'<path class="grid" d="M{LEFT} {y:.1f}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{brief(value)}</text>')
    for index, (stack, total) in enumerate(zip(counts.T.tolist(), totals)):
        x, y = LEFT + index * step, float(floor)
        for (kind, fate), count in zip(_LEGEND.items(), stack):
            if count:
                y -= (height := max(1, count * scale * min(1, top / total)))
                parts.append(
                    f'<rect class="{kind}" x="{x + 0.5:.1f}" y="{y:.1f}" width="{step - 1:.1f}" height="{height:.1f}">'
                    f"<title>{bins[index]}: {count:,} {fate}</title></rect>"
                )
        if total > top:
            at, anchor = (x + step + 3, "start") if index < len(totals) / 2 else (x - 3, "end")
            parts.append(f'<path class="break" d="M{x:.1f} {TOP + 14}l{step:.1f} -4"/>')
            parts.append(f'<text x="{at:.1f}" y="{TOP + 10}" text-anchor="{anchor}">{total:,}</text>')
    for place, tick in ticks.items():
        parts.append(f'<text x="{LEFT + place * step:.1f}" y="{HEIGHT - 6}" text-anchor="middle">{tick}</text>')
    if line:
        x = LEFT + line[0] * step
        parts.append(f'<path class="threshold" d="M{x:.1f} {TOP - 6}V{floor + 3}"/>')
        anchor = "end" if x > WIDTH - 60 else "middle"
        parts.append(f'<text class="limit" x="{x:.1f}" y="11" text-anchor="{anchor}">{line[1]}</text>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
