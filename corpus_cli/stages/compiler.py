"""numba and its cache, for `kernels.py`. Only a process that runs a kernel imports this.

Left to itself, numba's cache misses a changed helper or constant in another file, ignores NUMBA_BOUNDSCHECK, runs
damaged code, and raises where it cannot write. So here each kernel has a folder named for all that went into it, and
each entry is one file with a checksum. An entry that cannot be read or written is compiled.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba import extending, types
from numba.core import caching, serialize
from numba.core.runtime import rtsys

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, user_cache, write_bytes
from corpus_cli.stages.kernels import read_at

VERSION = 2  # Of an entry's format, and of what this file adds to compiled code.
OPTIONS: dict[str, Any] = {"error_model": "numpy"}  # Division does not test for zero.
NO_CACHE = (OSError, RuntimeError, CorpusError)  # Read-only, full, or with no home folder to lie in.

_pread = types.ExternalFunction("pread", types.ssize_t(types.intc, types.uintp, types.size_t, types.int64))
_helpers: set[FunctionType] = set()


@extending.overload(read_at)
def _read_at(descriptor, array, offset):  # type: ignore[no-untyped-def]
    if array.layout == "C" and array.mutable:
        return lambda descriptor, array, offset: (
            _pread(descriptor, array.ctypes.data, array.nbytes, offset) == array.nbytes
        )


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _describe(value: Any, functions: list[FunctionType], names: list[str]) -> Any:
    """All of a value that numba would compile in, as it was imported: the files may have been upgraded since.

    It adds each function that it meets to `functions`. `names` are those used by the code that holds the value.
    """
    if isinstance(value, FunctionType) and value.__module__.partition(".")[0] not in ("numpy", "numba"):
        if value in functions:
            return functions.index(value)
        functions.append(value)
        names = sorted(_names(value.__code__))
        used = [(name, value.__globals__[name]) for name in names if name in value.__globals__]
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return _describe((value.__code__, value.__defaults__, used, enclosed), functions, names)
    if isinstance(value, CodeType):
        arguments = value.co_varnames[: value.co_argcount]
        return _describe((value.co_code, value.co_names, arguments, value.co_consts), functions, names)
    if isinstance(value, ModuleType):
        own = vars(value) if value.__name__.partition(".")[0] not in ("numpy", *sys.stdlib_module_names) else {}
        used = [(name, own[name]) for name in names if name in own and not isinstance(own[name], ModuleType)]
        return _describe((value.__name__, used), functions, names)
    if isinstance(value, tuple | list):
        return [getattr(value, "_fields", ()), *(_describe(item, functions, names) for item in value)]
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    return getattr(value, "__qualname__", None) or repr(value), getattr(value, "_fields", ())


class _Entries:
    """A kernel's files. numba's own index of them can pair one process's signature with another's code."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, key: Any) -> Path:
        return user_cache() / "kernels" / self.folder / fingerprint(repr(key))[:16]

    def _checksum(self, key: Any, data: bytes) -> bytes:
        return hashlib.sha256(f"{self.folder}{key!r}".encode() + data).digest()

    def load(self, key: Any) -> Any:
        with suppress(*NO_CACHE):
            stored = self._path(key).read_bytes()
            if stored[:32] == self._checksum(key, stored[32:]):
                return pickle.loads(stored[32:])
        return None

    def save(self, key: Any, compiled: Any) -> None:
        data = serialize.dumps(compiled)
        with suppress(*NO_CACHE):
            write_bytes(self._path(key), self._checksum(key, data) + data)


class _Locator(caching._CacheLocator):
    """It stands in for numba's locators, which write beside the source and raise if they find no folder."""

    _py_file: str

    @classmethod
    def from_function(cls, function: Any, file: str) -> "_Locator":
        locator = cls()
        locator._py_file = file
        return locator

    def get_cache_path(self) -> str:
        return ""

    get_source_stamp = get_disambiguator = ensure_cache_path = get_cache_path


class _Code(caching.CompileResultCacheImpl):
    """numba's stored code, with the names of all that it links to."""

    _locator_classes: Any = (_Locator,)

    def reduce(self, result: Any) -> Any:
        module = llvmlite.binding.parse_assembly(result.library.get_llvm_str())
        needed = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
        return [name for name in needed if not name.startswith("llvm.")], super().reduce(result)

    def rebuild(self, context: Any, stored: Any) -> Any:
        needed, code = stored
        rtsys.initialize(context)
        if not all(map(llvmlite.binding.address_of_symbol, needed)):
            context.refresh()
        return super().rebuild(context, code)


class _Cache(caching.FunctionCache):
    _impl_class = _Code

    def __init__(self, function: Callable[..., Any], folder: str) -> None:
        super().__init__(function)
        self._cache_file = _Entries(folder)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba would first import its whole compiler, SciPy and every plug-in, which doubles the start-up."""
        return self._load_overload(signature, context)


def cached_dispatcher(function: Callable[..., Any]) -> Any:
    config: Any = numba.config
    if config.DISABLE_JIT:  # As plain Python, the kernels' integers would overflow in other places.
        raise CorpusError("corpus needs numba's compiler, which NUMBA_DISABLE_JIT turns off; unset it")
    functions: list[FunctionType] = []
    code = _describe(function, functions, [])
    for each in functions:
        if hasattr(each, "is_helper") and each not in _helpers:
            _helpers.add(each)
            extending.register_jitable(forceinline=True, **OPTIONS)(each)
    tools = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    key = fingerprint(VERSION, code, function.__module__, tools, OPTIONS, bool(config.BOUNDSCHECK))
    dispatcher: Any = numba.njit(nogil=True, **OPTIONS)(function)
    dispatcher._cache = _Cache(function, f"{function.__name__}-{key[:16]}")
    dispatcher._compilation_chain_init_hook = lambda: None  # It imports plug-ins, which only compiling needs.
    return dispatcher


def annotated_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    hints = [hint for name, hint in function.__annotations__.items() if name != "return"]
    return tuple(types.int64 if hint is int else getattr(types, hint.__metadata__[0])[::1] for hint in hints)
