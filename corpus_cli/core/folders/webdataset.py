"""WebDataset tars, in which neighbours that share a name up to its first dot make one sample."""

import re
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import IO, Any, BinaryIO, NamedTuple

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.folders import contents, rules
from corpus_cli.core.text.compression import HEAD_BYTES
from corpus_cli.core.text.json_records import JsonParser
from corpus_cli.core.text.records import Bad, Fields, Records, Request, Text, batched, utf8

JSON_SAMPLES_SEEN = 64  # Of those that have no text member, to tell records from shards that are named .json.
UNUSED = "part of a sample, and not its text"
_SECOND_TEXT = re.compile(r"\.|^(?:md|rst|html?|jsonl|csv|py|link)$")  # Extensions, from a name's first dot.
# With U+FFFD for each stray byte, different names in a legacy encoding would read alike, and replace one another.
_NAMES: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace"}

Open = Callable[[], IO[bytes] | None]


def tar_members(stream: BinaryIO, request: Request) -> Iterator[tuple[tarfile.TarInfo, Open]]:
    """Every member but folders, each with a function that opens it. Call that before taking the next member."""
    closed = False

    class Header(tarfile.TarInfo):
        """tarfile takes a cut or damaged header for the end of the archive."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal closed
            was_closed, closed = closed, False
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                closed = kind == "EOFHeaderError" or (was_closed and kind == "EmptyHeaderError")
                if closed:
                    raise
                raise tarfile.ReadError(str(error)) from None

    mode: Any = "r:" if stream.seekable() else "r|"
    with (
        _explained(request),
        tarfile.open(fileobj=stream, mode=mode, tarinfo=Header, ignore_zeros=True, **_NAMES) as archive,
    ):
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if not member.isdir():
                yield member, partial(archive.extractfile, member)


@contextmanager
def _explained(request: Request) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, RecursionError) as error:
        raise CorpusError(f"{request.name} is truncated or damaged as a tar ({error})", "get a whole copy") from None


class _Part(NamedTuple):
    key: str
    extension: str
    path: str
    content: bytes  # Only if it is wanted.


def _prefix(request: Request) -> str:
    return f"{request.origin.path}/" if request.origin else ""


def _parts(
    stream: BinaryIO,
    request: Request,
    is_wanted: Callable[[str], object],
    spend: Callable[[int, int], object] = lambda *_: None,
    leave_out: rules.LeaveOut = lambda *_: None,
) -> Iterator[_Part]:
    read, prefix = request.settings, _prefix(request)
    for number, (member, open_member) in enumerate(tar_members(stream, request), 1):
        spend(member.size, 0)
        path = member.name.removeprefix("./")
        if reason := rules.reason_by_name(path, read, prefix):
            leave_out(prefix + path, reason)
            continue
        folder, slash, name = path.rpartition("/")
        stem, _, extension = name.partition(".")
        content = b""
        if member.isfile() and is_wanted(extension) and (file := open_member()):
            request.check_size(member.size, f"member {number}")
            with _explained(request):
                content = file.read()
        yield _Part(folder + slash + stem, extension if member.isfile() else "link", prefix + path, content)


def _text_members(request: Request) -> tuple[str, ...]:
    field = request.settings.text_field
    return ("txt", "text") if field == "text" else (field,)


def is_webdataset(
    stream: BinaryIO, request: Request, spend: Callable[[int, int], object], leave_out: rules.LeaveOut | None
) -> bool:
    """Whether reading it as samples loses no file that a folder would give. If so, the unused members are listed.

    It does lose one if a sample has no text and a member that is not binary, as b.md beside a.txt, or if a sample's
    second text is not part of every sample, as a.old.txt beside a.txt. Samples that all have a .json or a binary
    member beside others count even without a text, so that a wrong text field is an error.
    """
    parser, text_members = JsonParser(request), _text_members(request)
    unused: list[tuple[str, str]] = []
    shapes: Counter[frozenset[str]] = Counter()
    texts = json_seen = 0
    has_strays = False

    def is_wanted(extension: str) -> bool:
        return extension == "json" and json_seen < JSON_SAMPLES_SEEN

    parts = _parts(stream, request, is_wanted, spend, lambda *row: unused.append(row))
    for _, group in groupby(parts, key=lambda part: part.key):
        sample = {part.extension: part for part in group}
        shapes[frozenset(sample)] += 1
        text_member = next((name for name in text_members if name in sample), None)
        if "json" in sample and (content := sample["json"].content):
            json_seen += 1
            if not text_member:
                is_record = not isinstance(parser.text(content), Bad)
                texts += is_record
                has_strays |= not is_record and not contents.is_one_record(content[:HEAD_BYTES])
        texts += bool(text_member)
        others = [part for name, part in sample.items() if name not in (text_member, "json")]
        if text_member or "json" in sample:
            unused += [(part.path, UNUSED) for part in others if leave_out]
        if not text_member and "json" not in sample:
            has_strays |= not all(_is_binary(part.extension) for part in others)
        if has_strays and len(sample) == 1:
            return False

    def is_composed(shape: frozenset[str]) -> bool:
        return len(shape) > 1 and any(name == "json" or _is_binary(name) for name in shape)

    if len(shapes) == 1 and is_composed(next(iter(shapes))):
        is_samples = bool(texts) or shapes.total() > 1 or "json" in next(iter(shapes))
    else:
        extras = {name for shape in shapes for name in shape if name not in (*text_members, "json")}
        second_texts = [name for name in extras if _SECOND_TEXT.search(name)]
        has_strays |= any(name not in shape for name in second_texts for shape in shapes)
        is_split = request.settings.separator and all(len(shape) == 1 for shape in shapes)
        is_samples = bool(texts) and not has_strays and not is_split
    for row in unused if is_samples and leave_out else ():
        leave_out(*row)  # type: ignore[misc]
    return is_samples


def _is_binary(extension: str) -> bool:
    return extension.rpartition(".")[2].lower() in contents.BINARY_SUFFIXES


def _samples(stream: BinaryIO, request: Request) -> Iterator[tuple[Text, Fields]]:
    parser, field, text_members = JsonParser(request), request.settings.text_field, _text_members(request)
    parts = _parts(stream, request, {*text_members, "json"}.__contains__)
    for key, group in groupby(parts, key=lambda part: part.key):
        sample: dict[str, _Part] = {}
        for part in group:
            if part.extension in sample:
                problem = f"{request.name} has {key}.{part.extension} twice in a row"
                raise CorpusError(problem, "give each sample its own name")
            sample[part.extension] = part
        if member := next((sample[name] for name in text_members if name in sample), None):
            text, beside = utf8(member.content), {}
            with suppress(ValueError):
                beside = parser.fields(sample["json"].content, text) if "json" in sample else {}
            beside = beside if isinstance(beside, dict) else {"json": beside}
            yield text, {"__key__": key, "path": member.path, **beside, field: text}
        elif member := sample.get("json"):
            text = parser.text(member.content)
            yield text, {"__key__": key, "path": member.path, **parser.fields(member.content, text)}
        else:
            yield request.no_field(sample), {}


def read_samples(stream: BinaryIO, request: Request) -> Iterator[Records]:
    return batched(_samples(stream, request), request)
