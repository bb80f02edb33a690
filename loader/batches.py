"""From rows to tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from loader.rows import Rows
from loader.stream import Span, counting

IGNORE = -100
Batch = dict[str, Any]


def inputs_and_targets(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Two contiguous copies, so that `targets.view(-1)` works and masking one leaves the other alone."""
    return torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))


@dataclass(frozen=True)
class BatchFormat:
    context_length: int
    micro_batch_size: int
    dtype: str
    shift_labels: bool
    position_ids: bool
    document_ids: bool
    cu_seqlens: bool
    mask_across_documents: bool

    @property
    def needs_spans(self) -> bool:
        return self.position_ids or self.document_ids or self.cu_seqlens or self.mask_across_documents

    def batches(self, rows: Rows) -> Iterator[Batch]:
        size, length, shift = self.micro_batch_size, self.context_length, self.shift_labels
        borders = pairwise([0, *rows.counts.cumsum()[size - 1 :: size].tolist()])
        filled = rows.filled.tolist() if rows.filled.min() <= length else None
        for first, (start, stop) in zip(range(0, len(rows.counts), size), borders):
            ids = np.ndarray((size, length + 1), self.dtype, b"".join(rows.parts[start:stop]))
            inputs = ids[:, :-1].astype(np.int64)
            labels = ids[:, 1:].astype(np.int64) if shift else inputs.copy()
            batch = {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels)}
            if filled:
                for row, count in enumerate(filled[first : first + size]):
                    if count <= length:
                        labels[row, max(0, count - shift) :] = IGNORE
            if rows.spans:
                batch |= self._documents(rows.spans[first : first + size], labels)
            yield batch

    def _documents(self, spans: list[list[Span]], labels: np.ndarray) -> Batch:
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
        extras: Batch = {}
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
