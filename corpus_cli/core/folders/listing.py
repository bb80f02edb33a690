"""From the files of a local or remote folder to its shards: files as they are, and packs of small ones."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, Flag, some
from corpus_cli.core.folders import contents, packs, rules
from corpus_cli.core.folders.rules import LeaveOut
from corpus_cli.core.net.remote import Member, SourceFile
from corpus_cli.core.net.urls import public, scheme_of
from corpus_cli.core.origin import DOCUMENT, SHARD, Origin
from corpus_cli.core.settings import KIB, ReadSettings
from corpus_cli.core.tasks import Progress

DOUBT_SAMPLE = 256


def as_file(root: str, member: Member) -> SourceFile:
    return member.remote or SourceFile(root + member.path, member.size)


def check_name(root: str, path: str) -> None:
    if not path.isascii() and re.search("[\ud800-\udfff]", path):
        fix = ("rename it, or leave it out with ", Flag("exclude"))
        raise CorpusError(f"the name of {root + path!r} is not UTF-8", fix)


def _runs(members: Sequence[Member], choice: rules.Choice) -> Iterator[Member | list[Member]]:
    """A file that stands alone, or the files of one pack. The former ends a pack, so that the order holds."""
    run: list[Member] = []
    size = 0
    for index, role in choice.roles.items():
        member = members[index]
        member.role = role
        is_alone = not choice.is_many or role == SHARD or member.size > rules.MAX_PACKED_FILE
        most = packs.REMOTE_PACK_FILES if member.remote else packs.PACK_FILES
        if run and (is_alone or size >= packs.PACK_BYTES or len(run) == most):
            yield run
            run, size = [], 0
        if is_alone:
            yield member
        else:
            run.append(member)
            size += member.size
    if run:
        yield run


def _doubts(paths: list[str], head: rules.HeadOf, choice: rules.Choice, read: ReadSettings) -> list[str]:
    """Of a sample of the documents, those that look like data with another text field, or like lists of sources."""
    documents = [index for index, role in choice.roles.items() if role == DOCUMENT]
    doubts = []
    for index in documents[:: 1 + len(documents) // DOUBT_SAMPLE]:
        suffix = contents.suffix_of(paths[index])
        if suffix in ("txt", "jsonl", "ndjson") and (start := head(index)):
            is_other_data = len(contents.json_lines(start)) > 1 and not contents.opens_with_records(start, read)
            if is_other_data or contents.is_list(start[: 4 * KIB]):
                doubts.append(repr(paths[index]))
    return doubts


def shards_of(
    source: str, root: str, members: Sequence[Member], read: ReadSettings, leave_out: LeaveOut, progress: Progress
) -> list[SourceFile]:
    """`members` are sorted, and their paths lead from `root`."""

    def head(index: int) -> bytes | None:
        with open(root + members[index].path, "rb") as file:
            return contents.head_of(file)

    paths, sizes = [member.path for member in members], [member.size for member in members]
    choice = rules.choose(paths, sizes, read, None if scheme_of(source) else head, leave_out)
    for index in choice.roles:
        check_name(root, paths[index])
    if not scheme_of(source) and (doubts := _doubts(paths, head, choice, read)):
        progress(
            f"Each text file of {source} is one document, also those that look like lists of sources or like records "
            f"with no field {read.text_field!r}, such as {some(doubts, 3)}. To leave them out, use --exclude."
        )
    if note := rules.strays_note(public(source), ((role, paths[index]) for index, role in choice.roles.items())):
        progress(note)
    files, folder, count = [], public(source), 0
    for run in _runs(members, choice):
        if isinstance(run, list):
            origin = Origin(folder, "", run[0].role, count := count + 1)
            files.append(SourceFile(source, sum(one.size for one in run), origin=origin, root=root, members=run))
        elif run.role != SHARD or contents.suffix_of(run.path) in contents.ARCHIVE_SUFFIXES:
            files.append(replace(as_file(root, run), origin=Origin(folder, run.path, run.role)))
        else:
            files.append(as_file(root, run))
    return files
