"""From rows to tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loader.stored.rows import Rows
from loader.stored.token_array import Span, counting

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
        size, length, shift = self.micro_batch_size, self.context_length, self.shift_labels
        # Where padding is to be predicted, as places among the labels of all these rows.
        padded = np.minimum(length + shift - rows.filled, length).clip(0)
        ignored = (np.arange(1, len(padded) + 1) * length - padded).repeat(padded) + counting(padded)
        borders, ignored = [0, *padded.cumsum()[size - 1 :: size].tolist()], ignored % (size * length)
        contiguous = self.contiguous or not shift or self.mask_across_documents or bool(len(ignored))
        for index, (_, ids) in enumerate(rows.gather(size)):
            inputs, labels = widen(ids, size, length, self.dtype, contiguous)
            if not shift:
                labels[:] = inputs
            if borders[index] < borders[index + 1]:
                labels.reshape(-1)[ignored[borders[index] : borders[index + 1]]] = IGNORE
            batch = {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels)}
            if rows.spans:
                batch |= self._documents(rows.spans[index * size : (index + 1) * size], labels)
            yield batch

    def _documents(self, spans: list[list[Span]], labels: np.ndarray) -> MicroBatch:
        """What marks the documents in each row. Padding is one more sequence, whose document id is -1."""
        length, sequences, masked = self.context_length, [], []
        for row, documents in enumerate(spans):
            position = 0
            for number, span in enumerate(documents):
                if position < length:
                    sequences.append((number, min(span.length, length - position)))
                # No document's first id is predicted from the document before.
                if position and position - self.shift_labels < length:
                    masked.append(row * length + position - self.shift_labels)
                position += span.length
            if position < length:
                sequences.append((-1, length - position))
            if not self.shift_labels:
                masked.append(row * length)
        numbers, lengths = np.array(sequences).T
        extras: MicroBatch = {}
        if self.mask_across_documents:
            labels.reshape(-1)[masked] = IGNORE
        if self.position_ids:
            extras["position_ids"] = torch.from_numpy(counting(lengths).reshape(labels.shape))
        if self.document_ids:
            extras["document_ids"] = torch.from_numpy(numbers.repeat(lengths).reshape(labels.shape))
        if self.cu_seqlens:
            extras["cu_seqlens"] = torch.from_numpy(np.append(0, lengths.cumsum()).astype(np.int32))
            extras["max_seqlen"] = int(lengths.max())
        return extras
