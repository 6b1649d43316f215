import numpy as np
import pyarrow as pa
import pytest

from scorebeam.transforms.joining.reordering import reordered


@pytest.mark.parametrize("type_", ["int8", "uint64", "float16", "float32", "bool", "string"])
def test_rows_are_taken_as_arrow_takes_them(type_):
    rng = np.random.default_rng(0)
    for _ in range(50):
        values = pa.array(rng.integers(0, 100, 70), mask=rng.random(70) < rng.random()).cast(type_)
        batch = pa.record_batch({"x": values}).slice(*rng.integers(0, 35, 2))
        order = rng.permutation(batch.num_rows)
        found = reordered(batch, order)
        found.validate(full=True)
        assert found == batch.take(order)
