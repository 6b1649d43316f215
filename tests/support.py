"""What the tests of transforms and jobs share: small models, rows, files and runs."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import apache_beam as beam
import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
FEATURES = ["age", "income", "visits"]
_MODELS = tempfile.TemporaryDirectory(prefix="scorebeam-tests-")


def make_rows(count, seed=0, first_id=0):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "id": [f"c{number:05}" for number in range(first_id, first_id + count)],
            "age": rng.integers(18, 90, count).astype(float),
            "income": pa.array(rng.normal(50, 20, count).round(2), mask=rng.random(count) < 0.1),
            "visits": rng.integers(0, 30, count),
        }
    )


class Trees(NamedTuple):
    path: str
    booster: xgboost.Booster

    def expected(self, rows):
        """XGBoost's own predictions, by ID."""
        frame = rows.select(FEATURES).to_pandas().astype(float)
        scores = self.booster.inplace_predict(frame).tolist()
        return dict(zip(rows["id"].to_pylist(), scores, strict=True))


@functools.cache
def trees(seed=0):
    rows = make_rows(500, seed).select(FEATURES).to_pandas()
    labels = rows.age + rows.income.fillna(20) + 3 * rows.visits > 140
    settings = {"objective": "binary:logistic", "max_depth": 4, "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(rows, labels), 15)
    path = f"{_MODELS.name}/trees-{seed}.json"
    booster.save_model(path)
    return Trees(path, booster)


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def scores_in(folder):
    """The predictions by ID, each of which has to be there once."""
    table = pq.read_table(folder)
    scores = dict(zip(table["id"].to_pylist(), table["prediction"].to_pylist(), strict=True))
    assert len(scores) == table.num_rows
    return scores


def rejects_in(folder):
    files = sorted(Path(folder).glob("_rejects/*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def local_pipeline(*flags):
    return beam.Pipeline(FnApiRunner(), PipelineOptions(list(flags)))


def serialize_example(row):
    """With protobuf's own encoder. None is an absent feature."""
    example = _example_class()()
    for name, value in row.items():
        if value is None:
            continue
        values = value if isinstance(value, list) else [value]
        feature = example.features.feature[name]
        if not values or isinstance(values[0], str | bytes):
            feature.bytes_list.value.extend(v.encode() if isinstance(v, str) else v for v in values)
        else:
            kind = feature.float_list if isinstance(values[0], float) else feature.int64_list
            kind.value.extend(values)
    return example.SerializeToString()


def _example_class():
    from tensorflow.core.example.example_pb2 import Example

    return Example


def frame_record(record):
    def checksum(data):
        crc = google_crc32c.value(data)
        return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

    length = len(record).to_bytes(8, "little")
    return length + checksum(length) + record + checksum(record)


def write_tfrecord(path, rows):
    records = (row if isinstance(row, bytes) else serialize_example(row) for row in rows)
    path.write_bytes(b"".join(map(frame_record, records)))
    return path
