"""For --passages: find the long lines that an earlier kept document holds, on disk and within the memory budget.

Whether a document is kept depends on its cuts, and its cuts depend on which earlier ones were kept. So sorting only
finds which lines are equal, and the verdicts follow in source order:

1. The lines are split into runs of whole documents. Each run groups its equal lines, and spills each group's hash.
2. Each partition of the hashes is sorted. A group is linked to the next run's group of the same line.
3. Run by run, a line is cut if its group has a holder, and a document that stays becomes the holder of its other
   lines. Then each holder is passed along its link, so only one run's are ever in memory.

A line that a billion pages share costs a partition one entry for each run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus_cli.core.cuts import CUT, REMOVED, ROWS_AT_A_TIME, find_record
from corpus_cli.core.tasks import Executor, Progress, advance, ticker
from corpus_cli.stages.dedup.judge_kernels import KEPT, STATE, VERDICT
from corpus_cli.stages.dedup.line_kernels import COLUMNS, GROUP, HOLDER, RECORD, SHARD, hash_lines, judge_lines
from corpus_cli.stages.dedup.lines import LINE, HashedLines
from corpus_cli.stages.dedup.signatures import DOCUMENT, PIECE, Corpus
from corpus_cli.stages.dedup.spills import read_groups, read_spill, write_groups, write_spill
from corpus_cli.stages.kernels import HALF, LOW, preload

LINE_COST = 160  # Bytes of memory that a line needs while its run is grouped, which is the most of any step.
MIN_RUN, USUAL_RUN, MAX_RUN = 1 << 10, 1 << 19, 1 << 26  # Lines.


class _Section(NamedTuple):
    """The lines of whole documents of one shard."""

    shard: int
    salt: int
    lines: Path
    rows: range
    documents: Path  # The table of those that reached dedup.
    numbers: range  # Theirs among the verdicts.


@dataclass(frozen=True)
class FoundCuts:
    """A spill of `CUT` in source order."""

    path: Path
    starts: list[int]  # Of each shard's rows, and then the end of the last.

    def of(self, index: int) -> Iterator[np.ndarray]:
        start, stop = self.starts[index : index + 2]
        for first in range(start, stop, ROWS_AT_A_TIME):
            yield read_spill(self.path, CUT, first, min(ROWS_AT_A_TIME, stop - first))

    def removed(self, index: int) -> np.ndarray:
        """The records of a shard that lose too much."""
        pieces = (np.unique(rows["record"][rows["state"] == REMOVED]) for rows in self.of(index))
        return np.concatenate([np.empty(0, np.uint32), *pieces])


def preload_lines() -> None:
    preload(hash_lines, judge_lines)


def _runs(corpus: Corpus, paths: list[Path], counts: list[int], size: int) -> list[list[_Section]]:
    runs, room = list[list[_Section]](), 0
    for index, (path, count) in enumerate(zip(paths, counts)):
        table, numbers = corpus.workspace.root / corpus.shards[index].documents.path, corpus.starts[index : index + 2]
        start = 0
        while start < count:
            if room <= 0:
                runs.append([])
                room = size
            if (stop := min(count, start + room)) < count:
                last = int(np.fromfile(path, LINE, 1, offset=LINE.itemsize * (stop - 1))["record"][0])
                stop = find_record(path, LINE, range(stop, count), last + 1)
            runs[-1].append(_Section(index, corpus.salts[index], path, range(start, stop), table, range(*numbers)))
            start, room = stop, room - (stop - start)
    return runs


def _kept_lines(section: _Section, verdicts: Path) -> np.ndarray:
    """Those of the documents that passed the filter and are neither duplicates nor contaminated."""
    lines = np.fromfile(section.lines, LINE, len(section.rows), offset=LINE.itemsize * section.rows.start)
    records, is_kept = lines["record"].astype(np.int64), np.zeros(len(lines), bool)
    find = partial(find_record, section.documents, DOCUMENT, range(len(section.numbers)))
    stop = find(int(records[-1]) + 1)
    for start in range(find(int(records[0])), stop, PIECE):
        count = min(PIECE, stop - start)
        judged = np.fromfile(section.documents, DOCUMENT, count, offset=DOCUMENT.itemsize * start)["record"]
        states = read_spill(verdicts, np.uint32, VERDICT * section.numbers[start], VERDICT * count)[STATE::VERDICT]
        among = slice(*records.searchsorted([int(judged[0]), int(judged[-1]) + 1]))
        is_kept[among] = np.isin(records[among], judged[states == KEPT])
    lines["low"] ^= np.uint64(section.salt)
    lines["high"] ^= np.uint64(section.salt)
    return lines.view(np.uint64).reshape(-1, 4).compress(is_kept, axis=0)


def _sorted(high: np.ndarray, low: np.ndarray, stable: bool) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts these hashes, and in that order whether each after the first equals the one before."""
    order = high.argsort(kind="stable" if stable else "quicksort")
    same_high, same_low = (np.diff(half[order]) == 0 for half in (high, low))
    if (same_high & ~same_low).any():  # It takes billions of lines, so the slow sort is nearly always spared.
        order = np.lexsort((low, high))
        same_high, same_low = (np.diff(half[order]) == 0 for half in (high, low))
    return order, same_high & same_low


