"""Run a user's function on each document, for `--python FILE.py:FUNCTION`."""

import hashlib
import os
import symtable
import sys
import traceback
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from corpus_cli.core.chat.conversation import Conversation
from corpus_cli.core.errors import CorpusError, Flag, UsageError, suggestion
from corpus_cli.core.text.records import Fields, mend

MAX_REASON = 100  # Characters. A longer one is most likely an edited text that was returned.
LEFT_BLANK = "left_blank"  # The reason for a document whose edited text is only white space.
Value = bool | int | float | str | None


def _plain(value: Any) -> Any:
    """A scalar of NumPy or torch as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


class _Columns(UserDict[str, Value]):
    def __setitem__(self, name: str, value: Value) -> None:
        value = _plain(value)
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"a column's name must be letters, digits and underscores, not {name!r}")
        kind = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
        if value is not None and not kind:
            raise TypeError(f"the column {name!r} must be a bool, int, float, str or None, not {type(value).__name__}")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"the column {name!r} must fit in 64 bits with a sign; store a larger number as a str")
        is_missing = not kind or value != value  # DuckDB would take NaN for more than any limit.
        self.data[name] = mend(value) if isinstance(value, str) else kind(value) if kind and not is_missing else None


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("messages and fields cannot be changed; assign document.text or document.columns[NAME]")


class _Fields(dict[str, Any]):
    """A real dict, so that `json.dumps` takes it. A change would be lost, so it is refused."""

    __setitem__ = __delitem__ = __ior__ = update = setdefault = pop = popitem = clear = _refuse

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _Items(list[Any]):
    """The same for a list in a field."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


