"""Run a chat template as transformers does, but with no clock or randomness, and within limits of time and size.

Jinja's sandbox keeps a template from Python's internals, and not from looping for ever or filling the memory. So every
loop and call looks at the time, and every operation that can make a value much larger is weighed before it runs.
"""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import MIB

# Around what {% generation %} writes. Like the other marks, they are rare, printable, and have no upper case.
OPEN, CLOSE = "\ua490", "\ua491"
TODAY = datetime(2024, 7, 26)  # The date that Llama 3's templates fall back on.
MAX_SECONDS = 2.0  # Of CPU time for one conversation, and as much again for each MiB of it.
MAX_SIZE, MAX_GROWTH = 4 * MIB, 16  # A value may have so many characters, and so many times the conversation's.
MAX_WIDTH = 1000  # Of padding and indentation.
MAX_BITS = 4096
# Of Jinja's filters, those that are not random and whose results can be weighed beforehand.
_FILTERS = (
    "abs capitalize center count d default dictsort e escape first float format groupby indent int items join last "
    "length list lower map max min reject rejectattr replace reverse safe select selectattr sort string striptags "
    "title trim truncate unique upper wordcount"
)
_PADDING = ("center", "expandtabs", "indent", "ljust", "rjust", "tojson", "zfill")
_UNWEIGHED = ("format_map", "to_bytes", "translate")
_WIDTH = re.compile(r"%[^a-zA-Z%]*?(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})")
_LOOP = frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"})
_DICT = frozenset(dir(dict))


class _Budget(threading.local):
    size = MAX_SIZE
    seconds = MAX_SECONDS
    next_look = 0.0
    deadline = 0.0

    def begin(self, size: int) -> None:
        self.size, self.seconds = MAX_SIZE + MAX_GROWTH * size, MAX_SECONDS * (1 + size / MIB)
        self.next_look, self.deadline = time.monotonic() + 0.02, 0.0


_budget = _Budget()


def _on_time(value: Any = None) -> Any:
    """CPU time decides, so a busy machine refuses nothing. It is dear to ask for, so a usual run never does."""
    if (now := time.monotonic()) > _budget.next_look:
        used, _budget.next_look = time.thread_time(), now + 0.02
        _budget.deadline = _budget.deadline or used + _budget.seconds
        if used > _budget.deadline:
            raise jinja2.TemplateError(f"it ran for over {_budget.seconds:.0f} seconds")
    return value


def _allow(size: int) -> None:
    if size > _budget.size:
        raise jinja2.TemplateError(f"it makes a value of over {_budget.size // MIB} MiB")


def _size(value: Any) -> int:
    """About the length of its text. A list that holds one value twice is written twice, and so counts twice."""
    if isinstance(value, str | bytes):
        return len(value)
    size, stack = 0, [value]
    while stack:
        if isinstance(value := stack.pop(), dict | list | tuple):
            stack += [*value, *value.values()] if isinstance(value, dict) else value
            _on_time()
        _allow(size := size + 8 + (len(value) if isinstance(value, str | bytes) else 0))
    return size


def _weighed(value: Any) -> Any:
    _allow(_size(value))
    return value


def _add(left: Any, right: Any) -> Any:
    if type(total := left + right) is not str or len(total) > MAX_SIZE:
        _weighed(total)
    return total


def _concat(parts: Iterable[Any]) -> str:
    texts, size = [], 0
    for text in map(str, parts):
        texts.append(text)
        if (size := size + len(text)) > MAX_SIZE:
            _allow(size)
    return "".join(texts)


