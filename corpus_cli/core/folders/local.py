"""The files under a local folder or glob."""

import glob
import os
import re
import stat
from functools import cache

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.folders.contents import has_data_name
from corpus_cli.core.folders.rules import LeaveOut
from corpus_cli.core.net.remote import Member

# What a workspace makes at its top.
_OUTPUTS = {"raw", "pages", "filter", "dedup", "tokens", "manifests", "listings", "export", "report.html"}
_OUTPUTS |= {"slurm", "pull.partial"}  # Failed commands leave these.


def root_of(pattern: str) -> str:
    """The folder before a glob's first wildcard, with its last slash."""
    literal = re.match(r"(?:[^*?\[]|\[[*?\[]\])*", pattern)[0]  # type: ignore[index]
    return re.sub(r"\[(.)\]", r"\1", literal[: literal.rfind("/") + 1])


class _Walk:
    def __init__(self, root: str, ignored: tuple[str, ...], leave_out: LeaveOut) -> None:
        self._root, self._ignored, self._leave_out = root, ignored, leave_out
        self._entered: set[str] = set()
        self.files: dict[str, Member] = {}
        self.is_output = cache(self._is_output)

    def _is_output(self, path: str) -> bool:
        """Whether it lies among what a workspace or a loader has made."""
        parent, name = os.path.split(path)
        if len(path) <= len(self._root) or parent == path:
            return False
        if self._ignored and f"{os.path.realpath(path)}/".startswith(self._ignored):
            return True
        return (name in _OUTPUTS and os.path.exists(f"{parent}/.lock")) or self.is_output(parent)

    def visit(self, path: str) -> list[str]:
        """Note a file, or give what a folder holds."""
        inner, name = path[len(self._root) :], path.rpartition("/")[2]
        try:
            status = os.stat(path)
        except PermissionError:
            raise
        except OSError:
            status = None
        if status and stat.S_ISDIR(status.st_mode):
            return self._enter(path, f"{inner}/", name)
        if not status or not stat.S_ISREG(status.st_mode):
            if has_data_name(name) and not name.startswith("."):  # Such as a shard on a disk that is not mounted.
                raise CorpusError(f"{path} is not a regular file", "save its content to one")
            self._leave_out(inner, "a broken link or a special file")
        elif name in _OUTPUTS and self.is_output(path):
            self._leave_out(inner, "a workspace's output")
        else:
            self.files[inner] = Member(inner, status.st_size, hash((status.st_mtime_ns, status.st_ctime_ns)))
        return []

    def _enter(self, path: str, inner: str, name: str) -> list[str]:
        if path in self._entered:  # A glob with ** fits a folder and those in it.
            return []
        self._entered.add(path)
        real, parent = os.path.realpath(path), os.path.realpath(os.path.dirname(path))
        if name.startswith(".") and inner != "/":
            self._leave_out(inner, "hidden")
        elif self.is_output(path):
            self._leave_out(inner, "a workspace's output")
        elif os.path.islink(path) and inner != "/" and (f"{parent}/".startswith(f"{real}/") or self._is_loop(path)):
            self._leave_out(inner, "a link back up the tree")
        else:
            return [f"{path}/{name}" for name in os.listdir(path or "/")]
        return []

    @staticmethod
    def _is_loop(path: str) -> bool:
        parts = path.split("/")
        return any(os.path.samefile(path, "/".join(parts[:depth])) for depth in range(2, len(parts)))


def files_under(source: str, ignored: tuple[str, ...], leave_out: LeaveOut) -> tuple[str, list[Member]]:
    """The folder that paths lead from, with its last slash, and the files by path. Links are followed."""
    is_folder = os.path.isdir(source)
    root = f"{source.rstrip('/')}/" if is_folder else root_of(source)
    walk, waiting = _Walk(root, ignored, leave_out), []
    for match in [source] if is_folder else glob.glob(source, recursive=True):
        if walk.is_output(os.path.dirname(match)):
            leave_out(match[len(root) :], "a workspace's output")
        else:
            waiting.append(match.rstrip("/"))
    while waiting:
        waiting += walk.visit(waiting.pop())
    return root, [walk.files[path] for path in sorted(walk.files)]
