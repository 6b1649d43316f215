"""Decides splits by looking rows up in hash tables, as CatBoost's splits on categories need.

A lookup makes a 64-bit key from some of a row's values. Its table gives up to 16 flags for that
key, each of which says whether the row goes right at one split.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scorebeam.jit import compiled_in_place
from scorebeam.models.trees.forest import Array, Lookups
from scorebeam.models.trees.kernels.columns import ColumnBuffers, aligned, int32_values, read_column
from scorebeam.models.trees.kernels.planes import TILE

CODE, ABOVE, ABOVE_OR_MISSING, EQUALS = range(4)
TERM = np.dtype([("kind", "u4"), ("column", "u4"), ("operand", "f8"), ("weight", "u8")])
"""A key is the sum of its terms. Each is a weight times a column's code, or times a comparison."""
NO_KEY = np.uint64(2**64 - 1)

_SLOT = np.dtype([("key", "u8"), ("flags", "u2")])
_SPARSE_SLOTS = 2048
"""Up to this size a table stays in the cache, so it is made sparser to spare collisions."""


class FlagLookup(NamedTuple):
    terms: Array
    usual: int
    """The flags of a key that is not listed."""
    keys: Array
    """Their high bits must be spread evenly. A key may be listed several times."""
    flips: Array
    """For each key, the flags in which it differs from the usual."""
    word: int = 0


def join_lookups(lookups: Sequence[FlagLookup]) -> Lookups:
    counts = [len(lookup.keys) for lookup in lookups]
    sizes = [max(2 * count + 1, min(16 * count, _SPARSE_SLOTS)) for count in counts]
    first_slot = np.cumsum([0, *sizes])
    slots = np.empty(first_slot[-1], _SLOT)
    for lookup, table in zip(lookups, np.split(slots, first_slot[1:-1]), strict=True):
        _fill(table, lookup.usual, lookup.keys, lookup.flips)
    first_term = np.cumsum([0, *(len(lookup.terms) for lookup in lookups)])
    terms = np.concatenate([lookup.terms for lookup in lookups])
    return Lookups(first_term, terms, first_slot, slots, np.array([one.word for one in lookups]))


def look_up(lookups: Lookups, columns: ColumnBuffers) -> Array:
    """Of shape [tiles, words, TILE]. Columns of codes must be int32, with no nulls."""
    flags = aligned((-(-columns.rows // TILE), lookups.word_count, TILE), np.uint16)
    flags.fill(0)
    scratch = (aligned((TILE,), dtype) for dtype in (np.uint64, np.float32, np.uint32, np.uint16))
    _run(lookups, columns.addresses, columns.rows, flags, *scratch)
    return flags


@compiled_in_place
def _home(key: int, size: int) -> np.uint64:
    return (np.uint64(key) >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)


@compiled_in_place
def _fill(table: Array, usual: int, keys: Array, flips: Array) -> None:
    """A key takes the first free slot from its home on. A free slot holds the usual flags."""
    for free in table:
        free.key, free.flags = NO_KEY, usual
    for index in range(len(keys)):
        slot: Any = np.int64(_home(keys[index], len(table)))
        while table[slot].key != NO_KEY and table[slot].key != keys[index]:
            slot = slot + 1 if slot + 1 < len(table) else 0
        table[slot].key = keys[index]
        table[slot].flags ^= flips[index]


@compiled_in_place
def _run(
    lookups: Lookups,
    addresses: Array,
    rows: int,
    flags: Array,
    keys: Array,
    values: Array,
    searching: Array,
    found: Array,
) -> None:
    """Takes all rows through one table before the next, so that it stays in the cache."""
    for index in range(len(lookups.word)):
        table = lookups.slots[lookups.first_slot[index] : lookups.first_slot[index + 1]]
        terms = lookups.terms[lookups.first_term[index] : lookups.first_term[index + 1]]
        for start in range(0, rows, TILE):
            own = keys[: min(TILE, rows - start)]
            _make_keys(terms, addresses, start, values, own)
            _search(table, own, searching, found)
            word = flags[start // TILE, lookups.word[index]]
            for row in range(len(own)):
                word[row] |= found[row]


@compiled_in_place
def _make_keys(terms: Array, addresses: Array, start: int, values: Array, keys: Array) -> None:
    for row in range(len(keys)):
        keys[row] = 0
    for term in terms:
        weight, codes = term.weight, int32_values(addresses, term.column, start)
        if term.kind == CODE:
            for row in range(len(keys)):
                keys[row] += weight * np.uint64(np.int64(codes[row]))
        elif term.kind == EQUALS:
            code = np.int32(term.operand)
            for row in range(len(keys)):
                keys[row] += weight * np.uint64(codes[row] == code)
        else:
            read_column(addresses, term.column, start, len(keys), np.nan, values)
            border, takes_missing = np.float32(term.operand), term.kind == ABOVE_OR_MISSING
            for row in range(len(keys)):
                is_above = (values[row] > border) | np.isnan(values[row]) & takes_missing
                keys[row] += weight * np.uint64(is_above)


@compiled_in_place
def _search(table: Array, keys: Array, searching: Array, flags: Array) -> None:
    """All rows try one slot before any tries the next, so that no branch depends on a key."""
    count = step = np.uint64(0)
    for row in range(len(keys)):
        slot = table[_home(keys[row], len(table))]
        flags[row], searching[count] = slot.flags, row
        count += np.uint64((slot.key != keys[row]) & (slot.key != NO_KEY))
    while count:
        rows, count, step = searching[:count], np.uint64(0), step + np.uint64(1)
        for row in rows:
            at = _home(keys[row], len(table)) + step
            slot = table[min(at, at - np.uint64(len(table)))]  # Wraps around.
            flags[row], searching[count] = slot.flags, row
            count += np.uint64((slot.key != keys[row]) & (slot.key != NO_KEY))
