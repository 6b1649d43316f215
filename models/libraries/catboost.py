"""CatBoost models in their own format (.cbm). CatBoost scores what our kernel cannot."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.errors import RequestError, import_extra, listed
from scorebeam.models.feature import Feature
from scorebeam.models.libraries.catboost_trees import as_forest
from scorebeam.models.libraries.common import category, labels_as_text, unreadable
from scorebeam.models.libraries.tensors import Array
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.trees.heads import Head, largest, positive, sigmoid, softmax
from scorebeam.models.trees.inputs import feature_names
from scorebeam.models.trees.library import Library, Quantity
from scorebeam.models.trees.tree_model import TreeModel, choose_rounds


def load(path: Path, options: ModelOptions) -> Model:
    catboost = import_extra("catboost", "catboost", "A CatBoost model")
    try:
        booster = catboost.CatBoost().load_model(str(path))
        if (rounds := choose_rounds(options, booster.tree_count_)) < booster.tree_count_:
            booster.shrink(rounds)
        loss = str(booster.get_param("loss_function") or "").partition(":")[0]
        return TreeModel(
            features=_features(booster, options),
            forest=as_forest(booster),
            head=_head(booster, loss),
            library=_CatBoost(catboost, booster, threads=1 if options.threads else -1),
            facts={"kind": "CatBoost", "objective": loss, "rounds": rounds},
            options=options,
        )
    except catboost.CatBoostError as error:
        raise unreadable("CatBoost", error) from None


class _CatBoost(Library):
    name = "catboost"

    def __init__(self, catboost: Any, booster: Any, threads: int) -> None:
        super().__init__()
        self._catboost, self._model, self._threads = catboost, booster, threads

    def load(self) -> Any:
        return self._model

    def predict(self, booster: Any, matrix: Any, quantity: Quantity) -> Any:
        if quantity == "margins":
            return booster.predict(matrix, "RawFormulaVal", thread_count=self._threads)
        if quantity == "leaves":
            return booster.calc_leaf_indexes(matrix, thread_count=self._threads)
        with self._lock:  # This call redirects CatBoost's log, which is global.
            return booster.get_feature_importance(matrix, "ShapValues", thread_count=self._threads)

    def _compute(self, batch: pa.RecordBatch, quantity: Quantity) -> Array:
        return np.reshape(self.predict(self._model, self._pool(batch), quantity), (len(batch), -1))

    def _pool(self, batch: pa.RecordBatch) -> Any:
        categories = self._model.get_cat_feature_indices()
        texts = self._model.get_text_feature_indices()
        columns = batch.columns
        for i in categories + texts:
            columns[i] = labels_as_text(columns[i], batch.field(i).name, ["0", "1"])
        for i in categories:  # CatBoost then hashes each distinct label once.
            columns[i] = columns[i].dictionary_encode()
        frame = pa.record_batch(columns, self._model.feature_names_).to_pandas(use_threads=False)
        return self._catboost.Pool(
            frame, cat_features=categories, text_features=texts, thread_count=self._threads
        )


def _features(booster: Any, options: ModelOptions) -> list[Feature]:
    names = feature_names(booster.feature_names_, len(booster.feature_names_), "", options)
    if embeddings := [names[i] for i in booster.get_embedding_feature_indices()]:
        raise RequestError(
            f"the model has the embedding features {listed(embeddings)}, which scorebeam cannot "
            "feed. Train it with each dimension as a numeric feature."
        )
    labelled = {*booster.get_cat_feature_indices(), *booster.get_text_feature_indices()}
    return [
        category(name) if i in labelled else Feature(name, pa.float32())
        for i, name in enumerate(names)
    ]


def _head(booster: Any, loss: str) -> Head:
    """What CatBoost's classifier and regressor make of the margins, so that the trees run once."""
    if loss in ("MultiLogloss", "MultiCrossEntropy"):
        return Head(sigmoid, positive)
    labels = pa.array(booster.classes_.tolist()) if len(booster.classes_) else None
    if labels is not None and np.size(booster.get_scale_and_bias()[1]) > 1:
        return Head(sigmoid if loss == "MultiClassOneVsAll" else softmax, largest, labels)
    if labels is not None or loss == "CrossEntropy":
        bar = float(booster.get_metadata().get("binclass_probability_threshold", 0.5))
        return Head(sigmoid, lambda _, chances: (chances > bar).astype(np.int64), labels)
    if loss == "RMSEWithUncertainty":  # The mean, and the variance from the log of its root.
        return Head(lambda margins: np.stack([margins[:, 0], np.exp(2 * margins[:, 1])], axis=1))
    return Head(np.exp) if loss in ("Poisson", "Tweedie") else Head()
