"""CatBoost models in their own format (.cbm). CatBoost scores what our kernel cannot.

Tested on files from CatBoost 1.0 to 1.2.
"""

import copy
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from scorebeam.errors import RequestError, import_extra, listed, unreadable
from scorebeam.models.columns.feature import Feature
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.trees.deferred import DeferredKernel
from scorebeam.models.trees.forest import Array
from scorebeam.models.trees.heads import TreeHead, largest, positive, sigmoid, softmax
from scorebeam.models.trees.imported import ImportedTrees, newer_than
from scorebeam.models.trees.importers.catboost.city_hash import hash_labels
from scorebeam.models.trees.importers.catboost.file import CbmFile
from scorebeam.models.trees.importers.catboost.hashes import known_hashes
from scorebeam.models.trees.importers.catboost.labels import HashedLabels
from scorebeam.models.trees.importers.catboost.trees import as_forest, fits_kernel
from scorebeam.models.trees.importers.features import feature_names
from scorebeam.models.trees.kernels.columns import READABLE_TYPES
from scorebeam.models.trees.library import Library, Quantity
from scorebeam.models.trees.tree_model import TreeModel, choose_rounds, forest_if_readable, parsing

_NEWEST_TESTED = "1.2"
_BINARY_LOSSES = {"Logloss", "CrossEntropy", "Focal"}
_MULTI_LABEL_LOSSES = {"MultiLogloss", "MultiCrossEntropy"}
_PLAIN_LOSSES = """Cox Expectile GroupQuantile Huber LambdaMart LogCosh LogLinQuantile Lq MAE MAPE
MultiQuantile MultiRMSE MultiRMSEWithMissingValues PairLogit PairLogitPairwise Quantile
QueryCrossEntropy QueryRMSE QuerySoftMax RMSE RMSPE StochasticFilter StochasticRank SurvivalAft
YetiRank YetiRankPairwise"""
_REGRESSION_HEADS = dict.fromkeys(_PLAIN_LOSSES.split(), TreeHead()) | {
    "Poisson": TreeHead(np.exp),
    "Tweedie": TreeHead(np.exp),
    # The mean, and the variance from the log of its root.
    "RMSEWithUncertainty": TreeHead(lambda m: np.stack([m[:, 0], np.exp(2 * m[:, 1])], axis=1)),
}
_KNOWN_LOSSES = {*_BINARY_LOSSES, *_MULTI_LABEL_LOSSES, *_REGRESSION_HEADS}
_KNOWN_LOSSES |= {"MultiClass", "MultiClassOneVsAll"}
_START_UP_BYTES = 16_000_000
"""Starting the kernel takes as long as reading this many bytes of counters.

Reading one takes about as long as CatBoost does for one row and one tree.
"""

_Read = tuple[ImportedTrees, Callable[[], ImportedTrees] | None]
"""The model as CatBoost scores it, and what adds its forest, if our kernel can score that."""


def load(path: Path, options: ModelOptions) -> Model:
    trees, with_forest = _read(path, options)
    if with_forest is None:
        return TreeModel(trees, options)
    if options.verify or trees.unknown or not trees.probe_labels:
        return TreeModel(with_forest(), options)
    rows = (path.stat().st_size + _START_UP_BYTES) // trees.facts["rounds"]
    return DeferredKernel(
        TreeModel(trees, options), lambda: TreeModel(with_forest(), options), rows
    )


def import_trees(path: Path, options: ModelOptions) -> ImportedTrees:
    trees, with_forest = _read(path, options)
    return with_forest() if with_forest else trees


def _read(path: Path, options: ModelOptions) -> _Read:
    catboost = import_extra("catboost", "catboost", "A CatBoost model")
    try:
        # Of CatBoost's classes, only this one applies a regression loss's link by default.
        booster = catboost.CatBoostRegressor().load_model(str(path))
        with parsing():
            return _import(booster, CbmFile(path), options)
    except catboost.CatBoostError as error:
        raise unreadable("CatBoost", error) from None


def _import(booster: Any, file: CbmFile, options: ModelOptions) -> _Read:
    metadata = dict(booster.get_metadata())
    settings = orjson.loads(metadata.get("params") or "{}")
    features = _features(booster, file, settings.get("cat_feature_params", {}), options)
    if (rounds := choose_rounds(options, booster.tree_count_)) < booster.tree_count_:
        booster.shrink(rounds)
    loss = str(booster.get_param("loss_function") or "").partition(":")[0]
    library = _CatBoost(booster, loss, threads=1 if options.threads else -1)
    unknown = [f'the loss "{loss}"'] * (loss not in _KNOWN_LOSSES)
    if saved := re.search(r"tags/v(\d+\.\d+)", metadata.get("catboost_version_info", "")):
        unknown += newer_than(_NEWEST_TESTED, saved[1])
        library.oldest = saved[1]
        _ = library.module  # Raises if that is older.
    unknown += [f"field {field} of the trees" for field in file.unknown_fields]
    head, oracle = _head(booster, loss, library.outputs), copy.copy(library)
    if not unknown:  # The head then spares CatBoost a run for each output.
        library.gives = ("margins", "leaves", "contributions")
    vocabularies = enumerate(feature.vocabulary for feature in features)
    labels = {i: own.probes() for i, own in vocabularies if isinstance(own, HashedLabels)}
    trees = ImportedTrees(
        features=features,
        forest=None,
        head=head,
        library=library,
        facts={"kind": "CatBoost", "objective": loss, "rounds": rounds},
        unknown=unknown,
        always_check=True,
        encode=partial(_with_hashes, [*labels]),
        probe_labels=labels,
    )

    def with_forest() -> ImportedTrees:
        forest = forest_if_readable(lambda: as_forest(booster, file), unknown)
        return replace(trees, forest=forest, library=oracle)

    # A class that training never met has no trees, and a margin of -inf.
    fits = file.outputs == library.outputs and fits_kernel(booster, file)
    return trees, with_forest if fits else None


