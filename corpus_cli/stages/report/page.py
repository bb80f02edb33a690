"""The report's HTML: the headline, the funnel, each subset, and dedup. It has no script and loads nothing."""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

from corpus_cli.core.chain import CURRENT, OFF
from corpus_cli.core.ledger import Ledger
from corpus_cli.core.manifest import FilterManifest
from corpus_cli.core.settings import format_size
from corpus_cli.stages.report.duplicates import duplicates_section
from corpus_cli.stages.report.findings import Findings
from corpus_cli.stages.report.funnel import funnel, label, losses, text_bytes
from corpus_cli.stages.report.markup import bar, counted, histogram, legend, name, note, row, share, size, table
from corpus_cli.stages.report.quotes import Quotes
from corpus_cli.stages.report.rules import rules_section
from corpus_cli.stages.report.tally import KEPT, Commonest, Tally
from corpus_cli.stages.status import Status

TOP = 10


def _kept(tally: Tally) -> str:
    return f"{tally.documents[KEPT]:,} of {counted(tally.documents.total(), 'document')} kept"


def _amount(tally: Tally, ledger: Ledger) -> str:
    tokens = f", in {counted(ledger['tokens'], 'token')}" if "tokens" in ledger else ""
    return f"{size(tally.bytes[KEPT])} of {size(text_bytes(tally))} of text{tokens}"


def _headline(tally: Tally, status: Status) -> str:
    largest = [f"{label(fate)} ({share(tally.documents[fate], tally.documents.total())})" for fate in losses(tally)[:3]]
    lead = f"{_amount(tally, status.ledger)}." + f" The largest losses: {', '.join(largest)}." * bool(largest)
    waiting = [f"{stage} is {its.state}" for stage, its in status.stages.items() if its.state not in (CURRENT, OFF)]
    notice = f'<p class="notice">Not counted here: {", ".join(waiting)}. Next, run <code>{status.next}</code>.</p>'
    return f'<h1>{_kept(tally)}</h1><p class="lead">{lead}</p>{notice * bool(waiting)}'


def _top(title: str, kind: str, group: Commonest, ranking: Counter[str]) -> str:
    if not (values := sorted(+ranking, key=lambda value: (-ranking[value], value))[:TOP]):
        return ""
    counts = [(value, group.kept[value], group.removed[value]) for value in values]
    most = max(kept + removed for _, kept, removed in counts)
    rows = [
        row([name(value), f"{kept:,}", f"{removed:,}", bar(most, kept=kept, removed=removed)])
        for value, kept, removed in counts
    ]
    caveat = f"There are too many to track them all, so a count may be short by up to {group.error:,}."
    listed = table(f"top {kind}", ["", "Kept", "Removed", ""], rows)
    return f"<div><h3>{title}</h3>{listed}{note(caveat * bool(group.error))}</div>"


def _lengths(tally: Tally) -> str:
    used = np.flatnonzero(tally.lengths.sum(axis=0)).tolist() or [0]
    edges = [format_size(2**power).replace(".0", "") for power in range(used[0], used[-1] + 2)]
    bins, ticks = [f"{a} to {b}" for a, b in pairwise(edges)], dict(list(enumerate(edges))[:: 1 + len(edges) // 7])
    plot = histogram(tally.lengths[:, used[0] : used[-1] + 1], bins, ticks, "Documents by length")
    key = note(legend(kept="kept", removed="removed"))
    return f'<div class="lengths"><h3>Lengths, before edits</h3>{plot}{key}</div>'


def _overview(tally: Tally, ledger: Ledger) -> str:
    domains, languages = tally.groups["domain"], tally.groups["language"]
    return f"""<section><h2>From records to tokens</h2>{funnel(tally, ledger)}</section>
<section><h2>What is in it</h2><div class="two">{_lengths(tally)}
{_top("Languages", "languages", languages, languages.kept + languages.removed)}
{_top("Domains with the most kept", "domains-kept", domains, domains.kept)}
{_top("Domains with the most removed", "domains-removed", domains, domains.removed)}</div></section>"""


def _subset(subset: str, tally: Tally, ledger: Ledger, rules: str) -> str:
    kept, documents = tally.documents[KEPT], tally.documents.total()
    summary = f"<b>{name(subset)}</b> <span>{_kept(tally)}: {_amount(tally, ledger)}</span>"
    shares = bar(documents, kept=kept, removed=documents - kept)
    return f'<details class="subset"><summary>{summary}{shares}</summary>{_overview(tally, ledger)}{rules}</details>'


def render(
    status: Status,
    filtered: FilterManifest | None,
    tallies: dict[str, Tally],
    findings: Findings | None,
    quotes: Quotes,
    passages: str,
) -> str:
    whole = Tally()
    for tally in tallies.values():
        whole.add(tally)
    rules = {
        subset: rules_section(filtered, subset, tally, quotes) if filtered else "" for subset, tally in tallies.items()
    }
    body = _overview(whole, status.ledger)
    if len(tallies) > 1:
        views = "".join(_subset(each, tally, status.subsets[each], rules[each]) for each, tally in tallies.items())
        hint = note("Open one for its own funnel, domains and rules.")
        body = f'<section><h2>Subsets</h2>{hint}{views}</section><div id="all">{body}</div>'
    else:
        body = f'<div id="all">{body}</div>{"".join(rules.values())}'
    hashes = [
        f"{stage} {sha256[:16]}"
        for stage, its in status.stages.items()
        if its.state == CURRENT and (sha256 := its.manifest_sha256)
    ]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>corpus report</title><style>{Path(__file__).with_name("style.css").read_text()}</style></head><body>
{_headline(whole, status)}
{body}
{duplicates_section(findings, quotes) if status.stages["dedup"].state == CURRENT else ""}{passages}
<footer>{note("Manifests: " + " · ".join(hashes))}</footer>
</body></html>
"""
