"""Imports LightGBM's text models."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.errors import RequestError, import_extra, listed
from scorebeam.models.feature import Feature
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.trees import heads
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
from scorebeam.models.trees.inputs import CATEGORY_REMEDY, build_features, feature_names
from scorebeam.models.trees.library import Library, Quantity
from scorebeam.models.trees.tree_model import TreeModel, choose_rounds, parsing

Fields = dict[str, str]

# LightGBM reads every value in (_BELOW_ZERO, _ZERO] as zero.
_ZERO = float(np.float32(1e-35))
_BELOW_ZERO = float(np.nextafter(-_ZERO, -1))
# The bits of a split's decision_type.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8

_LINKS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile"], heads.identity),
    **dict.fromkeys(["mape", "lambdarank", "rank_xendcg", "custom"], heads.identity),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], np.exp),
    **dict.fromkeys(["binary", "multiclassova", "cross_entropy"], heads.sigmoid),
    "cross_entropy_lambda": lambda margins: np.log1p(np.exp(margins)),
    "multiclass": heads.softmax,
}
_CLASSES = {"binary": heads.over_half, "multiclass": heads.largest, "multiclassova": heads.largest}


def load(path: Path, options: ModelOptions) -> Model:
    return from_bytes(path.read_bytes(), options)


def from_bytes(data: bytes, options: ModelOptions, class_labels: pa.Array | None = None) -> Model:
    with parsing():
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
        body, end, footer = text.partition("\nend of trees")
        require(end, "it stops before the end of its trees")
        header, *blocks = map(_fields, body.split("\nTree="))
        outputs = int(header["num_tree_per_iteration"])
        require(0 < outputs <= MAX_OUTPUTS, f"it has {outputs:,} outputs")
        require(int(header["num_class"]) == outputs, "its classes do not match its trees")
        count = len(header["tree_sizes"].split()) if "tree_sizes" in header else len(blocks)
        require(count == len(blocks) and count % outputs == 0, "trees are missing")
        rounds = choose_rounds(options, count // outputs)
        features = _features(header, footer, options)
        objective = header.get("objective", "custom")
        head = _head(objective, max(rounds, 1) if "average_output" in header else 1, class_labels)
        blocks = blocks[: rounds * outputs]
        trees = [_tree(block, index % outputs) for index, block in enumerate(blocks)]
        forest = Forest.of(
            trees, feature_count=len(features), base=np.zeros(outputs), rounds_input=False
        )
        linear = [block for block in blocks if block.get("is_linear", "0") != "0"]
        for block in linear:
            _check_linear_leaves(block, len(features))
    facts = {"kind": "lightgbm", "objective": objective, "rounds": rounds}
    facts |= {"rounds_trained": count // outputs, "trees": len(trees)}
    return TreeModel(
        features=features,
        forest=None if linear else forest,
        head=head,
        library=_LightGBM(body + end, rounds, options.threads),
        facts=facts,
        options=options,
    )


def _fields(block: str) -> Fields:
    return {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _numbers(fields: Fields, key: str, dtype: type) -> Array:
    return np.fromstring(fields[key].strip(), dtype, sep=" ")


def _head(objective: str, averaged_over: int, class_labels: pa.Array | None) -> Head:
    name, *settings = objective.split()
    if name not in _LINKS:
        raise RequestError(
            f'the objective "{name}" is not supported. Use one of {listed(_LINKS, most=30)}.'
        )
    slope = next((float(s.partition(":")[2]) for s in settings if s.startswith("sigmoid:")), 1)

    def link(margins: Array) -> Array:
        scaled = margins if slope == averaged_over == 1 else margins / averaged_over * slope
        return scaled * np.abs(scaled) if "sqrt" in settings else _LINKS[name](scaled)

    return Head(link, _CLASSES.get(name), class_labels)


def _tree(fields: Fields, output: int) -> Tree:
    """The leaves come first, so that their positions are LightGBM's leaf indices."""
    value = _numbers(fields, "leaf_value", float)
    leaves = len(value)
    require(leaves == int(fields["num_leaves"]), "a tree's leaves are missing")
    threshold, kind = _numbers(fields, "threshold", float), _numbers(fields, "decision_type", int)
    require(len(threshold) == leaves - 1, "a tree's splits are missing")
    is_set = kind & _CATEGORICAL > 0
    flips = [_members(fields, threshold, is_set)] if is_set.any() else []

    zero_left = threshold >= 0
    near_zero = np.abs(threshold) <= _ZERO
    threshold[near_zero] = np.where(zero_left[near_zero], _ZERO, _BELOW_ZERO)
    has_default = kind & (_ZERO_IS_MISSING | _NAN_IS_MISSING) > 0
    missing_left = np.where(has_default, kind & _DEFAULT_LEFT > 0, zero_left)
    zeros = np.flatnonzero((kind & _ZERO_IS_MISSING > 0) & (missing_left != zero_left) & ~is_set)
    if len(zeros):
        flips.append(Flips(zeros, np.full(len(zeros), _BELOW_ZERO), np.full(len(zeros), _ZERO)))

    # Flips send a set's members right, and LightGBM sends them left: swap those nodes' children.
    children = np.stack([_numbers(fields, f"{side}_child", int) for side in ("left", "right")])
    children = np.where(is_set, children[::-1], children)
    require((children >= -leaves).all(), "a child is absent")
    left, right = np.where(children < 0, ~children, children + leaves)
    at_leaves = np.full(leaves, -1)
    return Tree(
        left=np.concatenate([at_leaves, left]),
        right=np.concatenate([at_leaves, right]),
        feature=np.concatenate([at_leaves, _numbers(fields, "split_feature", int)]),
        threshold=np.concatenate([at_leaves, np.where(is_set, np.inf, threshold)]),
        missing_left=np.concatenate([at_leaves, missing_left | is_set]),
        value=np.concatenate([value, np.zeros(leaves - 1)]),
        flips=[flip._replace(node=flip.node + leaves) for flip in flips],
        output=output,
        root=leaves if leaves > 1 else 0,
    )


