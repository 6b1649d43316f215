"""Finds each key's row in a hash table, several times faster than Arrow's own does."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from scorebeam.models.conversion import Mask, as_mask
from scorebeam.models.jit import compiled_in_place
from scorebeam.transforms.formats.buffers import (
    NO_BYTES,
    Bytes,
    Positions,
    as_int,
    same_bytes,
    unpack,
)
from scorebeam.transforms.joining.keys import fingerprints

Rows = npt.NDArray[np.int32]

_NONE = -1
_SLOTS_PER_KEY = 3  # Most probes then end at their first slot, as the processor predicts.


def look_up(wanted: pa.Array, offered: pa.Array) -> tuple[pa.Array, Mask]:
    """The offered row for each wanted key, and which offered rows are the first with their key."""
    keys, count = pa.concat_arrays([offered, wanted]), len(offered)
    spellings = (NO_BYTES, np.empty(0, np.int64)) if keys.type == pa.int64() else unpack(keys)
    table = np.full(1 << (_SLOTS_PER_KEY * count).bit_length(), _NONE, np.int32)
    rows = np.empty(len(keys), np.int32)
    _first_rows(fingerprints(keys), as_mask(keys.is_valid()), *spellings, count, table, rows)
    return pa.array(rows[count:], mask=rows[count:] == _NONE), rows[:count] == np.arange(count)


@compiled_in_place
def _first_rows(
    numbers: Positions,
    is_valid: Mask,
    data: Bytes,
    bounds: Positions,
    offered: int,
    table: Rows,
    rows: Rows,
) -> None:
    """For each row, the earliest of the first `offered` rows that has the same key."""
    last = len(table) - 1
    for row in range(len(rows)):
        rows[row] = _slot(numbers[row]) & last
    for row in range(len(rows)):
        slot, found = as_int(rows[row]), _NONE
        while is_valid[row] and table[slot] != _NONE:
            other = as_int(table[slot])
            if numbers[other] == numbers[row] and (
                not len(bounds)
                or same_bytes(data, bounds[row], bounds[row + 1], data, bounds, other)
            ):
                found = other
                break
            slot = (slot + 1) & last
        if found == _NONE and is_valid[row] and row < offered:
            table[slot] = found = row
        rows[row] = found


@compiled_in_place
def _slot(number: int) -> int:
    """Mixed unlike the buckets' hash, in which the keys of one partition are all alike."""
    mixed = np.uint64(number) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
    return as_int(mixed >> np.uint64(32))
