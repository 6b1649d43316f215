"""An ONNX graph that is one tree ensemble, on scorebeam's kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.libraries.common import Uncovered
from scorebeam.models.libraries.tensors import columns_of
from scorebeam.models.trees import heads
from scorebeam.models.trees.forest import Array, Forest, Tree, just_below
from scorebeam.models.trees.scorer import Scorer

Attributes = dict[str, Any]

_PREFIXES = {"TreeEnsembleRegressor": "target", "TreeEnsembleClassifier": "class"}
_LINKS = {b"NONE": heads.identity, b"LOGISTIC": heads.sigmoid, b"SOFTMAX": heads.softmax}
_TRIAL_ROWS = 512


class OnnxTrees:
    def __init__(self, graph: Any, session: Any) -> None:
        node, self._places = _only_ensemble(graph)
        [input_] = session.get_inputs()
        if input_.type != "tensor(float)" or list(map(type, input_.shape[1:])) != [int]:
            raise Uncovered
        attributes, prefix = _attributes(node), _PREFIXES[node.op_type]
        self._labels = _labels(attributes)
        self._link = _LINKS[attributes.get("post_transform", b"NONE")]
        width = len(self._labels) or attributes["n_targets"]
        if len(self._labels) == 2:
            # One margin, which ONNX Runtime takes for a probability if no weight is negative.
            width, is_chance = 1, min(attributes["class_weights"]) >= 0
            link = heads.identity if is_chance else heads.sigmoid
            if any(attributes["class_ids"]) or self._link is not link:
                raise Uncovered
        # It adds the base last, and float32 sums depend on their order.
        self._base = np.array(attributes.get("base_values") or 0, np.float32)
        trees, zeros = _trees(attributes, prefix, width), np.zeros(width, np.float32)
        forest = Forest.of(trees, feature_count=input_.shape[1], base=zeros, rounds_input=True)
        self._scorer = Scorer(forest)
        if self._base.size not in (1, width) or not self._agrees_with(session):
            raise Uncovered

    def run(self, outputs: Sequence[str], columns: pa.RecordBatch) -> list[Array]:
        margins = self._scorer.margins(columns) + self._base
        bar = 0.5 if self._link is heads.identity else 0
        if len(self._labels) == 2:  # The first class's margin mirrors the second's.
            margins = np.hstack([2 * bar - margins, margins])
        with np.errstate(over="ignore"):
            results = [self._link(margins)]
        if len(self._labels):
            results.insert(0, self._labels.take(margins.argmax(axis=1)))
        return [results[self._places[name]] for name in outputs]

    def _agrees_with(self, session: Any) -> bool:
        """The standard leaves a classifier's last step open, so some rows are tried on both."""
        forest, random = self._scorer.forest, np.random.default_rng(0)
        [input_], names = session.get_inputs(), list(self._places)
        rows = input_.shape[0] if isinstance(input_.shape[0], int) else _TRIAL_ROWS
        runs = -(-_TRIAL_ROWS // rows)
        matrix = np.zeros((runs * rows, forest.feature_count), np.float32)
        cut_features = np.repeat(forest.feature, np.diff(forest.first_cut))
        for feature in np.unique(cut_features):
            cuts = forest.cuts[cut_features == feature]
            matrix[:, feature] = random.choice(np.append(cuts, cuts.max() + 1), len(matrix))
        pieces = (session.run(names, {input_.name: piece}) for piece in np.split(matrix, runs))
        theirs = map(np.concatenate, zip(*pieces, strict=True))
        return all(map(_same, self.run(names, columns_of(matrix)), theirs))


def _same(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if ours.dtype == np.float32:
        return np.allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    return bool(np.mean(ours == theirs) > 0.9)  # Its threads break a forest's ties either way.


def _labels(attributes: Attributes) -> Array:
    if texts := attributes.get("classlabels_strings"):
        return np.array([text.decode() for text in texts], object)
    return np.array(attributes.get("classlabels_int64s", []), np.int64)


def _only_ensemble(graph: Any) -> tuple[Any, dict[str, int]]:
    """The node, and which of its outputs each of the graph's is."""
    working = [node for node in graph.node if node.op_type not in ("Identity", "Cast")]
    if len(working) != 1 or working[0].op_type not in _PREFIXES:
        raise Uncovered
    if list(working[0].input) != [input_.name for input_ in graph.input]:
        raise Uncovered
    places = {name: place for place, name in enumerate(working[0].output)}
    for node in graph.node:
        if node.input[0] in places:
            places[node.output[0]] = places[node.input[0]]
    if any(output.name not in places for output in graph.output):
        raise Uncovered
    return working[0], {output.name: places[output.name] for output in graph.output}


def _attributes(node: Any) -> Attributes:
    from onnx.helper import get_attribute_value

    found = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    if (
        any(name.endswith("_as_tensor") for name in found)  # These hold float64.
        or found.get("aggregate_function", b"SUM") != b"SUM"
        or found.get("post_transform", b"NONE") not in _LINKS
        or not set(found["nodes_modes"]) <= {b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT"}
    ):
        raise Uncovered
    return found


def _trees(attributes: Attributes, prefix: str, width: int) -> list[Tree]:
    """Takes trees that are listed in order, each with its nodes counted up from its root."""
    nodes = {name[6:]: np.array(v) for name, v in attributes.items() if name.startswith("nodes_")}
    starts = np.flatnonzero(np.diff(nodes["treeids"], prepend=-1))
    sizes = np.diff(starts, append=len(nodes["treeids"]))
    if not (
        np.array_equal(nodes["treeids"][starts], np.arange(len(starts)))
        and np.array_equal(nodes["nodeids"], np.arange(sizes.sum()) - np.repeat(starts, sizes))
    ):
        raise Uncovered
    tree, leaf, target, weight = (
        np.array(attributes[f"{prefix}_{name}"])
        for name in ("treeids", "nodeids", "ids", "weights")
    )
    # A booster's tree serves one class, and a forest's serves them all.
    output = np.zeros(len(starts), np.int64)
    output[tree] = target
    if (output[tree] != target).any():
        output[:] = 0
    place = target - output[tree]
    values = np.zeros((sizes.sum(), width if place.any() else 1), np.float32)
    np.add.at(values, (starts[tree] + leaf, place), weight)
    thresholds = nodes["values"].astype(np.float32)
    fields = {
        "left": np.where(nodes["modes"] == b"LEAF", -1, nodes["truenodeids"]),
        "right": nodes["falsenodeids"],
        "feature": nodes["featureids"],
        "threshold": np.where(nodes["modes"] == b"BRANCH_LT", just_below(thresholds), thresholds),
        "missing_left": nodes.get("missing_value_tracks_true", np.zeros(len(values))) != 0,
        "value": values,
    }
    return [
        Tree(output=first, **{name: field[start : start + size] for name, field in fields.items()})
        for start, size, first in zip(starts, sizes, output.tolist(), strict=True)
    ]
