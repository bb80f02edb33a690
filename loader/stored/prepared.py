"""A tokenized workspace as an endless sequence of rows, shuffled anew on every pass."""

import numpy as np

from loader.options import Options
from loader.permutation import key_of, permute
from loader.state import SourceState
from loader.stored import packing
from loader.stored.packing_index import CachedIndex
from loader.stored.rows import ConcatRows, PackedRows, Rows, RowTable
from loader.stored.token_array import TokenArray
from loader.stored.workspaces import Prepared


def row_table(array: TokenArray, options: Options, *, cached: bool) -> RowTable:
    """Packing reads every offset, so with `cached` one process does it for an array of more than one group."""
    length = options.context_length
    if options.packing == "concat":
        return ConcatRows(array, length, length)
    if cached and array.documents > packing.GROUP:
        return PackedRows(array, length, CachedIndex(array, length, options.cache_folder))
    return PackedRows(array, length, packing.MemoryIndex(array, length))


class PreparedSource:
    """The rows of a validation split come in their stored order."""

    def __init__(self, name: str, data: Prepared, options: Options) -> None:
        self.name, self.data = name, data
        self._seed = options.seed if options.split == "train" else None
        self._table = row_table(data.array, options, cached=True)
        self.rows = self._table.count
        # In one pass.
        self.tokens = data.array.tokens if options.packing == "best_fit" else self.rows * options.context_length
        self.state = SourceState({"data": data.array.identity[:32]}, self.rows)

    def read(self, numbers: np.ndarray, with_spans: bool) -> Rows:
        """The rows with these ascending numbers, counted across passes."""
        epochs = numbers // self.rows
        indices = numbers - epochs * self.rows
        if self._seed is not None:
            firsts = np.flatnonzero(np.diff(epochs, prepend=-1))
            keys = np.array([key_of(self._seed, self.name, int(epoch)) for epoch in epochs[firsts]], np.uint64)
            indices = permute(
                indices, self.rows, keys if len(keys) == 1 else keys.repeat(np.diff(firsts, append=len(epochs)))
            )
        return self._table.read(indices, with_spans)
