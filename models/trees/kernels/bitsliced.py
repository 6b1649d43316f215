"""The main kernel: takes 512 rows through a split at once, one bit per row.

Number a tree's leaves from left to right, and let `reach[k]` be the plane of the rows that end at
leaf `k` or beyond. A split over the leaves `low` up to `high`, whose right child starts at leaf
`middle`, gives `reach[middle] = reach[high] | reach[low] & goes_right`. After the last split, XORs
of those planes are the bits of each row's leaf number. No step branches on the data.
"""

from typing import NamedTuple

import numpy as np

from scorebeam.jit import compiled
from scorebeam.models.trees.forest import FLAGS_PER_WORD, Array, Forest
from scorebeam.models.trees.kernels.columns import (
    ColumnBuffers,
    aligned,
    prefetch_column,
    read_column,
)
from scorebeam.models.trees.kernels.intrinsics import (
    SHUFFLED_BYTES,
    add_leaves,
    load,
    repeated,
    store,
)
from scorebeam.models.trees.kernels.lookups import look_up
from scorebeam.models.trees.kernels.planes import (
    LANES,
    NO_ROWS,
    TILE,
    CutIndex,
    fill_planes,
    index_cuts,
)

MAX_LEAVES = 2**16 - 1

_NO_FLAGS = np.empty((0, 0, TILE), np.uint16)
_SPLIT = np.dtype(
    [("above", "u4"), ("missing", "u4"), ("low", "u2"), ("middle", "u2"), ("high", "u2")],
    align=True,
)


class _PlaneTrees(NamedTuple):
    first_split: Array
    splits: Array
    """A row goes right if it is in the plane `above` or in the plane `missing`."""
    symmetric_depth: Array
    """0 unless each level of the tree has one split throughout, as CatBoost's have."""
    first_set: Array
    """A set is a split with several cuts. Its plane is their XOR, made just before its tree."""
    first_member: Array
    members: Array
    values: Array
    """Of shape [width, leaves]. A tree has one more leaf than splits."""
    position: Array
    output: Array


class Bitsliced:
    def __init__(self, forest: Forest, precision: type) -> None:
        self._precision = precision
        self._missing = precision(forest.missing)
        self._lookups = forest.lookups
        feature = np.repeat(forest.feature, np.diff(forest.first_cut))
        is_cut = feature < forest.feature_count
        plane, missing_plane = np.full((2, len(feature)), NO_ROWS, np.uint32)
        self._cut_index, plane[is_cut], missing_plane[is_cut] = index_cuts(
            feature[is_cut], forest.cuts_as(precision)[is_cut]
        )
        # The planes of the cuts are followed by those of the flags, and then by the spare ones.
        first_flag = self._cut_index.first_plane[-1]
        plane[~is_cut] = first_flag + feature[~is_cut] - forest.feature_count
        spare = first_flag + (FLAGS_PER_WORD * forest.lookups.word_count if forest.lookups else 0)
        self._trees = _lay_out(forest, plane, missing_plane, spare)
        self._plane_count = spare + np.diff(self._trees.first_set).max()
        self._most_leaves = forest.leaf_counts.max()

    def run(self, columns: ColumnBuffers, margins: Array, leaves: Array) -> None:
        _run(
            self._cut_index,
            self._trees,
            columns.addresses,
            look_up(self._lookups, columns) if self._lookups else _NO_FLAGS,
            columns.rows,
            self._missing,
            aligned((TILE,), self._precision),
            aligned((TILE,), np.uint32),
            aligned((self._plane_count, LANES), np.uint16),
            aligned((self._most_leaves + 1, LANES), np.uint16),
            aligned((TILE,), np.uint16),
            margins,
            leaves,
        )


