"""What the commands print. Progress goes to stderr and results to stdout. Users' text stays text."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from corpus_cli.core.manifest import DedupManifest, TokenizeManifest
from corpus_cli.core.settings import format_size
from corpus_cli.core.tasks import Progress, Step

if TYPE_CHECKING:
    from corpus_cli.stages.audit import Explanation
    from corpus_cli.stages.dedup import Deduplicated
    from corpus_cli.stages.status import Status
    from corpus_cli.stages.tokenize import Tokenized

LOG_SECONDS, DRAW_SECONDS = 10.0, 0.1
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_results: TextIO | None = None


def plain(text: str) -> str:
    """The text with nothing that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def reserve_stdout() -> None:
    """From now on, whatever a library prints goes to stderr, and stdout holds the result alone."""
    global _results
    _results, sys.stdout = sys.stdout, sys.stderr


def result(as_json: bool, summary: Any, text: str) -> None:
    if as_json:
        text = _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(summary).decode())
    print(plain(text), file=_results or sys.stdout, flush=True)


def _amounts(step: Step, seconds: float) -> str:
    def amount(count: float) -> str:
        return format_size(count) if step.unit == "bytes" else f"{count:,.0f}"

    done, rate = min(step.done, step.total or step.done), step.done / max(seconds, 1e-3)
    text = amount(done) + (f" of {amount(step.total)}" if step.total is not None else "")
    text += f"{'' if step.unit == 'bytes' else ' ' + step.unit}, {amount(rate)}/s"
    if step.total and 0 < done < step.total:
        minutes, rest = divmod(round((step.total - done) / rate), 60)
        text += f", {minutes // 60}:{minutes % 60:02}:{rest:02} left"
    return text


@contextmanager
def progress() -> Iterator[Progress]:
    """Bars on a terminal, and otherwise a plain line now and then and at the end of each step."""
    bars: Any = None
    if sys.stderr.isatty():
        from rich import console
        from rich import progress as rich

        # Drawn by the caller: with a drawing thread about, workers could not be forked.
        columns = "{task.description:<9}", rich.BarColumn(), "{task.fields[amounts]}"
        bars = rich.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False)
        bars.console.width -= 4  # Room for the ^C that a terminal echoes, which would otherwise push the bars down.
        bars.start()
    current: Step | None = None
    started = shown = updated = 0.0

    def draw(last: bool = False) -> None:
        nonlocal shown
        if current:
            shown, amounts = time.monotonic(), _amounts(current, updated - started)
            if bars:
                total = current.total or (current.done if last else None)
                bars.update(bars.task_ids[-1], completed=current.done, total=total, amounts=amounts, refresh=True)
            else:
                tell(f"{current.name}: {amounts}")

    def report(event: Step | str) -> None:
        nonlocal current, started, shown, updated
        if isinstance(event, str):
            if current and current.total and current.done >= current.total:  # Its last line comes before the news.
                draw(last=True)
                current = None
            if bars:
                bars.console.print(plain(event), markup=False, highlight=False, emoji=False, soft_wrap=True)
            else:
                tell(event)
            return
        if current is None or event.name != current.name:
            draw(last=True)
            started = shown = time.monotonic()
            if bars:
                bars.add_task(event.name, total=event.total, amounts="")
        current, updated = event, time.monotonic()
        if updated - shown >= (DRAW_SECONDS if bars else LOG_SECONDS) and (bars or event.done != event.total):
            draw()

    try:
        yield report
        draw(last=True)
    finally:
        if bars:
            bars.stop()


def _skipped(manifest: DedupManifest | TokenizeManifest) -> tuple[dict[str, int], str]:
    counts = {name: sum(getattr(shard.counts, name) for shard in manifest.shards) for name in ("bad", "blank")}
    text = "\nSkipped {bad:,} bad and {blank:,} blank records, listed in manifests/skipped.csv.".format(**counts)
    return counts, text if any(counts.values()) else ""


def dedup_result(done: "Deduplicated") -> tuple[dict[str, Any], str]:
    manifest, (skipped, note) = done.manifest, _skipped(done.manifest)
    summary = {
        "documents": manifest.documents,
        "kept": manifest.documents - manifest.removed,
        "removed": manifest.removed,
    }
    text = "Kept {kept:,} of {documents:,} documents; removed {removed:,}, listed in manifests/tombstones.csv."
    more = {"shards_signed": done.shards_signed, "manifest_sha256": manifest.sha256}
    return summary | skipped | more, text.format(**summary) + note


def tokenize_result(done: "Tokenized") -> tuple[dict[str, Any], str]:
    manifest, (skipped, note) = done.manifest, _skipped(done.manifest)
    summary = {"documents": manifest.documents, "tokens": manifest.tokens, "eos_id": manifest.vocabulary.eos_id}
    summary["validation_documents"] = sum(file.document_count for file in manifest.files("validation"))
    text = "Tokenized {documents:,} documents into {tokens:,} tokens.".format(**summary)
    more = {"shards_tokenized": done.shards_tokenized, "manifest_sha256": manifest.sha256}
    return summary | skipped | more, text + (note if manifest.skipped else "")


def status_text(status: "Status") -> str:
    lines = [
        f"{name:<10}{stage.state:<12}{stage.manifest_sha256 or ''}".rstrip() for name, stage in status.stages.items()
    ]
    lines += [""] * bool(status.ledger)
    for name, value in status.ledger.items():
        label = ("  - " if name in ("blank", "bad", "duplicates", "contaminated") else "") + name.replace("_", " ")
        lines.append(f"{label:<22}{format_size(value) if name.endswith('bytes') else format(value, ','):>18}")
    return "\n".join(lines + (["", f"Next: {status.next}"] if status.next else []))


def explanation_text(answer: "Explanation") -> str:
    verdicts = {
        "kept": "was kept.",
        "restored": "was brought back with `corpus restore`.",
        "skipped": f"was skipped: {answer.reason}.",
        "contaminated": f"was removed as contaminated: it shares a run of words with {answer.item}.",
        "duplicate": f"was removed as a duplicate of {answer.keeper}, which was kept.",
    }
    lines = [f"{answer.document} {verdicts[answer.verdict]}", f"Source: {answer.source}"]
    if answer.excerpt:
        lines.append(f"Text: {' '.join(answer.excerpt.split())}")
    if answer.keeper:
        lines.append(f"Similarity: {answer.similarity:.3f} as judged; {answer.jaccard:.3f} by true Jaccard")
        lines += ["", f"--- {answer.keeper}", f"+++ {answer.document}", *(answer.diff or ["Their words are the same."])]
    if answer.displaced:
        shown = answer.displaced[:20]
        lines += ["", f"It displaced {answer.displaced_count:,}:", *(f"  {name}  {value:.3f}" for name, value in shown)]
        lines += ["  and more, listed in manifests/tombstones.csv"] * (answer.displaced_count > len(shown))
    return "\n".join(lines)
