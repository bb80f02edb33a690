"""The extractor as the readers see it: which release it is, and a process that is begun anew when a page ends it."""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.text.records import Page, Textless

DEFAULT = "resiliparse"
TOO_COMPLEX, CRASHED, NO_MAIN_TEXT = Textless.of("too_complex"), Textless.of("crashed"), Textless.of("no_main_text")
FAILURES = (TOO_COMPLEX, CRASHED, NO_MAIN_TEXT)
_PINS = {"resiliparse": "resiliparse==2.1.0", "trafilatura": "trafilatura==2.4.0"}
_CRASHES = (1, -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE)  # 1: an exception.
PIPE_BYTES = 1 << 19
# Without these limits, malloc returns each page's tree to the system, and faults the next one in.
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
}
_SAMPLE = Page(b"<html><body><p>Any sound installation reads this page.</p></body></html>")


@cache
def release_of(name: str | None) -> str:
    """Such as "resiliparse 2.1.0". A page's text changes between releases, so manifests record it."""
    needed = list(dict.fromkeys([DEFAULT, name or DEFAULT]))  # resiliparse decodes and checks the pages of both.
    try:
        return [f"{package} {metadata.version(package)}" for package in needed][-1]
    except metadata.PackageNotFoundError:
        pins = " ".join(_PINS[package] for package in needed)
        raise CorpusError(f"reading web pages needs the extra `{name or 'web'}`", f"run `pip install {pins}`") from None


def require_release(recorded: str, whose: str, other_way: str) -> None:
    """Refuse to go on with another release than the one that a manifest or a lock names."""
    name = recorded.partition(" ")[0]
    if (installed := release_of(None if name == DEFAULT else name)) != recorded:
        raise CorpusError(
            f"{whose} pages were extracted by {recorded}, and {installed} is installed, which gives other text",
            f"run `pip install {recorded.replace(' ', '==')}`, or {other_way}",
        )


class Extractor:
    def __init__(self, name: str | None) -> None:
        self._name = name
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        release = release_of(self._name)
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), self._name or DEFAULT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
        )
        with suppress(AttributeError, OSError):  # A page then crosses in one write. Only Linux has it, within a quota.
            fcntl.fcntl(self._process.stdin, fcntl.F_SETPIPE_SZ, PIPE_BYTES)  # type: ignore[arg-type]
        if self._ask(_SAMPLE) is CRASHED:  # Otherwise a broken installation would drop every page without a word.
            fix = f"run `pip install --force-reinstall {release.replace(' ', '==')}`"
            raise CorpusError(f"{release} fails on the simplest page", fix)

    def _ask(self, page: Page) -> str | Textless:
        if not self._process:
            self._start()
        process = self._process
        assert process and process.stdin and process.stdout
        tags = int(np.count_nonzero(np.frombuffer(page.html, np.uint8) == ord("<")))  # Faster than bytes.count.
        try:
            pickle.dump((page.html, page.charset, tags), process.stdin)
            process.stdin.flush()
            text = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            self.close()
            if status in _CRASHES:
                return CRASHED
            # The page is not to blame, and to drop it would change the data set by chance.
            problem = "the extractor was killed, perhaps for want of memory"
            raise CorpusError(problem, "run the same command again, with fewer --workers") from None
        return TOO_COMPLEX if text is None else text if text.strip() else NO_MAIN_TEXT

    def __call__(self, page: Page) -> str | Textless:
        """Only a crash in a fresh process counts against the page."""
        text = self._ask(page)
        return self._ask(page) if text is CRASHED else text

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(BrokenPipeError), process:
                pass