def _group(folder: Path, verdicts: Path, partitions: int, task: tuple[int, list[_Section]]) -> int:
    """Spill a run's lines and its groups' hashes, and count the groups."""
    run, sections = task
    kept = [_kept_lines(section, verdicts) for section in sections]
    table = np.empty((sum(map(len, kept)), COLUMNS), np.uint32)
    table[:, SHARD] = np.repeat([section.shard for section in sections], list(map(len, kept)))
    lines, kept = np.concatenate(kept), []
    table[:, RECORD:GROUP] = lines.view(np.uint32)[:, :4]
    order, repeats = _sorted(lines[:, 2], lines[:, 3], stable=False)
    is_first = np.append(True, ~repeats)[: len(order)]
    table[order, GROUP] = is_first.cumsum() - 1
    with write_spill(folder / f"lines-{run}") as spill:
        spill.write(table)
    firsts = order[is_first]
    hashes = np.column_stack([lines[:, 2][firsts], lines[:, 3][firsts], np.arange(len(firsts), dtype=np.uint64)])
    shares = ((hashes[:, 0] >> HALF) * np.uint64(partitions) >> HALF).astype(np.int64)
    write_groups(folder / f"hashes-{run}", 3 * np.bincount(shares, minlength=partitions), hashes)
    advance(sum(len(section.rows) for section in sections))
    return len(hashes)


def _write_by_run(path: Path, rows: np.ndarray, runs: int) -> None:
    """Each row goes to the run of the group that it begins with."""
    run_of = (rows[:, 0] >> HALF).astype(np.int64)
    write_groups(path, rows.shape[1] * np.bincount(run_of, minlength=runs), rows[run_of.argsort()])


def _read_from_all(folder: Path, name: str, files: int, index: int, width: int) -> Iterator[np.ndarray]:
    return (read_groups(folder / f"{name}-{i}", index, index + 1)[0].reshape(-1, width) for i in range(files))


def _link(folder: Path, runs: int, partition: int) -> None:
    pieces = list(_read_from_all(folder, "hashes", runs, partition, 3))
    for run, piece in enumerate(pieces):
        piece[:, 2] |= np.uint64(run) << HALF  # A group is named by its run above its number in the run.
    hashes, pieces = np.concatenate(pieces), []
    order, repeats = _sorted(hashes[:, 0], hashes[:, 1], stable=True)
    groups = hashes[:, 2][order]
    _write_by_run(folder / f"next-{partition}", np.column_stack([groups[:-1][repeats], groups[1:][repeats]]), runs)
    advance(1)


def _judge(folder: Path, shards: int, groups: list[int]) -> FoundCuts:
    runs, counts = len(groups), np.zeros(shards, np.int64)
    with write_spill(folder / "cuts") as output:
        for run in range(runs):
            holders = np.zeros((groups[run], HOLDER // 2), np.uint64)
            for passed in _read_from_all(folder, "holders", run, run, 3):
                holders[passed[:, 0] & LOW] = passed[:, 1:]
            lines = read_spill(folder / f"lines-{run}", np.uint32)
            count = len(lines) // COLUMNS
            cuts, whose = np.empty(count, CUT), np.empty(count, np.uint32)
            found = judge_lines(lines, count, holders.ravel().view(np.uint32), cuts.view(np.uint32), whose)
            output.write(cuts[:found])
            counts += np.bincount(whose[:found], minlength=shards)
            links = np.concatenate(list(_read_from_all(folder, "next", runs, run, 2)))
            _write_by_run(folder / f"holders-{run}", np.column_stack([links[:, 1], holders[links[:, 0] & LOW]]), runs)
            advance(1)
    return FoundCuts(folder / "cuts", [0, *counts.cumsum().tolist()])


def find_cuts(
    corpus: Corpus, hashed: list[HashedLines], verdicts: Path, memory: int, executor: Executor, progress: Progress
) -> FoundCuts:
    folder, paths = corpus.workspace.scratch, [corpus.workspace.root / each.lines.path for each in hashed]
    counts = [path.stat().st_size // LINE.itemsize for path in paths]
    # Runs are large enough that a huge corpus has few files, and otherwise small enough to share among workers.
    size = min(memory // executor.workers // LINE_COST, max(USUAL_RUN, sum(counts) >> 8), MAX_RUN)
    runs = _runs(corpus, paths, counts, max(size, MIN_RUN))
    tick = ticker(progress, "group lines", sum(counts), "lines")
    groups = executor.map(partial(_group, folder, verdicts, len(runs)), list(enumerate(runs)), tick)
    tick = ticker(progress, "cut lines", 2 * len(runs), "runs")
    executor.map(partial(_link, folder, len(runs)), range(len(runs)), tick)
    for run in range(len(runs)):
        (folder / f"hashes-{run}").unlink()
    return executor.map(partial(_judge, folder, len(hashed)), [groups], tick)[0]
