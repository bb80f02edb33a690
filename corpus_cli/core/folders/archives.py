"""The files of a zip or a tar, in the order of their paths. Nothing is written under a member's name."""

import errno
import io
import lzma
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK, SeekableReader
from corpus_cli.core.folders import contents, rules
from corpus_cli.core.folders.rules import LeaveOut
from corpus_cli.core.folders.webdataset import is_webdataset, tar_members
from corpus_cli.core.origin import DOCUMENT, SHARD, Origin
from corpus_cli.core.settings import MIB, format_size
from corpus_cli.core.tasks import advance
from corpus_cli.core.text.compression import COMPRESSED, HEAD_BYTES, decompressed
from corpus_cli.core.text.records import Request

MAX_DEPTH = 3  # An archive, in an archive, in an archive.
MAX_MEMBERS = 2_000_000
MAX_EXPANSION = 200  # Times the archive's size.
MIN_ROOM = 256 * MIB  # Any archive may expand to this size, however small it is.
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, UnicodeDecodeError)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # A zip member's flags.
Content = bytes | BinaryIO  # A small file's bytes, or a large one as a file that can seek.


class Budget:
    """What is left of the limits, for an archive and all those within it."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._room = name, max(MIN_ROOM, MAX_EXPANSION * size)
        self._bytes = self._members = 0

    def spend(self, size: int = 0, members: int = 0) -> None:
        self._bytes, self._members = self._bytes + size, self._members + members
        if self._bytes > self._room:
            raise self.refusal(f"it expands past {format_size(self._room)}, over {MAX_EXPANSION} times its size")
        if self._members > MAX_MEMBERS:
            raise self.refusal(f"it has over {MAX_MEMBERS:,} members")
        advance(0)

    def refusal(self, problem: str) -> CorpusError:
        return CorpusError(problem, "if that is meant, unpack it and name the folder", file=self._name)


class _Member(NamedTuple):
    size: int
    place: Any  # An offset in a tar, or a zip's own record.


class _Window(SeekableReader):
    """Some bytes of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        super().__init__(size)
        self._file, self._start = file, start

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)], self._position = data, self._position + len(data)
        return len(data)


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _UTF8_NAME:  # macOS and Linux write UTF-8 without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/") if info.create_system == 0 else name


class _Archive:
    def __init__(self, request: Request, budget: Budget, leave_out: LeaveOut) -> None:
        self._request, self._budget, self._leave_out = request, budget, leave_out
        self.members: dict[str, _Member] = {}

    def _add(self, name: str, member: _Member, fault: str | None) -> None:
        self._budget.spend(members=1)
        path = "/".join(part for part in name.split("/") if part not in ("", "."))
        if fault or not path:
            self._leave_out(path, fault or "it has no name")
            return
        if path in self.members:
            self._leave_out(path, "a later member has the same name")
        self.members[path] = member

    def head(self, path: str) -> bytes | None:
        with self.open(path) as content:
            return contents.head_of(content)

    def open(self, path: str) -> Any:
        raise NotImplementedError


class _Tar(_Archive):
    def index(self, file: BinaryIO, stack: ExitStack) -> None:
        """A compressed tar cannot seek, so it is unpacked to one temporary file that has no name."""
        self._file, stream = file, decompressed(file, self._request.name)[1]
        if stream is not file:
            self._file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while chunk := stream.read(CHUNK):
                self._budget.spend(len(chunk))
                self._file.write(chunk)
            self._file.seek(0)
        for member, _ in tar_members(self._file, self._request):
            fault = None if member.isfile() and not member.issparse() else "a link or a special file"
            self._add(member.name, _Member(member.size, member.offset_data), fault)

    @contextmanager
    def open(self, path: str) -> Iterator[Content]:
        size, start = self.members[path]
        self._file.seek(start)
        yield self._file.read(size) if size <= CHUNK else io.BufferedReader(_Window(self._file, start, size))


