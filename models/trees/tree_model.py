"""A tree ensemble behind the `Model` interface."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.errors import RequestError, ScorebeamError
from scorebeam.models.feature import Feature
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.trees.forest import Array, Forest, damaged
from scorebeam.models.trees.heads import Head
from scorebeam.models.trees.library import Library
from scorebeam.models.trees.scorer import Scorer


class TreeModel(Model):
    def __init__(
        self,
        *,
        features: Sequence[Feature],
        forest: Forest | None,
        head: Head,
        library: Library | None,
        facts: dict[str, Any],
        options: ModelOptions,
    ) -> None:
        """Without a forest, the library does all the scoring. `facts` starts with `kind`."""
        self.features = tuple(features)
        self._head, self._library = head, library
        default = ["prediction", *(["predicted_class"] if head.choose_class else [])]
        available = [*default, "margin", "leaves", *(["contributions"] if library else [])]
        self._outputs = options.choose_outputs(available, default)
        self._facts = {"kind": facts["kind"], "engine": "scorebeam"} | facts
        if head.class_labels is not None:
            self._facts["classes"] = head.class_labels.to_pylist()
        self._engine: Scorer | Library
        if forest is not None:
            self._engine = Scorer(forest)
            self._facts |= {"trees": forest.tree_count, "depth": int(forest.depth.max())}
            margins = forest.base[None]
        else:
            assert library is not None
            self._engine = library
            self._facts["engine"] = library.name
            margins = library.margins(self._blank_row())
        self.output_schema = self._outputs_of(self._blank_row(), margins).schema

    def score(self, features: pa.RecordBatch) -> pa.RecordBatch:
        return self._outputs_of(features, self._engine.margins(features))

    def describe(self) -> dict[str, Any]:
        return dict(self._facts)

    def _blank_row(self) -> pa.RecordBatch:
        names = [feature.name for feature in self.features]
        return pa.record_batch([pa.nulls(1, pa.float32())] * len(names), names)

    def _outputs_of(self, features: pa.RecordBatch, margins: Array) -> pa.RecordBatch:
        with np.errstate(all="ignore"):  # Links saturate, and the caller rejects a NaN.
            predictions = self._head.link(margins)
        columns = [self._output(name, features, margins, predictions) for name in self._outputs]
        return pa.RecordBatch.from_arrays(columns, self._outputs)

    def _output(
        self, name: str, features: pa.RecordBatch, margins: Array, predictions: Array
    ) -> pa.Array:
        head = self._head
        if name == "predicted_class" and head.choose_class:
            classes = _column(head.choose_class(margins, predictions))
            return classes if head.class_labels is None else head.class_labels.take(classes)
        if name == "leaves":
            return _lists(self._engine.leaves(features))
        if name == "contributions" and self._library:
            reasons = self._library.contributions(features)
            per_output = _lists(reasons.reshape(-1, len(self.features) + 1))
            if margins.shape[1] == 1:
                return per_output
            return pa.FixedSizeListArray.from_arrays(per_output, margins.shape[1])
        return _column(margins if name == "margin" else predictions)


def choose_rounds(options: ModelOptions, trained: int, best: int | None = None) -> int:
    if options.rounds is None:
        return trained if best is None else min(best, trained)
    if not 0 <= options.rounds <= trained:
        raise RequestError(
            f"--rounds is {options.rounds}, but the model has {trained:,} rounds. "
            "Give at most that many, or 0 for all."
        )
    return options.rounds or trained


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Reports the ways in which a malformed file trips an importer."""
    try:
        with np.errstate(all="ignore"):
            yield
    except ScorebeamError:
        raise
    except KeyError as error:
        raise damaged(f"it lacks the field {error}") from error
    except (ArithmeticError, AttributeError, IndexError, RecursionError, TypeError) as error:
        raise damaged(f"a field does not fit the rest ({str(error)[:100]})") from error
    except ValueError as error:
        raise damaged(f"it is cut short or malformed ({str(error)[:100]})") from error


def _column(matrix: Array) -> pa.Array:
    return _flat(matrix) if matrix.shape[1] == 1 else _lists(matrix)


def _lists(matrix: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(_flat(matrix), matrix.shape[1])


def _flat(matrix: Array) -> pa.Array:
    """Unlike `pa.array`, this never imports pandas."""
    buffers = [None, pa.py_buffer(matrix.ravel())]
    return pa.Array.from_buffers(pa.from_numpy_dtype(matrix.dtype), matrix.size, buffers)