def _weigh_call(name: str, value: Any, arguments: list[Any]) -> None:
    """Before a filter or a method of this name runs on the value."""
    if name in _UNWEIGHED:
        raise jinja2.TemplateError(f"it calls {name}, which is not allowed")
    if name in _PADDING:
        width = max((each if isinstance(each, int) else _size(each) for each in arguments), default=0)
        if width > MAX_WIDTH:
            raise jinja2.TemplateError(f"it pads or indents by over {MAX_WIDTH:,} characters")
        _allow(width * (value.count("\n") + value.count("\t") if isinstance(value, str) else _size(value) // 8))
    elif name == "replace" and arguments:
        texts = [str(each) for each in arguments if not isinstance(each, int)] or [""]
        _allow(str(value).count(texts[0]) * max(map(len, texts)))
    elif name == "format" and isinstance(value, str):
        if _WIDTH.search(value):
            raise jinja2.TemplateError(f"it formats to a width that may be over {MAX_WIDTH:,} characters")
        _allow((value.count("%") + value.count("{")) * max(map(_size, arguments), default=0))


def _join(separator: Any, items: Iterable[Any]) -> list[Any]:
    listed, size = [], 0
    for item in items:
        listed.append(item)
        _allow(size := size + _size(item) + len(str(separator)))
    return listed


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Some filters get a context before their value.

    @wraps(function)
    def guarded(*arguments: Any, **named: Any) -> Any:
        context, value, rest = arguments[:first], _on_time(arguments[first]), arguments[first + 1 :]
        if name in ("join", "list"):
            value = _join(rest[0] if rest else named.get("d", ""), value)
        _weigh_call(name, value, [*rest, *named.values()])
        result = function(*context, value, *rest, **named)
        return _weighed(result) if isinstance(result, str) else result

    return guarded


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(f"it says {str(message)[:300]!r}")


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # What it holds is not weighed.


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.Const(mark)]) for mark in (OPEN, CLOSE))
        return nodes.Scope([opening, *body, closing]).set_lineno(line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_concat)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_BITS:
                raise jinja2.TemplateError(f"it makes a number of over {MAX_BITS:,} bits")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            _allow(left * _size(right) if isinstance(left, int) else right * _size(left))
        elif operator == "%":
            _weigh_call("format", left, [right])
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        method = getattr(_on_time(function), "__wrapped__", function)  # The sandbox wraps str.format.
        if isinstance(value := getattr(method, "__self__", None), str | bytes | int):
            if method.__name__ == "join" and arguments:
                arguments = (_join(value, arguments[0]), *arguments[1:])
            given = [each for key, each in named.items() if not key.startswith("_")]
            _weigh_call(method.__name__, value, [*arguments, *given])
        return super().call(context, function, *arguments, **named)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The two usual cases come first, as the sandbox's own checks would take most of a template's time."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _through(name: str, value: nodes.Expr, *arguments: nodes.Expr) -> nodes.Node:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)


class _Guards(NodeTransformer):
    """Sends loops, sums and literal containers through our own filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_through("_on_time", nodes.Name("none", "load", lineno=node.lineno))))
        node.test = node.test and _through("_on_time", node.test)  # type: ignore[arg-type]
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        self.generic_visit(node)
        return _through("_add", node.left, node.right)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("_concat", nodes.List(node.nodes, lineno=node.lineno))

    def visit_List(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return _through("_weighed", node) if getattr(node, "ctx", "load") == "load" else node

    visit_Tuple = visit_Dict = visit_List


def _environment() -> _Environment:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    filters = {name: environment.filters[name] for name in _FILTERS.split()} | {"tojson": _tojson}
    environment.filters = {name: _guarded(name, function) for name, function in filters.items()}
    environment.filters |= {"_on_time": _on_time, "_add": _add, "_concat": _concat, "_weighed": _weighed}
    del environment.globals["lipsum"]  # It is random.
    functions: dict[str, Any] = {
        "dict": lambda *pairs, **named: _weighed(dict(*pairs, **named)),
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": TODAY.strftime,
    }
    environment.globals |= functions
    return environment


def _fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it nests or calls itself too deeply"
    words = (error.message or "") if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: {error}"
    return "".join(character if character.isprintable() else " " for character in words[:400])


class Template:
    """Compiled once. `variables` are those that every conversation gets, such as `eos_token`."""

    def __init__(self, source: str, variables: dict[str, str]) -> None:
        environment = _environment()
        _budget.begin(0)  # Constants are worked out as it is compiled.
        try:
            tree = _Guards().visit(environment.parse(source)).set_environment(environment)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
            line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise CorpusError(f"the chat template is not valid ({line}{_fault(error)})") from None
        self._variables = {**environment.globals, **variables, "documents": None}

    def render(self, messages: list[Any], tools: Any, size: int = 0, add_generation_prompt: bool = False) -> str:
        """`size` is about the characters of the conversation."""
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        _budget.begin(size)
        try:
            return _concat(self._template.root_render_func(self._template.new_context(self._variables | given, True)))
        except Exception as error:  # A template can cause any.
            raise CorpusError(f"the chat template failed: {_fault(error)}") from None
