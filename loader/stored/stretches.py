"""Stretches of ids within rows, as columns: where documents lie, and which ids are not trained."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from loader.stored.token_array import ShardFile


@dataclass(frozen=True)
class Stretches:
    """The ids from `starts[i]` up to `stops[i]` of the row `rows[i]`. They are sorted by row."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> Self:
        return replace(self, **{name: column[chosen] for name, column in vars(self).items()})

    def moved(self, places: np.ndarray) -> Self:
        """The same, once each row has gone to its place among others."""
        return replace(self, rows=places[self.rows])

    @classmethod
    def join(cls, parts: Sequence[Self | None]) -> Self | None:
        """All of them, or None if there are none. Those of one row keep their order."""
        given = [part for part in parts if part]
        if len(given) < 2:
            return given[0] if given else None
        joined = cls(*map(np.concatenate, zip(*(vars(part).values() for part in given))))
        return joined[joined.rows.argsort(kind="stable")]


class DocumentStretch(NamedTuple):
    """A stretch of ids from one document."""

    shard: ShardFile
    record: int
    length: int
    offset: int  # Of its first id, in the document.
    is_excluded: bool


@dataclass(frozen=True)
class DocumentStretches(Stretches):
    """The stretches that each come from one document. They follow one another, and cover all but a row's padding."""

    shards: np.ndarray
    documents: np.ndarray  # Each one's place in its token file.
    offsets: np.ndarray
    is_excluded: np.ndarray
    records: np.ndarray  # -1 until `named` has read them: batches need none, and a remote one costs a request.

    def named(self) -> "DocumentStretches":
        records, places = self.records.copy(), defaultdict(list)
        for place in np.flatnonzero(records < 0).tolist():
            places[self.shards[place]].append(place)
        coming = [shard.records_at(self.documents[its]) for shard, its in places.items()]
        for its, found in zip(places.values(), coming):
            records[its] = list(found)
        return replace(self, records=records)

    def by_row(self, count: int) -> list[list[DocumentStretch]]:
        rows: list[list[DocumentStretch]] = [[] for _ in range(count)]
        columns = self.shards, self.named().records, self.stops - self.starts, self.offsets, self.is_excluded
        for row, *values in zip(self.rows.tolist(), *(column.tolist() for column in columns)):
            rows[row].append(DocumentStretch(*values))
        return rows
