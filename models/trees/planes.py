"""Turns a tile of rows into planes: for each cut, one bit per row that says "above it"."""

from typing import NamedTuple

import numpy as np

from scorebeam.models.jit import compiled
from scorebeam.models.trees.forest import Array, just_below
from scorebeam.models.trees.intrinsics import (
    FAN_OUT,
    PLANE_BITS,
    count_reached,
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
        missing_plane[own], plane[own] = first_plane[-1], first_plane[-1] + 2 + rank
        first_plane.append(first_plane[-1] + 2 + len(distinct))
        trees.append(_search_tree(_steps(distinct)))
    first_step = np.cumsum([len(tree) for tree in trees])
    ladders = Ladders(used, np.array(first_plane), first_step, np.concatenate(trees))
    return ladders, plane, missing_plane


def _steps(cuts: Array) -> Array:
    """The least number, which only missing values fail to reach, then the least above each cut."""
    steps = np.where(cuts == np.inf, np.nan, -just_below(-cuts))
    return np.append(cuts.dtype.type(-np.inf), steps)


def _search_tree(steps: Array) -> Array:
    """Each level holds the first step of each block below but the first. NaN pads."""
    bottom = np.full(-(-len(steps) // FAN_OUT) * FAN_OUT, np.nan, steps.dtype)
    bottom[: len(steps)] = steps
    if len(steps) <= FAN_OUT:
        return bottom
    return np.concatenate(
        [_search_tree(np.append(bottom, bottom.dtype.type(np.nan))[FAN_OUT::FAN_OUT]), bottom]
    )


@compiled
def fill_planes(
    ladders: Ladders, index: int, values: Array, count: int, ranks: Array, planes: Array
) -> None:
    """Writes the planes of the `index`th ladder for the first `count` values."""
    missing, stop = ladders.first_plane[index], ladders.first_plane[index + 1]
    steps, level = ladders.steps, ladders.first_step[index]
    step_count = stop - missing - 1
    span = FAN_OUT
    while span < step_count:
        span *= FAN_OUT
    for row in range(count):
        rank = np.uint32(0)
        for step in range(FAN_OUT):
            rank = np.uint32(rank + (steps[np.uint64(level + step)] <= values[row]))
        ranks[row] = rank
    while span > FAN_OUT:
        level += -(-step_count // span) * FAN_OUT
        span //= FAN_OUT
        for row in range(count):
            block = ranks[row] * FAN_OUT
            ranks[row] = block + count_reached(steps, level + block, values[row])

    # Mark each row at the highest step that it reaches, then let the marks run down the ladder.
    for plane in range(missing, stop):
        store(planes, plane, repeated(0))
    own = planes[missing:].reshape(-1)
    for first in range(0, count, LANES):
        bit = 1 << (first // LANES)
        for lane in range(min(LANES, count - first)):
            own[np.uint64(ranks[np.uint64(first + lane)] * LANES + lane)] |= bit
    above = repeated(0)
    for plane in range(stop - 1, missing, -1):
        above = above | load(planes, plane)
        store(planes, plane, above)
