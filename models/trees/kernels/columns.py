"""Reads Arrow columns in place, through Arrow's C data interface: no Python per column."""

import ctypes
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.jit import compiled
from scorebeam.jit.intrinsics import pointer, prefetch
from scorebeam.models.trees.forest import Array

READABLE_TYPES = (pa.float32(), pa.float64(), pa.int32())

_FLOAT32, _FLOAT64, _INT32 = b"fgi"
# Fields of the ArrowSchema and ArrowArray structs, counted in 64-bit words.
_FORMAT, _SCHEMA_CHILDREN, _DICTIONARY = 0, 5, 6
_NULL_COUNT, _OFFSET, _BUFFERS, _CHILDREN = 1, 2, 5, 6

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ColumnBuffers:
    """Where a batch's values lie. The addresses hold for as long as this object lives."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self._capsules = schema, array = batch.__arrow_c_array__()
        self.rows: int = batch.num_rows
        self.addresses = np.empty((batch.num_columns, 4), np.int64)
        """For each column: its type, offset, validity bitmap (or 0) and values."""
        formats = _locate(
            _capsule_address(schema, b"arrow_schema"),
            _capsule_address(array, b"arrow_array"),
            self.addresses,
        )
        if formats < 0:
            raise TypeError(f"Trees read {READABLE_TYPES}, not {set(batch.schema.types)}.")
        self.all_float32 = formats == batch.num_columns


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An uninitialised array that starts on a cache line, from Arrow's pool of warm pages."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    return np.ndarray(shape, dtype, pa.allocate_buffer(size))


@compiled
def _word(address: int, index: int) -> Any:
    return pointer(address, np.int64)[index]


@compiled
def _locate(schema: int, array: int, addresses: Array) -> int:
    """Fills `addresses`, and counts the float32 columns; -1 if a column is unreadable."""
    narrow = 0
    for index in range(len(addresses)):
        field = _word(_word(schema, _SCHEMA_CHILDREN), index)
        column = _word(_word(array, _CHILDREN), index)
        kind = pointer(_word(field, _FORMAT), np.uint8)[0]
        if kind not in (_FLOAT32, _FLOAT64, _INT32) or _word(field, _DICTIONARY):
            return -1
        buffers = _word(column, _BUFFERS)
        addresses[index, 0] = kind
        addresses[index, 1] = _word(column, _OFFSET)
        addresses[index, 2] = _word(buffers, 0) if _word(column, _NULL_COUNT) else 0
        addresses[index, 3] = _word(buffers, 1)
        narrow += kind == _FLOAT32
    return narrow


@compiled
def read_column(
    addresses: Array, column: int, start: int, count: int, missing: float, values: Array
) -> None:
    """Copies `count` rows into `values`, with NaN for each null and each `missing`.

    `values` must have room for `count` rounded up to a multiple of 32.
    """
    kind, validity, data = addresses[column, 0], addresses[column, 2], addresses[column, 3]
    start += addresses[column, 1]
    if kind == _FLOAT32:
        for row in range(count):
            values[row] = pointer(data, np.float32)[start + row]
    elif kind == _FLOAT64:
        for row in range(count):
            values[row] = pointer(data, np.float64)[start + row]
    else:
        for row in range(count):
            values[row] = pointer(data, np.int32)[start + row]
    if not np.isnan(missing):
        for row in range(count):
            values[row] = np.nan if values[row] == missing else values[row]
    if validity:
        _mark_nulls(validity, start, count, values)


@compiled
def int32_values(addresses: Array, column: int, start: int) -> Any:
    """Points to the values from `start` on, of an int32 column without nulls."""
    return pointer(addresses[column, 3] + 4 * (addresses[column, 1] + start), np.int32)


@compiled
def prefetch_column(addresses: Array, column: int, start: int, count: int) -> None:
    """The processor cannot follow hundreds of columns at once by itself."""
    size = 8 if addresses[column, 0] == _FLOAT64 else 4
    data = pointer(addresses[column, 3] + (addresses[column, 1] + start) * size, np.uint8)
    for line in range(0, count * size, 64):
        prefetch(data, line)


@compiled
def _mark_nulls(validity: int, start: int, count: int, values: Array) -> None:
    """Takes 32 rows at a time, in a loop without branches that LLVM can vectorise."""
    last_byte = (start + count - 1) >> 3
    for first in range(0, count, 32):
        bits = 0
        for byte in range(5):
            address = min(((start + first) >> 3) + byte, last_byte)
            bits |= pointer(validity, np.uint8)[address] << 8 * byte
        present = np.uint32(bits >> (start & 7))
        for lane in range(32):
            row = np.uint64(first + lane)
            values[row] = values[row] if present & (1 << lane) else np.nan
