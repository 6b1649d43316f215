"""Decodes the needed features of tf.Example records into Arrow lists."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

from scorebeam.models.feature import is_number, item_type
from scorebeam.models.scoring import BadRow
from scorebeam.transforms.formats import example_wire as wire
from scorebeam.transforms.formats.base import EXAMPLE, Chunk, Projection, table_of
from scorebeam.transforms.formats.buffers import Bytes, slices, unpack


def examples_schema(records: pa.Array) -> pa.Schema:
    """Every feature that the records have, as a list of the kind that it first has."""
    types: dict[str, pa.DataType] = {}
    pending = [records.to_pylist()]
    while pending:
        some = pending.pop()
        try:
            schema = ExamplesToRecordBatchDecoder().DecodeBatch(some).schema
            found = {field.name: item_type(field.type) for field in schema}
        except (RuntimeError, UnicodeError):  # A malformed record, or a feature of two kinds.
            pending += [some[len(some) // 2 :], some[: len(some) // 2]] if len(some) > 1 else []
        else:
            types = {name: item for name, item in found.items() if item != pa.null()} | types
    return pa.schema(
        (name, pa.list_(item if is_number(item) else pa.binary()))
        for name, item in sorted(types.items())
    )


class StrayFeature(Exception):
    """A record has a feature beyond those that were meant to be all. The argument is its name."""


def decode_examples(records: pa.Array, projection: Projection) -> Chunk:
    """A feature that a record lacks is null there, which differs from an empty list."""
    types = decoded_types(projection)
    names = list(dict.fromkeys([*types, *projection.watched]))
    spelled = unpack(pa.array(names, pa.string()))
    data, bounds = unpack(records)
    places = np.zeros((len(names), len(records), 3), np.int32)
    states = np.zeros(len(records), np.uint8)
    wire.locate(data, bounds, *spelled, wire.name_table(*spelled), places, states)
    if projection.everything and wire.HAS_STRAY in states:
        strays = examples_schema(records.filter(states == wire.HAS_STRAY)[:1]).names
        raise StrayFeature(min(set(strays) - set(names), default=""))
    by_name = dict(zip(names, places, strict=True))
    columns = {name: _column(data, by_name[name], types[name], states) for name in types}
    if projection.parsed_by_model is not None:
        columns[EXAMPLE] = records
    malformed = np.flatnonzero(states == wire.MALFORMED).tolist()
    return Chunk(
        table_of(columns, len(records)),
        [BadRow(row, None, "the record is not a tf.Example") for row in malformed],
        frozenset(name for name in projection.watched if by_name[name][:, 0].any()),
    )


def decoded_types(projection: Projection) -> dict[str, pa.DataType]:
    skipped = projection.parsed_by_model or frozenset()
    types = {name: type_ for name, type_ in projection.features.items() if name not in skipped}
    return types | {name: type_ or pa.binary() for name, type_ in projection.carried.items()}


def _column(data: Bytes, places: wire.Places, wanted: pa.DataType, states: Bytes) -> pa.Array:
    kinds = [kind for kind in (wire.BYTES, wire.FLOAT, wire.INT64) if kind in places[:, 0]]
    lists = [_lists(data, places, kind, states) for kind in kinds or [_kind_for(wanted)]]
    if len(lists) == 1:
        return lists[0]
    # Rows disagree on the kind, so each goes in a form that keeps its value, to be judged alone.
    if pa.types.is_floating(item_type(wanted)) and wire.BYTES not in kinds:
        return pc.coalesce(*(column.cast(pa.list_(pa.float64()), safe=False) for column in lists))
    texts = [
        c if item_type(c.type) == pa.binary() else c.cast(pa.list_(pa.string())) for c in lists
    ]
    return pc.coalesce(*(column.cast(pa.list_(pa.binary())) for column in texts))


def _lists(data: Bytes, places: wire.Places, kind: int, states: Bytes) -> pa.Array:
    offsets, values = wire.extract(data, places, kind, states)
    if kind == wire.BYTES:
        items = slices(data, values[0::2], values[1::2])
    elif kind == wire.FLOAT:
        items = pa.array(values.astype(np.uint32).view(np.float32))
    else:
        items = pa.array(values.copy())  # Lets go of the room that was not needed.
    absent = places[:, 0] != kind
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array(absent) if absent.any() else None)


def _kind_for(wanted: pa.DataType) -> int:
    item = item_type(wanted)
    return (
        wire.FLOAT if pa.types.is_floating(item) else wire.INT64 if is_number(item) else wire.BYTES
    )
