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


def widen(rows: Any, count: int, length: int, dtype: np.dtype, contiguous: bool) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and targets in a buffer of rows, as int64.

    Contiguous, they are two copies: `targets.view(-1)` works, and masking one leaves the other alone. The copies share
    one allocation, as malloc would hand two back to the system and fault them in again for each batch.
    """
    if not contiguous:
        ids = np.ndarray((count, length + 1), dtype, rows).astype(np.int64)
        return ids[:, :-1], ids[:, 1:]
    width = dtype.itemsize
    both = np.ndarray((2, count, length), dtype, rows, 0, (width, width * (length + 1), width)).astype(np.int64, "C")
    return both[0], both[1]


def _by_batch(rows: np.ndarray, count: int, size: int) -> Iterator[tuple[int, int]]:
    """The range of these ascending rows that lies in each batch of `size`, of `count` rows in all."""
    return pairwise(rows.searchsorted(np.arange(0, count + size, size)).tolist())


def id_pairs(
    rows: Rows, size: int, length: int, dtype: np.dtype, contiguous: bool, shift: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The inputs and labels of `size` rows at a time. A label is ignored if its own id is padding or is untrained."""
    short = np.flatnonzero(rows.filled < length + shift)
    ignored = Stretches.join([rows.untrained, Stretches(short, rows.filled[short], np.full_like(short, length + 1))])
    if shift and not ignored:
        for count, ids in rows.gather(size):
            yield widen(ids, count, length, dtype, contiguous)
        return
    ignored = ignored or Stretches(short, short, short)
    # As places among the labels of a batch. Filling a slice is faster than any indexing, even for a few labels.
    firsts = ignored.rows % size * length
    starts, stops = ((firsts + (places - shift).clip(0, length)).tolist() for places in (ignored.starts, ignored.stops))
    filling = np.full(length, IGNORE, np.int64).data
    for (count, ids), (first, last) in zip(rows.gather(size), _by_batch(ignored.rows, len(rows.counts), size)):
        inputs, labels = widen(ids, count, length, dtype, contiguous=True)
        if not shift:
            labels[:] = inputs
        flat = labels.reshape(-1).data
        for start, stop in zip(starts[first:last], stops[first:last]):
            flat[start:stop] = filling[: stop - start]
        yield inputs, labels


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
    def needs_spans(self) -> bool:
        return self.position_ids or self.document_ids or self.cu_seqlens or self.mask_across_documents

    def batches(self, rows: Rows) -> Iterator[MicroBatch]:
        contiguous = self.contiguous or self.mask_across_documents
        pairs = id_pairs(rows, self.micro_batch_size, self.context_length, self.dtype, contiguous, self.shift_labels)
        if not self.needs_spans:
            for inputs, labels in pairs:
                yield {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels)}
            return
        spans = rows.spans or Stretches(*np.zeros((3, 0), np.int64))
        for (inputs, labels), firsts, marks in zip(pairs, self._firsts(rows, spans), self._marks(rows, spans)):
            if self.mask_across_documents:
                labels.reshape(-1)[firsts] = IGNORE
            yield {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels), **marks}

    def _firsts(self, rows: Rows, spans: Stretches) -> Iterator[np.ndarray]:
        """For each batch, the places of the labels that are the first id of a document in its row."""
        size, length, places = self.micro_batch_size, self.context_length, spans.starts - self.shift_labels
        are_labels = (places >= 0) & (places < length)
        owners = spans.rows[are_labels]
        places = owners % size * length + places[are_labels]
        return (places[first:last] for first, last in _by_batch(owners, len(rows.counts), size))

    def _marks(self, rows: Rows, spans: Stretches) -> Iterator[MicroBatch]:
        """For each batch, what marks its documents. Padding is one more sequence, whose document id is -1."""
        size, length, count = self.micro_batch_size, self.context_length, len(rows.counts)
        are_inputs, short = spans.starts < length, np.flatnonzero(rows.filled < length)
        owners = spans.rows[are_inputs]
        lengths = (np.minimum(spans.stops, length) - spans.starts)[are_inputs]
        numbers, row_ends = counting(np.bincount(owners)), owners.searchsorted(short, "right")
        owners, numbers = np.insert(owners, row_ends, short), np.insert(numbers, row_ends, -1)
        lengths = np.insert(lengths, row_ends, length - rows.filled[short])
        borders, sizes, positions = np.append(0, lengths.cumsum()), lengths.tolist(), np.arange(length).data
        for first, last in _by_batch(owners, count, size):
            marks: MicroBatch = {}
            if self.position_ids:
                joined = bytearray().join([positions[:its] for its in sizes[first:last]])
                marks["position_ids"] = torch.from_numpy(np.ndarray((size, length), np.int64, joined))
            if self.document_ids:
                ids = numbers[first:last].repeat(lengths[first:last])
                marks["document_ids"] = torch.from_numpy(ids.reshape(size, length))
            if self.cu_seqlens:
                marks["cu_seqlens"] = torch.from_numpy((borders[first : last + 1] - borders[first]).astype(np.int32))
                marks["max_seqlen"] = max(sizes[first:last])
            yield marks