def _members(fields: Fields, threshold: Array, is_set: Array) -> Flips:
    """A categorical split's threshold is the number of its bitset."""
    words = _numbers(fields, "cat_threshold", int).astype("<u4")
    starts = _numbers(fields, "cat_boundaries", int)
    nodes = np.flatnonzero(is_set)
    nodes = nodes[np.argsort(threshold[nodes])]
    require(
        np.array_equal(threshold[nodes], np.arange(len(starts) - 1))
        and np.array_equal(starts[[0, -1]], [0, len(words)])
        and (starts[1:] >= starts[:-1]).all(),
        "a split's categories are missing",
    )
    bits = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
    owner = np.searchsorted(starts, bits // 32, side="right") - 1
    code = bits - 32 * starts[owner]
    # LightGBM truncates towards zero, so all of (-1, 1) is category 0.
    low = np.where(code == 0, -1.0, just_below(code.astype(float)))
    return Flips.of_codes(nodes[owner], code)._replace(low=low)


def _check_linear_leaves(fields: Fields, feature_count: int) -> None:
    """LightGBM follows these indices without checking them."""
    counts, used = _numbers(fields, "num_features", int), _numbers(fields, "leaf_features", int)
    require(
        len(counts) == len(_numbers(fields, "leaf_const", float)) == int(fields["num_leaves"])
        and sum(counts.tolist()) == len(used) == len(_numbers(fields, "leaf_coeff", float))
        and (counts >= 0).all()
        and within(used, feature_count),
        "a linear leaf's terms do not match its features",
    )


def _features(header: Fields, footer: str, options: ModelOptions) -> list[Feature]:
    count = int(header["max_feature_idx"]) + 1
    names = feature_names(header["feature_names"].split(" "), count, "Column_", options)
    ranges = header["feature_infos"].split(" ")
    require(len(ranges) == count, "its features' ranges are missing")
    saved = re.search(r"^pandas_categorical:(.*)", footer, re.MULTILINE)
    # The oldest files have nothing after the trees that could show them to be whole.
    is_whole = saved or re.search(r"end of (parameters|parser)\s*$", footer)
    require(is_whole or header["version"] == "v2", "it stops before its lists of categories")
    lists = (json.loads(saved[1]) if saved else None) or []
    owners = _owners(lists, ranges, footer) if lists else []
    if owners is None and len(options.categories) < len(lists) and not options.category_codes:
        raise RequestError(
            f"the model saved {len(lists)} lists of categories, but not which features they "
            f"belong to. The first holds {listed(lists[0], most=5)}.\n{CATEGORY_REMEDY}"
        )
    labels = {names[owner]: own for owner, own in zip(owners or [], lists, strict=False)}
    return build_features(names, labels, pa.float64(), options, underscored=not options.features)


def _owners(lists: Sequence[list[Any]], ranges: Sequence[str], footer: str) -> list[int] | None:
    """The feature of each saved list, if that is certain. The lists are in the features' order.

    They belong to pandas' category columns, which need not be the model's categorical features:
    an ordered column is split as a number, and a column of integers can be declared categorical.
    """

    def fits(feature: int, labels: list[Any]) -> bool:
        seen = [] if ranges[feature] == "none" else ranges[feature].strip("[]").split(":")
        return all(re.fullmatch(r"-1|\d+", code) and int(code) < len(labels) for code in seen)

    def earliest(features: Iterable[int], lists: Iterable[list[Any]]) -> list[int]:
        rest = iter(features)
        return [next((f for f in rest if fits(f, labels)), -1) for labels in lists]

    def has_rival(owner: int, labels: list[Any]) -> bool:
        """Whether a feature split as a number has exactly this list's codes, and so may own it.

        Only numeric labels matter: text that went to the wrong feature would be refused.
        """
        codes = f"[0:{len(labels) - 1}]"
        is_numeric = str not in map(type, labels) and labels != list(range(len(labels)))
        return is_numeric and owner in declared and codes in ranges

    declared = {index for index, seen in enumerate(ranges) if seen[:1] != "[" and seen != "none"}
    if setting := re.search(r"^\[categorical_feature: ([\d,]+)\]", footer, re.MULTILINE):
        declared |= set(map(int, setting[1].split(",")))
    for features in sorted(declared), range(len(ranges)):
        owners = earliest(features, lists)
        if -1 not in owners and owners == earliest(reversed(features), reversed(lists))[::-1]:
            return None if any(map(has_rival, owners, lists)) else owners
    return None


class _LightGBM(Library):
    name = "lightgbm"

    def __init__(self, text: str, rounds: int, threads: int | None) -> None:
        super().__init__()
        self._text, self._rounds, self._threads = text, rounds, threads

    def load(self) -> Any:
        lightgbm = import_extra("lightgbm", "lightgbm", "A linear tree or --outputs contributions")
        # Given the sizes, LightGBM parses in threads, where an error aborts the process.
        text = re.sub(r"\ntree_sizes=.*", "", self._text)
        return lightgbm.Booster(model_str=f"{text}\n\npandas_categorical:null\n")

    def predict(self, booster: Any, matrix: Array, quantity: Quantity) -> Any:
        return booster.predict(
            matrix,
            num_iteration=self._rounds,
            raw_score=quantity == "margins",
            pred_leaf=quantity == "leaves",
            pred_contrib=quantity == "contributions",
            num_threads=self._threads or 0,
        )
