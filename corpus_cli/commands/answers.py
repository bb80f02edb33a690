"""What `show`, `explain`, `find` and `stats` found, as text. Only a document's own text may take several lines."""

from typing import TYPE_CHECKING, Any

import msgspec

from corpus_cli.core.settings import format_size

if TYPE_CHECKING:
    from corpus_cli.stages.looking.answers import Explanation, Shown
    from corpus_cli.stages.looking.find import Found
    from corpus_cli.stages.looking.stats import Row, Stats

MAX_VALUE, MAX_CELL = 400, 60  # Characters.
MAX_LISTED = 20


def as_builtins(answer: Any) -> Any:
    """A value that JSON has no type for, such as pandas' timestamp, becomes text."""
    return msgspec.to_builtins(answer, enc_hook=str, str_keys=True)


def _line(value: Any, most: int = MAX_VALUE) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    plain = as_builtins(value)
    text = plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()
    return " ".join(text[:most].split()) + "…" * (len(text) > most)


def _failure(rule: str | None, value: Any, limit: Any, entry: str | None) -> str:
    if limit is None:
        return f"{rule}, the reason that your function gave"
    if rule == "blocked_url":
        return f"{rule}: {value} is blocked by {limit}" + (f", which says {_line(entry)}" if entry else "")
    if rule == "where":
        return f"{rule}: {limit} does not hold" + f", as it has {value}" * (value is not None)
    if rule == "language":
        return f"{rule}: it is {value}, not one of {limit}"
    return f"{rule}: its value is {_line(value)}, and the limit is {_line(limit)}"


def _passages(answer: "Explanation") -> list[str]:
    lines = []
    if cuts := answer.cuts[:MAX_LISTED]:
        what = (
            f"Lines cut, {answer.cut_share:.0%} of its text" if answer.verdict != "repeated_passages" else "The lines"
        )
        lines += _section(f"{what}, each with its first holder:", [(cut.holder, cut.text) for cut in cuts])
        lines += [f"  and more: `corpus show` has all {answer.cut_count:,}"] * (answer.cut_count > len(cuts))
    if held := answer.holds_for[:MAX_LISTED]:
        lines += ["", f"Later documents that lost lines which it holds first: {answer.holds_for_count:,}"]
        lines += [f"  {name}  {count:,} {'line' if count == 1 else 'lines'}" for name, count in held]
        lines += ["  and more"] * (answer.holds_for_count > len(held))
    return lines


def explanation_text(answer: "Explanation") -> str:
    keeper = "has since been removed by hand" if answer.keeper_removed_by_hand else "was kept"
    if answer.keeper_removed_for_passages:
        keeper = "was then removed for its repeated passages"
    verdicts = {
        "kept": "was kept.",
        "restored": "was brought back with `corpus restore`.",
        "removed_by_hand": "was removed by hand, with `corpus remove`.",
        "skipped": f"was skipped: {answer.reason}.",
        "filtered": f"was removed by the rule {_failure(answer.reason, answer.value, answer.limit, answer.entry)}.",
        "contaminated": f"was removed as contaminated: it shares a run of words with {answer.item}.",
        "repeated_passages": f"was removed: {answer.cut_share:.0%} of it is lines that earlier kept documents hold.",
        "duplicate": f"was removed as a duplicate of {answer.keeper}, which {keeper}.",
    }
    lines = [f"{answer.document} {verdicts[answer.verdict]}"]
    if answer.removed_by_hand and answer.verdict != "removed_by_hand":
        lines.append("It was also removed by hand, so it stays out under any settings.")
    if answer.also_fails:
        lines.append("It would also fail:" if answer.verdict == "filtered" else "The filter would remove it by:")
        lines += [f"  {_failure(each.rule, each.value, each.limit, each.entry)}" for each in answer.also_fails]
    lines.append(f"Source: {answer.source}")
    if answer.excerpt:
        lines.append(f"Text: {_line(answer.excerpt)}")
    if answer.item:
        lines.append(f"Shared words: {_line(answer.shared_words or 'unknown, as the evaluation set has changed')}")
    if answer.keeper:
        lines.append(f"Similarity: {answer.similarity:.3f} as judged; {answer.jaccard:.3f} by true Jaccard")
        lines += ["", f"--- {answer.keeper}", f"+++ {answer.document}", *(answer.diff or ["Their words are the same."])]
    if answer.displaced:
        shown = answer.displaced[:MAX_LISTED]
        lines += ["", f"It displaced {answer.displaced_count:,}:", *(f"  {name}  {value:.3f}" for name, value in shown)]
        lines += ["  and more, listed in manifests/tombstones.csv"] * (answer.displaced_count > len(shown))
    return "\n".join(lines + _passages(answer))


def _section(title: str, pairs: list[tuple[Any, Any]]) -> list[str]:
    width = max((len(_line(name, MAX_CELL)) for name, _ in pairs), default=0)
    rows = [f"  {_line(name, MAX_CELL):<{width}}  {_line(value)}" for name, value in pairs]
    return ["", title, *rows] if rows else []


def _message_text(message: dict[str, Any]) -> str:
    others = [f"  {_line(key)}: {_line(value)}" for key, value in message.items() if key not in ("role", "content")]
    return "\n".join(filter(None, [f"[{_line(message['role'])}]", *others, message["content"]]))


def shown_text(shown: "Shown") -> str:
    why = f" ({shown.reason})" if shown.reason else f" of {shown.keeper}" if shown.keeper else ""
    lines = [f"{shown.document}: {shown.verdict.replace('_', ' ')}{why}", f"Source: {shown.source}"]
    lines += _section("Fields", list(shown.fields.items()))
    lines += _section("Measures", list(shown.measures.items()))
    lines += _section("Cut", [(f"held by {cut.holder}" if cut.holder else cut.rule, cut.text) for cut in shown.cuts])
    lines += _section("Masked", [(masked.text, f"is now {masked.replacement}") for masked in shown.masked])
    title = "Text" if shown.original is None else "Text, as edited (--json also has the original)"
    text = "\n\n".join(map(_message_text, shown.messages)) if shown.messages else shown.text
    return "\n".join([*lines, "", title, text.replace("\r\n", "\n")])


def found_text(found: "Found") -> str:
    return f"{found.document}{f'  [{found.reason}]' if found.reason else ''}  {found.excerpt}"


def stats_text(stats: "Stats", by: str) -> str:
    def cells(label: str, row: "Row") -> tuple[str, str, str, str]:
        return label, f"{row.documents:,}", format_size(row.bytes), "-" if row.tokens is None else f"{row.tokens:,}"

    rows = [(_line(by, MAX_CELL), "documents", "bytes", "tokens")]
    rows += [cells(_line(row.value, MAX_CELL), row) for row in stats.rows]
    rows += [cells(f"all {stats.values:,} values", stats.total)] * (stats.values != 1)
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    lines = ["   ".join([label.ljust(first), *map(str.rjust, rest, widths)]) for label, *rest in rows]
    more = stats.values - len(stats.rows)
    return "\n".join(lines + [f"{more:,} smaller values are not shown; raise --limit for them."] * bool(more))
