"""Compile kernels with numba once, and from then on run their machine code without importing numba.

numba's own cache still costs a second of start-up in each process, which is half of a 300 MB run. A kernel takes
C-contiguous arrays, which it sees as bare pointers, and integers. It returns an integer, and allocates nothing.
"""

import ctypes
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import llvmlite
import numpy as np

from corpus_cli.core.files import fingerprint, user_cache, write_bytes

F = TypeVar("F", bound=Callable[..., Any])
U8 = Annotated[Any, "uint8"]
U32 = Annotated[Any, "uint32"]
U64 = Annotated[Any, "uint64"]
I64 = Annotated[Any, "int64"]
_helpers: list[Callable[..., Any]] = []
_compiled: list[Any] = []  # Keeps numba's code alive.


def helper(function: F) -> F:
    """A function that kernels call."""
    _helpers.append(function)
    return function


def pread(descriptor: int, array: Any, index: int, size: int, offset: int) -> int:
    """In a kernel, libc's pread of `size` bytes into `array[index:]`."""
    return os.preadv(descriptor, [array[index:].view(np.uint8)[:size]], offset)


def pwrite(descriptor: int, array: Any, index: int, size: int, offset: int) -> int:
    """In a kernel, libc's pwrite of `size` bytes from `array[index:]`."""
    return os.pwrite(descriptor, array[index:].view(np.uint8)[:size], offset)


def load8(array: Any, index: int) -> Any:
    """In a kernel, the eight bytes from `array[index]` as one uint64."""
    return array[index : index + 8].view(np.uint64)[0]


def store8(array: Any, index: int, value: Any) -> None:
    array[index : index + 8].view(np.uint64)[0] = value


def trailing_zeros(value: Any) -> int:
    """Of a value that is not 0."""
    return (int(value) & -int(value)).bit_length() - 1


def kernel(function: F) -> F:
    """The function as machine code. Its annotations are its C signature."""
    kinds = [getattr(hint, "__metadata__", [None])[0] for name, hint in function.__annotations__.items()][:-1]

    @cache
    def entry() -> Any:
        words = [ctypes.c_void_p if kind else ctypes.c_int64 for kind in kinds]
        return ctypes.CFUNCTYPE(ctypes.c_int64, *words, use_errno=True)(_load(function, kinds))

    @wraps(function)
    def call(*arguments: Any) -> int:
        for argument, kind in zip(arguments, kinds, strict=True):
            assert not kind or (argument.dtype == kind and argument.flags.c_contiguous), function.__name__
        return entry()(*(value.ctypes.data if kind else int(value) for value, kind in zip(arguments, kinds)))

    return cast(F, call)


def _machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    relocation = "static" if binding.get_process_triple().startswith("x86") else "default"
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


def _is_native(path: Path) -> bool:
    return path.stem.endswith(("kernels", "native", "intrinsics"))


@cache
def _engine() -> tuple[Any, Path]:
    """The linker, which owns the loaded code, and the folder for code that fits this processor and these sources."""
    from llvmlite import binding

    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")) if _is_native(path)]
    processor = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    key = fingerprint(sources, llvmlite.__version__, processor)
    return engine, user_cache() / "kernels" / key[:16]


def _load(function: Callable[..., Any], kinds: list[Any]) -> int:
    from llvmlite import binding

    engine, folder = _engine()
    path, stored = folder / function.__name__, b""
    with suppress(OSError):
        stored = path.read_bytes()
    code = stored[32:]
    if hashlib.sha256(code).digest() != stored[:32]:
        compiled = _compile(function, kinds)
        code = _machine_code(compiled, function.__name__)
        if not code:
            return compiled.address
        with suppress(OSError):  # Without a writable cache, each process compiles.
            write_bytes(path, hashlib.sha256(code).digest() + code)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(f"corpus_{function.__name__}")


def _compile(function: Callable[..., Any], kinds: list[Any]) -> Any:
    import numba

    from corpus_cli.stages.dedup import intrinsics  # noqa: F401

    while _helpers:
        numba.extending.register_jitable(forceinline=True, error_model="numpy")(_helpers.pop())
    words = [numba.types.CPointer(getattr(numba, kind)) if kind else numba.int64 for kind in kinds]
    _compiled.append(numba.cfunc(numba.int64(*words), error_model="numpy")(function))
    return _compiled[-1]


def _machine_code(compiled: Any, name: str) -> bytes:
    """An object file that needs libc alone, or nothing if this numba left calls to its own runtime in the code."""
    from llvmlite import binding

    module = binding.parse_assembly(compiled.inspect_llvm())
    for defined in module.functions:
        if defined.name == compiled.native_name:
            defined.name = f"corpus_{name}"
        elif not defined.is_declaration:
            defined.linkage = "internal"
    machine = _machine()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)  # Drops numba's error paths, which no kernel can reach.
    needed = [defined.name for defined in module.functions if defined.is_declaration]
    stands_alone = all(symbol.startswith("llvm.") or symbol in ("pread", "pwrite") for symbol in needed)
    return machine.emit_object(module) if stands_alone else b""
