"""Leave out of dedup the documents that the filter removed.

Every document is signed, filtered or not, so that a change of the filter's limits reads no text. The signatures of
those that it keeps are copied to scratch files, and the rest of dedup sees only these.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from corpus_cli.core.shards import Shard
from corpus_cli.core.tables import stored_file
from corpus_cli.core.tasks import Executor
from corpus_cli.stages.dedup.contamination import Screening
from corpus_cli.stages.dedup.signatures import DOCUMENT, PIECE, Corpus, SignedShard

_Narrowed = tuple[SignedShard, Path | None, int]  # The shard's files, its hits, and how many documents they hold.


def _masks(shard: Shard, table: Path) -> Iterator[np.ndarray]:
    """For each piece of the shard's documents, which of them stay."""
    gone = shard.gone()
    following = next(gone, None)
    with table.open("rb") as file:
        while len(records := np.fromfile(file, DOCUMENT, PIECE)["record"]):
            dropped = []
            while following is not None and following <= records[-1]:
                dropped.append(following)
                following = next(gone, None)
            yield ~np.isin(records, dropped)


def _narrow(folder: Path, num_perm: int, task: tuple[int, Shard, SignedShard, Path | None]) -> _Narrowed:
    index, shard, signed, hits = task
    if next(shard.gone(), None) is None:
        return signed, hits, signed.counts.documents
    table, count = shard.root / signed.documents.path, 0
    files = {"minhash": (shard.root / signed.signatures.path, 4 * num_perm), "documents": (table, DOCUMENT.itemsize)}
    copies = {}
    for name, (path, width) in (files | ({"hits": (hits, 8)} if hits else {})).items():
        with path.open("rb") as source, stored_file(shard.root, folder / f"kept-{index}.{name}") as copy:
            for stays in _masks(shard, table):
                copy.write(np.fromfile(source, f"V{width}", len(stays))[stays].tobytes())
                count += int(stays.sum()) * (name == "documents")
        copies[name] = copy.stored
    narrowed = replace(signed, signatures=copies["minhash"], documents=copies["documents"])
    return narrowed, hits and shard.root / copies["hits"].path, count


def without_filtered(
    corpus: Corpus, screening: Screening | None, shards: list[Shard], executor: Executor
) -> tuple[Corpus, Screening | None]:
    if not any(table.place.length for shard in shards for table in shard.tables):
        return corpus, screening
    hits = screening.hits if screening else [None] * len(shards)
    tasks = list(zip(range(len(shards)), shards, corpus.shards, hits))
    signed, kept_hits, counts = zip(*executor.map(partial(_narrow, corpus.workspace.scratch, corpus.num_perm), tasks))
    narrowed = Corpus(corpus.workspace, list(signed), [0, *accumulate(counts)], corpus.num_perm, corpus.salts)
    return narrowed, screening and Screening(screening.names, list(kept_hits))
