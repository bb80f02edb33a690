"""The results of the stages, as JSON summaries and as text."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from corpus_cli.core.manifest import Manifest
from corpus_cli.core.settings import format_size

if TYPE_CHECKING:
    from corpus_cli.stages.dedup import Deduplicated
    from corpus_cli.stages.filter import Filtered
    from corpus_cli.stages.status import Status
    from corpus_cli.stages.tokenize import Tokenized


def _skipped(manifest: Manifest) -> tuple[dict[str, Any], str]:
    counts = {name: sum(getattr(shard.counts, name) for shard in manifest.entries) for name in ("bad", "blank")}
    text = "\nSkipped {bad:,} bad and {blank:,} blank records, listed in manifests/skipped.csv.".format(**counts)
    textless = sum((Counter(dict(shard.counts.textless)) for shard in manifest.entries), Counter[str]())
    if textless:
        text += f"\nAmong the blank: {', '.join(f'{count:,} {why}' for why, count in textless.most_common())}."
    return counts | ({"blank_reasons": dict(textless)} if textless else {}), text if any(counts.values()) else ""


def filter_result(done: "Filtered") -> tuple[dict[str, Any], str]:
    manifest, (skipped, note), removed = done.manifest, _skipped(done.manifest), sum(done.reasons.values())
    summary = {"documents": manifest.documents, "kept": manifest.documents - removed, "removed": removed}
    summary["edited"] = sum(shard.edited for shard in manifest.shards)
    text = "The filter kept {kept:,} of {documents:,} documents, and removed {removed:,}".format(**summary)
    text += ", listed in manifests/filtered.csv:" if removed else "."
    text += "".join(f"\n{count:>14,}  {reason}" for reason, count in done.reasons.items())
    text += "\nIt edited the text of {edited:,} documents.".format(**summary) * bool(summary["edited"])
    more = {"reasons": done.reasons, "shards_measured": done.shards_measured, "manifest_sha256": manifest.sha256}
    return summary | skipped | more, text + note


def dedup_result(done: "Deduplicated", tells_skipped: bool = True) -> tuple[dict[str, Any], str]:
    manifest, (skipped, note) = done.manifest, _skipped(done.manifest)
    summary = {
        "documents": manifest.documents,
        "kept": manifest.documents - manifest.removed,
        "removed": manifest.removed,
    }
    text = "Kept {kept:,} of {documents:,} documents; removed {removed:,}, listed in manifests/tombstones.csv."
    if cuts := [shard.cuts.ledger() for shard in manifest.shards if shard.cuts]:
        summary |= {name: sum(its[name] for its in cuts) for name in cuts[0]}
        summary["repeated_passages"] = sum(shard.repeated_passages for shard in manifest.shards)
        text += f"\nCut {{cut_lines:,}} repeated lines ({format_size(summary['cut_bytes'])}) from {{cut_documents:,}}"
        text += " kept documents. Of the removed ones, {repeated_passages:,} were over 80% such lines."
    more = {"shards_signed": done.shards_signed, "manifest_sha256": manifest.sha256}
    return summary | skipped | more, text.format(**summary) + note * tells_skipped


def tokenize_result(done: "Tokenized") -> tuple[dict[str, Any], str]:
    manifest, (skipped, note) = done.manifest, _skipped(done.manifest)
    summary = {"documents": manifest.documents, "tokens": manifest.tokens, "eos_id": manifest.vocabulary.eos_id}
    summary["validation_documents"] = sum(file.document_count for file in manifest.files("validation"))
    text = "Tokenized {documents:,} documents into {tokens:,} tokens.".format(**summary)
    more = {"shards_tokenized": done.shards_tokenized, "manifest_sha256": manifest.sha256}
    return summary | skipped | more, text + (note if manifest.skipped else "")


def _ledger_lines(status: "Status") -> list[str]:
    """One column for the whole, and one for each of several subsets."""
    from corpus_cli.core.ledger import LOSSES, TEXTLESS

    columns = [*status.subsets.items(), ("all", status.ledger)] if len(status.subsets) > 1 else [("", status.ledger)]
    widths = [max(18 if len(columns) == 1 else 16, len(title) + 2) for title, _ in columns]
    rows = [("", [title for title, _ in columns])] * (len(columns) > 1)
    for name in status.ledger:
        values = [ledger.get(name, 0) for _, ledger in columns]
        cells = [format_size(value) if name.endswith("bytes") else f"{value:,}" for value in values]
        rows.append(("  - " * (name in LOSSES) + "      " * (name in TEXTLESS) + name.replace("_", " "), cells))
    return [f"{label:<22}" + "".join(map(str.rjust, cells, widths)) for label, cells in rows]


def status_text(status: "Status") -> str:
    lines = [
        f"{name:<10}{stage.state:<12}{stage.manifest_sha256 or ''}".rstrip() for name, stage in status.stages.items()
    ]
    lines += ["", *_ledger_lines(status)] if status.ledger else []
    lines += ["", "It holds tokens alone, and no text."] * status.tokens_alone
    return "\n".join(lines + (["", f"Next: {status.next}"] if status.next else []))
