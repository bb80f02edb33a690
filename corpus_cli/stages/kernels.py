"""Hot loops that numba compiles: `kernel` for one that Python calls, `helper` for one that kernels call.

Importing numba costs most of a second, so nothing imports it until a kernel first runs. Kernels take real arrays and
release the GIL. With NUMBA_BOUNDSCHECK=1 every index is checked, which is how the tests marked `kernels` run again.
"""

import os
import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Annotated, Any, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])
U8 = Annotated[Any, "uint8"]
U32 = Annotated[Any, "uint32"]
U64 = Annotated[Any, "uint64"]
I64 = Annotated[Any, "int64"]
# `array[unsigned(i)]` skips numba's test for a negative index, which costs a hot loop up to half its speed.
unsigned = np.uint64
HALF, LOW = np.uint64(32), np.uint64(0xFFFFFFFF)  # The shift and the mask for two numbers in one uint64.

_loading = threading.Lock()


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.function = function
        self._dispatcher: Any = None

    def dispatcher(self) -> Any:
        with _loading:
            if self._dispatcher is None:
                from corpus_cli.stages.compiler import cached_dispatcher

                self._dispatcher = cached_dispatcher(self.function)
        return self._dispatcher

    def __call__(self, *arguments: Any) -> Any:
        return (self._dispatcher or self.dispatcher())(*arguments)


def kernel(function: F) -> F:
    """The function as machine code, compiled once for each set of argument types and kept in the user's cache."""
    return cast(F, Kernel(function))


def helper(function: F) -> F:
    """A function that kernels and other helpers call by its bare name. It is inlined into them."""
    function.is_helper = True  # type: ignore[attr-defined]
    return function


def preload(*kernels: Any) -> None:
    """Load or compile kernels before workers are forked, so that each worker need not.

    The types are those of the annotations: `int`, or a flat, contiguous, writable array such as `U8`.
    """
    from corpus_cli.stages.compiler import annotated_types

    for each in kernels:
        each.dispatcher().compile(annotated_types(each.function))


@helper
def load8(array: U8, i: int) -> U64:
    """The eight bytes from `array[i]`, the first lowest. LLVM makes one load of it."""
    eight = np.uint64(0)
    for j in range(8):
        eight |= np.uint64(array[unsigned(i + j)]) << np.uint64(8 * j)
    return eight


@helper
def store8(array: U8, i: int, eight: U64) -> None:
    """The opposite of `load8`."""
    for j in range(8):
        array[unsigned(i + j)] = eight >> np.uint64(8 * j)


def read_at(descriptor: int, array: Any, offset: int) -> bool:
    """Fill a contiguous array from a file, and say whether all of it was read. In a kernel it is libc's pread."""
    return os.preadv(descriptor, [array], offset) == array.nbytes
