"""Varints and protobuf fields, for kernels that walk a wire format."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from scorebeam.jit import compiled_in_place

Bytes = npt.NDArray[np.uint8]

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
BROKEN = -1

as_int: Callable[[Any], int] = np.int64  # type: ignore[assignment]
"""Within a kernel, widens to the type that Python's `int` stands for there."""


@compiled_in_place
def read_varint(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """The value and the position after it, which is past `stop` if the value is cut short."""
    value = 0
    for shift in range(0, 70, 7):
        if at >= stop:
            break
        byte = as_int(data[at])
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    return 0, stop + 1


@compiled_in_place
def read_field(data: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, or `BROKEN`, and the start and stop of its content."""
    if at + 2 <= stop and data[at] & 0x87 == DELIMITED and data[at + 1] < 0x80:
        tag, start, length = as_int(data[at]), at + 2, as_int(data[at + 1])
    else:
        tag, start = read_varint(data, at, stop)
        wire = tag & 7
        if wire == DELIMITED:
            length, start = read_varint(data, start, stop)
        elif wire == VARINT:
            length = read_varint(data, start, stop)[1] - start
        else:
            length = 4 if wire == FIXED32 else 8 if wire == FIXED64 else -1
    if tag < 8 or not 0 <= length <= stop - start:
        return BROKEN, stop, stop
    return tag, start, start + length
