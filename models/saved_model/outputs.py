"""Brings a signature's output tensors back as Arrow columns."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scorebeam.models.conversion import convert
from scorebeam.models.errors import DataError, RequestError
from scorebeam.models.feature import is_list, item_type
from scorebeam.models.saved_model.export import Tensor
from scorebeam.models.saved_model.graph import Array
from scorebeam.models.saved_model.inputs import arrow_type


@dataclass(frozen=True)
class Output:
    name: str
    tensor: str
    type: pa.DataType
    """A list for each dimension after the batch's, but none for `[batch, 1]`."""

    def column(self, values: Array, rows: int) -> pa.Array:
        if np.shape(values)[:1] != (rows,):
            if rows > 1 or np.size(values) != 1:
                raise _no_batch_dimension(self.name)
            values = np.reshape(values, 1)  # A Squeeze without an axis drops a batch of one.
        column = self._items(values.ravel())
        for depth in reversed(range(1, values.ndim if is_list(self.type) else 0)):
            offsets = np.arange(math.prod(values.shape[:depth]) + 1) * values.shape[depth]
            column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
        return column

    def _items(self, values: Array) -> pa.Array:
        wanted = item_type(self.type)
        if values.dtype != object:
            return pa.array(values.astype(wanted.to_pandas_dtype(), copy=False))
        items, undecodable = convert(pa.array(values, pa.binary()), wanted)
        if undecodable is not None:
            raise DataError(
                f'its output "{self.name}" is not UTF-8 text (keep bytes with --binary {self.name})'
            )
        return items


def describe_output(name: str, tensor: Tensor | None, binary: bool, rows: int | None) -> Output:
    """`rows` is the signature's batch size, if it is fixed."""
    type_ = None if tensor is None else arrow_type(tensor.dtype)
    if tensor is None or type_ is None:
        raise RequestError(
            f'the output "{name}" is not a dense tensor of numbers or strings. '
            "Leave it out by listing the others with --outputs."
        )
    shape = (-1,) if tensor.shape is None else tensor.shape
    if not shape or shape[0] not in (-1, rows):
        raise _no_batch_dimension(name)
    type_ = pa.string() if type_ == pa.binary() and not binary else type_
    for _ in () if shape[1:] == (1,) else shape[1:]:
        type_ = pa.list_(type_)
    return Output(name, tensor.name, type_)


def _no_batch_dimension(name: str) -> RequestError:
    return RequestError(
        f'the output "{name}" has no batch dimension, so it has no value for each row. '
        "Leave it out by listing the others with --outputs."
    )
