"""Writes each batch sorted into hash buckets, and reads back runs of buckets from every file.

Every partition reads from every spill, so the buckets are capped: that keeps the number of reads
in line with the input. A partition that is then too large is divided by the worker that joins it.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scorebeam import storage
from scorebeam.errors import RequestError, ScorebeamError
from scorebeam.models.columns.conversion import without_views
from scorebeam.models.scoring import good_rows
from scorebeam.transforms.accounting.ledger import Ledger
from scorebeam.transforms.accounting.packing import pack, unpack
from scorebeam.transforms.accounting.staging import Receipt, Staging
from scorebeam.transforms.formats.buffers import Positions
from scorebeam.transforms.formats.nesting import empty_batch
from scorebeam.transforms.joining.keys import Key, key_columns, sort_into_buckets
from scorebeam.transforms.joining.reordering import reordered

PARTITION_BYTES = 32 * 2**20
MAX_BUCKETS_ON_DISK, MAX_BUCKETS_IN_STORE = 128, 32
_LEAST_ROW_BITS = 128


class SpillRange(NamedTuple):
    """Batches in Arrow's format that follow one another in a file."""

    file: str | pa.NativeFile
    schema: pa.Schema
    start: int
    size: int

    def fetch(self) -> bytes | pa.Buffer:
        if isinstance(self.file, str) and storage.is_remote(self.file):
            return storage.read_range(self.file, self.start, self.size)
        if isinstance(self.file, str):
            with storage.open_file(self.file) as file:
                return self._replace(file=file).fetch()
        # Arrow's memory is used again, where Python's bytes would each time fault in new pages.
        self.file.seek(self.start)
        return self.file.read_buffer(self.size)

    def batches(self, schema: pa.Schema) -> list[pa.RecordBatch]:
        if len(data := self.fetch()) != self.size:
            raise ScorebeamError(f"The spill {self.file} is cut short. Run the job again.")
        messages = pa.ipc.MessageReader.open_stream(data)
        batches = [pa.ipc.read_record_batch(message, self.schema) for message in messages]
        return batches if self.schema == schema else [_widened(b, schema) for b in batches]


class Side(NamedTuple):
    """One side's share of a partition."""

    schema: pa.Schema
    ranges: list[SpillRange]

    @property
    def sizes(self) -> Positions:
        return _weighed(np.array([spilled.size for spilled in self.ranges], np.int64), self.schema)

    @property
    def empty(self) -> pa.RecordBatch:
        return empty_batch(self.schema)

    def batches(self, about_bytes: int) -> Iterator[pa.RecordBatch]:
        """At least one."""
        for first, stop in even_runs(self.sizes, about_bytes):
            yield Side(self.schema, self.ranges[first:stop]).whole()

    def whole(self) -> pa.RecordBatch:
        is_remote = any(storage.is_remote(str(spilled.file)) for spilled in self.ranges[:1])
        read = functools.partial(SpillRange.batches, schema=self.schema)
        found = (storage.concurrently if is_remote else map)(read, self.ranges)
        return pa.concat_batches([self.empty, *(batch for some in found for batch in some)])


def most_buckets(folder: str) -> int:
    return MAX_BUCKETS_IN_STORE if storage.is_remote(folder) else MAX_BUCKETS_ON_DISK


def bucket_count(decoded_bytes: int, partition_bytes: int, folder: str) -> int:
    """Buckets are merged into partitions once their sizes are known, so spare ones cost little."""
    return min(2 * decoded_bytes // partition_bytes + 1, most_buckets(folder))


def spill(batch: pa.RecordBatch, key: Key, buckets: int, staging: Staging) -> Receipt:
    ledger = Ledger.of(batch)
    return stage_buckets(accepted_rows(batch, ledger, key), ledger, key, buckets, staging)


def accepted_rows(batch: pa.RecordBatch, ledger: Ledger, key: Key) -> pa.RecordBatch:
    """In plain types, and without the bad rows, which become the ledger's rejects."""
    plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
    batch = pa.record_batch(list(map(without_views, plain)), batch.schema.names)
    if not ledger.bad_rows:
        return batch
    good = good_rows(batch.num_rows, (row.position for row in ledger.bad_rows))
    ledger.reject(ledger.explain(ledger.bad_rows, batch, list(key)))
    return batch.filter(good)


def stage_buckets(
    rows: pa.RecordBatch,
    ledger: Ledger,
    key: Key,
    buckets: int,
    staging: Staging,
    note: bytes = b"",
) -> Receipt:
    """The note follows the last bucket in the file."""
    with ledger.tally.timing("spill"):
        messages = encode_buckets(rows, key, buckets)
    offsets, schema = [0, *accumulate(map(len, messages))], rows.schema.serialize().to_pybytes()
    return staging.stage([*messages, note], ledger, offsets, pack(schema))


def encode_buckets(
    batch: pa.RecordBatch, key: Key, buckets: int, level: int = 0
) -> list[bytes | pa.Buffer]:
    columns = key_columns(batch, key)
    if not batch.num_rows:
        return [b""] * buckets
    order, starts = sort_into_buckets(columns, buckets, level)
    ordered = reordered(batch, order)
    return [ordered[a:b].serialize() if a < b else b"" for a, b in pairwise(starts.tolist())]


class Spilled:
    """All that one side has spilled."""

    def __init__(self, receipts: Sequence[Receipt], staging: Staging) -> None:
        # One object for each schema, so that pickles stay small.
        packed = dict.fromkeys(receipt.columns for receipt in receipts)
        schemas = {text: pa.ipc.read_schema(pa.py_buffer(unpack(text))) for text in packed}
        self._files = [(staging.path(r, "part"), schemas[r.columns], r.buckets) for r in receipts]
        try:
            self.schema = pa.unify_schemas(
                [pa.schema([]), *schemas.values()], promote_options="permissive"
            )
        except pa.ArrowException as error:
            raise RequestError(f"The batches to join differ in a column's type: {error}") from None

    def bucket_bytes(self, buckets: int) -> Positions:
        sizes = (np.diff(offsets) for _, _, offsets in self._files)
        return _weighed(sum(sizes, np.zeros(buckets, np.int64)), self.schema)

    def side(self, first: int, stop: int) -> Side:
        ranges = [
            SpillRange(path, schema, offsets[first], size)
            for path, schema, offsets in self._files
            if (size := offsets[stop] - offsets[first])
        ]
        return Side(self.schema, ranges)


def even_runs(sizes: Positions, about: int) -> list[tuple[int, int]]:
    """Cuts items into at least one run, each near `about` in size unless one item is larger."""
    total = int(sizes.sum())
    if total < 1.5 * about:
        return [(0, len(sizes))]
    run_of = (np.cumsum(sizes) - sizes) // -(-total // round(total / about))
    return list(pairwise([0, *(np.flatnonzero(np.diff(run_of)) + 1).tolist(), len(sizes)]))


def _weighed(sizes: Positions, schema: pa.Schema) -> Positions:
    """Narrow rows count for more, since each also takes room in an index."""
    bits = sum(t.bit_width if pa.types.is_primitive(t) else 64 for t in schema.types)
    return sizes * max(bits, _LEAST_ROW_BITS) // max(bits, 1)


def _widened(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    filled = [columns.get(name, pa.nulls(batch.num_rows)) for name in schema.names]
    return pa.record_batch(filled, schema.names).cast(schema)
