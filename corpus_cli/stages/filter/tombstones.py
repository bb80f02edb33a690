"""The filter's tombstones: one CSV table in source order, with a line for each removed document."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from corpus_cli.core.chain import Chain
from corpus_cli.core.manifest import DownloadManifest, FilterManifest
from corpus_cli.core.shards import Shard, shards_after
from corpus_cli.core.tables import rows_of

HEADER = b"document,reason,value,limit\n"
MAX_CELL = 200  # Characters.
_LINE_BREAKING = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]+")


class Tombstone(NamedTuple):
    record: int
    reason: str
    value: str
    limit: str


def one_line(text: str) -> str:
    return _LINE_BREAKING.sub(" ", text[:MAX_CELL])


def cell(text: str) -> str:
    text = one_line(text)
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


def read_tombstones(shard: Shard) -> Iterator[Tombstone]:
    """Those of one shard, restored or not."""
    lines = (row.decode() for table in shard.tables if table.stage == "filter" for row in rows_of(shard.root, table))
    for document, *rest in csv.reader(lines):
        yield Tombstone(int(document.rpartition(":")[2]), *rest)


def net_reasons(chain: Chain, manifest: FilterManifest) -> dict[str, int]:
    """How many documents each rule removed, less those that were restored. The largest first."""
    reasons: Counter[str] = Counter()
    for shard, entry in zip(shards_after(chain, [chain.held(DownloadManifest), manifest], True), manifest.shards):
        reasons.update(entry.reasons)
        if restored := set(shard.restored):
            reasons.subtract(row.reason for row in read_tombstones(shard) if row.record in restored)
    return dict((+reasons).most_common())
