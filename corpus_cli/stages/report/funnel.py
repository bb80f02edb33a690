"""The funnel from records to tokens. In both columns, each total is the one above it less the rows between."""

from corpus_cli.core.ledger import Ledger
from corpus_cli.stages.report.markup import bar, counted, name, note, row, share, size, table
from corpus_cli.stages.report.tally import BY_HAND, KEPT, Fate, Tally

MAX_REASONS = 50  # More than the rules have. A function may give thousands.
_LABELS = {
    Fate("dedup", "duplicate"): "duplicates",
    Fate("dedup", "repeated_passages"): "mostly repeated passages",
    BY_HAND: "removed by hand",
}
_MASKED = {"emails": "e-mail addresses masked", "ip_addresses": "IP addresses masked"}


def text_bytes(tally: Tally) -> int:
    """Of all documents as they came."""
    return tally.bytes.total() + tally.counts["cut"] + tally.counts["passages"]


def losses(tally: Tally) -> list[Fate]:
    """The largest first."""
    return sorted((+tally.documents).keys() - {KEPT}, key=lambda fate: (-tally.documents[fate], fate))


def label(fate: Fate) -> str:
    return _LABELS.get(fate) or name(fate.reason)


def _notes(tally: Tally, ledger: Ledger) -> str:
    counts = tally.counts
    notes = f"From {counted(counts['shards'], 'shard')}, {size(counts['raw_bytes'])} as stored."
    if any(fate.stage == "filter" for fate in tally.documents):
        notes += " A document counts under the first rule that removes it."
    if cuts := [
        f"{count:,} {_MASKED.get(column) or 'cut by ' + column.removeprefix('cut_')}"
        for column, count in (+tally.cuts).most_common()
    ]:
        notes += f" Edits to the documents that passed: {', '.join(cuts)}."
    if "validation_tokens" in ledger:
        held_out = counted(ledger["validation_documents"], "document"), counted(ledger["validation_tokens"], "token")
        notes += f" Held out for validation: {' and '.join(held_out)}."
    return note(notes)


def funnel(tally: Tally, ledger: Ledger) -> str:
    counts, documents, whole = tally.counts, tally.documents.total(), text_bytes(tally)
    left, rows = documents, []

    def total(title: str, count: int, amount: int) -> None:
        cells = f"{count:,}", share(count, documents), size(amount), share(amount, whole), bar(documents, kept=count)
        rows.append(row([title, *cells], "total"))

    def lose(title: str, fates: list[Fate], kind: str) -> None:
        nonlocal left
        count, amount = (sum(counter[fate] for fate in fates) for counter in (tally.documents, tally.bytes))
        left -= count
        cells = f"−{count:,}", share(count, documents), "−" + size(amount), share(amount, whole)
        rows.append(row([title, *cells, bar(documents, left, removed=count)], f"loss {kind}"))

    def shorten(title: str, cut: int, kind: str) -> None:
        cells = "", "", ("−" if cut >= 0 else "+") + size(cut), share(abs(cut), whole), ""
        rows.append(row([title, *cells], f"loss {kind}"))

    rows.append(row(["Records", f"{counts['records']:,}", *[""] * 4], "total"))
    rows += [
        row([f"skipped as {kind}", f"−{counts[kind]:,}", *[""] * 4], "loss")
        for kind in ("blank", "bad")
        if counts[kind]
    ]
    total("Documents", documents, whole)
    filtered = [fate for fate in losses(tally) if fate.stage == "filter"]
    for fate in filtered[:MAX_REASONS]:
        lose(label(fate), [fate], "filter")
    if rest := filtered[MAX_REASONS:]:
        lose(counted(len(rest), "other reason"), rest, "filter")
    if counts["edited"]:
        shorten(f"edits to {counted(counts['edited'], 'document')}", counts["cut"], "edits")
    later = [fate for fate in losses(tally) if fate.stage != "filter"]
    if (later or counts["passages"]) and (filtered or counts["edited"]):
        total("Passed the filter", left, sum(tally.bytes[fate] for fate in (KEPT, *later)) + counts["passages"])
    for fate in (fate for fate in later if fate != BY_HAND):
        lose(label(fate), [fate], "later")
    if counts["passages"]:
        shorten(f"passages cut from {counted(counts['with_passages'], 'document')}", counts["passages"], "edits")
    if BY_HAND in later:
        lose(label(BY_HAND), [BY_HAND], "later")
    total("Kept", tally.documents[KEPT], tally.bytes[KEPT])
    if "tokens" in ledger:
        rows.append(row(["Tokens", f"{ledger['tokens']:,}", *[""] * 4], "total"))
    return table("funnel", ["", "Count", "", "Text", "", ""], rows) + _notes(tally, ledger)