class _Zip(_Archive):
    @contextmanager
    def _explained(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except (*_ZIP_FAULTS, OSError, ValueError) as error:
            # Besides the disk, bz2 and a bad offset raise OSError.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise self._request.damaged(f"{place}{error}") from None

    def index(self, file: BinaryIO, stack: ExitStack) -> None:
        if decompressed(file, self._request.name)[1] is not file:
            raise CorpusError("it is a zip that was compressed again", "decompress it", file=self._request.name)
        with self._explained():
            self._zip = stack.enter_context(zipfile.ZipFile(file))
        for info in self._zip.infolist():
            if (name := _zip_name(info)).endswith("/"):
                continue
            self._budget.spend(info.file_size)  # zipfile gives no more than a member declares.
            fault = "a link or a special file" if stat.S_ISLNK(info.external_attr >> 16) else None
            self._add(name, _Member(info.file_size, info), fault)

    def _stream(self, path: str) -> Any:
        info, name = self.members[path].place, self._request.name
        if info.flag_bits & _ENCRYPTED or info.compress_type not in _ZIP_METHODS:
            how = "encrypted" if info.flag_bits & _ENCRYPTED else "compressed in a way that corpus does not read"
            raise CorpusError(f"its member {path!r} is {how}", "unpack it and name the folder", file=name)
        return self._zip.open(info)

    def head(self, path: str) -> bytes | None:
        with self._stream_of(path) as stream:
            start = stream.read(HEAD_BYTES)
        return super().head(path) if COMPRESSED.match(start) else start

    @contextmanager
    def _stream_of(self, path: str) -> Iterator[Any]:
        with self._explained(f"{path!r}: "), self._stream(path) as stream:
            yield stream

    @contextmanager
    def open(self, path: str) -> Iterator[Content]:
        with ExitStack() as stack:
            with self._stream_of(path) as stream:
                if self.members[path].size <= 16 * CHUNK:
                    content = stream.read()
                else:
                    shutil.copyfileobj(stream, content := stack.enter_context(tempfile.TemporaryFile()))
            yield content


def as_file(content: Content) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content


def is_folder(
    file: BinaryIO, head: bytes, request: Request, leave_out: LeaveOut | None = None, budget: Budget | None = None
) -> bool:
    """Whether a file is an archive that is read as a folder. A WebDataset tar is a format of its own."""
    if not contents.is_tar(head):
        return contents.is_zip(head)
    budget = budget or Budget(request.name, file.seek(0, 2))
    return not is_webdataset(decompressed(file, request.name)[1], request, budget.spend, leave_out)


def _walk(
    file: BinaryIO, request: Request, prefix: str, leave_out: LeaveOut, budget: Budget, depth: int
) -> Iterator[tuple[str, str, Content]]:
    if depth > MAX_DEPTH:
        raise budget.refusal(f"it nests archives more than {MAX_DEPTH} deep, at {prefix[:-1]!r}")

    def leave_out_here(path: str, reason: str) -> None:
        leave_out(prefix + path, reason)

    with ExitStack() as stack:
        is_zip = contents.is_zip(decompressed(file, request.name)[0])
        archive = (_Zip if is_zip else _Tar)(request, budget, leave_out_here)
        archive.index(file, stack)
        paths = sorted(archive.members)
        sizes, read = [archive.members[path].size for path in paths], request.settings
        choice = rules.choose(paths, sizes, read, lambda index: archive.head(paths[index]), leave_out_here, prefix)
        for index, role in choice.roles.items():
            with archive.open(paths[index]) as content:
                path, head = prefix + paths[index], contents.head_of(content)
                if role == DOCUMENT and (reason := rules.unfit(contents.content_of(head, path))):
                    leave_out(path, reason)
                    continue
                inner = Request(f"{request.name}/{paths[index]}", read, origin=Origin("", path, role))
                if role == SHARD and head and is_folder(as_file(content), head, inner, leave_out, budget):
                    yield from _walk(as_file(content), inner, f"{path}/", leave_out, budget, depth + 1)
                else:
                    yield role, path, content


def files_in(
    file: BinaryIO, request: Request, leave_out: LeaveOut = lambda *_: None
) -> Iterator[tuple[str, str, Content]]:
    """The role, path and content of each file that counts, in inner archives too. Read each before the next."""
    prefix = f"{request.origin.path}/" if request.origin else ""
    return _walk(file, request, prefix, leave_out, Budget(request.name, file.seek(0, 2)), 1)
