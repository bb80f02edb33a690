"""What a source serves of a token array: all its documents or a selection, with the excluded ones blanked."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from corpus_cli.core.files import fingerprint
from loader.stored.borders import Borders
from loader.stored.rows import Rows, padding, repeated
from loader.stored.stretches import DocumentStretches, Stretches
from loader.stored.token_array import Pieces, Ranges, Records, TokenArray
from loader.threads import cached_property


@dataclass(frozen=True)
class Selection:
    """Runs of chosen documents. Laid end to end, run i covers `borders[i]` up to `borders[i + 1]`."""

    borders: np.ndarray
    starts: np.ndarray  # Of each run, in the token array.
    documents: int
    identity: str

    @cached_property
    def runs(self) -> Borders:
        return Borders(self.borders)

    def count_before(self, positions: np.ndarray) -> np.ndarray:
        """How many chosen ids lie before each position of the token array."""
        runs = (self.starts.searchsorted(positions, "right") - 1).clip(0)
        first, last = self.borders[runs], self.borders[runs + 1]
        return (first + positions - self.starts[runs]).clip(first, last)


def _in_rows(pieces: Pieces, placed: Stretches, ranges: Ranges) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From ranges of shards to the stretches of rows that hold some of them. `placed` has each piece's stretch."""
    own = placed[ranges.owners]
    shifts = own.starts - pieces.starts[ranges.owners]
    return own.rows, np.maximum(ranges.starts + shifts, own.starts), np.minimum(ranges.stops + shifts, own.stops)


class View:
    def __init__(self, array: TokenArray, selection: Selection | None = None) -> None:
        self.array, self.selection = array, selection
        self.tokens = int(selection.borders[-1]) if selection else array.tokens
        self.documents = selection.documents if selection else array.documents
        self._is_masked = np.array([bool(shard.file.mask) for shard in array.shards], bool)
        self._shards = np.fromiter(array.shards, object, len(array.shards))
        self._excluded: Borders | None = None  # The ids from each odd-numbered border up to the next are excluded.

    @property
    def identity(self) -> str:
        """Exclusions move nothing, and are no part of it."""
        return fingerprint(self.array.identity, self.selection.identity) if self.selection else self.array.identity

    def exclude(self, records: Records) -> Records:
        """Blank these documents. It returns those of them that the token array holds."""
        starts, stops, found = self.array.places_of(records)
        borders = np.column_stack([starts, stops]).ravel()
        touching = np.flatnonzero(starts[1:] == stops[:-1]) * 2 + 1
        borders = np.delete(borders, np.append(touching, touching + 1))
        self._excluded = Borders(np.concatenate([[0], borders, [self.array.tokens]])) if len(borders) else None
        return found

    def count_before(self, positions: np.ndarray) -> np.ndarray:
        """How many of its ids lie before each position of the token array."""
        return self.selection.count_before(positions) if self.selection else positions

    def documents_by_shard(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The start in the token array and the length of each of its documents."""
        for shard, start in zip(self.array.with_indexes(), self.array.starts):
            borders = start + shard.checked_offsets()
            lengths = np.diff(self.count_before(borders))
            yield borders[:-1][lengths > 0], lengths[lengths > 0]

    def read(self, starts: np.ndarray, width: int, with_stretches: bool) -> Rows:
        """Rows of `width` ids, which start at these places among its own ids."""
        owners, stops = np.arange(len(starts)), starts + width
        if self.selection:
            owners, runs, starts, stops = self.selection.runs.cut(starts, stops)
            shifts = self.selection.starts[runs] - self.selection.borders[runs]
            starts, stops = starts + shifts, stops + shifts
        return self.read_ranges(owners, starts, stops, with_stretches)

    def read_ranges(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray, with_stretches: bool) -> Rows:
        """Rows from ranges of the token array, given the row that each range belongs to."""
        array, is_blank = self.array, np.zeros(len(rows), bool)
        if self._excluded is not None:
            owners, numbers, starts, stops = self._excluded.cut(starts, stops)
            rows, is_blank = rows[owners], (numbers & 1).astype(bool)
        pieces = array.cut(starts, stops)
        rows, is_blank, lengths = rows[pieces.owners], is_blank[pieces.owners], pieces.stops - pieces.starts
        buffers, places = array.locate(pieces)
        counts = np.bincount(rows)
        firsts, blank = counts.cumsum() - counts, np.flatnonzero(is_blank)
        if len(blank):
            buffers[blank], places[blank] = repeated(padding(array, int(lengths[blank].max())), 1), 0
        filled = np.add.reduceat(lengths, firsts)
        found = Rows(buffers, places, places + array.dtype.itemsize * lengths, counts, filled)
        masked = np.flatnonzero(self._is_masked[pieces.shards])
        if with_stretches or len(blank) or len(masked):
            before = lengths.cumsum() - lengths
            before -= before[firsts][rows]
            placed = Stretches(rows, before, before + lengths)
            mask = None
            if len(masked):
                chosen = Pieces(*(column[masked] for column in pieces))
                mask = Stretches(*_in_rows(chosen, placed[masked], array.mask_in(chosen)))
            found.untrained = Stretches.join([placed[blank], mask])
            found.stretches = self._document_stretches(pieces, placed, is_blank) if with_stretches else None
        return found

    def _document_stretches(self, pieces: Pieces, placed: Stretches, is_blank: np.ndarray) -> DocumentStretches:
        documents = self.array.documents_in(pieces)
        owners = documents.owners
        return DocumentStretches(
            *_in_rows(pieces, placed, documents),
            shards=self._shards[pieces.shards[owners]],
            documents=documents.numbers,
            offsets=(pieces.starts[owners] - documents.starts).clip(0),
            is_excluded=is_blank[owners],
            records=np.full_like(owners, -1),
        )
