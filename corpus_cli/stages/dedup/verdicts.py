"""The rule: in source order, a document goes only if an earlier kept one reaches the threshold.

Each group is a task, which takes its rows in blocks that fit its share of the memory. A block first meets the rows that
earlier blocks sent to it, and then its own. Either kind goes on to the next block that holds a member of its buckets.
So a row is read once for each block that needs it, and always from a file that is read whole.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corpus_cli.core.tasks import Executor, Tick, advance
from corpus_cli.stages.dedup import judge_kernels
from corpus_cli.stages.dedup.exact import ShingleSets
from corpus_cli.stages.dedup.groups import Evidence, Group
from corpus_cli.stages.dedup.judge_kernels import (
    CONTAMINATED,
    FOOTER,
    MAX_BLOCK,
    MILLION,
    NUMBER,
    SIMILARITY,
    SKETCH,
    STATE,
    VERDICT,
)
from corpus_cli.stages.dedup.lsh_kernels import LAST
from corpus_cli.stages.dedup.signatures import PIECE, Corpus
from corpus_cli.stages.dedup.spills import damaged, read_spill, write_spill
from corpus_cli.stages.kernels import preload

FOUND = NUMBER + 1  # A group writes this much of a row: the verdict, and whose it is.


class _Task(NamedTuple):
    group: Group
    memory: int
    path: Path


class _Mail:
    """Rows on their way to later blocks, in files of at most `batch` rows."""

    def __init__(self, folder: Path, firsts: list[int], width: int, batch: int) -> None:
        self._folder, self._firsts, self._width, self._batch = folder, np.array(firsts), width, batch
        self._files: dict[int, list[Path]] = defaultdict(list)

    def send(self, rows: np.ndarray, due: np.ndarray) -> None:
        """Each row goes to the block that holds the document that it is due to meet."""
        going = np.flatnonzero(due != LAST)
        blocks = self._firsts.searchsorted(due[going], "right") - 1
        order = np.argsort(blocks, kind="stable")
        going, blocks = going[order], blocks[order]
        for start, stop in pairwise([*np.flatnonzero(np.diff(blocks, prepend=-1)).tolist(), len(blocks)]):
            files = self._files[block := int(blocks[start])]
            for first in range(start, stop, self._batch):
                files.append(self._folder / f"sent-{block}-{len(files)}")
                with write_spill(files[-1]) as spill:
                    for piece in range(first, end := min(first + self._batch, stop), PIECE):
                        spill.write(rows[going[piece : min(piece + PIECE, end)]])

    def receive(self, block: int) -> Iterator[np.ndarray]:
        """Small files are joined, or they would be split further with each block that they pass."""
        files, held, count = self._files.pop(block, []), [], 0
        for path in files:
            held.append(read_spill(path, np.uint32).reshape(-1, self._width))
            count += len(held[-1])
            path.unlink()
            if 2 * count >= self._batch or path is files[-1]:
                rows, held, count = np.concatenate(held) if held[1:] else held[0], [], 0
                yield rows


def _blocks(runs: list[range], counts: np.ndarray, row_cost: int, memory: int) -> list[slice]:
    """As many runs as fit, and at least one. A run also takes 4 bytes for each document, whoever's it is."""
    starts, used = [], memory
    for index, (run, count) in enumerate(zip(runs, counts.tolist())):
        used += (cost := count * row_cost + 4 * len(run))
        if used > memory:
            starts.append(index)
            used = cost
    return [slice(*ends) for ends in pairwise([*starts, len(runs)])]


def _meet(arguments: tuple[Any, ...], sets: ShingleSets | None, rows: np.ndarray) -> np.ndarray:
    """Compare rows with the block in `arguments`, and return the document that each is due to meet next."""
    due = np.empty(len(rows), np.uint32)
    arguments += rows.ravel(), due
    if judge_kernels.compare_rows(*arguments) and sets:
        raise damaged(sets.sets)
    return due