def _lay_out(forest: Forest, plane: Array, missing_plane: Array, spare_plane: int) -> _PlaneTrees:
    low, size = np.zeros((2, len(forest.left)), np.int64)
    _number_leaves(forest.left, low, size)
    tree_of = np.repeat(np.arange(forest.tree_count), np.diff(forest.roots))
    node, leaf = np.flatnonzero(forest.left), np.flatnonzero(forest.left == 0)
    leaf = leaf[np.lexsort((low[leaf], tree_of[leaf]))]
    cut = forest.first_cut[node]

    splits = np.empty(len(node), _SPLIT)
    splits["above"] = plane[cut]
    splits["missing"] = np.where(forest.missing_right[node], missing_plane[cut], NO_ROWS)
    splits["low"], splits["high"] = low[node], low[node] + size[node]
    splits["middle"] = low[forest.left[node] + 1]

    cut_counts = np.diff(forest.first_cut)
    is_set = cut_counts > 1
    sets = np.flatnonzero(is_set)
    first_set = np.searchsorted(sets, forest.roots)
    splits["above"][is_set[node]] = spare_plane + np.arange(len(sets)) - first_set[tree_of[sets]]
    depth = np.maximum.reduceat(forest.depth, forest.roots[:-1])
    is_symmetric = forest.leaf_counts == 2.0 ** depth.clip(max=16)
    rule = splits[["above", "missing"]]
    follows = (np.diff(forest.depth[node]) == 0) & (np.diff(tree_of[node]) == 0)
    is_symmetric[tree_of[node[1:][follows & (rule[1:] != rule[:-1])]]] = False
    return _PlaneTrees(
        first_split=np.searchsorted(node, forest.roots),
        splits=splits,
        symmetric_depth=depth * is_symmetric,
        first_set=first_set.astype(np.uint32),
        first_member=np.append(0, np.cumsum(cut_counts[sets])).astype(np.uint32),
        members=plane[np.repeat(is_set, cut_counts)],
        values=np.pad(forest.values.take(leaf, axis=1), [(0, 0), (0, SHUFFLED_BYTES // 4)]),
        position=forest.position[leaf],
        output=forest.output,
    )


@compiled
def _number_leaves(left: Array, low: Array, size: Array) -> None:
    """For each node, the number of the first leaf under it, and how many there are."""
    for node in range(len(left) - 1, -1, -1):
        child = left[node]
        size[node] = size[child] + size[child + 1] if child else 1
    for node in range(len(left)):
        child = left[node]
        if child:
            low[child], low[child + 1] = low[node], low[node] + size[child]


@compiled
def _run(
    cut_index: CutIndex,
    trees: _PlaneTrees,
    addresses: Array,
    flags: Array,
    rows: int,
    missing: float,
    values: Array,
    ranks: Array,
    planes: Array,
    reach: Array,
    at: Array,
    margins: Array,
    leaves: Array,
) -> None:
    store(planes, NO_ROWS, repeated(0))
    for start in range(0, rows, TILE):
        count = min(TILE, rows - start)
        for index in range(len(cut_index.feature)):
            read_column(addresses, cut_index.feature[index], start, count, missing, values)
            if index + 1 < len(cut_index.feature):
                prefetch_column(addresses, cut_index.feature[index + 1], start, count)
            fill_planes(cut_index, index, values, count, ranks, planes)
        spare_plane = cut_index.first_plane[-1]
        for word in range(flags.shape[1]):
            for bit in range(FLAGS_PER_WORD):
                store(at, bit, load(flags[start // TILE, word], bit))
            _transpose(at)
            for bit in range(FLAGS_PER_WORD):
                store(planes, spare_plane + bit, load(at, bit))
            spare_plane += FLAGS_PER_WORD
        for tree in range(len(trees.output)):
            first, stop = trees.first_split[tree], trees.first_split[tree + 1]
            _make_sets(trees, tree, planes, spare_plane)
            for bit in range(16):
                store(at, bit, repeated(0))
            if trees.symmetric_depth[tree]:
                _levels_as_bits(trees.splits[first:stop], planes, trees.symmetric_depth[tree], at)
            else:
                _walk(trees.splits[first:stop], planes, reach)
                _leaf_bits(reach, stop - first + 1, at)
            _transpose(at)
            for width in range(len(trees.values)):
                sums = margins[trees.output[tree] + width, start:]
                table = trees.values[width, first + tree :]
                add_leaves(table, stop - first + 1, at, count, sums)
            if len(leaves):
                for row in range(count):
                    leaves[start + row, tree] = trees.position[first + tree + at[row]]


@compiled
def _make_sets(trees: _PlaneTrees, tree: int, planes: Array, spare_plane: int) -> None:
    for index in range(trees.first_set[tree], trees.first_set[tree + 1]):
        inside = repeated(0)
        for member in range(trees.first_member[index], trees.first_member[index + 1]):
            inside = inside ^ load(planes, trees.members[member])
        store(planes, spare_plane, inside)
        spare_plane += 1


@compiled
def _walk(splits: Array, planes: Array, reach: Array) -> None:
    store(reach, 0, repeated(-1))
    store(reach, len(splits) + 1, repeated(0))
    for index in range(len(splits)):
        split = splits[index]
        right = load(planes, split.above) | load(planes, split.missing)
        store(reach, split.middle, load(reach, split.high) | load(reach, split.low) & right)


@compiled
def _leaf_bits(reach: Array, leaf_count: int, at: Array) -> None:
    """Bit `b` of a row's leaf number flips at each multiple of `2**b` that the row reaches."""
    top = 0
    while 2 << top < leaf_count:
        top += 1
    flips = repeated(0)
    for bit in range(top, -1, -1):
        leaf = 1 << bit
        while leaf < leaf_count:
            flips = flips ^ load(reach, leaf)
            leaf += 2 << bit
        store(at, bit, flips)


@compiled
def _levels_as_bits(splits: Array, planes: Array, depth: int, at: Array) -> None:
    """In a symmetric tree, each level's one split is a bit of the leaf number."""
    for level in range(depth):
        split = splits[(1 << level) - 1]
        store(at, depth - 1 - level, load(planes, split.above) | load(planes, split.missing))


@compiled
def _transpose(at: Array) -> None:
    """Transposing 16 by 16 bits in every lane turns planes into a number for each row, or back."""
    _swap_blocks(at, 8, 0x00FF00FF00FF00FF)
    _swap_blocks(at, 4, 0x0F0F0F0F0F0F0F0F)
    _swap_blocks(at, 2, 0x3333333333333333)
    _swap_blocks(at, 1, 0x5555555555555555)


@compiled
def _swap_blocks(at: Array, size: int, mask: int) -> None:
    for pair in range(8):
        index = pair + (pair & -size)
        upper, lower = load(at, index), load(at, index + size)
        difference = ((upper >> size) ^ lower) & mask
        store(at, index, upper ^ (difference << size))
        store(at, index + size, lower ^ difference)
