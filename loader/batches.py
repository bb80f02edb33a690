"""From rows to tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from loader.stored.rows import Rows
from loader.stored.stretches import Stretches
from loader.stored.token_array import counting

IGNORE = -100
MicroBatch = dict[str, Any]
Planes = tuple[np.ndarray, ...]  # Inputs, labels, and any others of their shape.


def widen(rows: Any, count: int, length: int, dtype: np.dtype, contiguous: bool, spare: int = 0) -> Planes:
    """The inputs and targets in a buffer of rows, as int64, and then `spare` empty arrays of their shape.

    Contiguous, they are two copies: `targets.view(-1)` works, and masking one leaves the other alone. All share one
    allocation, as malloc would hand several back to the system and fault them in again for each batch.
    """
    if not (contiguous or spare):
        ids = np.ndarray((count, length + 1), dtype, rows).astype(np.int64)
        return ids[:, :-1], ids[:, 1:]
    width, planes = dtype.itemsize, np.empty((2 + spare, count, length), np.int64)
    planes[:2] = np.ndarray((2, count, length), dtype, rows, 0, (width, width * (length + 1), width))
    return tuple(planes) if spare else (planes[0], planes[1])


def _by_batch(rows: np.ndarray, count: int, size: int) -> Iterator[tuple[int, int]]:
    """The range of these ascending rows that lies in each batch of `size`, of `count` rows in all."""
    return pairwise(rows.searchsorted(np.arange(0, count + size, size)).tolist())


def id_pairs(
    rows: Rows, size: int, length: int, dtype: np.dtype, contiguous: bool, shift: bool = True, spare: int = 0
) -> Iterator[Planes]:
    """The inputs and labels of `size` rows at a time. A label is ignored if its own id is padding or is untrained."""
    short = np.flatnonzero(rows.filled < length + shift)
    ignored = Stretches.join([rows.untrained, Stretches(short, rows.filled[short], np.full_like(short, length + 1))])
    if shift and not ignored:
        for count, ids in rows.gather(size):
            yield widen(ids, count, length, dtype, contiguous, spare)
        return
    ignored = ignored or Stretches(short, short, short)
    # As places among the labels of a batch. Filling a slice is faster than any indexing, even for a few labels.
    firsts = ignored.rows % size * length
    starts, stops = ((firsts + (places - shift).clip(0, length)).tolist() for places in (ignored.starts, ignored.stops))
    filling = np.full(length, IGNORE, np.int64).data
    for (count, ids), (first, last) in zip(rows.gather(size), _by_batch(ignored.rows, len(rows.counts), size)):
        planes = widen(ids, count, length, dtype, True, spare)
        if not shift:
            planes[1][:] = planes[0]
        flat = planes[1].reshape(-1).data
        for start, stop in zip(starts[first:last], stops[first:last]):
            flat[start:stop] = filling[: stop - start]
        yield planes


@dataclass(frozen=True)
class BatchFormat:
    context_length: int
    micro_batch_size: int
    dtype: np.dtype
    shift_labels: bool
    position_ids: bool
    document_ids: bool
    cu_seqlens: bool
    mask_across_documents: bool
    contiguous: bool

    @property
    def needs_stretches(self) -> bool:
        return self.position_ids or self.document_ids or self.cu_seqlens or self.mask_across_documents

    def batches(self, rows: Rows) -> Iterator[MicroBatch]:
        contiguous, spare = self.contiguous or self.mask_across_documents, self.position_ids + self.document_ids
        shape = self.micro_batch_size, self.context_length, self.dtype
        pairs = id_pairs(rows, *shape, contiguous, self.shift_labels, spare)
        if self.needs_stretches:
            return self._marked(pairs, rows, rows.stretches or Stretches(*np.zeros((3, 0), np.int64)))
        return ({"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels)} for inputs, labels in pairs)

    def _firsts(self, rows: Rows, stretches: Stretches) -> Iterator[np.ndarray]:
        """For each batch, the places of the labels that are the first id of a document in its row."""
        size, length, places = self.micro_batch_size, self.context_length, stretches.starts - self.shift_labels
        are_labels = (places >= 0) & (places < length)
        owners = stretches.rows[are_labels]
        places = owners % size * length + places[are_labels]
        return (places[first:last] for first, last in _by_batch(owners, len(rows.counts), size))

    def _sequences(self, rows: Rows, stretches: Stretches) -> tuple[Stretches, np.ndarray]:
        """The documents among the inputs, and each one's number in its row. Padding is one more, numbered -1."""
        length = self.context_length
        are_inputs, short = stretches.starts < length, np.flatnonzero(rows.filled < length)
        owners, starts, stops = stretches.rows[are_inputs], stretches.starts[are_inputs], stretches.stops[are_inputs]
        ends = owners.searchsorted(short, "right")
        padding = short, rows.filled[short], np.full_like(short, length), np.full_like(short, -1)
        columns = owners, starts, np.minimum(stops, length), counting(np.bincount(owners))
        *sequences, numbers = (np.insert(column, ends, added) for column, added in zip(columns, padding))
        return Stretches(*sequences), numbers

    def _marked(self, pairs: Iterator[Planes], rows: Rows, stretches: Stretches) -> Iterator[MicroBatch]:
        """The batches with the tensors that mark documents. Those are built in a narrow type, and widened once."""
        sequences, numbers = self._sequences(rows, stretches)
        narrow, lengths = np.min_scalar_type(-self.context_length), sequences.stops - sequences.starts
        numbers, starts, columns = (
            a.astype(narrow) for a in (numbers, sequences.starts, np.arange(self.context_length))
        )
        borders = np.append(0, lengths.cumsum())
        by_batch = _by_batch(sequences.rows, len(rows.counts), self.micro_batch_size)
        for (inputs, labels, *spare), firsts, (first, last) in zip(pairs, self._firsts(rows, stretches), by_batch):
            batch: MicroBatch = {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels)}
            own = lengths[first:last]
            if self.mask_across_documents:
                labels.reshape(-1)[firsts] = IGNORE
            if self.position_ids:
                spare[0][:] = columns - starts[first:last].repeat(own).reshape(inputs.shape)
                batch["position_ids"] = torch.from_numpy(spare[0])
            if self.document_ids:
                spare[-1][:] = numbers[first:last].repeat(own).reshape(inputs.shape)
                batch["document_ids"] = torch.from_numpy(spare[-1])
            if self.cu_seqlens:
                batch["cu_seqlens"] = torch.from_numpy((borders[first : last + 1] - borders[first]).astype(np.int32))
                batch["max_seqlen"] = max(own.tolist())
            yield batch
