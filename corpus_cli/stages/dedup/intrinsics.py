"""What kernels need and numba lacks, as LLVM instructions. Only a process that compiles imports this."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from corpus_cli.stages.dedup import native

WORD = ir.IntType(64)


def _teach(stand_in: Callable[..., Any], result: Any, emit: Callable[..., Any]) -> None:
    """Compile calls of `stand_in` as `emit(builder, *arguments)`, with every integer made 64 bits wide."""

    def implement(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        return emit(builder, *values)

    def signature(*kinds: Any) -> Any:
        return result(
            *(kind if isinstance(kind, types.CPointer) or kind == types.uint64 else types.int64 for kind in kinds)
        )

    extending.type_callable(stand_in)(
        lambda context: lambda a, b=None, c=None, d=None, e=None: signature(*filter(None, (a, b, c, d, e)))
    )
    extending.lower_builtin(stand_in, types.VarArg(types.Any))(implement)


def _libc(name: str) -> Callable[..., Any]:
    def emit(builder: Any, descriptor: Any, array: Any, index: Any, size: Any, offset: Any) -> Any:
        words = [builder.trunc(descriptor, ir.IntType(32)), builder.gep(array, [index]), size, offset]
        kind = ir.FunctionType(WORD, [word.type for word in words])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), words)

    return emit


def _eight(builder: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), WORD.as_pointer())


def _store(builder: Any, array: Any, index: Any, value: Any) -> Any:
    builder.store(value, _eight(builder, array, index), align=1)
    return value


_teach(native.pread, types.int64, _libc("pread"))
_teach(native.pwrite, types.int64, _libc("pwrite"))
_teach(native.load8, types.uint64, lambda builder, array, index: builder.load(_eight(builder, array, index), align=1))
_teach(native.store8, types.uint64, _store)
_teach(native.trailing_zeros, types.int64, lambda builder, value: builder.cttz(value, ir.IntType(1)(1)))
