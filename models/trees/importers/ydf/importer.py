"""Yggdrasil Decision Forests models. YDF runs those that our kernel cannot.

Tested on models from YDF 0.5 to 0.17. They record no version.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.unknown_fields import UnknownFieldSet

from scorebeam.errors import DataError, RequestError, first_line, import_extra, unreadable
from scorebeam.models.model import Model, usable_cores
from scorebeam.models.options import ModelOptions
from scorebeam.models.trees import heads
from scorebeam.models.trees.deferred import DeferredKernel
from scorebeam.models.trees.forest import Array
from scorebeam.models.trees.imported import ImportedTrees
from scorebeam.models.trees.importers.ydf import sums
from scorebeam.models.trees.importers.ydf.inputs import YdfInput, inputs_of
from scorebeam.models.trees.importers.ydf.nodes import FORMATS
from scorebeam.models.trees.importers.ydf.trees import as_forest, has_plain_features
from scorebeam.models.trees.library import Library, Quantity
from scorebeam.models.trees.tree_model import TreeModel

# Reading takes as long for this many bytes of nodes as YDF takes for one row and one tree.
_BYTES_PER_DESCENT = 8
_START_UP_BYTES = 12_000_000
"""Starting the kernel takes as long as reading this many."""


def load(path: Path, options: ModelOptions) -> Model:
    ydf = import_extra("ydf", "ydf", "A YDF model")
    try:
        return _open(ydf.load_model(str(path), verbose=False), path, options)
    except RequestError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        raise unreadable("YDF", error) from None


def _open(model: Any, folder: Path, options: ModelOptions) -> Model:
    inputs = inputs_of(model)
    library = _Ydf(model, inputs, threads=1 if options.threads else usable_cores())
    trees = _for_library(model, inputs, library)
    prefix = next(folder.glob("*data_spec.pb")).name.removesuffix("data_spec.pb")

    def read(name: str) -> bytes:
        return (folder / f"{prefix}{name}").read_bytes()

    header, leaf_sum = _own_header(model, read, library.is_slow)
    is_plain = has_plain_features(model, trees.columns)
    if not (is_plain and leaf_sum and header.node_format in FORMATS):
        return TreeModel(trees, options)
    count = header.num_node_shards
    shards = [read(f"nodes-{shard:05}-of-{count:05}") for shard in range(count)]

    def on_kernel() -> Model:
        forest = as_forest(model, shards, trees.columns, leaf_sum)
        head = replace(trees.head, link=leaf_sum.link)
        return TreeModel(replace(trees, forest=forest, head=head), options)

    only_predicts = {*options.outputs} <= {"prediction", "predicted_class"} and not options.reasons
    if model.name() == "RANDOM_FOREST" and only_predicts and not options.verify:
        rows = _rows_to_repay(sum(map(len, shards)), header.num_trees)
        return DeferredKernel(TreeModel(trees, options), on_kernel, rows)
    return on_kernel()


def _rows_to_repay(size: int, trees: int) -> int:
    return (size + _START_UP_BYTES) // (_BYTES_PER_DESCENT * max(trees, 1))


def _for_library(model: Any, inputs: Sequence[YdfInput], library: Library) -> ImportedTrees:
    columns = [column for input_ in inputs for column in input_.columns]
    head = heads.TreeHead()
    if model.task().name == "CLASSIFICATION":
        head = heads.TreeHead(head.link, _likeliest, pa.array(model.label_classes(), pa.string()))

    def prepare(features: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [array for i in inputs for array in i.split(features[i.feature.name])]
        return pa.record_batch(arrays, [column.name for column in columns])

    return ImportedTrees(
        features=[input_.feature for input_ in inputs],
        forest=None,
        head=head,
        library=library,
        facts={"kind": "YDF", "learner": model.name(), "task": model.task().name},
        always_check=True,
        prepare=prepare,
        columns=columns,
    )


def _own_header(
    model: Any, read: Callable[[str], bytes], is_slow: bool
) -> tuple[Any, sums.LeafSum | None]:
    """The learner's header, and its sum if the predictions are a known function of that."""
    from yggdrasil_decision_forests.model.abstract_model_pb2 import AbstractModel
    from yggdrasil_decision_forests.model.gradient_boosted_trees import gradient_boosted_trees_pb2
    from yggdrasil_decision_forests.model.random_forest import random_forest_pb2

    common = AbstractModel.FromString(read("header.pb"))
    # YDF skips what it does not know, as versions before calibration would skip that.
    newest = max(AbstractModel.DESCRIPTOR.fields_by_number)
    if any(field.field_number > newest for field in UnknownFieldSet(common)):
        raise RequestError(
            "the model is from a later version of YDF than the one installed, which would ignore "
            "a part of it.\nUpgrade it: pip install --upgrade ydf"
        )
    if getattr(common, "postprocessors", None):
        return None, None
    if model.name() == "GRADIENT_BOOSTED_TREES":
        saved = read("gradient_boosted_trees_header.pb")
        header = gradient_boosted_trees_pb2.Header.FromString(saved)
        return header, sums.of_boosting(header)
    if model.name() == "RANDOM_FOREST" and not is_slow:  # The slow engine breaks ties otherwise.
        header = random_forest_pb2.Header.FromString(read("random_forest_header.pb"))
        return header, sums.of_random_forest(header, model)
    return None, None


def _likeliest(_: Array, predictions: Array) -> Array:
    if predictions.shape[1] == 1:
        return (predictions >= 0.5).astype(np.int64)
    return heads.largest(predictions, predictions)


class _Ydf(Library):
    name = "ydf"
    gives = ("predictions", "contributions")

    def __init__(self, model: Any, inputs: Sequence[YdfInput], threads: int) -> None:
        super().__init__(model)
        self._inputs, self._threads = inputs, threads
        self.is_slow = not model.list_compatible_engines()  # As with splits on missingness.

    def predict(self, booster: Any, matrix: Any, quantity: Quantity) -> Any:
        if quantity == "predictions":
            return booster.predict(matrix, use_slow_engine=self.is_slow, num_threads=self._threads)
        by_name, bias = booster.predict_shap(matrix, num_threads=self._threads)
        values = [by_name[column.name] for i in self._inputs for column in i.columns]
        return np.stack([*values, np.broadcast_to(bias, values[0].shape)], axis=-1)

    def compute(self, columns: pa.RecordBatch, quantity: Quantity) -> Array:
        data = {input_.feature.name: input_.for_ydf(columns) for input_ in self._inputs}
        try:
            return np.reshape(self.predict(self.booster, data, quantity), (len(columns), -1))
        except ValueError as error:
            raise DataError(first_line(error)) from None
