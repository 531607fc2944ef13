"""numba's disk cache, protected against stale and corrupt entries.

This is the only module that uses the private API of numba's cache.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher


@cache
def _compute_source_digest() -> str:
    """Hash every module that is in or imports `_compiled`, since a kernel may inline any."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources = ((path.parent.name.encode(), path.read_bytes()) for path in paths)
    kernel_sources = (text for directory, text in sources if b"_compiled" in directory + text)
    return sha256(b"".join(kernel_sources)).hexdigest()


class _KeyedCacheFile(IndexDataCacheFile):
    """Stores each entry's source digest and key beside its machine code.

    numba writes the index before the data file, and reuses data file names. If the second write
    fails or is interrupted, the index points to the code of another release or signature.
    """

    def save(self, key: Hashable, data: object) -> None:
        super().save(key, ((self._source_stamp, self._version, key), data))

    def load(self, key: Hashable) -> object:
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == (self._source_stamp, self._version, key) else None


class _KernelCache(FunctionCache):
    """Treats a read error as a cache miss, and ignores a write error."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        # numba's source stamp covers only the file that defines the kernel.
        self._cache_file = _KeyedCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp=_compute_source_digest()
        )

    def load_overload(self, *arguments: object) -> CompileResult | None:
        try:
            return super().load_overload(*arguments)
        except Exception:  # a corrupt pickle can raise any exception
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: object) -> None:
        with suppress(Exception):  # after a failed write, the next process compiles again
            super().save_overload(*arguments)


def enable_cache(dispatcher: Dispatcher) -> None:
    """Enable caching as `cache=True` does, unless no cache directory is writable."""
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(dispatcher.py_func)  # type: ignore[attr-defined]