def _judge_group(evidence: Evidence, threshold: int, nearest: bool, task: _Task) -> np.ndarray:
    """Write the verdicts that name a keeper, and return how many each run has."""
    (group, memory, path), buckets, sets, width = task, evidence.buckets, evidence.sets, evidence.width
    runs, lanes, per_row = buckets.runs, buckets.lanes, buckets.lanes * (1 + FOOTER)
    row_cost = 4 * (width + lanes + per_row) + 8 * SKETCH + 48  # The rest is `seen`, `due` and the sorting of the mail.
    blocks = _blocks(runs, group.counts, row_cost, min(memory * 13 // 16, min(LAST // per_row, MAX_BLOCK) * row_cost))
    most = max((int(group.counts[block].sum()) for block in blocks), default=0)
    all_rows, sketches = np.empty((most, width), np.uint32), np.empty((most + 1) * SKETCH, np.uint64)
    row_buckets, members = np.empty(most * lanes, np.uint32), np.empty(most * per_row, np.uint32)
    buffer, found = np.empty(2 * sets.largest if sets else 0, np.uint64), np.zeros(len(runs), np.int64)
    work = np.empty(2 * lanes, np.uint32)
    with (
        write_spill(path) as output,
        tempfile.TemporaryDirectory(dir=buckets.folder) as folder,
        sets.sets.open("rb") if sets else nullcontext() as sets_file,
    ):
        firsts = [runs[block.start].start for block in blocks]
        mail = _Mail(Path(folder), firsts, width, max(most // 32, 64))
        for number, (block, first) in enumerate(zip(blocks, firsts)):
            count = 0
            for piece in (piece for run in runs[block] for piece in evidence.rows(group, run)):
                all_rows[count : count + len(piece)] = piece
                count += len(piece)
            rows, places = all_rows[:count], np.empty(runs[block][-1].stop - first, np.uint32)
            indexed = (
                *(rows.ravel(), lanes, evidence.corpus.num_perm, first, places),
                *(row_buckets, members, sketches, np.empty(count, np.uint32)),
            )
            judge_kernels.index_block(*indexed)
            rule = threshold, int(nearest), sets_file.fileno() if sets_file else -1, buffer, work
            meet = partial(_meet, (*indexed, *rule), sets)
            for visitors in mail.receive(number):
                mail.send(visitors, meet(visitors))
                advance(0)
            due, weight = np.empty(count, np.uint32), int(group.counts[block].sum())
            for start in range(0, count, PIECE):
                due[start : start + PIECE] = meet(own := rows[start : start + PIECE])
                output.write(named := own[own[:, SIMILARITY] > 0, :FOUND])
                np.add.at(found, named[:, NUMBER] >> buckets.shift, 1)
                advance(part := weight * len(own) // (count - start))  # With those that share no bucket, spread evenly.
                weight -= part
            advance(weight)
            mail.send(rows, due)
    return found


def _merge(evidence: Evidence, found: list[tuple[Path, np.ndarray]], path: Path) -> None:
    starts = [0] * len(found)
    with write_spill(path) as output:
        for index, run in enumerate(evidence.buckets.runs):
            verdicts = np.zeros((len(run), VERDICT), np.uint32)
            for piece in evidence.corpus.pieces(run.start, run.stop):
                verdicts[np.flatnonzero(evidence.are_contaminated(*piece)) + piece[1] - run.start, STATE] = CONTAMINATED
            for group, (its_path, counts) in enumerate(found):
                rows = read_spill(its_path, np.uint32, starts[group], int(counts[index]) * FOUND).reshape(-1, FOUND)
                verdicts[rows[:, NUMBER] - run.start] = rows[:, :VERDICT]
                starts[group] += rows.size
            output.write(verdicts)


def judge(
    evidence: Evidence,
    groups: list[Group],
    threshold: float,
    memory: int,
    executor: Executor,
    tick: Tick,
    nearest: bool = False,
) -> Path:
    """Write a verdict for each document to a scratch file. With `nearest`, a kept one's names its nearest keeper."""
    folder, sizes = evidence.buckets.folder, [int(group.counts.sum()) for group in groups]
    documents, rows, told = evidence.buckets.documents, 0, 0
    at_once = sum(sorted(sizes)[-executor.workers :])
    tasks = [
        _Task(group, memory * size // at_once, folder / f"found-{number}")
        for number, (group, size) in enumerate(zip(groups, sizes))
        if size
    ]

    def counting(amount: int) -> None:
        """The groups may have fewer rows than there are documents, so each row stands for several."""
        nonlocal rows, told
        rows += amount
        tick(news := min(documents, documents * rows // sum(sizes)) - told)
        told += news

    tasks.sort(key=lambda task: -task.memory)  # The longest first.
    preload(judge_kernels.index_block, judge_kernels.compare_rows)
    counts = executor.map(partial(_judge_group, evidence, round(threshold * MILLION), nearest), tasks, counting)
    path = folder / f"verdicts-{threshold}"
    _merge(evidence, [(task.path, its) for task, its in zip(tasks, counts)], path)
    tick(documents - told)
    return path


def read_verdicts(corpus: Corpus, path: Path, index: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """One shard in pieces: how many of its documents come before, their records and sizes, and their verdicts."""
    for _, start, count in corpus.pieces(corpus.starts[index], corpus.starts[index + 1]):
        verdicts = read_spill(path, np.uint32, start * VERDICT, count * VERDICT).reshape(count, VERDICT)
        yield start - corpus.starts[index], corpus.documents(index, start, count), verdicts
