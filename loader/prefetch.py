"""Make batches ahead in a thread, and move them to the device while training goes on."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeVar

import torch

from corpus_cli.core.tasks import advance, stopping
from loader.batches import MicroBatch

PATIENCE = 10.0
T = TypeVar("T")
Feed = Generator[tuple[MicroBatch, T], None, None]


def _moved(batch: MicroBatch, device: torch.device, pinned: bool) -> MicroBatch:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(device, non_blocking=True) if pinned else tensor.to(device)

    return {name: move(value) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def ahead(feed: Feed[T], depth: int, device: torch.device | None) -> Feed[T]:
    """The same items. An error is raised here, in its turn, and closing this ends the thread."""
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stop, has_room, stream = threading.Event(), threading.Event(), None
    if device and device.type == "cuda":
        # A new thread would take "cuda" for device 0, not for the caller's current one.
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        stream = torch.cuda.Stream(device)

    def produce() -> None:
        ending: BaseException | None = None
        try:
            with stopping(stop), closing(feed):
                for batch, position in feed:
                    copied = None
                    if device and stream:
                        with torch.cuda.device(device), torch.cuda.stream(stream):
                            batch, copied = _moved(batch, device, pinned=True), stream.record_event()
                    elif device:
                        batch = _moved(batch, device, pinned=False)
                    ready.put((batch, position, copied))
                    has_room.clear()
                    advance(0)
                    if ready.qsize() >= depth:
                        has_room.wait()
                        advance(0)
        except BaseException as error:
            ending = error
        ready.put(ending)

    thread = threading.Thread(target=produce, name="corpus-batches", daemon=True)
    thread.start()
    try:
        while isinstance(item := ready.get(), tuple):
            batch, position, copied = item
            if ready.qsize() <= depth * 3 // 4:  # Waking the thread for each batch would cost more than the batch.
                has_room.set()
            if copied:
                current = torch.cuda.current_stream(device)
                current.wait_event(copied)
                for value in batch.values():
                    if isinstance(value, torch.Tensor):
                        value.record_stream(current)  # Its memory must not be reused while training reads it.
            yield batch, position
        if item is not None:
            raise item
    finally:
        stop.set()
        has_room.set()
        if thread is not threading.current_thread():
            thread.join(PATIENCE)
