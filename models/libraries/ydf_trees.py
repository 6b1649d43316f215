"""YDF's gradient boosted trees on scorebeam's kernel, where all their splits are plain ones."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.libraries.common import Uncovered, labels_as_text
from scorebeam.models.trees import heads
from scorebeam.models.trees.forest import Array, Flips, Forest, Tree
from scorebeam.models.trees.scorer import Scorer

BOOLEAN_LABELS = ["false", "true"]

_LINKS = {"IDENTITY": heads.identity, "SIGMOID": heads.sigmoid, "SOFTMAX": heads.softmax}


class BoostedTrees:
    def __init__(self, model: Any, folder: Path) -> None:
        if model.name() != "GRADIENT_BOOSTED_TREES":
            raise Uncovered  # Reading a forest's deep trees would take longer than scoring them.
        try:
            self._link = _LINKS[model.activation().name]
        except ValueError:
            raise Uncovered from None
        spec, features = model.data_spec(), model.input_features()
        gives_logits = model.task().name == "CLASSIFICATION" and model.output_logits()
        if spec.unstackeds or gives_logits or _is_calibrated(folder):
            raise Uncovered
        self._encoders = {f.name: _encoder(f, spec.columns[f.column_idx]) for f in features}
        positions = {feature.column_idx: index for index, feature in enumerate(features)}
        base = np.asarray(model.initial_predictions(), np.float32)
        trees = [
            _tree(tree.root, positions, index % len(base))
            for index, tree in enumerate(model.iter_trees())
        ]
        forest = Forest.of(trees, feature_count=len(features), base=base, rounds_input=True)
        self._scorer = Scorer(forest)

    def predict(self, batch: pa.RecordBatch) -> Array:
        columns = {name: encode(batch[name]) for name, encode in self._encoders.items()}
        with np.errstate(over="ignore"):
            predictions = self._link(self._scorer.margins(pa.record_batch(columns)))
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions


def _is_calibrated(folder: Path) -> bool:
    """Only the saved header tells."""
    from yggdrasil_decision_forests.model.abstract_model_pb2 import AbstractModel

    prefix = next(folder.glob("*data_spec.pb")).name.removesuffix("data_spec.pb")
    header = AbstractModel.FromString((folder / f"{prefix}header.pb").read_bytes())
    return bool(getattr(header, "postprocessors", None))


def _encoder(feature: Any, column: Any) -> Callable[[pa.Array], pa.Array]:
    if feature.semantic.name in ("NUMERICAL", "BOOLEAN"):
        return lambda values: values.cast(pa.float32())
    if feature.semantic.name != "CATEGORICAL" or column.categorical.is_already_integerized:
        raise Uncovered
    items = column.categorical.items
    labels = pa.array(sorted(items, key=lambda label: items[label].index), pa.binary())
    return partial(_codes, feature.name, labels)


def _codes(name: str, labels: pa.Array, values: pa.Array) -> pa.Array:
    """Empty text is missing, and the code 0 stands for every label that training never saw."""
    text = labels_as_text(values, name, BOOLEAN_LABELS).cast(pa.binary())
    return pc.if_else(pc.equal(text, b""), None, pc.index_in(text, labels).fill_null(0))


def _tree(root: Any, positions: dict[int, int], output: int) -> Tree:
    """Rows that meet a condition go right."""
    nodes, rows, flips = [root], [], []
    for index, node in enumerate(nodes):  # It grows as it is walked.
        if node.is_leaf:
            rows.append((-1, 0, 0.0, False, node.value.value))
            continue
        condition, kind = node.condition, type(node.condition).__name__
        if kind == "NumericalHigherThanCondition":
            threshold = math.nextafter(condition.threshold, -math.inf)
        elif kind == "IsTrueCondition":
            threshold = 0.5
        elif kind == "CategoricalIsInCondition":
            threshold = math.inf
            flips.append(Flips.of_codes([index] * len(condition.mask), list(condition.mask)))
        else:
            raise Uncovered
        rows.append(
            (len(nodes), positions[condition.attribute], threshold, not condition.missing, 0)
        )
        nodes += node.neg_child, node.pos_child
    left, feature, thresholds, missing_left, value = zip(*rows, strict=True)
    return Tree(
        left=left,
        right=np.add(left, 1),
        feature=feature,
        threshold=thresholds,
        missing_left=missing_left,
        value=value,
        flips=flips,
        output=output,
    )
