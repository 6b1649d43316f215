"""The one way this project compiles with Numba."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compiles on first call, for this processor, to code that releases the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # No writable cache folder: compile in each process.
        dispatcher.enable_caching()
    return cast(Function, dispatcher)
