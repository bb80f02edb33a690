"""How a stage hands out its work and tells of its progress."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from threading import Event
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Tick = Callable[[int], None]
MAX_DOCUMENTS_IN_DRIVER = 500_000  # A few seconds of one core, and some hundred megabytes.


class Step(NamedTuple):
    """Where a stage stands, as its `progress` callback is told.

    Args:
        name: The step, such as "download" or "sign".
        done: How much of it is done.
        total: How much there is, if that is known.
        unit: What both count.
    """

    name: str
    done: int
    total: int | None
    unit: str = "bytes"


class FilesStep(Step):
    """A step over files whose sizes were not listed beforehand. It is still a tuple of the four fields."""

    files_done = files = 0
    estimate: int | None = None  # Of `total`, from the sizes seen so far.


class FileSize(int):
    """No work, but news for `advance`. Only an executor that runs tasks in this process passes it on as it is."""

    source: str
    size: int


# A stage calls this with each Step, and with a sentence when there is something that the user should know.
Progress = Callable[[Step | str], None]


def silent(_: object) -> None:
    pass


def ticker(progress: Progress, name: str, total: int | None, unit: str = "bytes") -> Tick:
    """Begin a step, and return the function that adds to it."""
    done = 0

    def tick(amount: int) -> None:
        nonlocal done
        done += amount
        progress(Step(name, done, total, unit))

    tick(0)
    return tick


class Stopped(BaseException):
    """Raised in a thread, at its next call of `advance`, once nobody waits for its work."""


_tick: ContextVar[Tick] = ContextVar("tick", default=silent)


def advance(amount: int) -> None:
    """Report work done from inside a task. It is also where a task in a thread learns that it must stop."""
    _tick.get()(amount)


def tell_size(source: str, size: int) -> None:
    """Report from inside a task how large a file has turned out to be."""
    news = FileSize()
    news.source, news.size = source, size
    advance(news)


def tell_finished(tick: Tick, result: R) -> R:
    """An executor calls this in the driver with each task's result, for a tick that counts them."""
    getattr(tick, "finished", silent)(result)
    return result


def current_tick() -> Tick:
    return _tick.get()


@contextmanager
def advancing(tick: Tick) -> Iterator[None]:
    token = _tick.set(tick)
    try:
        yield
    finally:
        _tick.reset(token)


def stopping(stop: Event) -> AbstractContextManager[None]:
    """Within it, `advance` raises Stopped once the event is set."""

    def check(_: int) -> None:
        if stop.is_set():
            raise Stopped

    return advancing(check)


class Executor(Protocol):
    workers: int

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        """The results in the order of the items. `tick` receives what the tasks pass to `advance`."""
        ...


class Serial:
    """Runs each task in the caller."""

    workers = 1

    def map(self, task: Callable[[T], R], items: Sequence[T], tick: Tick = silent) -> list[R]:
        with advancing(tick):
            return [tell_finished(tick, task(item)) for item in items]


SERIAL = Serial()


def is_optional(item: object) -> bool:
    """Whether an executor may leave an item of a map out, or end its task early. Nobody reads its result."""
    return getattr(item, "is_optional", False)


def unless_small(executor: Executor, documents: int) -> Executor:
    """For a step that reads no text: on few documents it is over sooner than a job would leave a cluster's queue."""
    return SERIAL if hasattr(executor, "queues") and documents <= MAX_DOCUMENTS_IN_DRIVER else executor
