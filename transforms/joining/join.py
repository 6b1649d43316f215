"""Joins one partition, and counts every row that does not have exactly one match."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.conversion import Mask, as_mask, convert
from scorebeam.models.errors import RequestError
from scorebeam.transforms.joining.keys import comparable, key_columns
from scorebeam.transforms.joining.lookup import look_up
from scorebeam.transforms.joining.mismatches import DUPLICATES, clash
from scorebeam.transforms.joining.spill import PARTITION_BYTES, Side
from scorebeam.transforms.ledger import MAX_EXAMPLES, Ledger, Origin, Reject, Tally, key_values


class Partition(NamedTuple):
    origin: Origin
    inputs: Side
    predictions: Side
    rejects: list[Reject]
    """Rows that could not be read, and so were never spilled."""
    spilling: Tally


def join_partition(partition: Partition, key: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Every input row comes out once, with nulls if it has no prediction."""
    ledger = Ledger(rejects=partition.rejects, tally=partition.spilling.model_copy(deep=True))
    predictions = _with_key(next(partition.predictions.batches()), key)
    used = np.zeros(predictions.num_rows, np.bool_)
    origin, remaining = partition.origin, partition.inputs.rows
    for inputs in partition.inputs.batches(PARTITION_BYTES):
        inputs, tally = _with_key(inputs, key), ledger.tally
        remaining -= inputs.num_rows
        with tally.timing("join"):
            wanted, offered = comparable(key_columns(inputs, key), key_columns(predictions, key))
            # Arrow's join takes no list columns, so only row numbers are joined.
            matches, firsts = look_up(wanted, offered)
            used[matches.drop_null().to_numpy()] = True
            joined = _side_by_side(inputs, predictions, matches, key)
        is_null = as_mask(wanted.is_null())
        _note(tally, "null_input_keys", inputs, key, is_null)
        _note(tally, "unmatched_inputs", inputs, key, as_mask(matches.is_null()) & ~is_null)
        if not remaining:
            is_null = as_mask(offered.is_null())
            _note(tally, "null_prediction_keys", predictions, key, is_null)
            _note(tally, DUPLICATES, predictions, key, ~firsts & ~is_null)
            _note(tally, "unmatched_predictions", predictions, key, firsts & ~used & ~is_null)
        tally.rows_read += inputs.num_rows
        ledger.origin = origin._replace(is_last=not remaining)
        yield ledger.attach(joined)
        ledger, origin = Ledger(), origin._replace(batch=origin.batch + 1)


def _side_by_side(
    inputs: pa.RecordBatch, predictions: pa.RecordBatch, matches: pa.Array, key: Sequence[str]
) -> pa.RecordBatch:
    for name, column in zip(predictions.schema.names, predictions.columns, strict=True):
        if name not in inputs.schema.names:
            inputs = inputs.append_column(name, column.take(matches))
        elif name not in key:
            ours, theirs = inputs[name].filter(matches.is_valid()), column.take(matches.drop_null())
            if not (_reads_as(ours, theirs) or _reads_as(theirs, ours)):
                raise clash(name)
    return inputs


def _reads_as(column: pa.Array, other: pa.Array) -> bool:
    """Whether the column holds the other's values, though perhaps as text or in another width."""
    with contextlib.suppress(RequestError, pa.ArrowException):
        converted, bad = (
            convert(column, other.type) if column.type != other.type else (column, None)
        )
        if bad is None or not bad.any():
            absent = pc.is_null(other, nan_is_null=True)
            same_gaps = pc.is_null(converted, nan_is_null=True).equals(absent)
            present = pc.invert(absent)
            return bool(same_gaps and converted.filter(present).equals(other.filter(present)))
    return False


def _with_key(batch: pa.RecordBatch, key: Sequence[str]) -> pa.RecordBatch:
    """A side that had no elements at all has no columns either."""
    return batch if batch.num_columns else pa.record_batch({name: pa.nulls(0) for name in key})


def _note(tally: Tally, kind: str, batch: pa.RecordBatch, key: Sequence[str], rows: Mask) -> None:
    if count := int(rows.sum()):
        # A null key says nothing about its row, so the row's first columns are shown instead.
        shown = batch.schema.names[:3] if kind.startswith("null") else key
        values = key_values(batch, shown, np.flatnonzero(rows)[:MAX_EXAMPLES])
        tally.counts[kind] += count
        tally.examples[kind] = [json.dumps(value, ensure_ascii=False)[:80] for value in values]
