"""The one representation of a tree ensemble, checked so that the kernels need check nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scorebeam.errors import RequestError

Array = NDArray[Any]

MAX_FEATURES = 1_000_000
MAX_OUTPUTS = 10_000
FLAGS_PER_WORD = 16


class Flips(NamedTuple):
    """Exceptions to thresholds, which is how a split on categories is written.

    At `node`, values in (`low`, `high`] go to the other side than the threshold says.
    """

    node: Array
    low: Array
    high: Array

    @staticmethod
    def of_codes(node: ArrayLike, code: ArrayLike) -> Flips:
        """Flips each code at its node, and with it the values that round down to the code."""
        code = np.asarray(code, np.float64)
        return Flips(np.asarray(node, np.int64), just_below(code), just_below(code + 1))


class Lookups(NamedTuple):
    """Hash tables that give each row some flags. `kernels/lookups.py` makes and reads them."""

    first_term: Array
    terms: Array
    first_slot: Array
    slots: Array
    word: Array
    """For each table, the word that holds its flags. Tables with few flags share one."""

    @property
    def word_count(self) -> int:
        return int(self.word[-1]) + 1


@dataclass(frozen=True, kw_only=True)
class Tree:
    """One entry per node, in any order. The `leaves` output gives positions in that order."""

    left: ArrayLike
    """Negative at a leaf, where only `value` is read."""
    right: ArrayLike
    feature: ArrayLike
    threshold: ArrayLike
    """Rows go left when their value is at most this."""
    missing_left: ArrayLike
    value: ArrayLike
    """Of shape [nodes] or [nodes, width], added to the outputs from `output` on."""
    flips: Sequence[Flips] = ()
    output: int = 0
    root: int = 0
    cover: ArrayLike | None = None
    """How much of the training data reached each node. Read only at leaves, and only to explain."""


@dataclass(frozen=True, kw_only=True)
class Forest:
    """Nodes lie tree by tree and level by level, each right child after its left sibling.

    Every split, whether on a threshold, a set of categories or a zero that stands for missing, is
    a sorted list of cuts: a row goes right when an odd number of them lie below its value.
    """

    roots: Array
    """Each tree's first node, then the number of nodes."""
    left: Array
    """0 at a leaf."""
    feature: Array
    missing_right: Array
    first_cut: Array
    """Each node's start in `cuts`, then the number of cuts."""
    cuts: Array
    values: Array
    """Of shape [width, nodes]."""
    depth: Array
    position: Array
    """Where each node stood in its `Tree`."""
    output: Array
    """Each tree's first output."""
    base: Array
    """The margins before any tree. Sums are kept in this array's type."""
    feature_count: int
    rounds_input: bool
    """Values are rounded to float32 before they are compared."""
    missing: float
    """A value that counts as missing, besides NaN and null."""
    covers: Sequence[ArrayLike | None]
    """As each `Tree` gave it, so that a job which only scores pays nothing for it."""
    player: Array | None = None
    """The column that each split read in training, if several were since folded into one feature.

    Each such column gets a SHAP value of its own, and the feature gets their sum.
    """
    lookups: Lookups | None = None
    """A split on the feature `feature_count + n` sends a row right if its flag `n` is set."""
    adds_base_last: bool = False
    """The order of a sum decides its last digit."""

    @staticmethod
    def of(
        trees: Sequence[Tree],
        *,
        feature_count: int,
        base: Array,
        rounds_input: bool,
        missing: float = math.nan,
    ) -> Forest:
        """Raises RequestError unless the nodes form trees over these features and outputs."""
        require(0 < feature_count <= MAX_FEATURES, f"it has {feature_count:,} features")
        require(0 < len(base) <= MAX_OUTPUTS, f"it has {len(base):,} outputs")
        trees = trees or [_bare_leaf()]
        sizes = np.array([np.size(tree.left) for tree in trees])
        starts = np.cumsum(sizes) - sizes

        def joined(field: str, dtype: type) -> Array:
            arrays: list[Array] = [np.asarray(getattr(tree, field), dtype) for tree in trees]
            shapes = [array.shape for array in arrays]
            require(shapes == [(size,) for size in sizes], "a tree's arrays differ in length")
            return np.concatenate(arrays)

        tree_of = np.repeat(np.arange(len(trees)), sizes)
        children = np.stack([joined("left", np.int64), joined("right", np.int64)], axis=1)
        is_split = children[:, 0] >= 0
        roots = np.array([tree.root for tree in trees])
        require(within(roots, sizes), "a tree has no root")
        require(within(children[is_split], sizes[tree_of[is_split], None]), "a child is absent")
        children += starts[tree_of, None]
        order, depth = _level_order(starts + roots, children, is_split, tree_of)
        renumbered = np.full(len(tree_of), -1)
        renumbered[order] = np.arange(len(order))
        is_split = is_split[order]

        feature = joined("feature", np.int64)[order] * is_split
        require(within(feature, feature_count), "a split reads a feature that the model lacks")
        cuts, first_cut = _cuts(
            joined("threshold", np.float64)[order], is_split, _flips(trees, starts, renumbered)
        )
        values = _values(trees, sizes, base.dtype)[order]
        require(not np.isnan(values[~is_split]).any(), "a leaf's value is NaN")
        output = np.array([tree.output for tree in trees], np.int64)
        require(within(output, len(base) - values.shape[1] + 1), "a tree's output is absent")
        left = np.zeros(len(order), np.uint32)
        left[is_split] = renumbered[children[order[is_split], 0]]
        return Forest(
            roots=np.append(renumbered[starts + roots], len(order)).astype(np.uint32),
            left=left,
            feature=feature.astype(np.uint32),
            missing_right=~joined("missing_left", np.bool_)[order],
            first_cut=first_cut.astype(np.uint32),
            cuts=cuts,
            values=np.ascontiguousarray(values.T),
            depth=depth,
            position=(order - starts[tree_of[order]]).astype(np.int32),
            output=output.astype(np.uint32),
            base=base,
            feature_count=feature_count,
            rounds_input=rounds_input,
            missing=missing,
            covers=[tree.cover for tree in trees],
        )

    @property
    def tree_count(self) -> int:
        return len(self.output)

    @property
    def leaf_counts(self) -> Array:
        return (np.diff(self.roots).astype(np.int64) + 1) // 2

    def leaf_cover(self) -> Array | None:
        """For each node, with 0 at a split. None if the model did not save it."""
        saved = [np.asarray(() if own is None else own, np.float64) for own in self.covers]
        sizes = np.array([len(own) if own.ndim == 1 else 0 for own in saved])
        tree_of = np.repeat(np.arange(self.tree_count), np.diff(self.roots))
        leaves = np.flatnonzero((self.left == 0) & (self.depth > 0))  # A lone leaf needs none.
        tree_of, position = tree_of[leaves], self.position[leaves]
        if not within(position, sizes[tree_of]):
            return None
        joined = np.concatenate([own.ravel()[:n] for own, n in zip(saved, sizes, strict=True)])
        cover = np.zeros(len(self.left))
        cover[leaves] = joined[(np.cumsum(sizes) - sizes)[tree_of] + position]
        is_sound = np.isfinite(cover).all() and (cover.any() or not len(leaves))
        return cover.clip(0) if is_sound else None  # A hessian can round to just below zero.

    def cuts_as(self, precision: type) -> Array:
        """The cuts rounded down, which leaves every value of that precision on the same side."""
        with np.errstate(over="ignore"):
            nearest: Array = self.cuts.astype(precision)
        return np.where(nearest > self.cuts, just_below(nearest), nearest)


