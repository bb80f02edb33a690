"""The page's part on `dedup --passages`: how much was cut, and the lines that were cut most often."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from corpus_cli.core.cuts import RESTORED, all_cuts
from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.settings import PASSAGE_WIDTH
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress, ticker
from corpus_cli.stages.dedup.line_kernels import MAX_LOSS
from corpus_cli.stages.looking.matching import texts_of
from corpus_cli.stages.looking.names import Place
from corpus_cli.stages.report.markup import counted, note, row, size, table, text
from corpus_cli.stages.report.quotes import MAX_EXCERPT, excerpt

TOP = 10
MAX_TRACKED = 100_000  # Lines. Past that, the rarest so far are forgotten.


class Repeated(NamedTuple):
    times: int
    holder: Place
    excerpt: str


def _holders(shards: list[Shard]) -> Iterator[np.ndarray]:
    """For each cut, the shard, record and start of the line in its first holder."""
    for shard in shards:
        for rows in all_cuts(shard.root, shard.cuts):
            rows = rows[rows["state"] < RESTORED]
            yield np.column_stack([rows["holder_shard"], rows["holder_record"], rows["holder_start"]])


def _commonest(shards: list[Shard]) -> list[tuple[int, list[int]]]:
    """A second pass counts those that the first chose, so the counts are exact even if lines were forgotten."""
    lines, counts = np.empty((0, 3), np.uint32), np.empty(0, np.int64)
    for piece in filter(len, _holders(shards)):
        lines, counts = np.concatenate([lines, piece]), np.append(counts, np.ones(len(piece), np.int64))
        lines, counts = lines[order := np.lexsort(lines.T[::-1])], counts[order]
        firsts = np.flatnonzero(np.append(True, (lines[1:] != lines[:-1]).any(axis=1)))
        counts = np.add.reduceat(counts, firsts)
        most = np.argsort(-counts, kind="stable")[:MAX_TRACKED]
        lines, counts = lines[firsts[most]], counts[most]
    lines, counts = lines[:TOP], np.zeros(len(lines[:TOP]), np.int64)
    for piece in _holders(shards):
        counts += (piece[np.isin(piece[:, 1], lines[:, 1]), None] == lines).all(axis=2).sum(axis=0)
    return sorted(zip(counts.tolist(), lines.tolist()), key=lambda pair: -pair[0])


def _excerpts(task: tuple[Shard, list[tuple[int, int]]]) -> dict[tuple[int, int], str]:
    shard, places = task
    return {
        (record, start): excerpt(whole.encode()[start:][: 40 * MAX_EXCERPT].split(b"\n")[0].decode(errors="ignore"))
        for record, whole in texts_of(shard.uncut(), {record for record, _ in places})
        for its, start in places
        if its == record
    }


def most_repeated(shards: list[Shard], executor: Executor, progress: Progress) -> list[Repeated]:
    commonest, places = _commonest(shards), defaultdict(list)
    for _, (index, record, start) in commonest:
        places[index].append((record, start))
    tick = ticker(progress, "quote lines", sum(shards[index].raw.raw_bytes for index in places))
    excerpts = dict(zip(places, executor.map(_excerpts, [(shards[i], its) for i, its in places.items()], tick)))
    return [
        Repeated(times, Place(shards[index].raw, record), excerpts[index][record, start])
        for times, (index, record, start) in commonest
    ]


def passages_section(judged: DedupManifest, repeated: list[Repeated]) -> str:
    cuts = [shard.cuts for shard in judged.shards if shard.cuts]
    lines, documents = sum(its.lines for its in cuts), sum(its.documents for its in cuts)
    removed = counted(sum(shard.repeated_passages for shard in judged.shards), "document")
    summary = (
        f"Lines of {judged.settings.passage_width or PASSAGE_WIDTH} or more words that an earlier kept document holds: "
        f"{lines:,} were cut from {counted(documents, 'document')}, {size(sum(its.bytes for its in cuts))} in all. "
        f"Removed for losing over {MAX_LOSS}%: {removed}."
    )
    rows = [row([text(each.holder), f"{each.times:,}", text(each.excerpt)]) for each in repeated]
    listed = "<h3>The most repeated lines</h3>" + table("clusters", ["First holder", "Repeats", "The line"], rows)
    return f'<section id="passages"><h2>Passages</h2>{note(summary)}{listed * bool(rows)}</section>'
