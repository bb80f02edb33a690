"""A tokenized workspace as an endless sequence of rows, shuffled anew on every pass."""

from collections.abc import Iterable

import numpy as np

from loader.options import Options
from loader.permutation import key_of, permute
from loader.state import SourceState
from loader.stored import packing
from loader.stored.packing_index import CachedIndex
from loader.stored.rows import Rows
from loader.stored.tables import ConcatRows, PackedRows, RowTable
from loader.stored.token_array import TokenArray
from loader.stored.view import Selection, View
from loader.stored.workspaces import Prepared


def row_table(
    array: TokenArray, options: Options, *, cached: bool, selection: Selection | None = None, first: int = 0
) -> RowTable:
    """Packing reads every offset, so with `cached` one process does it for an array of more than one group."""
    view, length = View(array, selection), options.context_length
    if options.packing == "concat":
        return ConcatRows(view, length, length, first)
    if cached and array.documents > packing.GROUP:
        return PackedRows(view, length, CachedIndex(view, length, options.cache_folder))
    return PackedRows(view, length, packing.MemoryIndex(view, length))


class PreparedSource:
    """The rows of a validation split come in their stored order."""

    def __init__(self, name: str, data: Prepared, options: Options, selection: Selection | None = None) -> None:
        self.name, self.data = name, data
        self._seed = options.seed if options.split == "train" else None
        self.table = row_table(data.array, options, cached=True, selection=selection)
        view = self.table.view
        # In one pass.
        self.rows, self.documents = self.table.count, view.documents
        self.tokens = view.tokens if options.packing == "best_fit" else self.rows * options.context_length
        chosen = {"selection": f"{view.documents:,} documents"} if selection else {}
        self.state = SourceState({"data": view.identity[:32], **chosen}, self.rows)

    def _keys(self, epochs: Iterable[int]) -> np.ndarray:
        return np.array([key_of(self._seed, self.name, epoch) for epoch in epochs], np.uint64)

    def numbers_of(self, indices: np.ndarray, epochs: range) -> np.ndarray:
        """The inverse of `read`: the numbers at which these rows of the table come, for one pass after another."""
        places = np.tile(indices, len(epochs))
        if self._seed is not None:
            places = permute(places, self.rows, self._keys(epochs).repeat(len(indices)), inverse=True)
        return np.arange(epochs.start, epochs.stop).repeat(len(indices)) * self.rows + places

    def read(self, numbers: np.ndarray, with_stretches: bool) -> Rows:
        """The rows with these ascending numbers, counted across passes."""
        epochs = numbers // self.rows
        indices = numbers - epochs * self.rows
        if self._seed is not None:
            firsts = np.flatnonzero(np.diff(epochs, prepend=-1))
            keys = self._keys(epochs[firsts].tolist())
            indices = permute(
                indices, self.rows, keys if len(keys) == 1 else keys.repeat(np.diff(firsts, append=len(epochs)))
            )
        return self.table.read(indices, with_stretches)