def just_below(values: Array) -> Array:
    """`x < v` is `x <= just_below(v)`, for x of the same type."""
    with np.errstate(over="ignore", invalid="ignore"):
        below: Array = np.nextafter(values, values.dtype.type(-np.inf))
    return below


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise damaged(otherwise)


def damaged(problem: str) -> RequestError:
    return RequestError(f"the model is damaged: {problem}. Save or copy it again.")


def within(indices: Array, stop: Array | int) -> bool:
    return bool(((indices >= 0) & (indices < stop)).all())


def _bare_leaf() -> Tree:
    return Tree(left=[-1], right=[-1], feature=[0], threshold=[0], missing_left=[True], value=[0])


def _level_order(
    roots: Array, children: Array, is_split: Array, tree_of: Array
) -> tuple[Array, Array]:
    """The nodes that rows can reach, in the forest's order, and their depths."""
    # With one parent at most for each node and none for a root, no descent can meet a cycle.
    parents = np.bincount(np.append(roots, children[is_split]))
    require(parents.max() == 1, "a tree's nodes form a loop or share a child")
    levels = [roots]
    while len(level := levels[-1]):
        levels.append(children[level[is_split[level]]].ravel())
    nodes = np.concatenate(levels)
    depth = np.repeat(np.arange(len(levels), dtype=np.int32), [len(level) for level in levels])
    by_tree = np.argsort(tree_of[nodes], kind="stable")
    return nodes[by_tree], depth[by_tree]


def _values(trees: Sequence[Tree], sizes: Array, dtype: np.dtype[Any]) -> Array:
    values = [np.asarray(tree.value, dtype) for tree in trees]
    require([len(value) for value in values] == sizes.tolist(), "a tree's arrays differ in length")
    values = [value.reshape(len(value), -1) for value in values]
    widths = {value.shape[1] for value in values}
    require(len(widths) == 1 and 0 not in widths, "its leaves differ in size")
    return np.concatenate(values)


def _flips(trees: Sequence[Tree], starts: Array, renumbered: Array) -> Flips:
    every = [Flips.of_codes([], [])]
    for tree, start in zip(trees, starts, strict=True):
        for node, low, high in tree.flips:
            require(within(node, np.size(tree.left)), "a category belongs to no node")
            require(node.shape == low.shape == high.shape, "a tree's arrays differ in length")
            every.append(Flips(renumbered[start + node], low, high))
    return Flips(*map(np.concatenate, zip(*every, strict=True)))


def _cuts(threshold: Array, is_split: Array, flips: Flips) -> tuple[Array, Array]:
    """All cuts in order of node and value, and where each node's begin."""
    node, cuts = np.flatnonzero(is_split), threshold[is_split]
    require(not np.isnan(cuts).any(), "a threshold is NaN")
    if len(flips.node):
        live = (flips.node >= 0) & is_split[flips.node]
        node = np.concatenate([node, flips.node[live], flips.node[live]])
        cuts = np.concatenate([cuts, flips.low[live], flips.high[live]])
        order = np.lexsort((cuts, node))
        node, cuts = node[order], cuts[order]
        # Equal cuts cancel in pairs, as between two neighbouring categories.
        runs = np.flatnonzero(np.append(True, (node[1:] != node[:-1]) | (cuts[1:] != cuts[:-1])))
        kept = runs[np.diff(runs, append=len(node)) % 2 == 1]
        node, cuts = node[kept], cuts[kept]
    return cuts, np.append(0, np.cumsum(np.bincount(node, minlength=len(is_split))))
