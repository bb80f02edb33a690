"""What is left of a shard under --discard-raw: the edited text and the fields of the documents that the filter kept.

It is a file of batches. The first lists the records whose text was let go. Each other has documents' numbers, texts,
fields and draws, and the records that were skipped since the batch before.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from corpus_cli.core.batch_files import batch_writer, read_batches
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import Stored
from corpus_cli.core.tables import stored_file

if TYPE_CHECKING:
    from corpus_cli.core.shards import Shard

VERSION = 1
# Read in place of such a text, and only by a pass that asks for removed documents too.
ABSENT = "(The filter removed this document, and its text was let go by --discard-raw.)"


def let_go(shard: str, record: int) -> CorpusError:
    problem = f"the text of {shard}:{record} is needed, and was let go by --discard-raw"
    return CorpusError(problem, "run `corpus filter`, which fetches its shard again")


def write_kept(shard: "Shard", path: Path, absent: np.ndarray) -> Stored:
    """`shard` has its edits and no removals, and has been checked."""
    skipped: list[tuple[int, str]] = []
    with stored_file(shard.root, path) as file, batch_writer(file, VERSION) as write:
        write(absent)
        for batch in shard.documents(whole=True, skipped=lambda *row: skipped.append(row)):
            stays = (~np.isin(batch.numbers, absent)).tolist()
            texts = [text if its else None for text, its in zip(batch.texts, stays)]
            fields = [record if its else None for record, its in zip(batch.fields or (), stays)]
            write((list(batch.numbers), texts, fields, None if batch.draws is None else batch.draws * stays, skipped))
            skipped.clear()
        write(([], [], [], None, skipped))
    return file.stored


def absent_records(path: Path) -> np.ndarray:
    """The caller has checked the file's hash."""
    return next(read_batches(path))


def read_kept(path: Path, progress: int, skipped: Callable[[int, str], object]) -> Iterator[tuple[Any, ...]]:
    batches = read_batches(path, progress)
    next(batches)
    for numbers, texts, fields, draws, rows in batches:
        for row in rows:
            skipped(*row)
        if numbers:
            yield numbers, [text or ABSENT for text in texts], [record or {} for record in fields], draws
