"""Turns CatBoost's splits on categories into lookups.

Such a split asks whether a label is a certain one, or whether a counter (a CTR) is above a border.
A counter's value depends on the row only through a key, so each split is decided here, once for
each key in the counter's table.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scorebeam.models.trees.forest import FLAGS_PER_WORD, Array
from scorebeam.models.trees.importers.catboost.file import (
    CbmFile,
    Combination,
    CounterKind,
    CounterSplits,
    CounterTable,
)
from scorebeam.models.trees.kernels.lookups import (
    ABOVE,
    ABOVE_OR_MISSING,
    CODE,
    EQUALS,
    TERM,
    FlagLookup,
)

_MULTIPLIER = 0x4906BA494954CB65


class _Decided(NamedTuple):
    """Some splits that read the same keys."""

    splits: list[int]
    keys: Array
    goes_right: list[Array]
    """For each split: for each key, and then for any other key."""


def weight(place: int) -> np.uint64:
    """A key is the weighted sum of a combination's parts. The last part has the place 1."""
    return np.uint64(pow(_MULTIPLIER, place + 1, 2**64))


def label_lookup(hashes: Array) -> FlagLookup:
    """Gives 1 for these hashes in the first column, and 0 for others."""
    terms = np.array([(CODE, 0, 0, weight(1))], TERM)
    return FlagLookup(
        terms, 0, hashes.astype(np.uint64) * weight(1), np.ones(len(hashes), np.uint16)
    )


def as_lookups(
    file: CbmFile, used: set[int], first: int
) -> tuple[list[FlagLookup], dict[int, int]]:
    """Also gives the flag of each split in `used`. Splits on categories count from `first`."""
    lookups, flags, flag = [], {}, 0
    for combination, decided in _decide(file, used, first):
        terms = _terms(file, combination)
        splits = [(i, j) for i, some in enumerate(decided) for j in range(len(some.splits))]
        for start in range(0, len(splits), FLAGS_PER_WORD):
            together = splits[start : start + FLAGS_PER_WORD]
            if len(together) > (room := -flag % FLAGS_PER_WORD):
                flag += room
            words: dict[int, Array] = {}
            for i, j in together:
                bits = decided[i].goes_right[j] * np.uint16(1 << flag % FLAGS_PER_WORD)
                words[i] = words.get(i, 0) | bits
                flags[decided[i].splits[j]] = flag
                flag += 1
            keys = np.concatenate([decided[i].keys for i in words])
            flips = np.concatenate([own[:-1] ^ own[-1] for own in words.values()])
            usual, unusual = sum(int(own[-1]) for own in words.values()), flips.nonzero()
            word = (flag - 1) // FLAGS_PER_WORD
            lookups.append(FlagLookup(terms, usual, keys[unusual], flips[unusual], word))
    return lookups, flags


def _decide(
    file: CbmFile, used: set[int], first: int
) -> Iterator[tuple[Combination, Sequence[_Decided]]]:
    for category, hashes in file.one_hots:
        if asked := [i for i in range(len(hashes)) if first + i in used]:
            keys, sides = label_lookup(hashes[asked]).keys, np.eye(len(asked) + 1, dtype=bool)
            yield Combination((category,)), [_Decided([first + i for i in asked], keys, [*sides])]
        first += len(hashes)
    groups: dict[Combination, dict[CounterTable, dict[int, CounterSplits]]]
    groups = defaultdict(lambda: defaultdict(dict))
    for counter in file.counters():
        groups[counter.table.combination][file.tables[counter.table]][first] = counter
        first += len(counter.borders)
    for combination, tables in groups.items():
        yield combination, [_decide_by(table, own, used) for table, own in tables.items()]


def _decide_by(table: CounterTable, counters: dict[int, CounterSplits], used: set[int]) -> _Decided:
    """`counters` go by their first splits."""
    keys, counts = table.entries()
    counts = np.concatenate([counts, np.zeros((1, counts.shape[1]), np.int32)]).T
    decided = _Decided([], keys, [])
    for first, counter in counters.items():
        hits, rows = (np.float32(count) for count in _tally(table, counts, counter.target_class))
        share = (hits + np.float32(counter.prior_hits)) / (rows + np.float32(counter.prior_rows))
        values = (share + np.float32(counter.shift)) * np.float32(counter.scale)
        for split, border in enumerate(counter.borders, first):
            if split in used:
                decided.splits.append(split)
                decided.goes_right.append(values > border)
    return decided


def _tally(table: CounterTable, counts: Array, target_class: int) -> tuple[Array, Array | int]:
    """For each key, the hits and the rows that they are among."""
    kind = table.name.kind
    if kind.is_mean:
        return counts[0].view(np.float32), counts[1]
    if kind == CounterKind.BUCKETS:
        return counts[target_class], sum(counts)
    if kind == CounterKind.BORDERS:
        return sum(counts[target_class + 1 :], 0 * counts[0]), sum(counts)
    return counts[0], table.denominator


def _terms(file: CbmFile, combination: Combination) -> Array:
    columns = file.category_columns
    parts = [(CODE, columns[category], 0.0) for category in combination.categories]
    for position, border in combination.borders:
        number = file.numbers[position]
        parts.append(
            (ABOVE_OR_MISSING if number.missing_is_large else ABOVE, number.column, border)
        )
    parts += [(EQUALS, columns[category], hash_) for category, hash_ in combination.one_hots]
    return np.array([(*part, weight(len(parts) - i)) for i, part in enumerate(parts)], TERM)
