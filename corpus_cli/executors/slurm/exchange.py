"""The folder through which the driver of one map and its jobs talk.

| File | Written by | Holds |
|---|---|---|
| `tasks` | The driver | The task and its items |
| `alive` | The driver, several times a second | A count, and the names of the jobs that it still waits for |
| `claims/INDEX` | The first job to want that item | A link whose target is the job's seat |
| `JOB.journal` | That job | Its events |

Nobody waits for a file to appear, since NFS remembers a missing one. The driver makes each journal before it submits
the job, and a file that is opened anew shows all that another node has written and closed.
"""

import os
import pickle
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from corpus_cli.core.files import writing_to
from corpus_cli.executors.nodes import Outcome

BEAT_SECONDS = 0.25
_FRAME = struct.Struct("<QI")  # An event's length and CRC-32. A reader may meet one that is half written.


class Started(NamedTuple):
    node: str
    trouble: str | None  # Why the node will do no task.


class Worked(NamedTuple):
    work: int  # So far, with that of unfinished tasks.


class Finished(NamedTuple):
    item: int
    outcome: Outcome


class Failed(NamedTuple):
    error: BaseException


class Ended(NamedTuple):
    trouble: str | None  # None if every item has been claimed, and this job has finished its own.


Event = Started | Worked | Finished | Failed | Ended


@dataclass(frozen=True)
class Exchange:
    folder: Path

    def post(self, task: Any, items: list[Any]) -> None:
        self.folder.mkdir(0o700, parents=True)  # An item may hold a signed URL.
        (self.folder / "claims").mkdir()
        (self.folder / "alive").touch()
        with writing_to(path := self.folder / "tasks"), path.open("wb") as file:
            pickle.dump((task, items), file)

    def tasks(self) -> tuple[Any, list[Any]]:
        with (self.folder / "tasks").open("rb") as file:
            return pickle.load(file)

    def claim(self, item: int, seat: int) -> bool:
        """Whether the item is this seat's. Making a link is atomic across nodes, with no lock."""
        path = self.folder / "claims" / str(item)
        with suppress(FileExistsError):
            os.symlink(str(seat), path)
        return os.readlink(path) == str(seat)

    def journal(self, job: str) -> Path:
        return self.folder / f"{job}.journal"

    def write(self, job: str, events: list[Event]) -> None:
        with writing_to(self.journal(job)), self.journal(job).open("ab") as file:
            for data in map(pickle.dumps, events):
                file.write(_FRAME.pack(len(data), zlib.crc32(data)) + data)

    def read(self, job: str, start: int) -> tuple[list[Event], int]:
        """The whole events from byte `start` on, and where the next one begins."""
        events = []
        with self.journal(job).open("rb") as file:
            file.seek(start)
            rest = memoryview(file.read())
        while len(rest) > _FRAME.size:
            length, checksum = _FRAME.unpack_from(rest)
            data = rest[_FRAME.size : _FRAME.size + length]
            if not length or len(data) < length or zlib.crc32(data) != checksum:
                break
            events.append(pickle.loads(data))
            rest, start = rest[_FRAME.size + length :], start + _FRAME.size + length
        return events, start

    @contextmanager
    def beating(self, jobs: dict[str, Any]) -> Iterator[None]:
        """For the driver. A thread does it, as a busy controller can keep `sbatch` or `squeue` waiting for minutes."""
        stop = threading.Event()

        def beat() -> None:
            for number in count():
                with suppress(OSError), (self.folder / "alive").open("r+") as file:
                    file.write(" ".join([str(number), *jobs.copy()]) + "\n")
                if stop.wait(BEAT_SECONDS):
                    return

        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def last_beat(self) -> list[str]:
        """Its count and its jobs. Raises OSError once the driver has cleared the folder."""
        return (self.folder / "alive").read_text().partition("\n")[0].split()
