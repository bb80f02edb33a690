"""The page's part on a subset's filter: each rule with its histogram and the documents either side of its limit."""

import numpy as np

from corpus_cli.core.filter_settings import FilterSettings
from corpus_cli.core.manifest import FilterManifest
from corpus_cli.stages.filter.rules.table import Rule
from corpus_cli.stages.report.examples import MAX_QUOTED_SHARDS, Example, nearest
from corpus_cli.stages.report.funnel import MAX_REASONS, losses
from corpus_cli.stages.report.limits import Spread, in_force
from corpus_cli.stages.report.markup import brief, counted, histogram, legend, name, note, share, text
from corpus_cli.stages.report.quotes import Quotes
from corpus_cli.stages.report.tally import Fate, Tally

MIN_BINS = 10


def _number(value: float, limit: float | None = None) -> str:
    """With as many digits as tell it from the limit."""
    if float(value).is_integer() and value < 1e15:
        return f"{int(value):,}"
    if limit is None:
        return repr(value)
    side = np.sign(value - limit)
    shown = (f"{value:.{digits}g}" for digits in range(3, 18))
    return next(each for each in shown if np.sign(float(each) - limit) == side)


def _plot(rule: Rule, spread: Spread) -> str:
    starts, at = [0.0, *spread.borders], spread.limit_at
    if spread.is_count:
        bins = [_number(a) + f" to {_number(b - 1)}" * (b - 1 > a) for a, b in zip(starts, spread.borders)]
    else:
        bins = [f"{_number(a)} to {_number(b)}" for a, b in zip(starts, spread.borders)]
    bins.append(f"{_number(starts[-1])} and more")
    used = [*np.flatnonzero(spread.counts.sum(axis=0)).tolist(), at - 1, at]
    first = min(used)
    end = min(max(max(used) + 1, first + MIN_BINS), len(bins))
    every = next(every for every in (1, 2, 3, 5, 10, 20) if end - first <= 8 * every)
    # A count stands under the middle of the bin that it starts, so that 0 lies left of the limit 0.
    ticks = {i - first + spread.is_count / 2: brief(starts[i]) for i in range(first, end) if (i - at) % every == 0}
    if end == len(bins):
        clear = {i: tick for i, tick in ticks.items() if end - first - i >= every}
        ticks = clear | {end - first - 0.5: brief(starts[-1]) + "+"}
    line = at - first, f"limit {_number(rule.limit)}"
    return histogram(spread.counts[:, first:end], bins[first:end], ticks, f"Documents by {rule.column}", line)


def _examples(side: str, title: str, examples: list[Example], limit: float | None, quotes: Quotes) -> str:
    items = "".join(
        f"<li><b>{name(value) if isinstance(value, str) else _number(value, limit)}</b> <cite>{text(place)}</cite>"
        f'<p dir="auto">{text(quotes.excerpts[place])}</p></li>'
        for _, place, value in examples
    )
    return f'<div class="side-{side}"><h4>{title}</h4>{f"<ul>{items}</ul>" if items else note("None to show.")}</div>'


def _steps(steps: FilterSettings) -> str:
    """As flags, less the hashes that stand for files."""
    flags = {
        "block-urls": steps.block_urls and f"({counted(len(steps.block_urls), 'list')})",
        "normalize": steps.normalize,
        "language": steps.language_model and (",".join(steps.language) or "any"),
        "rules": ",".join(steps.rules),
        "stop-words": ",".join(steps.stop_words),
        "python": " ".join(function.partition(":")[2] for function in steps.python),
        "classifier": " ".join(classifier.partition("=")[0] for classifier in steps.classifier),
        "where": steps.where,
    }
    given = [f"--{flag} {value}" for flag, value in flags.items() if value]
    given += [f"--set {change.removesuffix('.0')}" for change in steps.set] + ["--mask-pii"] * steps.mask_pii
    return " ".join(f"<code>{text(flag)}</code>" for flag in given)


def rules_section(filtered: FilterManifest, subset: str, tally: Tally, quotes: Quotes) -> str:
    if (steps := filtered.steps.of(subset)) == FilterSettings():
        return ""
    rules, examples = {rule.name: rule for rule in in_force(steps).rules}, nearest(tally.examples)

    def card(reason: str) -> str:
        count, rule = tally.documents[Fate("filter", reason)], rules.get(reason)
        title = f"{name(reason)} <small>"
        title += f"removed {count:,} ({share(count, tally.documents.total())})" if count else "removed none"
        sides = {side: examples.get((reason, side), []) for side in ("passed", "removed")}
        if not rule:
            first = _examples("removed", "Some of them", sides["removed"], None, quotes)
            return f'<div class="rule plain"><h3>{title}</small></h3>{first}</div>'
        title += f" with <code>{rule.column} {text(rule.drops)} {_number(rule.limit)}</code>"
        parts = [
            _examples(side, f"{side.title()}, nearest the limit", its, rule.limit, quotes)
            for side, its in sides.items()
        ]
        plot = _plot(rule, tally.spreads[rule]) if rule in tally.spreads else ""
        in_order = "".join(parts if rule.drops == ">" else parts[::-1])  # As in the plot.
        return f'<div class="rule"><h3>{title}</small></h3><div>{plot}</div>{in_order}</div>'

    active = [fate.reason for fate in losses(tally) if fate.stage == "filter"]
    shown = [reason for index, reason in enumerate(active) if index < MAX_REASONS or reason in rules]
    cards = "".join(map(card, shown))
    if idle := [reason for reason in rules if reason not in active]:
        summary = f"{counted(len(idle), 'rule')} removed nothing"
        cards += f'<details class="idle"><summary>{summary}</summary>{"".join(map(card, idle))}</details>'
    notes = legend(kept="passed the filter", removed="removed by this rule", other="removed by another") * bool(rules)
    if cards:
        notes += " Excerpts show the text after edits."
        if tally.counts["shards"] > MAX_QUOTED_SHARDS:
            notes += f" They come from up to {MAX_QUOTED_SHARDS} of the shards; the plots count all."
    if rules:
        flag = f" --subset {text(subset)}" if filtered.settings.own(subset) else ""
        notes += f" Move a limit with <code>corpus filter{flag} --set RULE=VALUE</code>."
    return f"<section><h2>The filter</h2><p>{_steps(steps)}</p>{note(notes)}{cards}</section>"
