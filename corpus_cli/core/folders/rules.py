"""Which files of a folder or an archive are read, and how.

1. Hidden files, those that are about the data, and those that --include and --exclude rule out are left out.
2. If most of the remaining bytes lie in data files, it is a folder of shards: those and the .txt files count.
3. Any other is a folder of documents: every file counts that is not binary.

Names decide where they can. First bytes are read only of as many files as it takes, and never of remote ones.
"""

import heapq
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from corpus_cli.core.folders import contents
from corpus_cli.core.folders.contents import ARCHIVE, BINARY, DATA, REASONS, TEXT, content_of, suffix_of
from corpus_cli.core.origin import DOCUMENT, RECORD, SHARD
from corpus_cli.core.settings import KIB, MIB, ReadSettings
from corpus_cli.core.text.detect import is_bystander

MAX_UNPACKED = 256  # Files that are one document each. A folder with more is packed.
MAX_PACKED_FILE = 8 * MIB  # A larger one is a shard of its own.
MAX_RECORD_FILE = 64 * KIB  # A .json file up to this size may be assumed to be one record, without reading it.
MAX_INSPECTED = 256  # Rule 2 reads the first bytes of this many files with no data suffix, the largest first.
# What Spark, Hadoop and Delta Lake write beside their output.
_JOB_FILE = re.compile(
    r"(?:^|/)(?:_(?:spark_metadata|delta_log|temporary|logs)/|_(?:(?:common_)?metadata|(?:started|committed)_\w+)$)"
)
_SAVED_DATASET_FILE = re.compile(r"state\.json|cache-[0-9a-f]+(?:_\d+_of_\d+)?\.arrow")
LeaveOut = Callable[[str, str], object]  # Called with the path of a file that is left out, and the reason.
HeadOf = Callable[[int], bytes | None]


class Choice(NamedTuple):
    roles: dict[int, str]  # Of the files that count, by their places in the list, in order.
    is_many: bool  # Whether small files are packed. Their content is then checked only when a pack is written.


def normal_glob(pattern: str) -> str:
    """fsspec takes `**` only as a whole part of a path, so `a**` becomes `a*`, and `**.py` becomes `**/*.py`."""
    return re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"(?<=[^/])\*\*", "*", pattern))


@lru_cache
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    """As in .gitignore: a pattern without a slash fits a name at any depth, and a folder stands for all in it."""
    if not patterns:
        return lambda _: False
    from fsspec.utils import glob_translate

    globs = []
    for pattern in patterns:
        pattern = normal_glob(pattern.rstrip("/"))
        pattern = pattern.removeprefix("./").lstrip("/") if "/" in pattern else f"**/{pattern}"
        globs += [pattern, f"{pattern}/**"]
    return re.compile("|".join(map(glob_translate, globs))).match


def is_excluded(path: str, read: ReadSettings) -> bool:
    return bool(_matcher(read.exclude)(path))


def is_included(path: str, read: ReadSettings) -> bool:
    return not read.include or bool(_matcher(read.include)(path))


def bystander_reason(path: str) -> str | None:
    if not is_bystander(path):
        return None
    if ".." in path.split("/"):
        return "its name leads out of the archive"
    return "hidden" if path.startswith(".") or "/." in path else "about the data"


def reason_by_name(path: str, read: ReadSettings, prefix: str = "") -> str | None:
    """Why a file is left out where only its own name counts: in a Hub split or a WebDataset tar."""
    if is_excluded(prefix + path, read):
        return "excluded"
    return bystander_reason(path) or (None if is_included(prefix + path, read) else "not included")


def _wanted(paths: Sequence[str], read: ReadSettings, prefix: str, leave_out: LeaveOut) -> list[int]:
    """Rule 1. If --include fits no file, it is meant for those inside the archives."""
    saved = {path.removesuffix("dataset_info.json") for path in paths if path.endswith("dataset_info.json")}
    by_name = _matcher(tuple(glob for glob in read.include if not re.search(r"[*?\[][^/]*$", glob)))
    matches_any = any(is_included(prefix + path, read) for path in paths)
    wanted = []
    for index, path in enumerate(paths):
        reason, name = bystander_reason(path), path.rpartition("/")[2]
        is_of_saved = saved and _SAVED_DATASET_FILE.fullmatch(name) and path.removesuffix(name) in saved
        if is_of_saved or ("_" in path and _JOB_FILE.search(path)):
            reason = "about the data"
        if reason and by_name(prefix + path) and any(glob.rpartition("/")[2] == name for glob in read.include):
            reason = None
        if read.exclude and is_excluded(prefix + path, read):
            reason = "excluded"
        elif not is_included(prefix + path, read) and (matches_any or suffix_of(path) not in contents.ARCHIVE_SUFFIXES):
            reason = reason or "not included"
        if reason:
            leave_out(path, reason)
        else:
            wanted.append(index)
    return wanted


