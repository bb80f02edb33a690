"""The rule: in source order, a document goes only if an earlier kept one reaches the threshold."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corpus_cli.core.tasks import advance
from corpus_cli.stages.dedup import judge_kernels
from corpus_cli.stages.dedup.buckets import Buckets
from corpus_cli.stages.dedup.contamination import Screening
from corpus_cli.stages.dedup.exact import ShingleSets
from corpus_cli.stages.dedup.judge_kernels import (
    CONTAMINATED,
    DAMAGED_ROW,
    DAMAGED_SET,
    MILLION,
    NEXT,
    SEEN,
    STATE,
    VERDICT,
)
from corpus_cli.stages.dedup.signatures import Corpus
from corpus_cli.stages.dedup.spills import damaged, read_spill, write_spill


@dataclass(frozen=True)
class Evidence:
    """All that the verdicts rest on, whatever the threshold."""

    corpus: Corpus
    buckets: Buckets
    screening: Screening | None
    sets: ShingleSets | None


def _write_error(descriptor: int, offset: int, folder: Path) -> OSError:
    """Why the kernel could not write. It cannot see errno, so this tries once more."""
    try:
        os.pwrite(descriptor, bytes(1), offset)
    except OSError as error:
        return OSError(error.errno, error.strerror, str(folder))
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def judge(evidence: Evidence, memory: int, threshold: float) -> Path:
    """Write a verdict for each document to a scratch file."""
    corpus, buckets, sets = evidence.corpus, evidence.buckets, evidence.sets
    width = NEXT + buckets.lanes + corpus.num_perm + 1
    slots = 1 << min((memory * 3 // 4 // (4 * width + 5)).bit_length() - 1, buckets.documents.bit_length())
    cache = np.empty(slots * width, np.uint32), np.zeros(slots, np.uint32), np.zeros(slots, np.uint8), slots
    buffer = np.empty(2 * sets.largest if sets else 0, np.uint64)
    seen, tails, spans = np.full(SEEN, -1), np.empty(buckets.lanes, np.int64), np.empty(0, np.int64)
    path = buckets.folder / f"verdicts-{threshold}"
    with (
        write_spill(path) as output,
        tempfile.TemporaryFile(dir=buckets.folder) as store,
        sets.sets.open("rb") if sets else nullcontext() as sets_file,
    ):
        for run in buckets.runs:
            heads = buckets.heads(run)
            for index, start, count in corpus.pieces(run.start, run.stop):
                verdicts = np.zeros((count, VERDICT), np.uint32)
                if evidence.screening:
                    hits = evidence.screening.read(index, start - corpus.starts[index], count)
                    verdicts[hits != 0, STATE] = CONTAMINATED
                if sets:
                    spans = read_spill(sets.spans, np.int64, 2 * start, 2 * count)
                records = np.ascontiguousarray(corpus.documents(index, start, count)["record"])
                arguments: tuple[Any, ...] = (
                    *(start, count, corpus.signatures(index, start, count).ravel(), corpus.num_perm),
                    *(
                        heads[start - run.start :].ravel(),
                        buckets.lanes,
                        records,
                        round(threshold * MILLION),
                        verdicts.ravel(),
                    ),
                    *(*cache, store.fileno(), sets_file.fileno() if sets_file else -1, spans, buffer, seen, tails),
                )
                if fault := judge_kernels.judge_documents(*arguments):
                    if fault in (DAMAGED_ROW, DAMAGED_SET):
                        raise damaged(sets.sets if sets and fault == DAMAGED_SET else buckets.folder)
                    raise _write_error(store.fileno(), 4 * width * (start + count), buckets.folder)
                output.write(verdicts)
                advance(count)
    return path


def read_verdicts(corpus: Corpus, path: Path, index: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """One shard in pieces: how many of its documents come before, their records and sizes, and their verdicts."""
    for _, start, count in corpus.pieces(corpus.starts[index], corpus.starts[index + 1]):
        verdicts = read_spill(path, np.uint32, start * VERDICT, count * VERDICT).reshape(count, VERDICT)
        yield start - corpus.starts[index], corpus.documents(index, start, count), verdicts
