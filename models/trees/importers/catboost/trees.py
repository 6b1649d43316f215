"""CatBoost's symmetric trees over numbers and categories, as a forest for scorebeam's kernel."""

import dataclasses
import functools
from typing import Any

import numpy as np

from scorebeam.models.trees.forest import Array, Forest, Tree
from scorebeam.models.trees.importers.catboost.counters import as_lookups
from scorebeam.models.trees.importers.catboost.file import CbmFile
from scorebeam.models.trees.kernels.lookups import join_lookups

_MAX_DEPTH = 8  # A forest spells out every node, which deeper trees do not repay.
_SPLIT = np.dtype([("feature", "i8"), ("threshold", "f4"), ("missing_left", "?")])


def fits_kernel(booster: Any, file: CbmFile) -> bool:
    own = [*(number.column for number in file.numbers.values()), *file.category_columns.values()]
    is_plain = file.is_symmetric and sorted(own) == [*range(len(booster.feature_names_))]
    return bool(is_plain and booster.tree_count_ and file.depths.max() <= _MAX_DEPTH)


def as_forest(booster: Any, file: CbmFile) -> Forest:
    """Of the trees that the booster has kept."""
    columns, depths = len(booster.feature_names_), file.depths[: booster.tree_count_]
    rules = [
        (number.column, border, not number.missing_is_large)
        for number in file.numbers.values()
        for border in number.borders.tolist()
    ]
    chosen = file.splits[: depths.sum()].tolist()
    lookups, flags = as_lookups(file, {*chosen}, first=len(rules))
    splits = [(columns + flags[s], 0, True) if s in flags else rules[s] for s in chosen]
    scale, bias = booster.get_scale_and_bias()
    ends = np.cumsum(2**depths)
    values = scale * file.leaf_values.reshape(-1, file.outputs)
    parts = (
        np.split(np.array(splits, _SPLIT), np.cumsum(depths)),
        np.split(values, ends),
        np.split(file.leaf_weights.copy(), ends),
    )
    forest = Forest.of(
        [_tree(*own) for own in zip(*(part[:-1] for part in parts), strict=True)],
        feature_count=columns + max(flags.values(), default=0) + 1,
        base=np.zeros(file.outputs) + (bias or 0),
        rounds_input=True,
    )
    joined = join_lookups(lookups) if lookups else None
    return dataclasses.replace(forest, feature_count=columns, lookups=joined, adds_base_last=True)


def _tree(splits: Array, values: Array, cover: Array) -> Tree:
    """The leaves come first, in CatBoost's order. Its last split is the root's."""
    left, split_of = _shape(len(splits))
    splits = splits if len(splits) else np.zeros(1, _SPLIT)
    return Tree(
        left=left,
        right=left + 1,
        feature=splits["feature"][split_of],
        threshold=splits["threshold"][split_of],
        missing_left=splits["missing_left"][split_of],
        value=np.concatenate([values, values[1:]]),
        root=len(values) if len(values) > 1 else 0,
        cover=cover,
    )


@functools.cache
def _shape(depth: int) -> tuple[Array, Array]:
    """Each node's left child, and its split."""
    leaves = 2**depth
    # In a heap node n has the children 2n and 2n + 1, and the leaves follow the inner nodes.
    heap_left = 2 * np.arange(1, leaves)
    left = np.where(heap_left < leaves, heap_left - 1 + leaves, heap_left - leaves)
    split_of = np.repeat(np.arange(depth)[::-1], 2 ** np.arange(depth))
    return np.append(np.full(leaves, -1), left), np.append(np.zeros(leaves, int), split_of)
