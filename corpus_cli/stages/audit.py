"""Why a document went, and bringing it back."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from corpus_cli.core import overrides
from corpus_cli.core.errors import CorpusError, UsageError, suggestion
from corpus_cli.core.manifest import DedupManifest, DownloadManifest, RawShard, Restored
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import Deduplicated, dedup
from corpus_cli.stages.dedup.contamination import require_same_sets
from corpus_cli.stages.dedup.shingles import jaccard
from corpus_cli.stages.dedup.tombstones import read_tombstones
from corpus_cli.stages.diff import compare, shorten

EXCERPT = 400
MOST_LINES = 120
MOST_DISPLACED = 1000
CONTEXT = 50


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


def read_texts(shard: Shard, records: Collection[int]) -> tuple[dict[int, str], dict[int, str]]:
    """The texts of these records, removed or not, and the reasons of those that were skipped."""
    texts: dict[int, str] = {}
    reasons: dict[int, str] = {}

    def skipped(record: int, reason: str) -> None:
        if record in records:
            reasons[record] = reason

    shard.check()
    for batch in shard.unjudged().documents(skipped=skipped):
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
    return lines if len(lines) <= MOST_LINES else [*lines[:MOST_LINES], "  … and more"]


def explain(workspace: Workspace, document: str) -> Explanation:
    """Say why a document went, or what it displaced.

    Args:
        workspace: The stages before `tokenize` must be current.
        document: Its name, as `SHARD:RECORD`.
    """
    chain = workspace.chain()
    shards, download = {shard.raw: shard for shard in current_shards(chain)}, chain.held(DownloadManifest)
    place, judged = locate(download, document), chain.last(DedupManifest)
    texts, reasons = read_texts(shards[place.shard], {place.record})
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
                kept_text = read_texts(shards[keeper.shard], {keeper.record})[0][keeper.record]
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
    """Keep these documents from now on, whatever dedup finds. No other verdict changes.

    Args:
        workspace: Its dedup must be current.
        documents: Their names, as `SHARD:RECORD`.
        executor: Runs the tasks. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.
        undo: Leave the documents to dedup again.
    """
    with workspace.continuing() as chain:
        download, judged = chain.held(DownloadManifest), chain.require(DedupManifest)
        current_shards(chain)
        require_same_sets(judged)
        places = [locate(download, document) for document in documents]
        entries = {str(place): Restored(place.shard.name, place.shard.sha256, place.record) for place in places}
        table = workspace.root / judged.tombstones.path
        removed = {tombstone.document for tombstone in read_tombstones(table) if tombstone.document in entries}
        for name, entry in entries.items():
            if entry not in judged.restored and (undo or name not in removed):
                raise CorpusError(f"{name} was not {'restored' if undo else 'removed'}; see `corpus explain {name}`")
        # Entries in force are recorded under their present names, so that an undo finds a renamed shard's.
        lapsed = overrides.lapsed(overrides.recorded(chain.root, "restored"), download)
        in_force = dict.fromkeys([*chain.overridden("restored"), *entries.values()])
        kept = [entry for entry in in_force if not (undo and entry in entries.values())]
        overrides.record(chain.root, "restored", lapsed + kept)
        return dedup(workspace, judged.settings, executor, progress)
