"""Writes each batch sorted into hash buckets, and reads back runs of buckets from every file."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models import storage
from scorebeam.models.conversion import without_views
from scorebeam.models.errors import RequestError
from scorebeam.models.scoring import good_rows
from scorebeam.transforms.formats.buffers import Positions
from scorebeam.transforms.joining.keys import key_columns, sort_into_buckets
from scorebeam.transforms.ledger import Ledger
from scorebeam.transforms.staging import Receipt, Staging

PARTITION_BYTES = 32 * 2**20


class Stretch(NamedTuple):
    path: str
    schema: pa.Schema
    start: int
    stop: int


class Side(NamedTuple):
    """One side's share of a partition."""

    schema: pa.Schema
    stretches: list[Stretch]
    rows: int

    def batches(self, max_bytes: float = np.inf) -> Iterator[pa.RecordBatch]:
        """At least one batch, and more only past `max_bytes`, as when a key is very common."""
        pending, size = [pa.RecordBatch.from_pylist([], self.schema)], 0
        for stretch in self.stretches:
            if size > max_bytes:
                yield pa.concat_batches(pending)
                pending, size = pending[:1], 0
            pending += _read(stretch, self.schema)
            size += stretch.stop - stretch.start
        yield pa.concat_batches(pending)


def bucket_count(decoded_bytes: int, partition_bytes: int) -> int:
    """Buckets are merged into partitions once their sizes are known, so spare ones cost little."""
    return 2 * decoded_bytes // partition_bytes + 1


def spill(batch: pa.RecordBatch, key: Sequence[str], buckets: int, staging: Staging) -> Receipt:
    ledger = Ledger.of(batch)
    with ledger.tally.timing("spill"):
        plain = [
            c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns
        ]
        batch = pa.record_batch(list(map(without_views, plain)), batch.schema.names)
        if ledger.bad_rows:
            good = good_rows(batch.num_rows, (row.position for row in ledger.bad_rows))
            ledger.reject(ledger.explain(ledger.bad_rows, batch, key))
            batch = batch.filter(good)
        order, starts = sort_into_buckets(key_columns(batch, key), buckets)
        ordered = pc.take(batch, order, boundscheck=False)
        messages = [
            ordered[a:b].serialize() if a < b else b"" for a, b in pairwise(starts.tolist())
        ]
        messages.insert(0, batch.schema.serialize())
    offsets = list(accumulate(map(len, messages)))
    return staging.stage(messages, ledger, list(zip(offsets, starts.tolist(), strict=True)))


class Spilled:
    """All that one side has spilled."""

    def __init__(self, receipts: Sequence[Receipt], staging: Staging) -> None:
        self._receipts = {staging.path(receipt, "part"): receipt for receipt in receipts}
        shared: dict[pa.Schema, pa.Schema] = {}  # One object for each, so that pickles stay small.
        found = storage.each(self._read_schema, list(self._receipts))
        self._schemas = [shared.setdefault(schema, schema) for schema in found]
        try:
            self.schema = pa.unify_schemas([pa.schema([]), *shared], promote_options="permissive")
        except pa.ArrowException as error:
            raise RequestError(f"The batches to join differ in a column's type: {error}") from None

    def bucket_bytes(self, buckets: int) -> Positions:
        sizes = (np.diff([offset for offset, _ in r.buckets]) for r in self._receipts.values())
        return sum(sizes, np.zeros(buckets, np.int64))

    def side(self, first: int, stop: int) -> Side:
        stretches, rows = [], 0
        for (path, receipt), schema in zip(self._receipts.items(), self._schemas, strict=True):
            (start, first_row), (end, end_row) = receipt.buckets[first], receipt.buckets[stop]
            stretches += [Stretch(path, schema, start, end)] if start < end else []
            rows += end_row - first_row
        return Side(self.schema, stretches, rows)

    def _read_schema(self, path: str) -> pa.Schema:
        with storage.open_file(path) as file:
            return pa.ipc.read_schema(file.read_buffer(self._receipts[path].buckets[0][0]))


def partition_bounds(bucket_bytes: Positions, partition_bytes: int) -> list[tuple[int, int]]:
    """Runs of buckets of about even size."""
    partition_of = (np.cumsum(bucket_bytes) - bucket_bytes) // partition_bytes
    starts = np.unique(partition_of, return_index=True)[1].tolist()
    return list(pairwise([*starts, len(bucket_bytes)]))


def _read(stretch: Stretch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    with storage.open_file(stretch.path) as file:
        file.seek(stretch.start)
        data = file.read_buffer(stretch.stop - stretch.start)
    for message in pa.ipc.MessageReader.open_stream(data):
        batch = pa.ipc.read_record_batch(message, stretch.schema)
        if stretch.schema != schema:
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            filled = [columns.get(name, pa.nulls(batch.num_rows)) for name in schema.names]
            batch = pa.record_batch(filled, schema.names).cast(schema)
        yield batch
