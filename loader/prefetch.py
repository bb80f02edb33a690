"""Make batches ahead in a thread, and move them to the device."""

import os
import queue
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.settings import require
from corpus_cli.core.tasks import Stopped, advance, stopping
from loader import threads
from loader.batches import MicroBatch

T = TypeVar("T")


def usable_device(given: str | int | torch.device | None) -> torch.device | None:
    try:
        device = None if given is None else torch.device(given)
    except RuntimeError:
        raise UsageError(f"device={given!r} names no device", 'give one such as "cuda", "cuda:1" or "cpu"') from None
    if device and device.type == "cuda":
        require(torch.cuda.is_available(), f"device={given!r} needs CUDA, which this PyTorch cannot use")
    return device


def to_device(batch: MicroBatch, device: torch.device) -> MicroBatch:
    """For CUDA the copy is queued on the current stream, from pinned memory, so the caller does not wait for the GPU.

    The trainer's own thread calls this. Another thread that allocates on the GPU, or pins memory, breaks any CUDA graph
    that is being captured at that moment.
    """

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type != "cuda":
            return tensor.to(device)
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        pinned.numpy()[...] = tensor.numpy()  # torch's own copy would wake its pool of threads.
        return pinned.to(device, non_blocking=True)

    return {name: move(value) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


class Prefetcher(Generic[T]):
    """The same items, made up to `depth` ahead. An error is raised to the reader, in its turn."""

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._depth, self._pid = depth, os.getpid()
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stop, self._has_room = threading.Event(), threading.Event()
        self._thread = threads.start("batches", self._produce, items)

    def _produce(self, items: Iterator[T]) -> None:
        ending: BaseException = StopIteration()
        try:
            with stopping(self._stop):
                for item in items:
                    self._ready.put(item)
                    self._has_room.clear()
                    advance(0)
                    if self._ready.qsize() >= self._depth:
                        self._has_room.wait()
                        advance(0)
        except Stopped:
            ending = CorpusError("the loader was closed while a loop waited for a batch", "loop again to go on")
        except BaseException as error:
            ending = error
        self._ready.put(ending)

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        item = self._ready.get()
        if isinstance(item, BaseException):
            self._ready.put(item)  # For any other iterator of the same loader.
            raise item
        if self._ready.qsize() <= self._depth * 3 // 4:  # Waking the thread for each batch costs more than the batch.
            self._has_room.set()
        return item

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of its parent's threads."""
        return os.getpid() != self._pid

    def close(self) -> None:
        self._stop.set()
        self._has_room.set()
        threads.join(self._thread)
