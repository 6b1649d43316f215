"""Scores a forest on Arrow columns, with whichever kernel costs less for the batch."""

import math

import numpy as np
import pyarrow as pa

from scorebeam.models.trees.forest import Array, Forest
from scorebeam.models.trees.kernels.bitsliced import MAX_LEAVES, Bitsliced
from scorebeam.models.trees.kernels.columns import ColumnBuffers, aligned
from scorebeam.models.trees.kernels.descent import Descent
from scorebeam.models.trees.kernels.planes import TILE

Kernel = Bitsliced | Descent

_NO_LEAVES = np.empty((0, 0), np.int32)
# Rough costs in nanoseconds.
_SPLIT_PER_TILE, _CUT_PER_TILE, _PLANE_PER_TILE, _STEP_PER_ROW = 1.5, 0.3, 10, 2.5
_WORTH_SAVING = 200_000
"""Any smaller gain would not repay the compiling of a second kernel."""
_MOST_WORDS = 2**23
"""Bounds the memory for a batch's flags, at two bytes a word."""


class ForestKernel:
    """Takes batches with a float32, float64 or int32 column per feature, in order. Thread-safe."""

    def __init__(self, forest: Forest, kernel: type[Kernel] | None = None) -> None:
        self.forest = forest
        self._forced = kernel if forest.leaf_counts.max() <= MAX_LEAVES else Descent
        self._most_rows = math.inf
        if forest.lookups:
            self._forced = Bitsliced
            self._most_rows = max(_MOST_WORDS // forest.lookups.word_count, 2 * TILE)
        self._kernels: dict[tuple[type[Kernel], type], Kernel] = {}
        splits, cuts = len(forest.left) // 2, len(forest.cuts)
        planes = len(np.unique(forest.cuts))
        self._tile_cost = splits * _SPLIT_PER_TILE + cuts * _CUT_PER_TILE + planes * _PLANE_PER_TILE
        steps = np.log2(forest.leaf_counts).sum()
        self._row_cost = steps * (_STEP_PER_ROW + _CUT_PER_TILE * cuts / max(splits, 1))

    def margins(self, batch: pa.RecordBatch) -> Array:
        """The base plus the trees' values, of shape [rows, outputs]."""
        return self._run(batch, _NO_LEAVES)

    def leaves(self, batch: pa.RecordBatch) -> Array:
        """The position in its `Tree` of each row's leaf, of shape [rows, trees]."""
        leaves = np.empty((batch.num_rows, self.forest.tree_count), np.int32)
        self._run(batch, leaves)
        return leaves

    def _run(self, batch: pa.RecordBatch, leaves: Array) -> Array:
        forest, rows = self.forest, batch.num_rows
        if batch.num_columns != forest.feature_count:
            raise ValueError(f"{batch.num_columns} columns for {forest.feature_count} features.")
        if rows > self._most_rows:
            halves = slice(rows // 2), slice(rows // 2, None)
            parts = [self._run(batch[half], leaves[half]) for half in halves]
            return np.concatenate(parts)
        columns = ColumnBuffers(batch)
        tiles = -(-rows // TILE)
        margins = aligned((len(forest.base), tiles * TILE), forest.base.dtype)
        margins[:] = 0 if forest.adds_base_last else forest.base[:, None]
        precision = np.float32 if forest.rounds_input or columns.all_float32 else np.float64
        descends = rows * self._row_cost + _WORTH_SAVING < tiles * self._tile_cost
        key = self._forced or (Descent if descends else Bitsliced), precision
        if key not in self._kernels:
            self._kernels[key] = key[0](forest, precision)
        self._kernels[key].run(columns, margins, leaves)
        if forest.adds_base_last:
            margins += forest.base[:, None]
        return margins[:, :rows].T
