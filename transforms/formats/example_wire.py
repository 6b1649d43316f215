"""Kernels that walk tf.Example's wire format, checking every length against its parent's.

Example { Features features = 1 }      Features { map<string, Feature> feature = 1 }
Feature { oneof: BytesList = 1, FloatList = 2, Int64List = 3 }      each list { repeated value = 1 }
"""

import numpy as np
import numpy.typing as npt

from scorebeam.models.jit import compiled, compiled_in_place
from scorebeam.transforms.formats.buffers import (
    Bytes,
    Positions,
    as_int,
    hash_bytes,
    load32,
    read_varint,
    same_bytes,
)

ABSENT, BYTES, FLOAT, INT64 = range(4)
WHOLE, MALFORMED, HAS_STRAY = range(3)

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND = 1 << 3 | _DELIMITED, 2 << 3 | _DELIMITED
_BROKEN = -1

Places = npt.NDArray[np.int32]
"""By feature and row: the kind, and the start and stop of the list of values."""


@compiled
def name_table(names: Bytes, bounds: Positions) -> Positions:
    """An open-addressed hash table of each name's index, with -1 in the empty slots."""
    size = 8
    while size < 4 * len(bounds):
        size *= 2
    table = np.full(size, -1, np.int64)
    for index in range(len(bounds) - 1):
        slot = hash_bytes(names, bounds[index], bounds[index + 1]) & (size - 1)
        while table[slot] >= 0:
            slot = (slot + 1) & (size - 1)
        table[slot] = index
    return table


@compiled_in_place
def locate(
    data: Bytes,
    rows: Positions,
    names: Bytes,
    bounds: Positions,
    table: Positions,
    places: Places,
    states: Bytes,
) -> None:
    """Fills `places` for the named features, and `states` for each row."""
    for row in range(len(rows) - 1):
        at, row_stop = rows[row], rows[row + 1]
        while at < row_stop and states[row] != MALFORMED:
            tag, entry, at = _field(data, at, row_stop)
            while tag == _FIRST and entry < at:
                entry_tag, start, entry = _field(data, entry, at)
                name, name_stop, kind, values, values_stop = 0, 0, ABSENT, 0, 0
                if entry_tag == _FIRST:
                    name, name_stop, kind, values, values_stop = _entry(data, start, entry)
                if _BROKEN in (entry_tag, kind):
                    tag = _BROKEN
                elif kind != ABSENT:
                    index = _find(data, name, name_stop, names, bounds, table)
                    if index < 0:
                        states[row] = HAS_STRAY
                    else:
                        places[index, row, 0] = kind
                        places[index, row, 1] = values
                        places[index, row, 2] = values_stop
            if tag == _BROKEN:
                states[row] = MALFORMED


@compiled
def extract(
    data: Bytes, places: Places, kind: int, states: Bytes
) -> tuple[npt.NDArray[np.int32], Positions]:
    """One feature's list offsets and values: integers, float bits, or bytes' starts and stops."""
    room = 0
    for row in range(len(places)):
        room += places[row, 2] - places[row, 1]
    values = np.empty(room, np.int64)  # No value takes fewer bytes than it takes slots here.
    offsets = np.zeros(len(places) + 1, np.int32)
    count = 0
    for row in range(len(places)):
        at, stop = as_int(places[row, 1]), as_int(places[row, 2])
        while places[row, 0] == kind and at < stop:
            tag, start, at = _field(data, at, stop)
            if kind == BYTES and tag == _FIRST:
                values[count], values[count + 1] = start, at
                count, start = count + 2, at
            elif kind == FLOAT and tag in (_FIRST, 1 << 3 | _FIXED32):
                while start + 4 <= at:
                    values[count] = load32(data, start)
                    count, start = count + 1, start + 4
            elif kind == INT64 and tag in (_FIRST, 1 << 3 | _VARINT):
                while start < at:
                    values[count], start = read_varint(data, start, at)
                    count += 1
            elif tag >> 3 != 1:
                start = at
            if tag == _BROKEN or start != at:
                states[row] = MALFORMED
        offsets[row + 1] = count // 2 if kind == BYTES else count
    return offsets, values[:count]


@compiled_in_place
def _field(data: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and the start and stop of its content."""
    if at + 2 <= stop and data[at] & 0x87 == _DELIMITED and data[at + 1] < 0x80:
        tag, start, length = as_int(data[at]), at + 2, as_int(data[at + 1])
    else:
        tag, start = read_varint(data, at, stop)
        wire = tag & 7
        if wire == _DELIMITED:
            length, start = read_varint(data, start, stop)
        elif wire == _VARINT:
            length = read_varint(data, start, stop)[1] - start
        else:
            length = 4 if wire == _FIXED32 else 8 if wire == _FIXED64 else -1
    if tag < 8 or not 0 <= length <= stop - start:
        return _BROKEN, stop, stop
    return tag, start, start + length


@compiled_in_place
def _entry(data: Bytes, at: int, stop: int) -> tuple[int, int, int, int, int]:
    """The bounds of a map entry's name, its kind, and the bounds of its list."""
    name = name_stop = values = values_stop = 0
    kind = ABSENT
    while at < stop:
        tag, start, at = _field(data, at, stop)
        if tag == _FIRST:
            name, name_stop = start, at
        while tag == _SECOND and start < at:
            list_tag, content, start = _field(data, start, at)
            if list_tag == _BROKEN:
                tag = _BROKEN
            elif list_tag & 7 == _DELIMITED and list_tag >> 3 <= INT64:
                kind, values, values_stop = list_tag >> 3, content, start
        if tag == _BROKEN:
            kind = _BROKEN
    return name, name_stop, kind, values, values_stop


@compiled_in_place
def _find(
    data: Bytes, start: int, stop: int, names: Bytes, bounds: Positions, table: Positions
) -> int:
    slot = hash_bytes(data, start, stop) & (len(table) - 1)
    while table[slot] >= 0 and not same_bytes(data, start, stop, names, bounds, table[slot]):
        slot = (slot + 1) & (len(table) - 1)
    return as_int(table[slot])
