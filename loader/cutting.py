"""Rows that are shorter than a span. Whole spans are made into tensors, as in any run, and the tensors are then cut."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

import numpy as np
import torch

from loader.batches import IGNORE, BatchFormat, MicroBatch
from loader.order.schedule import Interval
from loader.stored.rows import Rows
from loader.stored.token_array import counting

Arrays = dict[str, np.ndarray]


class Cut:
    """A rank's rows of some steps of one interval. `spans` are those that must be read for them."""

    def __init__(self, rows: np.ndarray, interval: Interval, span: int) -> None:
        per_span, self._span = span // interval.context_length, span
        self.spans, owners = np.unique(rows // per_span, return_inverse=True)
        self._places = owners * per_span + rows % per_span  # Among all the rows of these spans.
        self._served = interval.served if rows[0] == interval.first_row else 0

    def batches(self, spans: Rows, wanted: BatchFormat, eos_id: int) -> Iterator[MicroBatch]:
        for index, arrays in enumerate(self._arrays(spans, wanted)):
            if self._served and not index:
                _drop_start(arrays, self._served, eos_id)
            if wanted.mask_across_documents and not wanted.shift_labels:
                arrays["labels"][:, 0] = IGNORE
            batch: MicroBatch = {name: torch.from_numpy(arrays[name]) for name in ("input_ids", "labels")}
            yield batch | _documents(arrays["document_ids"], wanted) if "document_ids" in arrays else batch

    def _arrays(self, spans: Rows, wanted: BatchFormat) -> Iterator[Arrays]:
        """Each batch's rows. Where a batch is made of whole spans, nothing is copied again."""
        size, length = wanted.micro_batch_size, wanted.context_length
        whole = replace(
            wanted,
            context_length=self._span,
            micro_batch_size=gcd(len(self.spans), max(1, size * length // self._span)),
            position_ids=False,
            document_ids=wanted.position_ids or wanted.document_ids or wanted.cu_seqlens,
            cu_seqlens=False,
            contiguous=True,
        )
        blocks, block_rows = whole.batches(spans), whole.micro_batch_size * self._span // length
        block: Arrays = {}
        end = 0  # The place after the last row of `block`.
        for place in self._places[::size].tolist():
            parts, stop = [], place + size
            while place < stop:
                while end <= place:
                    block = {name: tensor.numpy().reshape(-1, length) for name, tensor in next(blocks).items()}
                    end += block_rows
                first = end - block_rows
                parts.append({name: array[place - first : stop - first] for name, array in block.items()})
                place = end
            yield parts[0] if len(parts) == 1 else {name: np.concatenate([p[name] for p in parts]) for name in block}


def _drop_start(arrays: Arrays, count: int, eos_id: int) -> None:
    """Take the first tokens out of the first row, and pad it."""
    padding = {"input_ids": eos_id, "labels": IGNORE, "document_ids": -1}
    for name, array in arrays.items():
        array[0] = np.append(array[0, count:], np.full(count, padding[name]))


def _documents(numbers: np.ndarray, wanted: BatchFormat) -> MicroBatch:
    """What marks the documents in each row, given their numbers within the span."""
    is_start = np.ones(numbers.shape, bool)
    is_start[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
    borders = np.append(np.flatnonzero(is_start), numbers.size)
    lengths = np.diff(borders)
    extras: MicroBatch = {}
    if wanted.position_ids:
        extras["position_ids"] = torch.from_numpy(counting(lengths).reshape(numbers.shape))
    if wanted.document_ids:
        extras["document_ids"] = torch.from_numpy(np.maximum(numbers - numbers[:, :1].clip(0), -1))
    if wanted.cu_seqlens:
        extras["cu_seqlens"] = torch.from_numpy(borders.astype(np.int32))
        extras["max_seqlen"] = int(lengths.max())
    return extras
