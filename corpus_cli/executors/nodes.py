"""What Ray and Slurm share: every node must run the driver's code, and the driver must see what the nodes wrote."""

import os
from collections import deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import corpus_cli
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, sha256_of
from corpus_cli.core.scratch import RUN_VARIABLE
from corpus_cli.core.tasks import Tick, advancing

T = TypeVar("T")
R = TypeVar("R")
BLIND = "cannot see the workspace"


@cache
def release() -> str:
    """The version, and a hash of the code, as two checkouts may differ under one number."""
    package = Path(corpus_cli.__file__).parent
    code = fingerprint([sha256_of(path) for path in sorted(package.rglob("*.py"))])
    return f"{corpus_cli.__version__} (code {code[:8]})"


def other_release(drivers: str) -> str | None:
    """What is wrong with this node's corpus, if anything."""
    return None if release() == drivers else f"has corpus {release()}, where the driver has {drivers}"


def refusal(faults: list[str], root: Path) -> CorpusError:
    return CorpusError(f"{'; '.join(faults)}. Each node needs the same corpus installed, and {root} at that same path")


class Outcome(NamedTuple):
    result: object
    work: int  # All that the task passed to `advance`.


def run_task(task: Callable[[T], R], item: T, name: str, tick: Tick) -> Outcome:
    """For a worker process. `name` begins with a `unique_name` of the driver's, and is the same for each try."""
    os.environ[RUN_VARIABLE], work = name, 0

    def count(amount: int) -> None:
        nonlocal work
        work += amount
        tick(amount)

    with advancing(count):
        result = task(item)
    return Outcome(result, work)


def look_again(root: Path) -> None:
    """NFS remembers a missing file for up to a minute, unless its folder is opened anew and found to have changed."""
    deque(os.walk(root), maxlen=0)
