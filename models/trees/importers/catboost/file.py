"""Reads a .cbm file, which is a FlatBuffers table of trees and then one table for each counter.

CatBoost's own export to JSON would spell out every counter, and refuses models with text features.
"""

from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flatbuffers.number_types import BoolFlags, Float32Flags, Int8Flags, Int32Flags
from flatbuffers.table import Table

from scorebeam.models.trees.forest import Array

_BUCKET = np.dtype([("key", "<u8"), ("row", "<u4")])
_EMPTY_KEY = 2**64 - 1
_MISSING_IS_LARGE = 2
_FIELDS_OF_TREES = 19


class CounterKind(IntEnum):
    """CatBoost's types of CTR."""

    BORDERS = 0
    BUCKETS = 1
    BINARIZED_TARGET_MEAN = 2
    FLOAT_TARGET_MEAN = 3
    COUNTER = 4
    FEATURE_FREQUENCY = 5
    UNKNOWN = -1

    @classmethod
    def _missing_(cls, value: object) -> "CounterKind":
        return cls.UNKNOWN

    @property
    def is_mean(self) -> bool:
        return self in (self.BINARIZED_TARGET_MEAN, self.FLOAT_TARGET_MEAN)


class Combination(NamedTuple):
    """What a counter groups the rows by. Numbers and categories each have their own positions."""

    categories: tuple[int, ...]
    borders: tuple[tuple[int, float], ...] = ()
    """Whether a number is above a border."""
    one_hots: tuple[tuple[int, int], ...] = ()
    """Whether a category's label has a hash."""


class TableName(NamedTuple):
    combination: Combination
    kind: CounterKind
    target: int
    """Which of the ways to divide the target into classes."""


class NumberSplits(NamedTuple):
    column: int
    borders: Array
    missing_is_large: bool


class OneHotSplits(NamedTuple):
    category: int
    hashes: Array


class CounterSplits(NamedTuple):
    """Splits on `((hits + prior_hits) / (rows + prior_rows) + shift) * scale`, in float32."""

    table: TableName
    target_class: int
    prior_hits: float
    prior_rows: float
    shift: float
    scale: float
    borders: Array


class CounterTable:
    """Statistics of the training rows, by the key of a combination's values."""

    def __init__(self, record: "_Record") -> None:
        self.name = _table_name(record.record(0))
        self.denominator, self.classes = record.integer(3), record.integer(4)
        self._record = record

    def entries(self) -> tuple[Array, Array]:
        """The keys, and a row of int32 for each: counts, or a sum's float32 bits and a count."""
        buckets, kind = self._record.vector(1, np.uint8).view(_BUCKET), self.name.kind
        used = np.flatnonzero(buckets["key"] != _EMPTY_KEY)
        width = self.classes if kind <= CounterKind.BUCKETS else 1 + kind.is_mean
        counts = self._record.vector(2, np.uint8).view(np.int32).reshape(-1, max(width, 1))
        return buckets["key"][used], counts.take(buckets["row"][used], axis=0)


class CbmFile:
    """Of a file that CatBoost has accepted. Its arrays are views of a copy in memory."""

    def __init__(self, path: Path) -> None:
        self._bytes = path.read_bytes()
        size, start = self._size_at(len(b"CBM1"))
        self._trees, self._end_of_trees = _Record.at(self._bytes, start).record(1), start + size
        self.outputs = self._trees.integer(0)
        self.splits = self._trees.vector(1, np.int32)
        """Tree by tree. Each counts through the numbers' splits, the one-hot and the counters'."""
        self.depths = self._trees.vector(2, np.int32)
        self.leaf_values = self._trees.vector(8, np.float64)
        self.leaf_weights = self._trees.vector(9, np.float64)
        self.is_symmetric = not self._trees.length(10)
        self.unknown_fields = self._trees.fields_from(_FIELDS_OF_TREES)

    @cached_property
    def category_columns(self) -> dict[int, int]:
        return {each.integer(0, -1): each.integer(1, -1) for each in self._trees.records(4)}

    @cached_property
    def numbers(self) -> dict[int, NumberSplits]:
        return {
            each.integer(1, -1): NumberSplits(
                each.integer(2, -1),
                each.vector(3, np.float32),
                each.number(0, BoolFlags) and each.number(5, Int8Flags) == _MISSING_IS_LARGE,
            )
            for each in self._trees.records(5)
        }

    @cached_property
    def one_hots(self) -> list[OneHotSplits]:
        records = self._trees.records(6)
        return [OneHotSplits(each.integer(0, -1), each.vector(1, np.int32)) for each in records]

    def counters(self) -> Iterator[CounterSplits]:
        names: dict[int, TableName] = {}  # Many counters share one.
        for each in self._trees.records(7):
            formula = each.record(0)
            if (name := formula.record(0)).Pos not in names:
                names[name.Pos] = _table_name(name)
            constants = (formula.number(2 + i, Float32Flags, i % 2) for i in range(4))
            borders = each.vector(1, np.float32)
            yield CounterSplits._make([names[name.Pos], formula.integer(1), *constants, borders])

    @cached_property
    def tables(self) -> dict[TableName, CounterTable]:
        count, position = self._size_at(self._end_of_trees) if self._trees.length(7) else (0, 0)
        tables = {}
        for _ in range(count):
            size, position = self._size_at(position)
            table = CounterTable(_Record.at(self._bytes, position))
            tables[table.name], position = table, position + size
        return {name: table for name, table in tables.items() if name.kind != CounterKind.UNKNOWN}

    def _size_at(self, position: int) -> tuple[int, int]:
        """A size, and the position after it."""
        size = int.from_bytes(self._bytes[position : position + 4], "little")
        if size < 2**32 - 1:
            return size, position + 4
        return int.from_bytes(self._bytes[position + 4 : position + 12], "little"), position + 12


def _table_name(record: "_Record") -> TableName:
    parts = record.record(0)
    types = np.int32, np.dtype("<i4,<f4"), np.dtype("<i4,<i4")
    combination = Combination._make(
        tuple(parts.vector(*each).tolist()) for each in enumerate(types)
    )
    return TableName(combination, CounterKind(record.number(1, Int8Flags)), record.integer(2))


class _Record(Table):
    """A FlatBuffers table, whose fields go by their order in CatBoost's schema."""

    @classmethod
    def at(cls, file: Any, pointer: int) -> "_Record":
        return cls(file, Table(file, 0).Indirect(pointer))

    def number(self, field: int, kind: Any, default: int = 0) -> Any:
        return self.GetSlot(4 + 2 * field, default, kind)

    def integer(self, field: int, default: int = 0) -> int:
        return int(self.number(field, Int32Flags, default))

    def record(self, field: int) -> "_Record":
        return self.at(self.Bytes, self.Pos + self._offset(field))

    def records(self, field: int) -> list["_Record"]:
        offset, count = self._offset(field), self.length(field)
        return [self.at(self.Bytes, self.Vector(offset) + 4 * i) for i in range(count)]

    def vector(self, field: int, dtype: Any) -> Array:
        if not (offset := self._offset(field)):
            return np.zeros(0, dtype)
        return np.frombuffer(self.Bytes, dtype, self.VectorLen(offset), self.Vector(offset))

    def length(self, field: int) -> int:
        return int(self._offset(field) and self.VectorLen(self._offset(field)))

    def fields_from(self, first: int) -> list[int]:
        return [field for field in range(first, first + 16) if self._offset(field)]

    def _offset(self, field: int) -> int:
        return int(self.Offset(4 + 2 * field))