def unfit(content: str) -> str | None:
    """Why a file with this content cannot be a document."""
    return REASONS.get(content)


class _Folder:
    def __init__(self, paths: Sequence[str], sizes: Sequence[int], read: ReadSettings, head: HeadOf | None) -> None:
        self.paths, self.sizes, self.read = paths, sizes, read
        self.head = head and lru_cache(2)(head)
        self.is_data = cache(self._is_data)
        self.loose = 0  # The files so far that are one document each.

    def _is_data(self, index: int) -> bool:
        """By content, for a name that does not tell. JSON lines without the text field may be a log."""
        path = self.paths[index]
        if not self.head or suffix_of(path) in contents.BINARY_SUFFIXES or (head := self.head(index)) is None:
            return False
        if (content := content_of(head, path)) != TEXT:
            return content in (DATA, ARCHIVE)
        if not suffix_of(path) and contents.OPENS_JSON.match(head) and contents.names_field(head, self.read):
            return True
        is_unnamed = suffix_of(path) == "txt" or not suffix_of(path).isalpha()
        return contents.opens_with_records(head, self.read) or (is_unnamed and len(contents.json_lines(head)) > 1)

    def is_of_shards(self, wanted: list[int]) -> bool:
        paths, sizes = self.paths, self.sizes
        others = [index for index in wanted if not contents.has_data_name(paths[index])]
        total, rest = sum(sizes[index] for index in wanted), sum(sizes[index] for index in others)
        if 2 * rest < total or not others:
            return True
        seen = heapq.nlargest(MAX_INSPECTED, others, key=sizes.__getitem__)
        if all(map(self.is_data, seen)):
            return True
        return 2 * (rest - sum(sizes[index] for index in seen if self.is_data(index))) < total

    def among_shards(self, index: int) -> tuple[str | None, str]:
        """Its role, or why it has none."""
        path, suffix = self.paths[index], suffix_of(self.paths[index])
        if path.startswith("_") or "/_" in path:
            return None, "its name begins with _"
        if suffix == "json" and self.sizes[index] <= MAX_PACKED_FILE:
            is_record = self.sizes[index] <= MAX_RECORD_FILE and path.lower().endswith(".json")
            if self.head and not (is_record and self.loose > MAX_UNPACKED):
                is_record = contents.is_one_record(self.head(index) or b"")
            self.loose += is_record
            return RECORD if is_record else SHARD, ""
        if contents.has_data_name(path) or self.is_data(index):
            return SHARD, ""
        if suffix != "txt":
            return None, "neither data nor .txt, in a folder of shards"
        if self.head and contents.is_list(self.head(index) or b""):
            return None, "a list of sources, in a folder of shards"
        return self.among_documents(index)

    def among_documents(self, index: int) -> tuple[str | None, str]:
        path = self.paths[index]
        suffix = suffix_of(path)
        if suffix in contents.BINARY_SUFFIXES:
            return None, REASONS[BINARY]
        if suffix in contents.ARCHIVE_SUFFIXES:
            return None, REASONS[ARCHIVE]
        if self.loose > MAX_UNPACKED and self.sizes[index] <= MAX_PACKED_FILE:
            return DOCUMENT, ""
        if not self.head:
            self.loose += not contents.has_data_name(path) or suffix == "json"
            return DOCUMENT, ""
        head = self.head(index)
        if reason := unfit(content := content_of(head, path)):
            return None, reason
        self.loose += content == TEXT and len(contents.json_lines(head or b"")) < 2
        return DOCUMENT, ""


def choose(
    paths: Sequence[str],
    sizes: Sequence[int],
    read: ReadSettings,
    head: HeadOf | None,
    leave_out: LeaveOut,
    prefix: str = "",
) -> Choice:
    """`paths` are sorted. `head` gives a file's first bytes. `prefix` is the path of the archive that holds them."""
    folder, wanted = _Folder(paths, sizes, read, head), _wanted(paths, read, prefix, leave_out)
    judge = folder.among_shards if folder.is_of_shards(wanted) else folder.among_documents
    roles = {}
    for index in wanted:
        role, reason = judge(index)
        if role:
            roles[index] = role
        else:
            leave_out(paths[index], reason)
    return Choice(roles, folder.loose > MAX_UNPACKED)
