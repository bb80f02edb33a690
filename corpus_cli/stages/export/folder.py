"""An export's folder, which one export at a time has to itself."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import locked
from corpus_cli.core.scratch import clear_leftovers
from corpus_cli.core.tasks import Progress


def refuse_strays(out: Path, strays: Iterable[Path]) -> None:
    """Files of an earlier, other export would be read along with this one."""
    if names := sorted(str(path.relative_to(out)) for path in strays):
        raise CorpusError(f"{out} holds {some(names)}, which would pass for part of this export", "use an empty folder")


@contextmanager
def _turn(out: Path, progress: Progress) -> Iterator[None]:
    """Wait for any other export. The lock's file goes with its holder, so a waiter may find that it is a new file."""
    path, wait = out / ".export.lock", False
    out.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("ab") as before, ExitStack() as stack:
            try:
                stack.enter_context(locked(path, wait=wait))
                is_current = os.path.samestat(os.fstat(before.fileno()), path.stat())
            except BlockingIOError:
                progress(f"Another export is writing to {out}; waiting for it.")
                is_current, wait = False, True
            except FileNotFoundError:
                is_current = False
            if is_current:
                stack.callback(path.unlink, missing_ok=True)
                yield
                return


@contextmanager
def claimed(out: Path, paths: list[Path], progress: Progress) -> Iterator[None]:
    """Be the only export in the folder, and clear what a killed one left. `paths` are to be written, and end alike."""
    with _turn(out, progress):
        pattern = "*" + "".join(paths[0].suffixes)
        refuse_strays(out, set(out.glob(pattern)) - set(paths))
        clear_leftovers(out)
        try:
            yield
        except OSError as error:
            # A failed write names no file, and the folder may be on another disk than the workspace.
            error.filename = error.filename or str(out)
            raise
