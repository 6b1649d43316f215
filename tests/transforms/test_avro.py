import io
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import polars
import pytest

from scorebeam import RequestError
from scorebeam.transforms.source import Needs
from tests.transforms.files import read

POINT = {"type": "record", "name": "geo.Point", "fields": [{"name": "x", "type": "float"}]}
FIELDS = {
    "nothing": "null",
    "flag": "boolean",
    "small": "int",
    "raw": "bytes",
    "code": {"type": "fixed", "name": "Code", "size": 2},
    "suit": {"type": "enum", "name": "Suit", "symbols": ["HEARTS", "CLUBS"]},
    "tags": ["null", {"type": "array", "items": ["string", "null"]}],
    "grid": {"type": "array", "items": {"type": "array", "items": "long"}},
    "home": POINT,
    "work": ["geo.Point", "null"],
    "scores": {"type": "map", "values": "double"},
    "either": ["null", "int", "double"],
    "day": {"type": "int", "logicalType": "date"},
    "at": {"type": "long", "logicalType": "timestamp-micros"},
    "price": {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2},
    "last": "string",
}
NESTED_SCHEMA = {
    "type": "record",
    "name": "Row",
    "fields": [{"name": name, "type": type_} for name, type_ in FIELDS.items()],
}
_NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
_VALUES = [
    [
        None,
        True,
        -3,
        b"\xff",
        b"ab",
        "CLUBS",
        ["a", None],
        [[1], [], [-(2**63), 2**62]],
        {"x": 1.5},
        None,
        {"k": 2.0},
        1,
        date(1960, 1, 1),
        _NOON,
        Decimal("-1.28"),
        "é",
    ],
    [
        None,
        False,
        2**31 - 1,
        b"",
        b"cd",
        "HEARTS",
        None,
        [],
        {"x": 0.0},
        {"x": 2.0},
        {},
        2.5,
        date(2026, 3, 1),
        _NOON,
        Decimal("1234567.89"),
        "",
    ],
]
NESTED_ROWS = [dict(zip(FIELDS, values, strict=True)) for values in _VALUES]


def write(path, schema, rows, codec="null"):
    with path.open("wb") as file:
        fastavro.writer(file, schema, rows, codec, sync_interval=300)
    return path


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2"])
def test_every_type_reads_as_fastavro_wrote_it(tmp_path, codec):
    path = write(tmp_path / "rows", NESTED_SCHEMA, NESTED_ROWS * 20, codec)
    rows = read(path, split_bytes=1000).rows
    assert [row | {"scores": dict(row["scores"])} for row in rows] == NESTED_ROWS * 20


def test_snappy_blocks_are_read_and_checked(tmp_path):
    path, frame = tmp_path / "rows", polars.DataFrame({"id": ["first", "second"]})
    frame.write_avro(path, "snappy", name="Row")
    assert read(path).rows == frame.to_dicts()
    path.write_bytes(path.read_bytes().replace(b"second", b"seconb"))
    with pytest.raises(RequestError, match="fails its checksum"):
        read(path)


def test_unneeded_nested_fields_are_stepped_over(tmp_path):
    path = write(tmp_path / "rows", NESTED_SCHEMA, NESTED_ROWS)
    assert read(path, Needs(key=("last",))).rows == [{"last": "é"}, {"last": ""}]


def test_a_recursive_schema_is_refused(tmp_path):
    schema = {
        "type": "record",
        "name": "Node",
        "fields": [{"name": "next", "type": ["null", "Node"]}],
    }
    with pytest.raises(RequestError, match="recursive"):
        read(write(tmp_path / "rows", schema, [{"next": None}]))


def test_a_count_that_no_bytes_back_is_refused_at_once(tmp_path):
    nulls = {"name": "gaps", "type": {"type": "array", "items": "null"}}
    path = write(tmp_path / "rows", {"type": "record", "name": "Row", "fields": [nulls]}, [])
    header, body = path.read_bytes(), io.BytesIO()
    fastavro.schemaless_writer(body, "long", 2**60)
    block = body.getvalue() + b"\0"
    path.write_bytes(header + bytes([2, 2 * len(block)]) + block + header[-16:])
    with pytest.raises(RequestError, match="is damaged"):
        read(path)
