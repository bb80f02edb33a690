"""What `dedup --passages` cut from one document, and from which others it cut the lines that this one holds."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from corpus_cli.core.cuts import RESTORED, all_cuts, check_cuts, cuts_between
from corpus_cli.core.shards import Shard
from corpus_cli.stages.looking.answers import Cut

RULE = "passages"


def lines_cut(shards: list[Shard], shard: Shard, record: int, text: str) -> list[Cut]:
    """`text` is the document before the cuts. A document that was removed for its cuts still lists them."""
    check_cuts(shard.root, shard.cuts)
    rows = cuts_between(shard.root, shard.cuts, record, record)
    data = text.encode() if len(rows) else b""
    return [
        Cut(data[start : start + length].decode(), RULE, f"{shards[holder_shard].raw.name}:{holder_record}")
        for _, start, length, holder_shard, holder_record, _, state in rows.tolist()
        if not state & RESTORED
    ]


def cut_records(shard: Shard) -> Iterator[int]:
    """The records that have cuts, in order. One may come twice."""
    return (record for rows in all_cuts(shard.root, shard.cuts) for record in np.unique(rows["record"]).tolist())


def lines_held(shards: list[Shard], shard: Shard, record: int) -> Iterator[tuple[str, int]]:
    """Each document that lost lines of which this one is the first holder, and how many."""
    index = shards.index(shard)
    for later in shards[index:]:
        counts: Counter[int] = Counter()
        for rows in all_cuts(later.root, later.cuts):
            is_held = (rows["holder_shard"] == index) & (rows["holder_record"] == record)
            counts.update(rows["record"][is_held & (rows["state"] < RESTORED)].tolist())
        yield from ((f"{later.raw.name}:{number}", count) for number, count in counts.items())
