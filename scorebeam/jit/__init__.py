"""The one way this project compiles with Numba."""

import contextlib
import functools
import hashlib
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import is_jitted

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compiles on first call, for this processor, to code that releases the GIL."""
    return _compile(function)


def compiled_in_place(function: Function) -> Function:
    """For a kernel that makes no arrays, and so need not count references on every inner call."""
    return _compile(function, _nrt=False, forceinline=True)


def _compile(function: Function, **options: bool) -> Function:
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with contextlib.suppress(RuntimeError):  # No writable cache folder: compile in each process.
        dispatcher._cache = _ForgivingCache(function)
    return cast(Function, dispatcher)


class _ForgivingCache(FunctionCache):
    """A damaged file or a full disk costs a compilation, and nothing more."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba watches only the function's own file, but its code holds that of all it calls.
        stamp = _stamp(function.__module__)
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Numba would first import its whole compiler, and SciPy, which takes 0.1 to 0.2 s.

        Finished code needs only the runtime, unless it calls Python's `hash` on text.
        """
        rtsys.initialize(target_context)
        return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, data)


class _CheckedFiles(IndexDataCacheFile):
    """Code is stored under zlib's checksum, with what it was compiled from.

    The index is written first, so after a failed write it names a file of some other code.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, zlib.compress(self._dump((self._source_stamp, key, data)), 0))

    def load(self, key: Any) -> Any:
        with contextlib.suppress(Exception):  # A damaged pickle can raise anything.
            *source, data = pickle.loads(zlib.decompress(super().load(key)))
            return data if source == [self._source_stamp, key] else None
        return None

    def _load_index(self) -> Any:
        with contextlib.suppress(Exception):
            return super()._load_index()
        return {}


@functools.cache
def _stamp(module: str) -> list[str]:
    """Changes with any file in the module's folder, or in that of a kernel which it imports."""
    imported = vars(sys.modules[module]).values()
    homes = {module, *(value.__module__ for value in imported if is_jitted(value))}
    folders = {Path(str(sys.modules[home].__file__)).parent for home in homes}
    files = sorted(file for folder in folders for file in folder.glob("*.py"))
    return [*map(_digest, [*files, Path(__file__), Path(__file__).with_name("intrinsics.py")])]


@functools.cache
def _digest(file: Path) -> str:
    """Of the content, since copying a package into an image changes its times."""
    return hashlib.sha256(file.read_bytes()).hexdigest()
