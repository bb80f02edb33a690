"""From the files of a local or remote folder to its shards: files as they are, and packs of small ones."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.folders import contents, doubts, packs, rules
from corpus_cli.core.folders.rules import LeaveOut
from corpus_cli.core.net.remote import Member, SourceFile
from corpus_cli.core.net.urls import public, scheme_of
from corpus_cli.core.origin import DOCUMENT, SHARD, Origin
from corpus_cli.core.settings import ReadSettings
from corpus_cli.core.tasks import Progress


def as_file(root: str, member: Member) -> SourceFile:
    return member.remote or SourceFile(root + member.path, member.size)


def check_name(root: str, path: str) -> None:
    if not path.isascii() and re.search("[\ud800-\udfff]", path):
        fix = ("rename it, or leave it out with ", Flag("exclude"))
        raise CorpusError(f"the name of {root + path!r} is not UTF-8", fix)


def _runs(members: Sequence[Member], choice: rules.Choice) -> Iterator[Member | list[Member]]:
    """Each item is a file that is its own shard, or the files of one pack. No pack spans the former, to keep order."""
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


def _doubtful(paths: list[str], head: rules.HeadOf, choice: rules.Choice, read: ReadSettings) -> list[str]:
    documents = [index for index, role in choice.roles.items() if role == DOCUMENT]
    sample = [
        index for index in documents[:: 1 + len(documents) // doubts.SAMPLE] if doubts.may_be_doubtful(paths[index])
    ]
    return [paths[index] for index in sample if doubts.is_doubtful(head(index) or b"", read)]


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
    doubtful = [] if scheme_of(source) else _doubtful(paths, head, choice, read)
    for note in doubts.notes(public(source), [(role, paths[i]) for i, role in choice.roles.items()], doubtful, read):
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
