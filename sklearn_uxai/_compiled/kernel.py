"""The decorators that compile all kernels, and functions that prepare arrays for them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import ArrayLike, DTypeLike, NDArray

from sklearn_uxai._compiled.cache import enable_cache

# numba infers the argument and return types of a compiled function when it is called.
CompiledFunction = Callable[..., Any]

# Kernels are serial and release the GIL: numba's thread pools abort under fork or concurrent calls.
# Without numba's runtime (`_nrt`), kernels cannot allocate, and skip reference counting.
_JIT_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc"},
    "_nrt": False,
}
# The cache line size of x86-64 and of most ARM processors.
_CACHE_LINE_BYTES = 64


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT, because vector intrinsics have no Python implementation."""
    with global_compiler_lock:
        previous_value = numba.config.DISABLE_JIT  # type: ignore[attr-defined]
        numba.config.DISABLE_JIT = 0  # type: ignore[attr-defined]
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = previous_value  # type: ignore[attr-defined]


@_enable_jit()
def kernel(function: Callable[..., Any], **options: Any) -> CompiledFunction:
    """Compile a function that is called from Python, and cache its machine code on disk."""
    dispatcher = numba.njit(**_JIT_OPTIONS | options)(function)
    # Compilation is lazy, and numba's overloads read the setting again at that time.
    dispatcher.compile = _enable_jit()(dispatcher.compile)
    enable_cache(dispatcher)
    return dispatcher


def blas_kernel(function: Callable[..., object]) -> CompiledFunction:
    """Compile a kernel that calls `np.dot`, which needs numba's runtime."""
    return kernel(function, _nrt=True)


@_enable_jit()
def subroutine(function: Callable[..., object]) -> CompiledFunction:
    """Compile a function that is inlined into kernels, and cannot be called from Python."""
    options: dict[str, Any] = _JIT_OPTIONS | {
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
        "forceinline": True,
    }
    return numba.njit(**options)(function)


def as_contiguous(array: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Return a writable C-ordered array, because any other layout would recompile a kernel."""
    contiguous = np.asarray(array, dtype, order="C")
    return contiguous if contiguous.flags.writeable else contiguous.copy()


def allocate_aligned_zeros(
    shape: int | tuple[int, ...], dtype: DTypeLike = np.float64
) -> NDArray[Any]:
    """Return zeros aligned to a cache line, so that no vector load crosses a line boundary."""
    n_elements = math.prod(shape) if isinstance(shape, tuple) else shape
    itemsize = np.dtype(dtype).itemsize
    buffer = np.zeros(n_elements + _CACHE_LINE_BYTES // itemsize, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // itemsize
    return buffer[start : start + n_elements].reshape(shape)


def round_up_to_multiple(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`, to pad an array."""
    return math.ceil(count / multiple) * multiple
