"""Rejoin: inputs and predictions in, each input row with its prediction out."""

import os
import tempfile
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import GoogleCloudOptions

from scorebeam import storage
from scorebeam.errors import RequestError
from scorebeam.transforms.accounting.ledger import Ledger, Origin, Tally
from scorebeam.transforms.accounting.staging import Staging, prove_complete
from scorebeam.transforms.formats.nesting import empty_batch
from scorebeam.transforms.graph import AsBatches, Distribute, Gather, names_of, refuse_windows
from scorebeam.transforms.joining.in_order import OrderedJoin
from scorebeam.transforms.joining.join import Partition, PartitionJoin
from scorebeam.transforms.joining.keys import Key
from scorebeam.transforms.joining.mismatches import check_matches
from scorebeam.transforms.joining.scratch import delete_at_exit
from scorebeam.transforms.joining.spill import (
    PARTITION_BYTES,
    Spilled,
    accepted_rows,
    even_runs,
    most_buckets,
    spill,
)
from scorebeam.transforms.sinks.sink import Sink

INPUTS, PREDICTIONS = range(2)


@dataclass(frozen=True)
class JoinPlan:
    key: Key
    buckets: int
    staging: Staging
    name: str = "join"
    groups: Sequence[Sequence[str]] = ()
    """Each side's, by which a resumable staging's receipts are found."""
    finished: Collection[str] = ()
    partition_bytes: int = PARTITION_BYTES


class SpillAndJoin(beam.PTransform):
    """Follows a plan. Mismatches are left in the ledgers, for a job's commit to check."""

    def __init__(self, plan: JoinPlan) -> None:
        self._plan = plan

    def expand(self, sides: Any) -> Any:
        plan = self._plan
        receipts = tuple(
            rows
            | f"Batch {name}" >> AsBatches()
            | f"Spill {name}" >> beam.Map(_spill, side, plan.key, plan.buckets, plan.staging)
            for side, (name, rows) in enumerate(zip(("inputs", "predictions"), sides, strict=True))
        )
        return _join_spills(receipts, plan)


class JoinInOrder(beam.PTransform):
    """Stages the input rows that find their predictions in order, and spills the others."""

    def __init__(self, ordered: OrderedJoin, staging: Staging, sink: Sink) -> None:
        self._arguments = ordered, staging, sink

    def expand(self, inputs: Any) -> Any:
        return inputs | "Join" >> beam.Map(_join_in_order, *self._arguments)


class JoinTheRest(beam.PTransform):
    """Follows `JoinInOrder`. It spills no more of the predictions than is still needed."""

    def __init__(self, ordered: OrderedJoin, plan: JoinPlan) -> None:
        self._ordered, self._plan = ordered, plan

    def expand(self, staged: Any) -> Any:
        ordered, plan = self._ordered, self._plan
        spilled = (
            (staged,)
            | "Wait for the inputs" >> Gather()
            | "Plan the spill" >> beam.FlatMap(_parts_to_spill, ordered, plan)
            | "Distribute parts" >> Distribute()
            | "Spill predictions" >> beam.Map(_spill_part, ordered, plan.staging)
        )
        return _join_spills((spilled,), plan) | "Columns" >> beam.Map(_with_schema, ordered.schema)


class Rejoin(beam.PTransform):
    """Joins predictions to their inputs: `(inputs, predictions) | Rejoin(key="id")`.

    Both sides are Arrow batches, dicts or Beam rows, in any order and sharding. The result is
    batches of the input's columns, then the predictions', with each input row exactly once. Rows
    pass through files, never through Beam's shuffle, and memory does not grow with their number.
    A duplicate, null or unmatched key raises `DataError`. A column on both sides appears once if
    its values agree, and is refused if not. Both sides have to be bounded and unwindowed.

    Args:
        key: The column or columns to match on.
        allow_unmatched: Keeps input rows that have no prediction, and drops the reverse.
        spill_folder: A folder that all workers reach. By default the pipeline's `temp_location`,
            else the local temporary folder. The files are private, and deleted once joined.
        buckets: The most workers that can join at once. Each reads from every spilled batch, so
            the default is 128 on a disk and 32 in a store.
    """

    def __init__(
        self,
        key: str | Sequence[str],
        *,
        allow_unmatched: bool = False,
        spill_folder: str | os.PathLike[str] | None = None,
        buckets: int | None = None,
    ) -> None:
        self._key, self._buckets = names_of(key), buckets
        self._allow_unmatched, self._spill_folder = allow_unmatched, spill_folder
        if not self._key or (buckets is not None and buckets < 1):
            raise RequestError("Rejoin needs at least one key column and one bucket.")

    def expand(self, sides: Any) -> Any:
        for side in sides:
            refuse_windows(side, "Rejoin waits for each whole input to see that every key matches")
        staging = self._temporary_staging(sides[0].pipeline)
        buckets = self._buckets or most_buckets(staging.folder)
        plan = JoinPlan(dict.fromkeys(self._key), buckets, staging)
        joined = sides | SpillAndJoin(plan)
        done = joined | "Done" >> beam.FlatMap(_nothing)
        (done,) | "Wait" >> Gather() | "Delete the spill" >> beam.Map(_delete, staging)
        return joined | "Check" >> beam.Map(_check, self._allow_unmatched)

    def _temporary_staging(self, pipeline: Any) -> Staging:
        chosen = self._spill_folder or pipeline.options.view_as(GoogleCloudOptions).temp_location
        root = storage.absolute(chosen or tempfile.gettempdir())
        folder = f"{root}/scorebeam-spill-{uuid.uuid4().hex}"
        # On a cluster, the job may go on after this process has ended.
        is_here = type(pipeline.runner).__name__.endswith(("DirectRunner", "FnApiRunner"))
        if not storage.is_remote(folder) and (is_here or not chosen):
            delete_at_exit(folder)
        return Staging(folder, resumable=False)


