"""Keys compare as the text that spells them: 7, "7" and b"7" are one key, and "007" is another."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.conversion import convert
from scorebeam.models.errors import RequestError, listed
from scorebeam.models.feature import is_bytes
from scorebeam.models.jit import compiled
from scorebeam.transforms.formats.buffers import Bytes, Positions, as_int, hash_bytes, unpack

_MINUS, _ZERO = b"-0"
_EXACT_FLOATS = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}


def key_columns(batch: pa.RecordBatch, key: Sequence[str]) -> list[pa.Array]:
    """Each as int64, which is quicker, or else as its spelling in bytes."""
    if absent := [name for name in key if name not in batch.schema.names]:
        raise RequestError(f"No key column {listed(absent)} among {listed(batch.schema.names)}.")
    return [_canonical(name, batch[name]) for name in key]


def comparable(left: list[pa.Array], right: list[pa.Array]) -> tuple[pa.Array, pa.Array]:
    """One value for each row of each side, null if any part of its key is."""
    if len(left) == 1 and left[0].type == right[0].type:
        return left[0], right[0]
    return _as_one(left), _as_one(right)


def sort_into_buckets(columns: list[pa.Array], buckets: int) -> tuple[Positions, Positions]:
    """The order of rows by a hash that is the same in every process, and each bucket's start."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        values = fingerprints(column)
        if column.null_count:  # Null keys match nothing, so they need not crowd into one bucket.
            values = np.where(column.is_null(), np.arange(len(column)), values)
        hashes = (hashes ^ values.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return _counting_sort(hashes, buckets)


def fingerprints(column: pa.Array) -> Positions:
    """A number for each key, which is the key itself if that is an integer."""
    if column.type != pa.int64():
        return _numbers_for(*unpack(column))
    numbers: Positions = column.fill_null(0).to_numpy()
    return numbers


def _canonical(name: str, column: pa.Array) -> pa.Array:
    type_ = column.type
    if pa.types.is_dictionary(type_):
        return _canonical(name, column.dictionary_decode())
    if pa.types.is_floating(type_):  # As pandas saves whole numbers that have a gap.
        whole, bad = convert(column, pa.int64())
        if (bad is None or not bad.any()) and (pc.max(pc.abs(whole)).as_py() or 0) < _EXACT_FLOATS[
            type_
        ]:
            return whole
    if pa.types.is_floating(type_) or pa.types.is_nested(type_):
        raise RequestError(
            f'The key "{name}" holds {type_} values that cannot be matched exactly. '
            "Save it as integers or as text."
        )
    if pa.types.is_null(type_) or (pa.types.is_integer(type_) and type_ != pa.uint64()):
        return column.cast(pa.int64())
    if pa.types.is_timestamp(type_):
        column = column.cast(pa.timestamp("ns"))
    return _spelled(column)


def _spelled(column: pa.Array) -> pa.Array:
    text = column if is_bytes(column.type) else column.cast(pa.large_string())
    return text.cast(pa.large_binary())


def _as_one(columns: list[pa.Array]) -> pa.Array:
    parts = [_spelled(column) for column in columns]
    # With their lengths in front, ("a", "bc") and ("ab", "c") stay apart.
    lengths = [_spelled(pc.binary_length(part)) for part in parts[:-1]]
    return pc.binary_join_element_wise(*lengths, *parts, pa.scalar(b":", pa.large_binary()))


@compiled
def _numbers_for(data: Bytes, bounds: Positions) -> Positions:
    """The integer that each value spells, so that it meets that integer; otherwise its hash."""
    numbers = np.empty(len(bounds) - 1, np.int64)
    for row in range(len(numbers)):
        start, stop = bounds[row], bounds[row + 1]
        is_negative = start < stop and data[start] == _MINUS
        at, number = start + is_negative, 0
        while at < stop and _ZERO <= data[at] <= _ZERO + 9:
            at, number = at + 1, number * 10 + (as_int(data[at]) - _ZERO)
        if at < stop:
            number = hash_bytes(data, start, stop)
        numbers[row] = -number if is_negative else number
    return numbers


@compiled
def _counting_sort(hashes: npt.NDArray[np.uint64], buckets: int) -> tuple[Positions, Positions]:
    chosen = np.empty(len(hashes), np.int64)
    starts = np.zeros(buckets + 1, np.int64)
    for row in range(len(hashes)):
        chosen[row] = (as_int(hashes[row] >> np.uint64(32)) * buckets) >> 32
        starts[chosen[row] + 1] += 1
    for bucket in range(buckets):
        starts[bucket + 1] += starts[bucket]
    order, free = np.empty(len(hashes), np.int64), starts.copy()
    for row in range(len(hashes)):
        order[free[chosen[row]]] = row
        free[chosen[row]] += 1
    return order, starts
