"""Arrow columns to and from the dense tensors that TensorFlow and ONNX Runtime work on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.errors import DataError, RequestError
from scorebeam.models.columns.conversion import convert
from scorebeam.models.columns.feature import is_list, item_type
from scorebeam.wording import setting

Array = npt.NDArray[Any]
Shape = tuple[int, ...]  # -1 where a size is unknown.
Run = Callable[[Any], pa.RecordBatch]

# Enough rows to hide the cost of a call, and few enough for the tensors to stay in cache.
_ROWS_PER_RUN = 8192
_MOST_ROWS_PER_RUN = 4 * _ROWS_PER_RUN
_BYTES_PER_RUN = 16 * 2**20
_COLUMN_BYTES = 2**20
# Rows left over after the last whole vector register go through code that rounds differently.
_ROWS_PER_BLOCK = 16


@dataclass(frozen=True)
class StringTensor:
    """Stands in for a NumPy array of bytes, without a Python object for each."""

    items: pa.Array
    """Flat, and without nulls."""
    shape: Shape
    dtype: ClassVar = np.dtype(object)

    @classmethod
    def of(cls, items: pa.Array) -> "StringTensor":
        return cls(items, (len(items),))

    @property
    def size(self) -> int:
        return len(self.items)

    def reshape(self, *shape: int) -> "StringTensor":
        # An array of items that take no memory checks the shape, and works out a size of -1.
        return StringTensor(self.items, np.empty(self.size, "V0").reshape(shape).shape)


Values = Array | StringTensor
_Values = TypeVar("_Values", Array, StringTensor, Values)


def to_numpy(values: pa.Array) -> Array:
    array: Array = values.to_numpy(zero_copy_only=False)
    return array


def row_lengths(column: pa.Array) -> Array:
    """How many values each row holds."""
    if is_list(column.type):
        return to_numpy(pc.list_value_length(column).fill_null(0)).astype(np.int64)
    return to_numpy(column.is_valid()).astype(np.int64)


def innermost(lists: pa.Array) -> pa.Array:
    """The values under all levels of lists. Conversion finds a null only under the first."""
    values = pc.list_flatten(lists, recursive=True)
    if values.null_count:
        raise DataError("one of its lists holds a null")
    return values


def input_type(item: pa.DataType, shape: Shape) -> pa.DataType:
    """The column that holds, flat, a tensor of this shape in each row."""
    size = math.prod(shape)
    return pa.list_(item) if size < 0 else item if size == 1 else pa.list_(item, size)


def as_tensor(name: str, values: _Values, rows: int, shape: Shape) -> _Values:
    """Folds the values of equally long rows. `shape` is a row's, with one unknown size at most."""
    length, stride = values.size // rows, abs(math.prod(shape))
    if length % max(stride, 1):
        raise DataError(f'"{name}" has {length} values, which is not a multiple of {stride}')
    return values.reshape(rows, *(length // stride if size < 0 else size for size in shape))


def columns_of(matrix: Array) -> pa.RecordBatch:
    return pa.record_batch(list(matrix.T.copy()), list(map(str, range(matrix.shape[1]))))


def as_column(items: pa.Array, shape: Shape) -> pa.Array:
    """Folds flat items into a list for each dimension after the first."""
    for depth in reversed(range(1, len(shape))):
        offsets = np.arange(math.prod(shape[:depth]) + 1) * shape[depth]
        items = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items)
    return items


@dataclass(frozen=True)
class Output:
    name: str
    type: pa.DataType

    @classmethod
    def of(cls, name: str, item: pa.DataType | None, shape: Shape, rows: int | None) -> "Output":
        """`rows` is the model's batch size, if that is fixed. `[batch, 1]` becomes a scalar."""
        if item is None:
            raise _unusable(name, "is not a dense tensor of numbers or strings")
        if not shape or shape[0] not in (-1, rows):
            raise _unusable(name, "has no batch dimension")
        for _ in () if shape[1:] == (1,) else shape[1:]:
            item = pa.list_(item)
        return cls(name, item)

    def column(self, values: Any, rows: int) -> pa.Array:
        values = values if isinstance(values, StringTensor) else np.asarray(values)
        shape = (rows,) if values.size == rows and not is_list(self.type) else values.shape
        if shape[:1] != (rows,):
            raise _unusable(self.name, "has no batch dimension")
        if len(shape) != self._rank:
            raise _unusable(self.name, f"has the shape {list(shape)}, not the one it declares")
        return as_column(self._items(values), shape)

    @property
    def _rank(self) -> int:
        rank, type_ = 1, self.type
        while is_list(type_):
            rank, type_ = rank + 1, type_.value_type
        return rank

    def _items(self, values: Values) -> pa.Array:
        wanted = item_type(self.type)
        if isinstance(values, StringTensor):
            raw = values.items
        elif values.dtype == object:
            raw = pa.array(values.ravel(), pa.binary())
        else:
            return pa.array(values.ravel().astype(wanted.to_pandas_dtype(), copy=False))
        items, undecodable = convert(raw, wanted)
        if undecodable is not None:
            raise DataError(
                f'its output "{self.name}" is not UTF-8 text '
                f"(keep bytes with {setting('binary', [self.name])})"
            )
        return items


def batch_of(outputs: Sequence[Output], arrays: Sequence[Any], rows: int) -> pa.RecordBatch:
    columns = [output.column(values, rows) for output, values in zip(outputs, arrays, strict=True)]
    return pa.record_batch(columns, pa.schema((output.name, output.type) for output in outputs))


def rows_per_run(features: pa.RecordBatch, widest_row_bytes: float) -> int:
    """A call to a graph of many small ops costs more, so it takes more rows if they are narrow.

    That goes for the columns too, since each word or item may become a row of some tensor.
    """
    largest = max(column.nbytes for column in features.columns)
    fitting = min(_BYTES_PER_RUN / widest_row_bytes, _COLUMN_BYTES * len(features) / (1 + largest))
    return int(min(max(fitting, _ROWS_PER_RUN), _MOST_ROWS_PER_RUN))


def score_in_runs(
    run: Run,
    rows: Any,
    batch_size: int | None = None,
    sequences: Sequence[str] = (),
    most_rows: int = _ROWS_PER_RUN,
) -> pa.RecordBatch:
    """Calls `run` on pieces of `rows`: of `batch_size` if given, else of whatever size is fast.

    The rows of a piece are equally long in each of the list columns `sequences`, since padding
    would make a row's score depend on its neighbours.
    """
    if sequences:
        groups = _rows_of_equal_lengths(rows.select(sequences))
        scored = [score_in_runs(run, rows.take(group), batch_size) for group in groups]
        return pa.concat_batches(scored).take(np.argsort(np.concatenate(groups)))
    scored = [run(piece) for piece in _pieces(rows, batch_size, most_rows)]
    return (scored[0] if len(scored) == 1 else pa.concat_batches(scored))[: len(rows)]


def _pieces(rows: Any, batch_size: int | None, most_rows: int) -> Iterator[Any]:
    """The last piece repeats its last row until it is a whole number of blocks."""
    block = batch_size or _ROWS_PER_BLOCK
    most = min(most_rows, _BYTES_PER_RUN * len(rows) // (1 + rows.nbytes))
    size = batch_size or max(1, most // block) * block
    for start in range(0, len(rows), size):
        piece = rows[start : start + size]
        if spare := -len(piece) % block:
            piece = piece.take(np.arange(len(piece) + spare).clip(max=len(piece) - 1))
        yield piece


def _rows_of_equal_lengths(lists: pa.RecordBatch) -> list[Array]:
    lengths = np.stack([row_lengths(column) for column in lists.columns])
    order = np.lexsort(lengths)
    return np.split(order, 1 + np.flatnonzero(np.diff(lengths[:, order]).any(axis=0)))


def _unusable(name: str, fault: str) -> RequestError:
    return RequestError(
        f'the output "{name}" {fault}, so it cannot be a column. '
        f"List the others in {setting('outputs')} to leave it out."
    )