def _join_spills(receipts: Any, plan: JoinPlan) -> Any:
    return (
        receipts
        | Gather()
        | "Plan partitions" >> beam.FlatMap(_partitions, plan)
        | Distribute()
        | "Join" >> beam.FlatMap(_join, plan.key, plan.staging.folder, plan.partition_bytes)
    )


def _join_in_order(
    batch: pa.RecordBatch, ordered: OrderedJoin, staging: Staging, sink: Sink
) -> None:
    ordered.join(batch, staging, sink.stage)


def _parts_to_spill(_: Any, ordered: OrderedJoin, plan: JoinPlan) -> Iterator[tuple[str, Any]]:
    inputs, (group,) = plan.groups
    receipts = prove_complete(inputs, plan.staging.receipts(inputs))
    for part in ordered.left_to_spill(receipts, plan.staging, group):
        if (name := part.split.origin.split_name) not in plan.finished:
            yield name, part


def _spill_part(part: Any, ordered: OrderedJoin, staging: Staging) -> None:
    ordered.spill_part(part, staging)


def _with_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """A check of the keys alone gives no rows, and knows no other column of the predictions."""
    if batch.num_rows:
        return batch
    return Ledger.of(batch).attach(accepted_rows(empty_batch(schema), Ledger(), {}))


def _spill(batch: pa.RecordBatch, side: int, key: Key, buckets: int, staging: Staging) -> Any:
    if side == PREDICTIONS or not staging.resumable:
        ledger = Ledger.of(batch)
        ledger.refuse(ledger.bad_rows, batch, "Fix the file.")
    if not staging.resumable:
        storage.private_folder(staging.folder)
    receipt = spill(batch, key, buckets, staging)
    return None if staging.resumable else (side, receipt)  # A job goes by the stored receipts.


def _partitions(delivered: Any, plan: JoinPlan) -> Iterator[tuple[str, Any]]:
    buckets, staging = plan.buckets, plan.staging
    if staging.resumable:
        receipts = [prove_complete(groups, staging.receipts(groups)) for groups in plan.groups]
    else:
        receipts = [[r for s, r in delivered if s == side] for side in (INPUTS, PREDICTIONS)]
    inputs, predictions = (Spilled(side, staging) for side in receipts)
    sizes = inputs.bucket_bytes(buckets) + predictions.bucket_bytes(buckets)
    bounds = even_runs(sizes, plan.partition_bytes)
    # What happened before the spill is entered once, in the first partition's ledger.
    spilling = Tally.total(receipt.tally for receipt in receipts[INPUTS])
    spilling.rows_read = spilling.rows_rejected + spilling.rows_filtered
    spilling.input_bytes = 0
    for index, (first, stop) in enumerate(bounds):
        origin = Origin(plan.name, index, len(bounds))
        if origin.split_name not in plan.finished:
            sides = inputs.side(first, stop), predictions.side(first, stop)
            yield origin.split_name, Partition(origin, *sides, spilling)
        spilling = Tally()


def _join(partition: Any, key: Key, folder: str, batch_bytes: int) -> Iterator[pa.RecordBatch]:
    return PartitionJoin(partition, key, folder, batch_bytes).batches()


def _check(batch: pa.RecordBatch, allow_unmatched: bool) -> pa.RecordBatch:
    check_matches(Ledger.of(batch).tally, allow_unmatched)
    return batch


def _nothing(batch: pa.RecordBatch) -> list[Any]:
    return []


def _delete(_: Any, staging: Staging) -> None:
    storage.delete_folder(staging.folder)
