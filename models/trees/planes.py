"""Turns a tile of rows into planes: for each cut, one bit per row that says "above it"."""

from typing import NamedTuple

import numpy as np

from scorebeam.models.jit import compiled
from scorebeam.models.trees.forest import Array
from scorebeam.models.trees.intrinsics import (
    FAN_OUT,
    PLANE_BITS,
    count_below,
    load,
    repeated,
    store,
)

TILE = PLANE_BITS
LANES = TILE // 16
"""A plane is this many 16-bit lanes. Row `r` is bit `r // LANES` of lane `r % LANES`."""
NO_ROWS = 0
"""The plane that stays empty."""


class Ladders(NamedTuple):
    """The distinct cuts of each feature that the forest reads, laid out for searching."""

    feature: Array
    first_plane: Array
    """The feature's plane of missing values. Those of its cuts follow in ascending order."""
    first_step: Array
    steps: Array
    """For each feature a search tree of `FAN_OUT` cuts per node, level by level."""


def build_ladders(feature: Array, cuts: Array) -> tuple[Ladders, Array, Array]:
    """Also gives, for each of the cuts, its plane and its feature's plane of missing values."""
    by_feature = np.argsort(feature, kind="stable")
    used, starts = np.unique(feature[by_feature], return_index=True)
    plane, missing_plane = np.empty((2, len(cuts)), np.uint32)
    first_plane, trees = [NO_ROWS + 1], [cuts[:0]]
    for own in np.split(by_feature, starts)[1:]:
        distinct, rank = np.unique(cuts[own], return_inverse=True)
        missing_plane[own], plane[own] = first_plane[-1], first_plane[-1] + 1 + rank
        first_plane.append(first_plane[-1] + 1 + len(distinct))
        trees.append(_search_tree(distinct))
    first_step = np.cumsum([len(tree) for tree in trees])
    ladders = Ladders(used, np.array(first_plane), first_step, np.concatenate(trees))
    return ladders, plane, missing_plane


def _search_tree(cuts: Array) -> Array:
    """Each level holds the last cut of each block below. Infinity, which no value exceeds, pads."""
    bottom = np.full((len(cuts) // FAN_OUT + 1) * FAN_OUT, np.inf, cuts.dtype)
    bottom[: len(cuts)] = cuts
    if len(bottom) == FAN_OUT:
        return bottom
    return np.concatenate([_search_tree(bottom[FAN_OUT - 1 : -1 : FAN_OUT]), bottom])


@compiled
def fill_planes(
    ladders: Ladders, index: int, values: Array, count: int, ranks: Array, planes: Array
) -> None:
    """Writes the planes of the `index`th ladder for the first `count` values."""
    missing, stop = ladders.first_plane[index], ladders.first_plane[index + 1]
    cut_count = stop - missing - 1
    steps, level = ladders.steps, ladders.first_step[index]
    span = FAN_OUT
    while span <= cut_count:
        span *= FAN_OUT
    for row in range(count):
        ranks[row] = count_below(steps, level, values[row])
    while span > FAN_OUT:
        level += (cut_count // span + 1) * FAN_OUT
        span //= FAN_OUT
        for row in range(count):
            block = ranks[row] * FAN_OUT
            ranks[row] = block + count_below(steps, level + block, values[row])

    # Mark each row at the highest cut below it, then let the marks run down the ladder.
    for plane in range(missing, stop):
        store(planes, plane, repeated(0))
    for row in range(count):
        planes[np.uint64(missing + ranks[row]), row % LANES] |= 1 << (row // LANES)
    above = repeated(0)
    for plane in range(stop - 1, missing, -1):
        above = above | load(planes, plane)
        store(planes, plane, above)
    store(planes, missing, repeated(0))
    for bit in range(TILE // LANES):
        for lane in range(LANES):
            planes[missing, lane] |= np.isnan(values[bit * LANES + lane]) << bit
