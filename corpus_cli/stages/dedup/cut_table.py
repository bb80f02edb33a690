"""Write the table of cuts, which the manifest hashes whole and shard by shard."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from corpus_cli.core.cuts import MAGIC, REMOVED, RESTORED, applied
from corpus_cli.core.manifest.dedup import Cuts
from corpus_cli.core.tables import StoredWriter, stored_file
from corpus_cli.core.workspace import Workspace

NAME = "cuts.bin"


@contextmanager
def cut_table(workspace: Workspace, is_wanted: bool) -> Iterator[StoredWriter | None]:
    if not is_wanted:
        yield None
        return
    with stored_file(workspace.root, workspace.dedup / NAME) as table:
        table.write(MAGIC)
        yield table


def write_cuts(table: StoredWriter, pieces: Iterable[np.ndarray], restored: Iterable[int]) -> Cuts:
    """Write one shard's rows. Those of a restored document stay in the table, for an undo, and are not applied."""
    content, spared = hashlib.sha256(), np.fromiter(restored, np.int64)
    documents = lines = size = last = 0

    def chunks() -> Iterator[bytes]:
        nonlocal documents, lines, size, last
        for rows in pieces:
            rows["state"] = rows["state"] & REMOVED | RESTORED * np.isin(rows["record"], spared)
            if len(cut := applied(rows)):
                content.update(np.column_stack([cut["record"], cut["start"], cut["length"]]).data)
                documents += int(np.count_nonzero(np.diff(cut["record"], prepend=last)))
                lines, size, last = lines + len(cut), size + int(cut["length"].sum()) + len(cut), int(cut["record"][-1])
            yield rows.tobytes()

    place = table.write_slice(chunks())
    return Cuts(table.stored.path, place, content.hexdigest(), documents, lines, size)
