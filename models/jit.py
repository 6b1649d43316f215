"""The one way this project compiles with Numba."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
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
        dispatcher.enable_caching()
        # Numba watches only the function's own file, but its code holds that of all it calls.
        dispatcher._cache._cache_file._source_stamp = _stamp(function.__module__)
    return cast(Function, dispatcher)


@functools.cache
def _stamp(module: str) -> list[tuple[str, int, int]]:
    """Changes with any file in the module's folder, or in that of a kernel which it imports."""
    imported = vars(sys.modules[module]).values()
    homes = {module, *(value.__module__ for value in imported if is_jitted(value))}
    folders = {Path(str(sys.modules[home].__file__)).parent for home in homes}
    files = sorted(file for folder in folders for file in folder.glob("*.py"))
    files.append(Path(__file__).with_name("intrinsics.py"))
    return [(file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
