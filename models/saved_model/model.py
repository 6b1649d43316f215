"""One signature of a SavedModel as a Model."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.errors import RequestError
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.saved_model.export import Export
from scorebeam.models.saved_model.graph import Array
from scorebeam.models.saved_model.inputs import row_lengths
from scorebeam.models.saved_model.outputs import Output, describe_output
from scorebeam.models.saved_model.receiver import find_receiver
from scorebeam.models.saved_model.session import Session

_ROWS_PER_RUN = 8192
_BYTES_PER_RUN = 16 * 2**20


class SavedModel(Model):
    def __init__(self, export: Export, options: ModelOptions) -> None:
        names = options.choose_outputs(list(export.outputs), list(export.outputs))
        targets = [tensor.name for name in names if (tensor := export.outputs[name])]
        self._receiver = receiver = find_receiver(export, targets)
        self._outputs = [
            describe_output(name, export.outputs[name], name in options.binary, receiver.batch_size)
            for name in names
        ]
        self.features = receiver.features
        if not self.features:
            raise RequestError(
                "the chosen outputs depend on no input. Choose other --outputs or --signature."
            )
        self.output_schema = pa.schema((output.name, output.type) for output in self._outputs)
        self.forwarded = tuple(o.name for o in self._outputs if self._is_forwarded(export, o))
        self.parses_examples = bool(receiver.examples) and not (receiver.raw or receiver.sequences)
        self._session = Session(export, receiver, targets, options.threads)
        self._facts = {
            "kind": "SavedModel",
            "engine": "TensorFlow",
            "exported_by": f"TensorFlow {export.made_with}",
            "signature": export.signature,
            "signatures": export.signatures,
            "receives": "tf.Example" if receiver.examples else "tensors",
        }

    def describe(self) -> dict[str, Any]:
        return dict(self._facts)

    def score(self, features: pa.RecordBatch) -> pa.RecordBatch:
        if not self._receiver.sequences:
            return self._score_in_runs(features, self._receiver.feeds)
        # Padding would make a row's score depend on its neighbours.
        groups = _rows_of_equal_lengths(features.select(self._receiver.sequences))
        scored = [self._score_in_runs(features.take(rows), self._receiver.feeds) for rows in groups]
        return pa.concat_batches(scored).take(np.argsort(np.concatenate(groups)))

    def score_examples(self, serialized: pa.Array) -> pa.RecordBatch:
        return self._score_in_runs(serialized, self._receiver.example_feeds)

    def _score_in_runs(self, rows: Any, feeds: Callable[[Any], dict[str, Array]]) -> pa.RecordBatch:
        batches = [self._run(feeds(run), len(run)) for run in self._runs(rows)]
        return (batches[0] if len(batches) == 1 else pa.concat_batches(batches))[: len(rows)]

    def _runs(self, rows: Any) -> Iterator[Any]:
        fixed = self._receiver.batch_size
        size = fixed or min(_ROWS_PER_RUN, 1 + _BYTES_PER_RUN * len(rows) // (1 + rows.nbytes))
        for start in range(0, len(rows), size):
            run = rows[start : start + size]
            # A signature with a fixed batch size gets its last row repeated.
            yield run.take(np.arange(size).clip(max=len(run) - 1)) if fixed else run

    def _run(self, feeds: dict[str, Array], rows: int) -> pa.RecordBatch:
        arrays = self._session.run([output.tensor for output in self._outputs], feeds)
        columns = [o.column(values, rows) for o, values in zip(self._outputs, arrays, strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=self.output_schema)

    def _is_forwarded(self, export: Export, output: Output) -> bool:
        inputs = self._receiver.raw + self._receiver.parsed
        source = export.graph.source(output.tensor)
        return any(i.name == output.name and i.tensors == (source,) for i in inputs)


def _rows_of_equal_lengths(lists: pa.RecordBatch) -> list[Array]:
    lengths = np.stack([row_lengths(column) for column in lists.columns])
    order = np.lexsort(lengths)
    return np.split(order, 1 + np.flatnonzero(np.diff(lengths[:, order]).any(axis=0)))
