"""TFRecord's framing: a length, its checksum, the record, and its checksum."""

import numpy as np
import pyarrow as pa

from scorebeam.jit import compiled, compiled_in_place
from scorebeam.jit.intrinsics import crc32c_step
from scorebeam.jit.wire import Bytes
from scorebeam.transforms.formats import signatures
from scorebeam.transforms.formats.base import MAX_RECORD_BYTES
from scorebeam.transforms.formats.buffers import (
    Positions,
    copy_bytes,
    doubled,
    frozen,
    load32,
    unpack,
)

HEADER_BYTES, FOOTER_BYTES = 12, 4
WHOLE, BAD_LENGTH, TOO_LONG = range(3)


def _crc32c_tables() -> Positions:
    """Row k holds the CRC of each byte followed by k zeros, so that eight bytes go at a time."""
    tables = np.empty((8, 256), np.int64)
    crc = np.arange(256)
    for row in tables:
        for _ in range(8):
            crc = (crc >> 1) ^ (signatures.CRC32C_POLYNOMIAL * (crc & 1))
        row[:] = crc
    return tables


_TABLES = _crc32c_tables().astype(np.uint32)
_mask_checksum = compiled(signatures.mask_checksum)


@compiled
def find_records(data: Bytes) -> tuple[Positions, Positions, int, int]:
    """The whole records' starts and stops, the bytes that they take, and what ended the search."""
    starts, stops = np.empty(1024, np.int64), np.empty(1024, np.int64)
    count = at = 0
    outcome = WHOLE
    while at + HEADER_BYTES <= len(data):
        if _checksum(data, at, at + 8) != load32(data, at + 8):
            outcome = BAD_LENGTH
            break
        length = load32(data, at)
        if length > MAX_RECORD_BYTES or load32(data, at + 4):
            outcome = TOO_LONG
            break
        if at + HEADER_BYTES + length + FOOTER_BYTES > len(data):
            break
        if count == len(starts):
            starts, stops = doubled(starts), doubled(stops)
        starts[count], stops[count] = at + HEADER_BYTES, at + HEADER_BYTES + length
        at = stops[count] + FOOTER_BYTES
        count += 1
    return starts[:count], stops[:count], at, outcome


@compiled_in_place
def first_bad_checksum(data: Bytes, starts: Positions, stops: Positions) -> int:
    for index in range(len(starts)):
        if _checksum(data, starts[index], stops[index]) != load32(data, stops[index]):
            return index
    return -1


def frame_records(records: pa.Array) -> pa.Buffer:
    data, bounds = unpack(records)
    size = bounds[-1] - bounds[0] + len(records) * (HEADER_BYTES + FOOTER_BYTES)
    framed = np.zeros(size, np.uint8)
    _frame(data, bounds, framed, frozen(framed))
    return pa.py_buffer(framed)


@compiled_in_place
def _frame(data: Bytes, bounds: Positions, framed: Bytes, readable: Bytes) -> None:
    at = 0
    for index in range(len(bounds) - 1):
        start, stop = bounds[index], bounds[index + 1]
        _store32(framed, at, stop - start)
        _store32(framed, at + 8, _checksum(readable, at, at + 8))
        at += HEADER_BYTES
        copy_bytes(data, start, stop, framed, at)
        _store32(framed, at + stop - start, _checksum(data, start, stop))
        at += stop - start + FOOTER_BYTES


@compiled_in_place
def _checksum(data: Bytes, at: int, stop: int) -> int:
    crc = 0xFFFFFFFF
    while at + 8 <= stop:
        word = load32(data, at) | load32(data, at + 4) << 32
        mixed, crc = word ^ crc, crc32c_step(crc, word)
        if crc32c_step(0, 0) < 0:
            crc = 0
            for byte in range(8):
                crc ^= _TABLES[7 - byte, (mixed >> 8 * byte) & 0xFF]
        at += 8
    for rest in range(at, stop):
        crc = _TABLES[0, (crc ^ data[rest]) & 0xFF] ^ (crc >> 8)
    return _mask_checksum(crc ^ 0xFFFFFFFF)


@compiled_in_place
def _store32(data: Bytes, at: int, value: int) -> None:
    for byte in range(4):
        data[at + byte] = (value >> 8 * byte) & 0xFF
