"""The map-style loader: every window of a run of ids, and a torch DataLoader over them."""

import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import DataLoader, Dataset, Sampler

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.settings import require
from loader.arguments import whole_number
from loader.batches import id_pairs, widen
from loader.permutation import key_of, permute
from loader.source import StrPath
from loader.stored.tables import ConcatRows, count_windows
from loader.stored.view import View
from loader.stored.workspaces import Workspaces

Pair = tuple[torch.Tensor, torch.Tensor]
CHUNK = 16_384  # Windows that are shuffled and located at a time.


class _Gathered(Sequence[Pair]):
    """A batch that is already stacked. To any other collate function it is the list of pairs that it expects."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair

    def __len__(self) -> int:
        return len(self.pair[0])

    def __getitem__(self, index: Any) -> Any:
        return self.pair[0][index], self.pair[1][index]


def _collate(batch: _Gathered) -> Pair:
    return batch.pair


class SlidingWindowDataset(Dataset[Pair]):
    """Windows of `context_length` ids and their targets, from a tokenized workspace or a 1-D array of ids.

    Args:
        data: A workspace's folder, whose shards are read as one run of ids, or a 1-D array of ids.
        context_length: Ids in a window. Its targets are the same ids moved on by one, with -100 for those of
            a conversation that are not the assistant's.
        stride: Ids from the start of one window to that of the next. By default windows do not overlap.
        split: Of a workspace: "train" or "validation".
        subset: Of a workspace: read only the shards that `corpus download --subset` gave this name.
        lock: A lock file that the workspace must match.
        contiguous: With False, inputs and targets are views of one tensor, which is faster.
    """

    def __init__(
        self,
        data: StrPath | Any,
        context_length: int = 2048,
        stride: int | None = None,
        *,
        split: str = "train",
        subset: str | None = None,
        lock: StrPath | None = None,
        contiguous: bool = True,
    ) -> None:
        self.context_length = whole_number("context_length", context_length)
        self.stride = self.context_length if stride is None else whole_number("stride", stride)
        self.split, self.subset, self.contiguous = split, subset, contiguous
        self._ids: np.ndarray | None = None
        self._windows: ConcatRows | None = None
        if isinstance(data, str | os.PathLike):
            prepared = Workspaces().open(data, split, lock, subset)
            self.name, self.manifest_sha256 = str(prepared.workspace.root), prepared.manifest_sha256
            self.vocab_size, self.eos_id = prepared.array.vocabulary.size, prepared.array.vocabulary.eos_id
            self.token_count, self._dtype = prepared.array.tokens, prepared.array.dtype
            self._windows = ConcatRows(View(prepared.array), self.context_length, self.stride)
        else:
            ids = data if isinstance(data, np.memmap) else np.asarray(data)
            require(ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size), "data must be a 1-D array of integers")
            require(ids.size, "data holds no ids; pass a workspace, or an array of more than context_length ids")
            require(
                (split, subset, lock) == ("train", None, None),
                "split, subset and lock apply to a workspace, not to an array",
            )
            self.name, self._ids, self.token_count, self._dtype = "the array", ids, len(ids), ids.dtype

    @staticmethod
    def count_windows(
        N: int | None = None,
        T: int | None = None,
        stride: int | None = None,
        *,
        num_ids: int | None = None,
        context_length: int | None = None,
    ) -> int:
        """The windows of `context_length` ids, one every `stride`, in `num_ids` ids. N and T are their short names."""
        is_clear = (N is None) != (num_ids is None) and (T is None) != (context_length is None)
        require(is_clear, "count_windows takes num_ids (or N) and context_length (or T), once each")
        ids = whole_number("num_ids", num_ids if N is None else N, 0)
        length = whole_number("context_length", context_length if T is None else T)
        return count_windows(ids, length, length if stride is None else whole_number("stride", stride))

    def __len__(self) -> int:
        return count_windows(self.token_count, self.context_length, self.stride)

    def __getitem__(self, index: int) -> Pair:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int] | np.ndarray) -> _Gathered:
        chosen, count = np.asarray(indices), len(self)
        if int(chosen.min()) < -count or int(chosen.max()) >= count:  # Before the cast, which could wrap around.
            raise IndexError(f"there are only {count:,} windows")
        return _Gathered(next(self.gather(chosen.astype(np.int64) % count, len(chosen))))

    def gather(self, indices: np.ndarray, batch_size: int) -> Iterator[Pair]:
        """These windows in batches. They are located together, and each batch is then one copy."""
        shape = self.context_length, self._dtype, self.contiguous
        if self._ids is None:
            pairs = id_pairs((self._windows or self._reopen()).read(indices, with_stretches=False), batch_size, *shape)
        else:
            view = sliding_window_view(self._ids, self.context_length + 1)[:: self.stride]
            chosen = np.split(indices, range(batch_size, len(indices), batch_size))
            pairs = (widen(np.ascontiguousarray(view[part]), len(part), *shape) for part in chosen)
        for inputs, targets in pairs:
            yield torch.from_numpy(inputs), torch.from_numpy(targets)

    def _reopen(self) -> ConcatRows:
        prepared = Workspaces().open(self.name, self.split, subset=self.subset)
        if prepared.manifest_sha256 != self.manifest_sha256:
            raise CorpusError(f"{self.name} was tokenized anew since this dataset was made; make the dataset again")
        self._windows = ConcatRows(View(prepared.array), self.context_length, self.stride)
        return self._windows

    def __getstate__(self) -> dict[str, Any]:
        state, ids = self.__dict__ | {"_windows": None}, self._ids
        if isinstance(ids, np.memmap) and ids.filename and not isinstance(ids.base, np.ndarray) and ids.mode != "c":
            state["_ids"] = (ids.filename, ids.dtype, "r", ids.offset, ids.shape)  # Pickling a map would copy its data.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_ids": np.memmap(*state["_ids"])} if isinstance(state["_ids"], tuple) else state


class _Batches(Sampler[list[int]]):
    """One epoch's batches of indices."""

    def __init__(self, size: int, batch_size: int, drop_last: bool, key: int | None) -> None:
        self.size, self.batch_size, self.drop_last, self._key = size, batch_size, drop_last, key

    def __len__(self) -> int:
        return self.size // self.batch_size if self.drop_last else -(-self.size // self.batch_size)

    def chunks(self) -> Iterator[np.ndarray]:
        stop, step = min(self.size, len(self) * self.batch_size), max(1, CHUNK // self.batch_size) * self.batch_size
        for start in range(0, stop, step):
            indices = np.arange(start, min(start + step, stop))
            yield indices if self._key is None else permute(indices, self.size, self._key)

    def __iter__(self) -> Iterator[list[int]]:
        for chunk in self.chunks():
            yield from (
                chunk[first : first + self.batch_size].tolist() for first in range(0, len(chunk), self.batch_size)
            )


class _Loader(DataLoader[Pair]):
    """Without workers, pinning or a collate function, DataLoader's own loop costs as much as the gather."""

    def __iter__(self) -> Any:
        dataset, batches = self.dataset, self.batch_sampler
        plain = not (self.num_workers or self.pin_memory) and self.collate_fn is _collate
        if plain and isinstance(dataset, SlidingWindowDataset) and isinstance(batches, _Batches):
            return (pair for chunk in batches.chunks() for pair in dataset.gather(chunk, batches.batch_size))
        return super().__iter__()


def make_dataloader(
    dataset: SlidingWindowDataset,
    batch_size: int = 32,
    base_seed: int = 0,
    epoch: int = 0,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
    **arguments: Any,
) -> DataLoader[Pair]:
    """A DataLoader of (inputs, targets), in the order that `base_seed + epoch` gives.

    Args:
        dataset: The windows to serve.
        batch_size: Windows in a batch.
        base_seed: With `epoch`, it keys the shuffle.
        epoch: The pass. Make a DataLoader for each.
        shuffle: By default True, but False for the validation split.
        drop_last: Whether to drop a last, smaller batch. It has the same default.
        **arguments: Passed on to torch's DataLoader, such as `sampler`, `num_workers` or `pin_memory`.
    """
    require(isinstance(dataset, SlidingWindowDataset), "dataset must be a SlidingWindowDataset")
    batch_size, is_train = whole_number("batch_size", batch_size), dataset.split == "train"
    drop_last = is_train if drop_last is None else drop_last
    needed = batch_size if drop_last else 1
    if len(dataset) < needed:
        raise UsageError(
            f"{dataset.name} is too short for one batch: its {dataset.token_count:,} tokens give {len(dataset):,} "
            f"windows of {dataset.context_length:,}, and a batch needs {needed:,}; lower batch_size or context_length"
        )
    arguments["collate_fn"] = arguments.get("collate_fn") or _collate
    if arguments.get("batch_sampler") is not None:
        return _Loader(dataset, **arguments)
    if arguments.get("sampler") is not None:
        return _Loader(dataset, batch_size, shuffle, drop_last=drop_last, **arguments)
    shuffles = is_train if shuffle is None else shuffle
    key = key_of(operator.index(base_seed) + operator.index(epoch)) if shuffles else None
    arguments["batch_sampler"] = _Batches(len(dataset), batch_size, drop_last, key)
    loader = _Loader(dataset, **arguments)
    vars(loader).update(batch_size=batch_size, drop_last=drop_last)  # DataLoader blanks these beside a batch sampler.
    return loader
