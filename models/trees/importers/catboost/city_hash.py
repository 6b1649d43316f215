"""The hash by which CatBoost knows a label: the low 32 bits of CityHash64, in its first version.

CatBoost does not export it, and the packages that offer CityHash have later versions, which differ.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.jit import compiled
from scorebeam.jit.intrinsics import pointer
from scorebeam.models.columns.conversion import as_mask
from scorebeam.models.trees.forest import Array
from scorebeam.models.trees.inputs import flat_array

Word = Any
"""An unsigned 64-bit integer, whose arithmetic wraps around."""

_K0, _K1 = np.uint64(0xC3A5C85C97CB3127), np.uint64(0xB492B66FBE98F273)
_K2, _K3 = np.uint64(0x9AE16A3B2F90404F), np.uint64(0xC949D7C7509E6557)
_PAIRING = np.uint64(0x9DDFEA08EB382D69)
_OF_NOTHING = int(_K2.astype(np.int32))


def hash_labels(labels: pa.Array) -> pa.Array:
    """As int32, of text or bytes, plain or in a dictionary. A null has the hash of ""."""
    if pa.types.is_dictionary(labels.type):
        hashes = hash_labels(labels.dictionary).take(labels.indices)
        return hashes.fill_null(_OF_NOTHING) if hashes.null_count else hashes
    values = np.full(len(labels), _OF_NOTHING, np.int32)
    if labels.null_count < len(labels):
        _, offsets, data = labels.buffers()
        offset_type = np.int64 if labels.type == pa.large_string() else np.int32
        ends = np.frombuffer(offsets, offset_type, labels.offset + len(labels) + 1)
        ends.flags.writeable = False  # As it is for some arrays, and Numba compiles for each kind.
        _hash_each(ends[labels.offset :], data.address if data else 0, values)
        if labels.null_count:
            values[as_mask(labels.is_null())] = _OF_NOTHING
    return flat_array(values)


def labels_with(hashes: Array) -> pa.Array:
    """Bytes that have these hashes, since a model's file does not hold its labels.

    Eight bytes and then eight zeros hash to `_pair(those bytes, 2**52)`, which can be undone.
    """
    inverse, second = np.uint64(pow(int(_PAIRING), -1, 2**64)), np.uint64(2**52)
    words = hashes.astype(np.uint64) * inverse
    for _ in range(2):
        words = (words ^ words >> np.uint64(47)) * inverse ^ second
    padded = flat_array(np.stack([words, np.zeros_like(words)], axis=1))
    return pa.Array.from_buffers(pa.binary(16), len(hashes), padded.buffers()).cast(pa.binary())


@compiled
def _hash_each(ends: Array, data: int, hashes: Array) -> None:
    for row in range(len(hashes)):
        start, end = data + ends[row], data + ends[row + 1]
        hashes[row] = _hash_short(start, end) if end - start <= 32 else _hash_long(start, end)


@compiled
def _hash_short(start: int, end: int) -> Word:
    size = np.uint64(end - start)
    if size > 16:
        a, b, c = _word(start) * _K1, _word(start + 8), _word(end - 8) * _K2
        first = _rotate(a - b, 43) + _rotate(c, 30) + _word(end - 16) * _K0
        return _pair(first, a + _rotate(b ^ _K3, 20) - c + size)
    if size > 8:
        return _pair(_word(start), _rotate(_word(end - 8) + size, end - start)) ^ _word(end - 8)
    if size >= 4:
        head, tail = pointer(start, np.uint32)[0], pointer(end - 4, np.uint32)[0]
        return _pair(size + np.uint64(8 * head), np.uint64(tail))
    if size:
        text, count = pointer(start, np.uint8), end - start
        low, high = text[0] + 256 * text[count // 2], count + 4 * text[count - 1]
        return _fold(np.uint64(low) * _K2 ^ np.uint64(high) * _K3) * _K2
    return _K2


@compiled
def _hash_long(start: int, end: int) -> Word:
    size = np.uint64(end - start)
    if size <= 64:
        v0, v1 = _mix_half(start, _word(start) + (size + _word(end - 16)) * _K0, _word(start + 24))
        w0, w1 = _mix_half(end - 32, _word(start + 16) + _word(end - 32), _word(end - 8))
        return _fold(_fold((v0 + w1) * _K2 + (w0 + v1) * _K0) * _K0 + v1) * _K2
    y = _word(end - 16) ^ _K1
    v0, v1 = _mix_block(end - 64, size, y)
    w0, w1 = _mix_block(end - 32, size * _K1, _K0)
    z = (_word(end - 56) ^ _K0) + _fold(v1) * _K1
    x, y = _rotate(z + _word(start), 39) * _K1, _rotate(y, 33) * _K1
    for at in range(start, end - 64, 64):
        x = _rotate(x + y + v0 + _word(at + 16), 37) * _K1 ^ w1
        y = _rotate(y + v1 + _word(at + 48), 42) * _K1 ^ v0
        x, z = _rotate(z ^ w0, 33), x
        v0, v1 = _mix_block(at, v1 * _K1, z + w0)
        w0, w1 = _mix_block(at + 32, x + w1, y)
    return _pair(_pair(v0, w0) + _fold(y) * _K1 + z, _pair(v1, w1) + x)


@compiled
def _mix_half(at: int, first: Word, last: Word) -> tuple[Word, Word]:
    second = first + _word(at + 8)
    third = second + _word(at + 16)
    spread = _rotate(first + last, 52) + _rotate(first, 37) + _rotate(second, 7)
    return third + last, spread + _rotate(third, 31)


@compiled
def _mix_block(at: int, seed: Word, other_seed: Word) -> tuple[Word, Word]:
    first, last = seed + _word(at), _word(at + 24)
    total = first + _word(at + 8) + _word(at + 16)
    return total + last, _rotate(other_seed + first + last, 21) + _rotate(total, 44) + first


@compiled
def _pair(first: Word, second: Word) -> Word:
    return _fold((_fold((first ^ second) * _PAIRING) ^ second) * _PAIRING) * _PAIRING


@compiled
def _fold(word: Word) -> Word:
    return word ^ word >> np.uint64(47)


@compiled
def _rotate(word: Word, bits: int) -> Word:
    return word >> np.uint64(bits) | word << np.uint64(64 - bits)


@compiled
def _word(address: int) -> Word:
    return pointer(address, np.uint64)[0]
