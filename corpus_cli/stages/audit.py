"""Why a document went, or lost lines."""

from collections.abc import Collection

from corpus_cli.core.manifest import DedupManifest, FilterManifest
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tables import record_of, rows_of
from corpus_cli.core.tasks import SERIAL, Executor
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.shingles import jaccard
from corpus_cli.stages.dedup.tombstones import REPEATED_PASSAGES, Tombstone, read_tombstones
from corpus_cli.stages.diff import compare, shorten
from corpus_cli.stages.filter import tombstones as filter_tombstones
from corpus_cli.stages.looking.answers import Explanation
from corpus_cli.stages.looking.names import Place, locate, no_record
from corpus_cli.stages.looking.passages import lines_cut, lines_held
from corpus_cli.stages.looking.quotes import shared_words
from corpus_cli.stages.looking.selection import BY_HAND
from corpus_cli.stages.overriding import restore

__all__ = ["Explanation", "Place", "explain", "read_texts", "restore", "verdict_of"]

EXCERPT = 400
MAX_LINES = 120
MAX_DISPLACED = 1000
CONTEXT = 50


def read_texts(shard: Shard, records: Collection[int]) -> tuple[dict[int, str], dict[int, str]]:
    """The texts of these records, removed or not and before any cut, and the reasons of those that were skipped."""
    texts: dict[int, str] = {}
    reasons: dict[int, str] = {}

    def skipped(record: int, reason: str) -> None:
        if record in records:
            reasons[record] = reason

    shard.check(whole=False)
    for batch in shard.unjudged().uncut().documents(skipped=skipped):
        texts |= {number: text for number, text in zip(batch.numbers, batch.texts) if number in records}
        if batch.numbers[-1] >= max(records):
            break
    return texts, reasons


def _diff(keeper: str, text: str) -> list[str]:
    lines, before = [], ""
    for same, old, new in compare(keeper, text):
        if same:
            before = (before + old)[-CONTEXT:]
        else:
            lines += [f"  …{before.strip()}"] * bool(before)
            lines += [f"{sign} {shorten(part.strip(), EXCERPT)}" for sign, part in (("-", old), ("+", new)) if part]
            before = ""
    return lines if len(lines) <= MAX_LINES else [*lines[:MAX_LINES], "  … and more"]


def verdict_of(shard: Shard, record: int) -> Explanation:
    """As much as the shard's own tombstones and the overrides say of a document."""
    answer = Explanation(document=str(Place(shard.raw, record)), source=shard.raw.source, verdict="kept")
    if record in shard.removed:
        answer.verdict, answer.removed_by_hand = BY_HAND, True
    if record in shard.restored:
        answer.verdict = BY_HAND if answer.removed_by_hand else "restored"
        return answer
    for filtered in filter_tombstones.read_tombstones(shard):
        if filtered.record == record:
            answer.verdict, answer.reason = "filtered", filtered.reason
    for row in (row for table in shard.tables if table.stage == "dedup" for row in rows_of(shard.root, table)):
        if record_of(row) == record:
            tombstone = Tombstone(*row.decode().split(","))
            answer.verdict, answer.keeper = tombstone.reason, tombstone.keeper or None
            answer.item, answer.similarity = tombstone.item or None, float(tombstone.similarity or 0) or None
    return answer


def _add_failures(
    answer: Explanation, filtered: FilterManifest, shards: list[Shard], shard: Shard, record: int
) -> None:
    from corpus_cli.stages.looking.filtering import failures

    answer.also_fails = failures(filtered, shards, shard.uncut(), record)
    if answer.verdict == "filtered":
        first = answer.also_fails.pop(0)
        answer.value, answer.limit, answer.entry = first.value, first.limit, first.entry
        if first.rule == "blocked_url" and shard.block_lists:  # The page was not extracted, so no rule saw its text.
            answer.also_fails = []


def _add_likeness(answer: Explanation, judged: DedupManifest, shards: list[Shard], text: str) -> None:
    if answer.keeper:
        shard, record = locate(shards, answer.keeper)
        kept_text = read_texts(shard, {record})[0][record]
        answer.jaccard = round(jaccard(kept_text, text, judged.settings.shingle_width, judged.settings.keep_symbols), 6)
        answer.diff, answer.keeper_removed_by_hand = _diff(kept_text, text), record in shard.removed
        answer.keeper_removed_for_passages = bool(shard.cuts) and verdict_of(shard, record).verdict == REPEATED_PASSAGES
    elif answer.item:
        answer.shared_words = shared_words(judged, answer.item, text)
    elif answer.verdict != "filtered":
        for tombstone in read_tombstones(shards[0].root / judged.tombstones.path):
            if tombstone.keeper == answer.document:
                answer.displaced_count += 1
                if len(answer.displaced) < MAX_DISPLACED:
                    answer.displaced.append((tombstone.document, float(tombstone.similarity)))


def _add_passages(answer: Explanation, shards: list[Shard], shard: Shard, record: int, text: str) -> None:
    cuts = lines_cut(shards, shard, record, text)
    answer.cut_count, answer.cuts = len(cuts), cuts[:MAX_DISPLACED]
    answer.cut_share = round(min(1, sum(len(cut.text.encode()) + 1 for cut in cuts) / len(text.encode())), 6)
    for pair in lines_held(shards, shard, record):
        answer.holds_for_count += 1
        answer.holds_for += [pair] * (len(answer.holds_for) < MAX_DISPLACED)


def explain(workspace: Workspace, document: str, executor: Executor = SERIAL) -> Explanation:
    """Say why a document went, or what it displaced, and which of its lines were cut.

    Args:
        workspace: The stages before `tokenize` must be current.
        document: Its name, as `SHARD:RECORD`, or its path or URL.
        executor: Looks up a path or URL. By default the caller does.
    """
    chain = workspace.chain()
    shards = current_shards(chain)
    shard, record = locate(shards, document, executor)
    texts, reasons = read_texts(shard, {record})
    if not texts and shard.edits:  # The edited texts may stand in for the shard, and tell of no skipped record.
        reasons = read_texts(shard.original(), {record})[1]
    answer = verdict_of(shard, record)
    if reasons:
        answer.verdict, answer.reason = "skipped", reasons[record]
        return answer
    if not texts:
        raise no_record(shard, record)
    answer.excerpt = texts[record][:EXCERPT]
    if (filtered := chain.last(FilterManifest)) and (answer.verdict == "filtered" or record in shard.restored):
        _add_failures(answer, filtered, shards, shard, record)
    if judged := chain.last(DedupManifest):
        _add_likeness(answer, judged, shards, texts[record])
        if judged.cuts:
            _add_passages(answer, shards, shard, record, texts[record])
    return answer
