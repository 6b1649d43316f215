"""Rows on which two readings of one forest are most likely to differ."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from scorebeam.models.columns.feature import Feature
from scorebeam.models.trees.forest import Array, Forest, just_below

_MOST_ROWS, _MOST_CELLS = 2048, 2**22
_MISSING_SHARE = 0.05
_LARGEST = 1e30  # Some libraries refuse infinities.


def probe_rows(
    forest: Forest, columns: Sequence[Feature], labels: Mapping[int, pa.Array] | None = None
) -> pa.RecordBatch:
    """Values at, just below and just above the cuts, and missing ones. Always the same rows.

    The columns in `labels` hold those instead.
    """
    random = np.random.default_rng(0)
    if forest.lookups:  # Flags cannot be set directly, so one further feature stands in for all.
        feature = forest.feature.clip(max=len(columns))
        forest = dataclasses.replace(forest, feature=feature, feature_count=len(columns) + 1)
    rows = min(_MOST_ROWS, _MOST_CELLS // forest.feature_count)
    at = forest.cuts_as(np.float32 if forest.rounds_input else np.float64).clip(-_LARGEST, _LARGEST)
    beside = np.stack([just_below(at), at, -just_below(-at)], axis=1)
    matrix = _scattered(forest, beside, rows, random)
    _lead_to_nodes(matrix, forest, beside, random)
    arrays = [_column(values, column) for values, column in zip(matrix, columns, strict=False)]
    for index, own in (labels or {}).items():
        arrays[index] = own.take(random.integers(len(own), size=rows))
    return pa.record_batch(arrays, [column.name for column in columns])


def _scattered(forest: Forest, beside: Array, rows: int, random: np.random.Generator) -> Array:
    """Of shape [features, rows]. Each value is missing, or beside any cut of its feature."""
    owner = np.repeat(forest.feature, np.diff(forest.first_cut)).astype(np.int64)
    counts = np.bincount(owner, minlength=forest.feature_count)
    used = np.flatnonzero(counts)
    picks = random.integers(counts[used, None], size=(len(used), rows))
    cuts = np.argsort(owner, kind="stable")[(np.cumsum(counts) - counts)[used, None] + picks]
    matrix = np.zeros((forest.feature_count, rows), beside.dtype)
    matrix[used] = beside[cuts, random.integers(3, size=cuts.shape)]
    matrix[random.random(matrix.shape) < _MISSING_SHARE] = np.nan
    return matrix


def _lead_to_nodes(
    matrix: Array, forest: Forest, beside: Array, random: np.random.Generator
) -> None:
    """Gives each row a path to some node, since chance alone seldom reaches the deep ones."""
    first_cut = forest.first_cut.astype(np.int64)
    splits = np.flatnonzero(np.diff(first_cut))
    parent = np.full(len(forest.left), -1)
    parent[forest.left[splits]] = parent[forest.left[splits] + 1] = splits
    node = np.resize(random.permutation(len(parent)), matrix.shape[1])
    row, is_set = np.arange(len(node)), np.zeros(matrix.shape, bool)
    while (has_parent := parent[node] >= 0).any():
        row, child = row[has_parent], node[has_parent]
        node = parent[child]
        goes_right, feature = child != forest.left[node], forest.feature[node]
        cut = random.integers(first_cut[node + 1] - first_cut[node])
        value = beside[first_cut[node] + cut, 1 + (goes_right ^ (cut % 2 == 1))]
        may_be_missing = forest.missing_right[node] == goes_right
        value[may_be_missing & (random.random(len(row)) < 4 * _MISSING_SHARE)] = np.nan
        free = ~is_set[feature, row]  # A deeper split of the same feature is the stricter one.
        matrix[feature[free], row[free]], is_set[feature, row] = value[free], True


def _column(values: Array, column: Feature) -> pa.Array:
    if column.required:
        values = np.nan_to_num(values)
    if column.categories is None:
        return pa.array(values)
    codes = np.floor(values).clip(0, len(column.categories) - 1)
    return pa.array(np.nan_to_num(codes).astype(np.int32), mask=~(codes >= 0))
