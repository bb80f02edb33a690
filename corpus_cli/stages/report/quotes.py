"""The texts that the page quotes. They are taken after the filter's edits, so what it masked stays masked.

They are taken before dedup's cuts, as the rules and the similarities saw them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from corpus_cli.core.manifest import RawShard
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.stages.looking.names import Place

MAX_EXCERPT = 240  # Characters.


def excerpt(text: str) -> str:
    lines = (" ".join(line.split()) for line in text[: 10 * MAX_EXCERPT].splitlines())
    start = " ↵ ".join(filter(None, lines))
    return start[:MAX_EXCERPT] + "…" * (len(start) > MAX_EXCERPT or len(text) > 10 * MAX_EXCERPT)


def _read(task: tuple[Shard, set[int], set[int]]) -> tuple[dict[int, str], dict[int, str]]:
    """Excerpts of the first set of records and whole texts of the second, in one pass that ends at the last of them."""
    shard, brief, whole = task
    excerpts, texts, last = dict[int, str](), dict[int, str](), max(brief | whole)
    shard.check(whole=False)
    for batch in shard.unjudged().uncut().documents():
        excerpts |= {number: excerpt(text) for number, text in zip(batch.numbers, batch.texts) if number in brief}
        texts |= {number: text for number, text in zip(batch.numbers, batch.texts) if number in whole}
        if batch.numbers[-1] >= last:
            break
    return excerpts, texts


@dataclass(frozen=True)
class Quotes:
    shards: dict[RawShard, Shard]
    excerpts: dict[Place, str]
    texts: dict[Place, str]

    def text(self, place: Place) -> str:
        """One that was too long to hold is read now."""
        return self.texts.get(place) or _read((self.shards[place.shard], set(), {place.record}))[1][place.record]


def read_quotes(
    shards: list[Shard], brief: Iterable[Place], whole: Iterable[Place], executor: Executor, progress: Progress
) -> Quotes:
    quotes = Quotes({shard.raw: shard for shard in shards}, {}, {})
    wanted: dict[RawShard, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
    for kind, places in enumerate((brief, whole)):
        for place in places:
            wanted[place.shard][kind].add(place.record)
    tasks = [(quotes.shards[raw], *records) for raw, records in wanted.items()]
    tick = ticker(progress, "quote", sum(raw.raw_bytes for raw in wanted))
    for raw, (excerpts, texts) in zip(wanted, executor.map(_read, tasks, tick)):
        quotes.excerpts.update({Place(raw, record): text for record, text in excerpts.items()})
        quotes.texts.update({Place(raw, record): text for record, text in texts.items()})
    return quotes
