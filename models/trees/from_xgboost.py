"""Imports XGBoost's JSON and UBJSON models."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from scorebeam.models.errors import RequestError, import_extra, listed
from scorebeam.models.feature import Feature
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.trees import heads, ubjson
from scorebeam.models.trees.forest import (
    MAX_OUTPUTS,
    Array,
    Flips,
    Forest,
    Tree,
    just_below,
    require,
    within,
)
from scorebeam.models.trees.heads import Head
from scorebeam.models.trees.inputs import (
    CATEGORY_REMEDY,
    build_features,
    feature_names,
    label_type,
)
from scorebeam.models.trees.library import Library, Quantity
from scorebeam.models.trees.tree_model import TreeModel, choose_rounds, parsing

Json = dict[str, Any]

_HEADS = {
    "binary:hinge": Head(lambda margins: (margins > 0).astype(np.float32), heads.positive),
    "binary:logistic": Head(heads.sigmoid, heads.over_half),
    "binary:logitraw": Head(heads.identity, heads.positive),
    "multi:softmax": Head(lambda m: heads.largest(m, m).astype(np.float32), heads.largest),
    "multi:softprob": Head(heads.softmax, heads.largest),
    "reg:logistic": Head(heads.sigmoid),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], Head(np.exp)),
    **dict.fromkeys(["survival:aft", "survival:cox"], Head(np.exp)),
    **dict.fromkeys(["rank:map", "rank:ndcg", "rank:pairwise"], Head()),
    **dict.fromkeys(["reg:absoluteerror", "reg:linear", "reg:pseudohubererror"], Head()),
    **dict.fromkeys(["reg:quantileerror", "reg:squarederror", "reg:squaredlogerror"], Head()),
}
_INVERSE_LINKS: dict[object, Callable[[Array], Array]] = {
    heads.sigmoid: lambda probability: -np.log(1 / probability - 1),
    np.exp: np.log,
}


def load(path: Path, options: ModelOptions) -> Model:
    return from_bytes(path.read_bytes(), options)


def from_bytes(data: bytes, options: ModelOptions) -> Model:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    with parsing():
        learner = _learner(data)
        objective = learner["objective"]["name"]
        head = _head(objective, learner)
        base = _base(learner["learner_model_param"], head)
        booster = learner["gradient_booster"]
        facts = {"kind": "xgboost", "objective": objective, "booster": str(booster["name"])}
        model = booster.get("gbtree", booster)["model"]
        features = _features(learner, model, options)
        missing = math.nan if options.missing is None else float(np.float32(options.missing))
        if booster["name"] == "gblinear":
            expected = (len(features) + 1) * len(base)
            require(len(model["weights"]) == expected, "its weights do not match its features")
            forest, rounds = None, 0
        else:
            ends = _round_ends(model, len(base))
            best = learner.get("attributes", {}).get("best_iteration")
            require(best is None or int(best) >= 0, "its best round is negative")
            rounds = choose_rounds(options, len(ends) - 1, None if best is None else int(best) + 1)
            facts |= {"rounds": rounds, "rounds_trained": len(ends) - 1}
            weights = booster.get("weight_drop", [1] * ends[-1])
            parts = zip(model["trees"], model["tree_info"], weights, strict=True)
            trees = [_tree(*part) for part in list(parts)[: ends[rounds]]]
            forest = Forest.of(
                trees, feature_count=len(features), base=base, rounds_input=True, missing=missing
            )
    library = _XGBoost(data, rounds, missing, options.threads)
    return TreeModel(
        features=features, forest=forest, head=head, library=library, facts=facts, options=options
    )


def _learner(data: bytes) -> Json:
    if re.match(rb"\{[iUIlL#]", data):
        document = ubjson.loads(data)
    else:
        try:
            document = orjson.loads(data)
        except orjson.JSONDecodeError:  # XGBoost writes NaN and Infinity, which strict JSON lacks.
            document = json.loads(data)
    if "learner" not in document:
        raise RequestError(
            'this JSON has no "learner", so it is no XGBoost model. '
            "Write the model with save_model, not dump_model."
        )
    learner: Json = document["learner"]
    return learner


def _head(objective: str, learner: Json) -> Head:
    if objective not in _HEADS:
        raise RequestError(
            f'the objective "{objective}" is not supported. Use one of {listed(_HEADS, most=30)}.'
        )
    head, saved = _HEADS[objective], learner.get("attributes", {}).get("class_names")
    if saved is None or head.choose_class is None:
        return head
    labels, shape = json.loads(saved), learner["learner_model_param"]
    fits = len(labels) == max(int(shape["num_class"]), 2) and int(shape.get("num_target", 1)) == 1
    require(isinstance(labels, list) and fits, "its class names do not match its classes")
    return dataclasses.replace(head, class_labels=pa.array(labels, label_type(labels, "classes")))


def _base(shape: Json, head: Head) -> Array:
    outputs = max(int(shape["num_class"]), int(shape.get("num_target", 1)))
    require(0 < outputs <= MAX_OUTPUTS, f"it has {outputs:,} outputs")
    score = np.array(shape["base_score"].strip("[]").split(","), np.float32)
    base = _INVERSE_LINKS.get(head.link, heads.identity)(score)
    require(not np.isnan(base).any(), f"its base_score is {shape['base_score']}")
    return np.broadcast_to(base, outputs).copy()


def _round_ends(model: Json, outputs: int) -> list[int]:
    """How many trees the first 0, 1, 2... rounds hold."""
    count = len(model["trees"])
    per_round = outputs * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    ends = [int(end) for end in model.get("iteration_indptr", range(0, count + 1, per_round))]
    require(ends == sorted(ends) and ends[0] == 0 and ends[-1] == count, "trees are missing")
    return ends


def _tree(tree: Json, output: int, weight: float) -> Tree:
    left, right = np.array(tree["left_children"], int), np.array(tree["right_children"], int)
    parents = np.array(tree["parents"], int)[1:]  # XGBoost follows these without checking them.
    require((left >= -1).all() and within(parents, len(left)), "a child or a parent is absent")
    condition = np.array(tree["split_conditions"], np.float32)
    missing_left = np.array(tree["default_left"], bool)
    value = condition
    if (width := int(tree["tree_param"].get("size_leaf_vector", 1))) > 1:
        if "leaf_weights" in tree:  # From 3.2, a leaf's right child is its row in this table.
            table = np.array(tree["leaf_weights"], np.float32).reshape(-1, width)
            value = table[np.where(left < 0, right, 0)]
        else:
            value = np.array(tree["base_weights"], np.float32).reshape(-1, width)
    threshold, flips = just_below(condition), []
    if len(nodes := np.array(tree.get("categories_nodes", []), int)):
        sizes = np.array(tree["categories_sizes"], int)
        fits = sum(sizes.tolist()) == len(tree["categories"])
        fits &= np.array_equal(tree["categories_segments"], np.cumsum(sizes) - sizes)
        require(fits, "a split's categories are missing")
        threshold[nodes] = np.inf
        flips = [Flips.of_codes(np.repeat(nodes, sizes), tree["categories"])]
    if (never := (condition == -np.inf) & (left >= 0)).any():  # Not even -inf is below -inf.
        left[never], right[never], threshold[never] = right[never], left[never], np.inf
        missing_left ^= never
    return Tree(
        left=left,
        right=right,
        feature=tree["split_indices"],
        threshold=threshold,
        missing_left=missing_left,
        value=value * np.float32(weight),
        flips=flips,
        output=int(output),
    )


def _features(learner: Json, model: Json, options: ModelOptions) -> list[Feature]:
    count = int(learner["learner_model_param"]["num_feature"])
    names = feature_names(learner.get("feature_names", []), count, "f", options)
    kinds = learner.get("feature_types", [])
    categorical = {names[index] for index, kind in enumerate(kinds) if kind == "c"} | {
        names[tree["split_indices"][node]]
        for tree in model.get("trees", [])
        for node in tree.get("categories_nodes", [])
    }
    # From pandas, XGBoost cuts labels by their length in characters but stores UTF-8 bytes, which
    # garbles a list that is not ASCII. A writer that counts bytes says so in this attribute.
    counts_bytes = learner.get("attributes", {}).get("category_encoding") == "utf-8"
    saved, garbled = {}, []
    for name, entry in zip(names, model.get("cats", {}).get("enc", []), strict=False):
        values = np.array(entry["values"], np.int64)
        if "offsets" not in entry:
            saved[name] = values.tolist()
        elif len(entry["offsets"]):
            text = values.astype(np.uint8).tobytes()
            if text.isascii() or counts_bytes:
                saved[name] = [text[a:b].decode() for a, b in itertools.pairwise(entry["offsets"])]
            else:
                garbled.append(name)
    unknown = sorted(categorical - saved.keys() - options.categories.keys())
    if unknown and not options.category_codes:
        why = " XGBoost garbles lists that are not ASCII." if set(garbled) & set(unknown) else ""
        raise RequestError(
            f"the model holds no usable list of categories for {listed(unknown)}.{why}\n"
            f"{CATEGORY_REMEDY}"
        )
    return build_features(names, saved, pa.float32(), options)


class _XGBoost(Library):
    name = "xgboost"

    def __init__(self, data: bytes, rounds: int, missing: float, threads: int | None) -> None:
        super().__init__()
        self._data, self._rounds, self._missing, self._threads = data, rounds, missing, threads

    def load(self) -> Any:
        xgboost = import_extra("xgboost", "xgboost", "A linear booster or --outputs contributions")
        settings = {"nthread": self._threads or 0}
        return xgboost, xgboost.Booster(settings, model_file=bytearray(self._data))

    def predict(self, booster: Any, matrix: Array, quantity: Quantity) -> Any:
        xgboost, model = booster
        with np.errstate(over="ignore"):
            values = matrix.astype(np.float32)
        values[values == self._missing] = np.nan
        largest = np.finfo(np.float32).max  # A DMatrix refuses infinities.
        return model.predict(
            xgboost.DMatrix(values.clip(-largest, largest), nthread=self._threads),
            output_margin=quantity == "margins",
            pred_leaf=quantity == "leaves",
            pred_contribs=quantity == "contributions",
            iteration_range=(0, self._rounds),
            validate_features=False,
        )
