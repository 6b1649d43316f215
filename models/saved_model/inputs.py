"""The ways in which a column enters a graph: as a dense, a sparse or a ragged tensor."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.errors import DataError
from scorebeam.models.feature import Feature, is_list
from scorebeam.models.saved_model.graph import Array, Shape
from scorebeam.models.saved_model.runtime import tf


def arrow_type(dtype: Any) -> pa.DataType | None:
    if dtype == tf.string:
        return pa.binary()
    if dtype == tf.bfloat16:
        return pa.float32()
    is_plain = dtype.is_floating or dtype.is_integer or dtype.is_bool
    return pa.from_numpy_dtype(dtype.as_numpy_dtype) if is_plain else None


def row_lengths(column: pa.Array) -> Array:
    """How many values each row holds."""
    counts = (
        pc.list_value_length(column).fill_null(0) if is_list(column.type) else column.is_valid()
    )
    return _to_numpy(counts).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Input(ABC):
    name: str
    dtype: Any
    tensors: tuple[str, ...]

    @property
    def feature(self) -> Feature:
        item = arrow_type(self.dtype)
        scalars = (item, pa.string()) if item == pa.binary() else (item,)
        return Feature(self.name, pa.list_(item), also_accepts=scalars)

    @abstractmethod
    def arrays(self, column: pa.Array) -> tuple[Array, ...]:
        """What to feed to each of `tensors`."""


@dataclass(frozen=True, eq=False)
class Dense(Input):
    shape: Shape
    """Of one row. With a size of -1, all the rows fed together must be equally long."""
    default: Array | None = None
    required: bool = True

    @property
    def feature(self) -> Feature:
        item, size = arrow_type(self.dtype), math.prod(self.shape)
        type_ = pa.list_(item) if size < 0 else item if size == 1 else pa.list_(item, size)
        return Feature(self.name, type_, self.required)

    def arrays(self, column: pa.Array) -> tuple[Array, ...]:
        values, shape = _values(column), self.shape
        if -1 in shape:
            length, stride = len(values) // len(column), -math.prod(shape)
            if length % stride:
                raise DataError(f'"{self.name}" has {length} values, not a multiple of {stride}')
            shape = tuple(length // stride if size < 0 else size for size in shape)
        elif column.null_count and self.default is not None:
            filled = np.tile(self.default, (len(column), 1))
            filled[_to_numpy(column.is_valid())] = values.reshape(-1, self.default.size)
            values = filled
        return (values.reshape(len(column), *shape),)


class Sparse(Input):
    """Its tensors are the indices, the values and the dense shape."""

    def arrays(self, column: pa.Array) -> tuple[Array, ...]:
        values, rows = _values(column), np.arange(len(column))
        indices = np.zeros((len(values), 2), np.int64)
        if is_list(column.type):
            lengths = row_lengths(column)
            indices[:, 0] = np.repeat(rows, lengths)
            indices[:, 1] = np.arange(len(values)) - np.repeat(lengths.cumsum() - lengths, lengths)
            width = lengths.max()
        else:
            indices[:, 0] = rows[_to_numpy(column.is_valid())] if column.null_count else rows
            width = min(len(values), 1)
        return indices, values, np.array([len(column), width])


@dataclass(frozen=True, eq=False)
class Ragged(Input):
    """Its tensors are the values and the row splits."""

    splits_dtype: Any

    def arrays(self, column: pa.Array) -> tuple[Array, ...]:
        return _values(column), np.concatenate([[0], row_lengths(column).cumsum()])


def _values(column: pa.Array) -> Array:
    values = column.flatten() if is_list(column.type) else column.drop_null()
    return _to_numpy(values.view(pa.binary()) if values.type == pa.string() else values)


def _to_numpy(values: pa.Array) -> Array:
    array: Array = values.to_numpy(zero_copy_only=False)
    return array