def _read_only(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    items = []
    # A comprehension or a map takes a second frame for each level, and a record may have 500 levels.
    for item in value.values() if isinstance(value, dict) else value:
        items.append(_read_only(item))
    return _Fields(zip(value, items)) if isinstance(value, dict) else _Items(items)


class Document:
    """What a `--python` function is called with.

    To keep the document, return nothing, True or the document. To drop it, return False or a short reason, or call
    `drop`. What the function does must depend on this document alone.

        def clean(document):
            if "casino" in document.fields.get("url", ""):
                return "gambling"
            document.text = document.text.replace("Read more", "")
            document.columns["questions"] = document.text.count("?")

    Args:
        name: `SHARD:RECORD`, as `corpus show` takes it.
        text: The text as earlier steps left it. Assign it to edit the document.
        fields: The record's fields, to read.

    Attributes:
        columns: Values to store for `--where` and `corpus stats`: bool, int, float, str or None.
        messages: Those of a conversation, to read, each with its `role` and `content`. None for any other text.
        reason: Why the document is dropped, or None.

    `document["text"]` is the text. Any other key reads a column or else a field, and writes a column.
    """

    __slots__ = ("_columns", "_fields", "_name", "_reason", "_text")

    def __init__(self, name: str = "", text: str = "", fields: Mapping[str, Any] | None = None) -> None:
        self._name, self._text, self._fields, self._columns = name, text, dict(fields or {}), _Columns()
        self._reason: str | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def fields(self) -> Mapping[str, Any]:
        if not isinstance(self._fields, _Fields):  # Only now, since it visits every value.
            self._fields = _read_only(self._fields)
        return self._fields

    @property
    def messages(self) -> Sequence[Mapping[str, Any]] | None:
        return tuple(map(_read_only, self._text.messages)) if isinstance(self._text, Conversation) else None

    @property
    def reason(self) -> str | None:
        return self._reason

    @property
    def text(self) -> str:
        return self._text

    @text.setter
    def text(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"the text must be a str, not {type(text).__name__}")
        if not isinstance(self._text, Conversation):
            self._text = text
        elif text != self._text:
            raise ValueError("a conversation cannot be edited; keep or drop each document that has document.messages")

    @property
    def columns(self) -> UserDict[str, Value]:
        return self._columns

    @columns.setter
    def columns(self, columns: Mapping[str, Value]) -> None:
        self._columns = _Columns(columns)

    def drop(self, reason: str = "dropped") -> None:
        """Drop the document, whatever the function goes on to return."""
        if not (isinstance(reason, str) and reason.strip() and len(reason) <= MAX_REASON and reason.isprintable()):
            raise ValueError(
                f"a reason must be one line of 1 to {MAX_REASON} characters; to edit the text, assign document.text"
            )
        self._reason = self._reason or str(reason)

    def _items(self) -> dict[str, Any]:
        return {"name": self.name, **self.fields, **self.columns, "text": self.text}

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __contains__(self, key: str) -> bool:
        return key in self._items()

    def get(self, key: str, default: Any = None) -> Any:
        return self._items().get(key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "text":
            self.text = value
        else:
            self.columns[key] = value

    def __repr__(self) -> str:
        return f"Document({self.name!r}, {self.text[:60]!r})"


@dataclass(frozen=True)
class UserFunction:
    """`name` and `sha256`, the file's hash, identify it."""

    path: str
    name: str
    sha256: str


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        raise CorpusError("there is no such file", ("check ", Flag("python")), file=path)
    return Path(path).read_bytes()


def _compile(source: bytes, path: str) -> CodeType:
    try:
        return compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, problem = getattr(error, "lineno", None), getattr(error, "msg", error)
        fix = "save it as UTF-8" if b"\0" in source else ""
        place = f"line {line}" if line else ""
        raise CorpusError(f"{type(error).__name__}: {problem}", fix, file=path, place=place) from None


def describe_function(typed: str) -> UserFunction:
    """Find, check and hash `FILE.py:FUNCTION`. None of the file's code runs."""
    file, _, name = typed.rpartition(":")
    if not (file and name.isidentifier()):
        raise UsageError((Flag("python"), f" takes FILE.py:FUNCTION, such as clean.py:keep, not {typed!r}"))
    path = os.path.abspath(os.path.expanduser(file))
    source = _read(path)
    code = _compile(source, path)
    symbols = symtable.symtable(source, path, "exec").get_symbols()  # type: ignore[arg-type]
    bound = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
    if name not in bound and ("*",) not in code.co_consts:  # `from x import *` may bring any name.
        functions = [symbol.get_name() for symbol in symbols if symbol.is_namespace()]
        fix = suggestion(name, functions) if functions else f"write `def {name}(document):` in it"
        raise CorpusError(f"it has no function {name!r}", fix, file=path)
    return UserFunction(path, name, hashlib.sha256(source).hexdigest())


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output is the command's own. Child processes and C libraries write to the descriptor."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _blame(function: UserFunction, error: BaseException, doing: str, line: int | None = None) -> CorpusError:
    """The error at the innermost of the user's lines, or else at `line`."""
    frames = traceback.walk_tb(error.__traceback__)
    line = [line, *(number for frame, number in frames if frame.f_code.co_filename == function.path)][-1]
    words = traceback.format_exception_only(error)[-1 - len(getattr(error, "__notes__", ()))].strip()
    shown = "".join(character if character.isprintable() else repr(character)[1:-1] for character in words[:300])
    return CorpusError(f"{doing}: {shown}", file=function.path, place=f"line {line}" if line else "")


@cache
def _load(function: UserFunction) -> Callable[[Document], object]:
    source = _read(function.path)
    if hashlib.sha256(source).hexdigest() != function.sha256:
        raise CorpusError("it changed while corpus was running", "run the same command again", file=function.path)
    code, module = _compile(source, function.path), ModuleType(f"corpus_user_code_{function.sha256[:16]}")
    module.__file__ = function.path
    sys.modules[module.__name__] = module  # Dataclasses and pickle look a class's module up there.
    try:
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise _blame(function, error, "loading it failed") from None
    if not callable(found := getattr(module, function.name, None)):
        raise CorpusError(f"{function.name!r} is not a function once the file has been imported", file=function.path)
    return found


def _judge(call: Callable[[Document], object], name: str, document: Document) -> None:
    text = document.text
    answer = _plain(call(document))
    if answer is False:
        document.drop(name[:MAX_REASON])
    elif isinstance(answer, str):
        document.drop("" if answer in (text, document.text) else answer)  # The text itself is refused as a reason.
    elif not (answer is None or answer is True or answer is document):
        raise TypeError(
            f"it returned {'another Document' if isinstance(answer, Document) else type(answer).__name__}; "
            "return None, True or the document to keep it, and False or a reason to drop it"
        )
    if document.text is not text:
        document.text = mend(document.text)
        if not document.text.strip():
            document.drop(LEFT_BLANK)


def run(
    function: UserFunction, names: Sequence[str], texts: Sequence[str], fields: Sequence[Fields]
) -> tuple[list[str], list[str | None], dict[str, list[Value]]]:
    """Each document's text, its reason if it is dropped, and the columns, with None where a document sets none.

    A dropped document's text comes back unedited. The reason for False is the function's name. Values keep their own
    types, so a column may hold several, and a batch has only the columns that its documents set.
    """
    edited: list[str] = []
    reasons: list[str | None] = []
    columns: dict[str, list[Value]] = {}
    with _printing_to_stderr():
        call = _load(function)
        for i, (name, text, record) in enumerate(zip(names, texts, fields, strict=True)):
            document = Document(name, text, record)
            try:
                _judge(call, function.name, document)
            except (Exception, SystemExit) as error:
                code = getattr(call, "__code__", None)
                line = code.co_firstlineno if code and code.co_filename == function.path else None
                raise _blame(function, error, f"{function.name} failed on {name}", line) from None
            edited.append(text if document.reason else document.text)
            reasons.append(document.reason)
            for column, value in document.columns.items():
                if column not in columns:
                    columns[column] = [None] * len(texts)
                columns[column][i] = value
    return edited, reasons, dict(sorted(columns.items()))
