"""CSV as people and spreadsheets save it."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorebeam import RequestError
from scorebeam.transforms.formats.lines import frame_lines
from scorebeam.transforms.source import Needs
from tests.transforms.files import numbers, read

NEEDS = Needs(key=("id",), features=numbers("age", "net income"))
CLEAN = "id,age,net income\n007,31,1.5\nb é,40,\n"
ROWS = [{"id": "007", "age": 31, "net income": 1.5}, {"id": "b é", "age": 40, "net income": None}]


def read_text(tmp_path, text, needs=NEEDS, saved_as="utf-8", **options):
    path = tmp_path / "rows.csv"
    path.write_bytes(text.encode(saved_as))
    return read(path, needs, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        '\ufeff"id","age","net income"\n"007","31","1.5"\n"b é","40",""\n',
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        "Customers, March\n,,\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace("id,age,net income", " ID , Age,NET INCOME "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("31,1.5", " 31 , 1.5"),
    ],
)
@pytest.mark.parametrize("split_bytes", [5, 1000])
def test_a_file_as_it_is_really_saved_gives_the_clean_rows(tmp_path, text, split_bytes):
    result = read_text(tmp_path, text, split_bytes=split_bytes)
    assert (result.rows, result.bad_rows) == (ROWS, [])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_has_to_be_named(tmp_path, encoding):
    with pytest.raises(RequestError, match=r"rows.csv is not utf-8 text.\n.*--encoding"):
        read_text(tmp_path, CLEAN, saved_as=encoding)
    assert read_text(tmp_path, CLEAN, saved_as=encoding, encoding=encoding).rows == ROWS


@pytest.mark.parametrize(("cell", "mark"), [("1,234", ","), ("1.234", ".")])
def test_a_number_that_reads_two_ways_is_not_guessed(tmp_path, cell, mark):
    text = f"id;age;net income\na;31;{cell}\n"
    with pytest.raises(RequestError, match=f'"{cell}".*\n.*--decimal'):
        read_text(tmp_path, text)
    assert read_text(tmp_path, text, decimal=mark).rows[0]["net income"] == 1.234


def test_a_row_of_the_wrong_width_is_bad_alone(tmp_path):
    result = read_text(tmp_path, 'id,age,net income\n\n"a\nb",1,2\n\nshort,1\nc,1,2\nlong,1,2,3\n')
    assert [row["id"] for row in result.rows] == ["a\nb", None, "c", None]
    assert [bad.row for bad in result.bad_rows] == [2, 4]
    assert result.bad_rows[0].reason == 'it has 2 fields, but the header has 3: "short,1"'


def test_an_unclosed_quote_cannot_swallow_the_rest(tmp_path):
    with pytest.raises(RequestError, match="quote that opens in row 3 is never closed"):
        read_text(tmp_path, CLEAN + '"c,1,2\nd,1,2\n')


def test_a_needed_name_twice_is_refused(tmp_path):
    with pytest.raises(RequestError, match='two columns named "age"'):
        read_text(tmp_path, "id,age,age,net income\na,1,2,3\n")


@settings(max_examples=300)
@given(st.text('a,"\n\r', max_size=30))
def test_records_end_where_the_standard_library_ends_them(text):
    text = f'a{text}\na"\na\n'  # Closes any open quote.
    expected = [row for row in csv.reader(io.StringIO(text, newline="")) if row]
    block = frame_lines(np.frombuffer(text.encode(), np.uint8), True, ",")
    records = [record.decode() for record in block.records().to_pylist()]
    ours = [row for record in records for row in csv.reader(io.StringIO(record, newline=""))]
    assert len(ours) == len(records) == len(expected) - block.empty_rows
    assert [row for row in ours if any(row)] == [row for row in expected if any(row)]
