"""Reads a field of many protobuf messages at once. A forest has a message for each of its nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from scorebeam.jit import compiled_in_place
from scorebeam.jit.wire import read_field, read_varint
from scorebeam.models.trees.forest import Array

_FIXED_SIZE = {FieldDescriptor.TYPE_FLOAT: np.float32, FieldDescriptor.TYPE_DOUBLE: np.float64}


@dataclass(frozen=True)
class Messages:
    """Messages of one type, each a slice of `data`. A field is named as in the `.proto` file."""

    descriptor: Any
    data: Array
    starts: Array
    """0 for a message that is absent."""
    stops: Array

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def present(self) -> Array:
        return self.starts > 0

    def at(self, rows: Array | slice) -> "Messages":
        return Messages(self.descriptor, self.data, self.starts[rows], self.stops[rows])

    def field(self, name: str) -> "Messages":
        field = self.descriptor.fields_by_name[name]
        starts, stops = np.zeros((2, len(self)), np.int64)
        _find(self.data, self.starts, self.stops, field.number, starts, stops)
        return Messages(field.message_type, self.data, starts, stops)

    def numbers(self, name: str) -> Array:
        """0 where the field is absent."""
        field = self.field(name)
        return np.where(field.present, self._decode(name, field.starts), 0)

    def lists(self, name: str) -> tuple[Array, Array]:
        """The items of a packed field or of bytes, joined, and the message that each is from."""
        field, kind = self.field(name), self.descriptor.fields_by_name[name].type
        size = np.dtype(_FIXED_SIZE.get(kind, np.uint8)).itemsize
        counts = (field.stops - field.starts) // size
        owner = np.repeat(np.arange(len(self)), counts)
        starts = (field.starts - (counts.cumsum() - counts) * size)[owner]
        starts += np.arange(0, len(owner) * size, size)
        if kind == FieldDescriptor.TYPE_BYTES:
            return self.data[starts], owner
        if kind not in _FIXED_SIZE:  # A varint starts after the last byte of another, or a length.
            is_first = self.data[starts - 1] < 0x80
            starts, owner = starts[is_first], owner[is_first]
        return self._decode(name, starts), owner

    def _decode(self, name: str, starts: Array) -> Array:
        if dtype := _FIXED_SIZE.get(self.descriptor.fields_by_name[name].type):
            count = len(self.data) - np.dtype(dtype).itemsize + 1
            numbers: Array = np.ndarray(count, dtype, self.data, strides=(1,))[starts]
        else:
            _read_varints(self.data, starts, numbers := np.empty_like(starts))
        return numbers


@compiled_in_place
def _find(
    data: Array, starts: Array, stops: Array, number: int, own_starts: Array, own_stops: Array
) -> None:
    for row in range(len(starts)):
        at = starts[row]
        while at < stops[row]:
            tag, start, at = read_field(data, at, stops[row])
            if tag >> 3 == number:
                own_starts[row], own_stops[row] = start, at
                break


@compiled_in_place
def _read_varints(data: Array, starts: Array, numbers: Array) -> None:
    for row in range(len(starts)):
        numbers[row] = read_varint(data, starts[row], len(data))[0]
