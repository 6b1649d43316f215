"""Strings pass through a graph unchanged, however Arrow happens to hold them."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorebeam.models.loading import load_model
from scorebeam.models.saved_model.runtime import tf
from tests.models.saved_model.exports import save_graph

VALUES = st.binary(max_size=40)
ROWS = st.lists(st.tuples(VALUES, st.lists(VALUES, min_size=4, max_size=4)), min_size=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def build():
        one, grid = (tf.compat.v1.placeholder(tf.string, s) for s in ([None], [None, 2, 2]))
        turned = tf.transpose(grid, [0, 2, 1])
        outputs = {"same": one, "again": one, "turned": turned, "none": grid[:, 0, :0]}
        return {"one": one, "grid": grid}, outputs | {"bytes": tf.strings.length(one)}

    path = save_graph(tmp_path_factory.mktemp("strings") / "model", build)
    return load_model(path, binary=["same", "again", "turned"])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(rows=ROWS, type_=st.sampled_from([pa.binary(), pa.large_binary(), pa.binary_view()]))
def test_any_bytes_in_a_slice_of_a_column(model, rows, type_):
    ones, grids = zip(*rows * 16, strict=True)
    table = pa.table({"one": pa.array(ones, type_), "grid": grids})[16:]
    assert model.predict(table).to_pylist() == [
        {"same": one, "again": one, "bytes": len(one), "turned": [[a, c], [b, d]], "none": []}
        for one, (a, b, c, d) in (rows * 16)[16:]
    ]


def test_more_rows_than_one_call_takes(model):
    ones = [str(number).encode() for number in range(40_001)]
    scored = model.predict(pa.table({"one": ones, "grid": [[b""] * 4] * len(ones)}))
    assert scored["same"].to_pylist() == ones


def test_a_column_of_empty_strings(model):
    scored = model.predict(pa.table({"one": [""] * 16, "grid": [[""] * 4] * 16}))
    assert scored["same"].to_pylist() == [b""] * 16
