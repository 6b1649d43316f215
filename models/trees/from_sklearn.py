"""Imports scikit-learn's trees, forests and boosters, from skops files and trusted pickles."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scorebeam.models.errors import DataError, RequestError, import_extra, listed
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.trees import from_lightgbm, from_xgboost, heads
from scorebeam.models.trees.forest import Array, Flips, Forest, Tree, require
from scorebeam.models.trees.heads import Head
from scorebeam.models.trees.inputs import build_features, feature_names, label_type
from scorebeam.models.trees.tree_model import TreeModel, choose_rounds, parsing
from scorebeam.models.versions import MAX_MODEL_BYTES

# Beyond what skops trusts. The last two sit in a categorical booster, and we never call them.
_TRUSTED = [
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "functools.partial",
    "sklearn.utils.validation.check_array",
]


class _Ensemble(NamedTuple):
    rounds: list[list[Tree]]
    base: Array
    head: Head


def load(path: Path, options: ModelOptions) -> Model:
    estimator = _read_skops(path) if zipfile.is_zipfile(path) else _read_pickle(path, options)
    libraries = {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}
    with parsing():
        if "xgboost" in libraries:
            return _from_xgboost(estimator, options)
        if "lightgbm" in libraries:
            return _from_lightgbm(estimator, options)
        return _from_sklearn(estimator, options)


def _read_skops(path: Path) -> Any:
    skops = import_extra("skops.io", "sklearn", "A skops file")
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_MODEL_BYTES:
            raise ValueError(f"it unpacks to over {MAX_MODEL_BYTES >> 30} GiB")
        strangers = sorted(set(skops.get_untrusted_types(file=path)) - set(_TRUSTED))
        if not strangers:
            return skops.load(path, trusted=_TRUSTED)
    except Exception as error:  # Rebuilding an object can raise anything.
        raise RequestError(
            f"this zip file did not load as a skops model ({error}). "
            "Save the model again with skops.io.dump."
        ) from error
    raise RequestError(
        f"the file holds {listed(strangers)}, which no scikit-learn tree model needs and which "
        "could run code. Save the tree model alone."
    )


def _read_pickle(path: Path, options: ModelOptions) -> Any:
    if not options.trust_pickle:
        raise RequestError(
            "this is a pickle, which can run any code as it loads. If you trust its source, pass "
            "--trust-pickle. Otherwise save the model with skops or in its library's own format."
        )
    joblib = import_extra("joblib", "sklearn", "A pickled model")
    try:
        return joblib.load(path)
    except Exception as error:  # Unpickling can raise anything.
        raise RequestError(
            f"the pickle did not load ({type(error).__name__}: {error}). "
            "Check that it is whole, and install the library versions that wrote it."
        ) from error


def _from_xgboost(estimator: Any, options: ModelOptions) -> Model:
    if hasattr(estimator, "get_booster"):
        if options.missing is None:  # Unlike the model file, the wrapper remembers it.
            options = dataclasses.replace(options, missing=estimator.missing)
        estimator = estimator.get_booster()
    return from_xgboost.from_bytes(bytes(estimator.save_raw("ubj")), options)


def _from_lightgbm(estimator: Any, options: ModelOptions) -> Model:
    booster = getattr(estimator, "booster_", estimator)
    text = booster.model_to_string(num_iteration=None if options.rounds is None else -1)
    return from_lightgbm.from_bytes(text.encode(), options, _class_labels(estimator))


def _from_sklearn(estimator: Any, options: ModelOptions) -> Model:
    kind = type(estimator).__name__
    family = kind.removesuffix("Classifier").removesuffix("Regressor")
    if family not in _FAMILIES or not type(estimator).__module__.startswith("sklearn."):
        raise RequestError(
            f"this is a {kind}. Give a scikit-learn classifier or regressor of one of the "
            f"families {listed(_FAMILIES)}, or convert the model to ONNX."
        )
    if not hasattr(estimator, "n_features_in_"):
        raise RequestError(f"this {kind} was never fitted. Fit it, then save it.")
    if hasattr(estimator, "classes_") and getattr(estimator, "n_outputs_", 1) > 1:
        raise RequestError(f"this {kind} has several targets. Train one classifier for each.")
    saved = list(getattr(estimator, "feature_names_in_", []))
    names = feature_names(saved, int(estimator.n_features_in_), "x", options)
    ensemble = _FAMILIES[family](estimator)
    facts: dict[str, Any] = {"kind": "sklearn", "estimator": kind}
    rounds = trained = len(ensemble.rounds)
    if family.endswith("Boosting"):
        rounds = choose_rounds(options, trained)
        facts |= {"objective": str(estimator.loss), "rounds": rounds, "rounds_trained": trained}
    rounds_input = family != "HistGradientBoosting"
    forest = Forest.of(
        [tree for trees in ensemble.rounds[:rounds] for tree in trees],
        feature_count=len(names),
        base=ensemble.base,
        rounds_input=rounds_input,
    )
    labels = {names[feature]: own for feature, own in _categories(estimator).items()}
    number = pa.float32() if rounds_input else pa.float64()
    features = build_features(names, labels, number, options)
    head = dataclasses.replace(ensemble.head, class_labels=_class_labels(estimator))
    model = TreeModel
    if family == "GradientBoosting":
        model, features = _Complete, [dataclasses.replace(f, required=True) for f in features]
    return model(
        features=features, forest=forest, head=head, library=None, facts=facts, options=options
    )


class _Complete(TreeModel):
    """GradientBoosting has no rule for missing values, so a row with one gets no score."""

    def score(self, features: pa.RecordBatch) -> pa.RecordBatch:
        for name, column in zip(features.schema.names, features.columns, strict=True):
            if np.isnan(column.to_numpy(False)).any():
                raise DataError(f"{json.dumps(name)} is NaN, which GradientBoosting does not take")
        return super().score(features)


def _class_labels(estimator: Any) -> pa.Array | None:
    if not hasattr(estimator, "classes_"):
        return None
    labels = estimator.classes_.tolist()
    return pa.array(labels, label_type(labels, "classes"))


def _averaged(estimator: Any) -> _Ensemble:
    trees = [_tree(member.tree_) for member in getattr(estimator, "estimators_", [estimator])]
    width = np.shape(trees[0].value)[1]
    is_classifier = hasattr(estimator, "classes_")
    require(not is_classifier or width == len(estimator.classes_), "its classes are missing")
    shown = slice(1, 2) if is_classifier and width == 2 else slice(None)
    head = Head(lambda sums: sums[:, shown] / len(trees), heads.largest if is_classifier else None)
    return _Ensemble([trees], np.zeros(width), head)


def _boosted(estimator: Any) -> _Ensemble:
    start = estimator.init_
    is_constant = getattr(start, "strategy", "") in ("prior", "mean", "quantile", "constant")
    if start != "zero" and not (is_constant and type(start).__module__ == "sklearn.dummy"):
        raise RequestError(
            f"this booster starts from a {type(start).__name__}, not from a constant. "
            "Train it without init, or convert it to ONNX."
        )
    base = estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_), np.float32))[0]
    rounds = [
        [_tree(member.tree_, estimator.learning_rate, output) for output, member in enumerate(row)]
        for row in estimator.estimators_
    ]
    head = _boosted_head(estimator, len(base))
    if head.choose_class is heads.positive:  # Here alone, a tie goes to the second class.
        head = Head(head.link, lambda margins, _: (margins >= 0).astype(np.int64))
    return _Ensemble(rounds, base.astype(np.float64), head)


def _histogram_boosted(estimator: Any) -> _Ensemble:
    # The trees see the categorical features first.
    categorical = _categories(estimator).keys()
    order = np.array(sorted(range(estimator.n_features_in_), key=lambda f: f not in categorical))
    rounds = [
        [_histogram_tree(predictor, order, output) for output, predictor in enumerate(row)]
        for row in estimator._predictors
    ]
    base = estimator._baseline_prediction[0].astype(np.float64)
    return _Ensemble(rounds, base, _boosted_head(estimator, len(base)))


def _boosted_head(estimator: Any, outputs: int) -> Head:
    links: dict[str, Head] = {
        "IdentityLink": Head(),
        "LogLink": Head(np.exp),
        "LogitLink": Head(heads.sigmoid, heads.positive),
        "HalfLogitLink": Head(lambda margins: heads.sigmoid(2 * margins), heads.positive),
        "MultinomialLogit": Head(heads.softmax, heads.largest),
    }
    head = links[type(estimator._loss.link).__name__]
    fits = not head.choose_class or len(estimator.classes_) == max(outputs, 2)
    require(fits, "its classes are missing")
    return head


def _tree(tree: Any, weight: float = 1, output: int = 0) -> Tree:
    require(0 < tree.node_count <= tree.capacity, "a tree's nodes are missing")
    return Tree(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=tree.threshold,
        missing_left=tree.missing_go_to_left,
        value=tree.value.reshape(tree.node_count, -1) * weight,
        output=output,
    )


def _histogram_tree(predictor: Any, order: Array, output: int) -> Tree:
    nodes = predictor.nodes
    is_set = nodes["is_categorical"] > nodes["is_leaf"]
    bitsets = predictor.raw_left_cat_bitsets[nodes["bitset_idx"][is_set]].astype("<u4")
    owner, code = np.nonzero(np.unpackbits(bitsets.view(np.uint8), axis=1, bitorder="little"))
    left, right = nodes["left"].astype(int), nodes["right"].astype(int)
    # Flips send a set's members right, and scikit-learn sends them left: swap those children.
    return Tree(
        left=np.where(nodes["is_leaf"], -1, np.where(is_set, right, left)),
        right=np.where(is_set, left, right),
        feature=order[nodes["feature_idx"]],
        threshold=np.where(is_set, np.inf, nodes["num_threshold"]),
        missing_left=nodes["missing_go_to_left"] ^ is_set,
        value=nodes["value"],
        flips=[Flips.of_codes(np.flatnonzero(is_set)[owner], code)],
        output=output,
    )


def _categories(estimator: Any) -> dict[int, list[Any]]:
    if getattr(estimator, "is_categorical_", None) is None:
        return {}
    lists = estimator._preprocessor.named_transformers_["encoder"].categories_
    return {
        int(feature): [label for label in labels.tolist() if label == label and label is not None]
        for feature, labels in zip(np.flatnonzero(estimator.is_categorical_), lists, strict=True)
    }


_FAMILIES = {
    **dict.fromkeys(["DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees"], _averaged),
    "GradientBoosting": _boosted,
    "HistGradientBoosting": _histogram_boosted,
}