def _with_hashes(labelled: list[int], batch: pa.RecordBatch) -> pa.RecordBatch:
    if not labelled:
        return batch
    columns = batch.columns
    for i in labelled:
        columns[i] = hash_labels(columns[i])
    return pa.record_batch(columns, batch.schema.names)


class _CatBoost(Library):
    name = "catboost"
    gives: Collection[Quantity] = ("predictions", "classes", "margins", "leaves", "contributions")
    offset_rule = "adds"

    def __init__(self, booster: Any, loss: str, threads: int) -> None:
        super().__init__(booster)
        self._loss, self._threads = loss, threads

    @cached_property
    def outputs(self) -> int:
        names = self.booster.feature_names_
        blank = pa.record_batch([pa.nulls(1, pa.float32())] * len(names), names)
        return int(self.compute(blank, "margins").shape[1])

    def predict(self, booster: Any, matrix: Any, quantity: Quantity) -> Any:
        if quantity == "leaves":
            return booster.calc_leaf_indexes(matrix, thread_count=self._threads)
        if quantity == "contributions":
            with self._lock:  # This call redirects CatBoost's log, which is global.
                return booster.get_feature_importance(
                    matrix, "ShapValues", thread_count=self._threads
                )
        if quantity == "predictions" and _is_classifier(booster, self._loss):
            chances = booster.predict(matrix, "Probability", thread_count=self._threads)
            return chances[:, -self.outputs :]  # Of two classes, only the positive one.
        kind = {"margins": "RawFormulaVal", "classes": "Class", "predictions": None}[quantity]
        return booster.predict(matrix, kind, thread_count=self._threads)

    def compute(self, columns: pa.RecordBatch, quantity: Quantity) -> Array:
        values = self.predict(self.booster, self._pool(columns), quantity)
        return np.reshape(values, (len(columns), -1))

    def _pool(self, batch: pa.RecordBatch) -> Any:
        categories = self.booster.get_cat_feature_indices()
        texts = self.booster.get_text_feature_indices()
        columns = batch.columns
        for i in categories + texts:
            if i in texts or not pa.types.is_dictionary(columns[i].type):
                columns[i] = columns[i].cast(pa.string()).fill_null("")
            if i in categories:  # CatBoost hashes a dictionary's entries, not its rows.
                columns[i] = columns[i].dictionary_encode()
        frame = pa.record_batch(columns, self.booster.feature_names_).to_pandas(use_threads=False)
        return self.module.Pool(
            frame, cat_features=categories, text_features=texts, thread_count=self._threads
        )


def _features(
    booster: Any, file: CbmFile, settings: dict[str, Any], options: ModelOptions
) -> list[Feature]:
    names = feature_names(booster.feature_names_, len(booster.feature_names_), "", options)
    if embeddings := [names[i] for i in booster.get_embedding_feature_indices()]:
        raise RequestError(
            f"the model has the embedding features {listed(embeddings)}, which scorebeam cannot "
            "feed. Train it with each dimension as a numeric feature."
        )
    features = [Feature(name, pa.float32(), also_accepts=READABLE_TYPES) for name in names]
    for i in booster.get_text_feature_indices():
        features[i] = Feature(names[i], pa.string())
    if categorical := booster.get_cat_feature_indices():
        hashes = known_hashes(file, settings)
        for position, i in enumerate(categorical):
            vocabulary = HashedLabels(hashes.get(position))
            features[i] = Feature(names[i], pa.string(), vocabulary=vocabulary)
    return features


def _is_classifier(booster: Any, loss: str) -> bool:
    return loss in _BINARY_LOSSES | _MULTI_LABEL_LOSSES or len(booster.classes_) > 0


def _head(booster: Any, loss: str, outputs: int) -> TreeHead:
    """What CatBoost's classifier and regressor make of the margins."""
    if not _is_classifier(booster, loss):
        return _REGRESSION_HEADS.get(loss, TreeHead())
    if loss in _MULTI_LABEL_LOSSES:
        return TreeHead(sigmoid, positive)
    labels = pa.array(booster.classes_.tolist()) if len(booster.classes_) else None
    if outputs > 1:
        return TreeHead(sigmoid if loss == "MultiClassOneVsAll" else softmax, largest, labels)
    bar = float(booster.get_metadata().get("binclass_probability_threshold", 0.5))
    return TreeHead(sigmoid, lambda _, chances: (chances > bar).astype(np.int64), labels)
