"""Why a document went, and bringing it back."""

import difflib
from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from corpus_cli.core.errors import CorpusError, UsageError, suggestion
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, RawShard, Restored
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.text.documents import Reader
from corpus_cli.core.text.records import Request
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import Deduplicated, dedup
from corpus_cli.stages.dedup.restored import read_restored, write_restored
from corpus_cli.stages.dedup.shingles import jaccard
from corpus_cli.stages.dedup.tombstones import read_tombstones

EXCERPT = 400
MOST_WORDS = 20_000  # Of two texts' differing middles; comparing costs their product.
MOST_CHANGES = 40
MOST_DISPLACED = 1000
CONTEXT = 6


class Place(NamedTuple):
    shard: RawShard
    record: int

    def __str__(self) -> str:
        return f"{self.shard.name}:{self.record}"


class Explanation(Struct, kw_only=True):
    document: str
    source: str
    verdict: str  # kept, restored, duplicate, contaminated, or skipped
    excerpt: str = ""
    reason: str | None = None
    keeper: str | None = None
    similarity: float | None = None
    jaccard: float | None = None
    item: str | None = None
    diff: list[str] = []
    displaced_count: int = 0
    displaced: list[tuple[str, float]] = []


def locate(download: DownloadManifest, document: str) -> Place:
    """SHARD:RECORD, where SHARD is a shard's name, its source, or its place in the list from 0."""
    name, _, record = document.rpartition(":")
    if not (name and record.isdecimal() and len(record) < 20):
        raise UsageError(f"{document!r} is not a document; write SHARD:RECORD, as in {download.shards[0].name}:1")
    shards = {str(index): shard for index, shard in enumerate(download.shards)}
    shards |= {key: shard for shard in download.shards for key in (shard.source, shard.name)}
    if name not in shards:
        raise CorpusError(f"there is no shard {name!r}; {suggestion(name, (shard.name for shard in download.shards))}")
    return Place(shards[name], int(record))


def read_texts(
    workspace: Workspace, download: DownloadManifest, shard: RawShard, records: Collection[int]
) -> tuple[dict[int, str], dict[int, str]]:
    """The texts of these records, and the reasons of those that were skipped."""
    texts: dict[int, str] = {}
    reasons: dict[int, str] = {}

    def skipped(record: int, reason: str) -> None:
        if record in records:
            reasons[record] = reason

    for batch in Reader(Request(shard.source, download.settings), skipped).read(workspace.checked_shard(shard)):
        texts |= {number: text for number, text in zip(batch.numbers, batch.texts) if number in records}
        if batch.numbers[-1] >= max(records):
            break
    return texts, reasons


def compare_words(old: str, new: str) -> list[tuple[bool, list[str], list[str]]]:
    """The two texts in stretches: whether they agree there, and the words of each."""
    left, right = old.split(), new.split()
    shortest = min(len(left), len(right))
    head = next((i for i in range(shortest) if left[i] != right[i]), shortest)
    tail = next((i for i in range(shortest - head) if left[-1 - i] != right[-1 - i]), shortest - head)
    a, b = left[head : len(left) - tail], right[head : len(right) - tail]
    matcher = difflib.SequenceMatcher(None, a[:MOST_WORDS], b[:MOST_WORDS])
    stretches = [(True, left[:head], left[:head])]
    stretches += [(tag == "equal", a[i:j], b[k:m]) for tag, i, j, k, m in matcher.get_opcodes()]
    stretches += [(False, a[MOST_WORDS:], b[MOST_WORDS:]), (True, left[len(left) - tail :], left[len(left) - tail :])]
    return [stretch for stretch in stretches if stretch[1] or stretch[2]]


def _diff(keeper: str, text: str) -> list[str]:
    lines, before = [], ""
    for same, old, new in compare_words(keeper, text):
        if same:
            before = " ".join(old[-CONTEXT:])
        else:
            lines += [f"  …{before[-EXCERPT:]}"] * bool(before)
            lines += [f"{sign} {' '.join(words)[:EXCERPT]}" for sign, words in (("-", old), ("+", new)) if words]
    return lines if len(lines) <= 3 * MOST_CHANGES else [*lines[: 3 * MOST_CHANGES], "  … and more"]


def explain(workspace: Workspace, document: str) -> Explanation:
    download = workspace.downloaded()
    place, judged = locate(download, document), workspace.judged(download)
    texts, reasons = read_texts(workspace, download, place.shard, {place.record})
    name = str(place)
    if reasons:
        return Explanation(document=name, source=place.shard.source, verdict="skipped", reason=reasons[place.record])
    if not texts:
        raise CorpusError(
            f"{place.shard.name} has no record {place.record}; records are numbered by line or row, from 1"
        )
    text = texts[place.record]
    answer = Explanation(document=name, source=place.shard.source, verdict="kept", excerpt=text[:EXCERPT])
    if not judged:
        return answer
    if Restored(place.shard.name, place.shard.sha256, place.record) in judged.restored:
        answer.verdict = "restored"
    for tombstone in read_tombstones(workspace.root / judged.tombstones.path):
        if tombstone.keeper == name:
            answer.displaced_count += 1
            if len(answer.displaced) < MOST_DISPLACED:
                answer.displaced.append((tombstone.document, float(tombstone.similarity)))
        elif tombstone.document == name:
            answer.verdict, answer.item = tombstone.reason, tombstone.item or None
            if tombstone.keeper:
                keeper = locate(download, tombstone.keeper)
                kept_text = read_texts(workspace, download, keeper.shard, {keeper.record})[0][keeper.record]
                answer.keeper, answer.similarity = tombstone.keeper, float(tombstone.similarity)
                answer.jaccard = round(jaccard(kept_text, text, judged.settings.shingle_width), 6)
                answer.diff = _diff(kept_text, text)
            break
    return answer


def restore(
    workspace: Workspace,
    documents: Collection[str],
    executor: Executor = SERIAL,
    progress: Progress = silent,
    undo: bool = False,
) -> Deduplicated:
    """Keep these documents from now on, whatever dedup finds. No other verdict changes."""
    workspace.downloaded()
    with workspace.writing():
        download = workspace.downloaded()
        judged = workspace.require(DedupManifest, download)
        places = [locate(download, document) for document in documents]
        entries = {str(place): Restored(place.shard.name, place.shard.sha256, place.record) for place in places}
        table = workspace.checked_table(judged.tombstones, "dedup")
        removed = {tombstone.document for tombstone in read_tombstones(table) if tombstone.document in entries}
        for name, entry in entries.items():
            if entry not in judged.restored and (undo or name not in removed):
                raise CorpusError(f"{name} was not {'restored' if undo else 'removed'}; see `corpus explain {name}`")
        recorded = dict.fromkeys([*read_restored(workspace), *entries.values()])
        undone = {(entry.shard_sha256, entry.record) for entry in entries.values() if undo}
        write_restored(workspace, [entry for entry in recorded if (entry.shard_sha256, entry.record) not in undone])
        return dedup(workspace, judged.settings, executor, progress)
