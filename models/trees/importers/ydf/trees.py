"""YDF's trees as a forest for scorebeam's kernel, if all splits are plain ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.columns.feature import Feature
from scorebeam.models.trees.forest import Array, Flips, Forest, Tree, just_below
from scorebeam.models.trees.importers.ydf.messages import Messages
from scorebeam.models.trees.importers.ydf.nodes import read_trees
from scorebeam.models.trees.importers.ydf.sums import LeafSum

_SEMANTICS = {"NUMERICAL", "BOOLEAN", "CATEGORICAL"}
_CONDITIONS = "higher", "true_value", "contains", "contains_bitmap"
_MOST_FLIPS = 2**22
"""Each takes about 150 bytes while the forest is built. YDF needs only a bit for a category."""


def has_plain_features(model: Any, columns: Sequence[Feature]) -> bool:
    has_raw_codes = any(column.type == pa.int64() for column in columns)
    return not has_raw_codes and {f.semantic.name for f in model.input_features()} <= _SEMANTICS


def as_forest(
    model: Any, shards: Iterable[bytes], columns: Sequence[Feature], leaf_sum: LeafSum
) -> Forest | None:
    """None for a model that only YDF can score."""
    by_name = {column.name: position for position, column in enumerate(columns)}
    positions = np.full(len(model.data_spec().columns), -1)
    for feature in model.input_features():
        positions[feature.column_idx] = by_name[feature.name]
    trees, flips = [], 0
    for index, (nodes, right) in enumerate(read_trees(shards)):
        tree = _tree(nodes, right, positions, leaf_sum, index)
        if tree is None or (flips := flips + sum(len(f.node) for f in tree.flips)) > _MOST_FLIPS:
            return None
        trees.append(tree)
    if not 0 < len(trees) == model.num_trees():
        return None
    return Forest.of(trees, feature_count=len(columns), base=leaf_sum.base, rounds_input=True)


def _tree(
    nodes: Messages, right: Array, positions: Array, leaf_sum: LeafSum, index: int
) -> Tree | None:
    """The leaves come first, in YDF's order. Rows that meet a condition go right."""
    leaves, splits = np.flatnonzero(right == 0), np.flatnonzero(right)
    place = np.empty_like(right)
    place[np.append(leaves, splits)] = np.arange(len(place))
    lefts, rights = place[splits + 1], place[right[splits]]
    split = nodes.at(splits).field("condition")
    condition = split.field("condition")
    higher, true, listed, mapped = (condition.field(f"{kind}_condition") for kind in _CONDITIONS)
    is_plain = higher.present | true.present | listed.present | mapped.present
    if not is_plain.all() or (values := leaf_sum.values(nodes.at(leaves))) is None:
        return None
    threshold = np.where(true.present, 0.5, np.inf)
    threshold[higher.present] = just_below(higher.numbers("threshold")[higher.present])
    flips = [_listed_codes(listed)] if listed.present.any() else []
    flips += [_mapped_codes(mapped)] if mapped.present.any() else []
    # As in YDF's own SHAP values, a leaf's cover is what the split above it recorded.
    cover = np.zeros(len(place))
    cover[rights] = split.numbers("num_pos_training_examples_with_weight")
    cover[lefts] = split.numbers("num_training_examples_with_weight") - cover[rights]
    none = np.full(len(leaves), -1)
    return Tree(
        left=np.append(none, lefts),
        right=np.append(none, rights),
        feature=np.append(none, positions[split.numbers("attribute")]),
        threshold=np.append(none, threshold),
        missing_left=np.append(none, split.numbers("na_value") == 0),
        value=np.concatenate([values, np.zeros_like(values[1:])]),
        flips=[own._replace(node=own.node + len(leaves)) for own in flips],
        output=index * values.shape[1] % len(leaf_sum.base),
        root=place[0],
        cover=cover[: len(leaves)],
    )


def _listed_codes(conditions: Messages) -> Flips:
    codes, splits = conditions.lists("elements")
    return Flips.of_codes(splits, codes)


def _mapped_codes(conditions: Messages) -> Flips:
    """One flip for each run of set bits."""
    bitmaps, splits = conditions.lists("elements_bitmap")
    # An empty byte after each bitmap ends its last run.
    stops = np.flatnonzero(np.diff(splits, append=-1)) + 1
    bitmaps, splits = np.insert(bitmaps, stops, 0), np.insert(splits, stops, splits[stops - 1])
    bits = np.unpackbits(bitmaps, bitorder="little").view(bool)
    edges = np.flatnonzero(np.diff(bits, prepend=False)).reshape(-1, 2).T
    owners = splits[edges[0] // 8]
    low, high = just_below(edges - 8.0 * np.searchsorted(splits, owners))
    return Flips(owners, low, high)
