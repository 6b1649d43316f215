"""Protocol buffers' wire format, written for a whole column of messages at once.

A message is a list of pieces, each either the same bytes for every row or a binary column. Nesting
one only adds a tag and a length in front, so the bytes are copied once, by `joined`.
"""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.columns.tensors import Array

Pieces = list[bytes | pa.Array]

_VARINT, _SIZED, _FIXED32 = 0, 2, 5


def sized(number: int, pieces: Pieces) -> Pieces:
    """A field that holds a message, bytes or packed numbers."""
    size = sum(len(p) if isinstance(p, bytes) else pc.binary_length(p).to_numpy() for p in pieces)
    return [
        _tag(number, _SIZED),
        _varint(size) if isinstance(size, int) else varints(size),
        *pieces,
    ]


def nested(numbers: tuple[int, ...], pieces: Pieces) -> Pieces:
    """Messages within messages, the outermost first."""
    for number in reversed(numbers):
        pieces = sized(number, pieces)
    return pieces


def integer(number: int, value: int) -> Pieces:
    return [_tag(number, _VARINT) + _varint(value)]


def float32(number: int, values: Array) -> Pieces:
    return [_tag(number, _FIXED32), raw(values)]


def raw(values: Array) -> pa.Array:
    """The bytes of each row of a tensor."""
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return _binary(np.arange(len(values) + 1) * (data.size // len(values)), data)


def varints(values: Array) -> pa.Array:
    """Seven bits to a byte, in each of which the eighth says that another follows."""
    unsigned = values.astype(np.uint64).ravel()
    shifts = np.arange(0, max(int(unsigned.max(initial=0)).bit_length(), 1), 7, dtype=np.uint64)
    rests = unsigned >> shifts[:, None]  # NumPy is quicker with the long axis last.
    is_written = (rests > 0) | (shifts[:, None] == 0)
    data = rests.astype(np.uint8) & 0x7F | (rests > 0x7F).astype(np.uint8) << 7
    return _binary(np.append(0, np.cumsum(is_written.sum(axis=0))), data.T[is_written.T])


def repeated(pieces: Pieces, rows: int) -> pa.Array:
    """From a message for each value of a tensor, to those of each row in sequence."""
    items = joined(pieces)
    if not len(items):
        return pa.array([b""] * rows, pa.large_binary())
    _, offsets, data = items.buffers()
    return _binary(np.frombuffer(offsets, np.int64, len(items) + 1)[:: len(items) // rows], data)


def joined(pieces: Pieces) -> pa.Array:
    parts = []
    for is_constant, group in itertools.groupby(pieces, lambda piece: isinstance(piece, bytes)):
        some = list(group)
        parts += [pa.scalar(b"".join(some), pa.large_binary())] if is_constant else some
    return pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))


def _tag(number: int, wire_type: int) -> bytes:
    return _varint(number << 3 | wire_type)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _binary(offsets: Array, data: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
