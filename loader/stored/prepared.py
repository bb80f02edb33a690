"""A tokenized workspace as an endless sequence of rows, shuffled anew on every pass."""

from pathlib import Path

import numpy as np

from loader.permutation import key_of, permute
from loader.state import SourceState
from loader.stored.packing import pack_once
from loader.stored.rows import ConcatRows, Rows, RowTable
from loader.stored.token_array import Prepared


class PreparedSource:
    """With no seed, its rows come in their stored order."""

    def __init__(
        self, name: str, data: Prepared, context_length: int, packing: str, seed: int | None, cache_dir: Path
    ) -> None:
        self.name, self.data, self._seed = name, data, seed
        self._table: RowTable
        if packing == "best_fit":
            self._table = pack_once(data.array, context_length, cache_dir)
        else:
            self._table = ConcatRows(data.array, context_length, context_length)
        self.rows = self._table.count
        self.tokens = data.array.tokens if packing == "best_fit" else self.rows * context_length  # In one pass.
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
