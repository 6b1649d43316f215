"""Yggdrasil Decision Forests models. YDF runs those that `ydf_trees` does not cover."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.errors import DataError, RequestError, import_extra
from scorebeam.models.feature import Feature
from scorebeam.models.libraries.common import (
    Uncovered,
    blank_row,
    category,
    first_line,
    labels_as_text,
    unreadable,
)
from scorebeam.models.libraries.tensors import Array, row_lengths, to_numpy
from scorebeam.models.libraries.ydf_trees import BOOLEAN_LABELS, BoostedTrees
from scorebeam.models.model import Model, usable_cores
from scorebeam.models.options import ModelOptions

_UNSEEN = "<OOD>"


class _Input(NamedTuple):
    feature: Feature
    encode: Callable[[pa.Array], Any]


def load(path: Path, options: ModelOptions) -> Model:
    ydf = import_extra("ydf", "ydf", "A YDF model")
    try:
        return YdfModel(ydf.load_model(str(path), verbose=False), path, options)
    except RequestError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        raise unreadable("YDF", error) from None


class YdfModel(Model):
    def __init__(self, forest: Any, folder: Path, options: ModelOptions) -> None:
        self._forest = forest
        self._threads = 1 if options.threads else usable_cores()
        self._inputs = _inputs(forest)
        self.features = tuple(input_.feature for input_ in self._inputs)
        is_classifier = forest.task().name == "CLASSIFICATION"
        self._classes = pa.array(forest.label_classes() if is_classifier else [], pa.string())
        default = ["prediction", *(["predicted_class"] if is_classifier else [])]
        self._outputs = options.choose_outputs([*default, "contributions"], default)
        self._boosted = self._on_our_kernel(folder)
        self.output_schema = self.score(blank_row(self.features)).schema

    def describe(self) -> dict[str, Any]:
        facts = {"learner": self._forest.name(), "task": self._forest.task().name}
        classes = {"classes": self._classes.to_pylist()} if len(self._classes) else {}
        return {
            "kind": "YDF",
            "engine": "scorebeam" if self._boosted else "ydf",
            **facts,
            **classes,
        }

    def score(self, features: pa.RecordBatch) -> pa.RecordBatch:
        try:
            predictions = (self._boosted.predict if self._boosted else self._predict)(features)
            columns = [self._output(name, features, predictions) for name in self._outputs]
        except ValueError as error:
            raise DataError(first_line(error)) from None
        return pa.record_batch(columns, self._outputs)

    def _on_our_kernel(self, folder: Path) -> BoostedTrees | None:
        try:
            boosted, row = BoostedTrees(self._forest, folder), blank_row(self.features)
        except Uncovered:
            return None
        # YDF names the wrong activation for some losses, such as Poisson's.
        agrees = np.allclose(boosted.predict(row), self._predict(row), rtol=1e-5, atol=1e-7)
        return boosted if agrees else None

    def _predict(self, features: pa.RecordBatch) -> Array:
        predictions: Array = self._forest.predict(self._data(features), num_threads=self._threads)
        return predictions

    def _data(self, features: pa.RecordBatch) -> dict[str, Any]:
        return {i.feature.name: i.encode(features[i.feature.name]) for i in self._inputs}

    def _output(self, name: str, features: pa.RecordBatch, predictions: Array) -> pa.Array:
        if name == "predicted_class":
            chosen = predictions >= 0.5 if predictions.ndim == 1 else predictions.argmax(axis=1)
            return self._classes.take(chosen.astype(np.int64))
        return _as_output(predictions if name == "prediction" else self._contributions(features))

    def _contributions(self, features: pa.RecordBatch) -> Array:
        """For each output, a value for each feature and then the bias."""
        by_name, bias = self._forest.predict_shap(self._data(features), num_threads=self._threads)
        values = [by_name[name] for name in self._forest.input_feature_names()]
        return np.stack([*values, np.broadcast_to(bias, values[0].shape)], axis=-1)


def _as_output(values: Array) -> pa.Array:
    """A fixed-size list for each dimension after the rows; `[rows, 1]` as a scalar."""
    column = pa.array(np.ravel(values))
    for size in () if values.shape[1:] == (1,) else reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _inputs(forest: Any) -> list[_Input]:
    spec = forest.data_spec()
    # YDF keeps a vector feature as a column for each of its dimensions.
    vectors = {
        index: vector
        for vector in spec.unstackeds
        for index in range(vector.begin_column_idx, vector.begin_column_idx + vector.size)
    }
    inputs = {}
    for feature in forest.input_features():
        index = feature.column_idx
        input_ = _input(feature.name, feature.semantic.name, spec.columns[index])
        input_ = _vector(vectors[index], input_) if index in vectors else input_
        inputs[input_.feature.name] = input_
    return list(inputs.values())


def _input(name: str, semantic: str, column: Any) -> _Input:
    if semantic in ("NUMERICAL", "DISCRETIZED_NUMERICAL"):
        return _Input(Feature(name, pa.float32()), to_numpy)
    if semantic == "BOOLEAN":  # YDF reads NumPy's booleans, which have no missing value.
        return _Input(Feature(name, pa.bool_(), required=True), to_numpy)
    if semantic == "CATEGORICAL" and column.categorical.is_already_integerized:
        count = column.categorical.number_of_unique_values
        return _Input(Feature(name, pa.int64()), lambda codes: _known_codes(codes, count))
    if semantic == "CATEGORICAL":
        return _Input(category(name), _label_encoder(name, column))
    if semantic == "CATEGORICAL_SET" and not _is_tokenized(column):
        encode = _label_encoder(name, column)
        return _Input(Feature(name, pa.list_(pa.string())), lambda sets: _sets(sets, encode))
    raise RequestError(
        f'the feature "{name}" is a {"tokenized " * _is_tokenized(column)}{semantic}, which '
        "scorebeam cannot feed. Train the model on numbers, booleans, categories or lists of them."
    )


def _is_tokenized(column: Any) -> bool:
    tokenizer = column.tokenizer
    return bool(column.HasField("tokenizer") and tokenizer.splitter != tokenizer.NO_SPLITTING)


def _vector(vector: Any, item: _Input) -> _Input:
    if item.feature.type not in (pa.float32(), pa.bool_()):
        raise RequestError(
            f'the feature "{vector.original_name}" is a vector of categories, which scorebeam '
            "cannot feed. Train the model with a feature for each of its dimensions."
        )
    feature = Feature(vector.original_name, pa.list_(item.feature.type, vector.size), required=True)
    return _Input(feature, lambda lists: to_numpy(lists.flatten()).reshape(-1, vector.size))


def _known_codes(codes: pa.Array, count: int) -> Array:
    """-1 is a missing value, and 0 a code that training never saw."""
    values = to_numpy(codes.fill_null(-1))
    return np.where((values >= -1) & (values < count), values, 0).astype(np.int32)


def _label_encoder(name: str, column: Any) -> Callable[[pa.Array], Array]:
    """Gives NumPy's fixed-width bytes, the only text that YDF reads without a loop in Python."""
    known = pa.array([_UNSEEN, "", *column.categorical.items], pa.binary())
    spellings = np.array(known.to_pylist(), np.bytes_)

    def encode(labels: pa.Array) -> Array:
        text = labels_as_text(labels, name, BOOLEAN_LABELS).cast(pa.binary())
        encoded: Array = spellings[to_numpy(pc.index_in(text, known).fill_null(0))]
        return encoded

    return encode


def _sets(lists: pa.Array, encode: Callable[[pa.Array], Array]) -> list[Array | None]:
    rows: list[Array | None] = [
        *np.split(encode(lists.flatten()), row_lengths(lists).cumsum()[:-1])
    ]
    for row in np.flatnonzero(to_numpy(lists.is_null())):
        rows[row] = None
    return rows
