"""MODEL INPUT OUTPUT: Polars reads and writes, and XGBoost predicts, both on every core.

Commas separate several models. With `-` for the model it only reads and writes, which is the floor
for any scorer. Polars has no TFRecord: TensorFlow reads that, and writes what tfx-bsl serializes.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

_RECORDS_AT_ONCE = 16_384


def read(source: Path) -> pl.DataFrame:
    readers = {".csv": pl.read_csv, ".gz": pl.read_csv, ".jsonl": pl.read_ndjson}
    readers |= {".avro": pl.read_avro, ".tfrecord": _read_tfrecord}
    return readers.get(source.suffix, pl.read_parquet)(source)


def write(rows: pl.DataFrame, output: Path, *by_model: np.ndarray) -> None:
    columns = {}
    for suffix, scores in zip(["", *range(2, len(by_model) + 1)], by_model, strict=True):
        columns[f"prediction{suffix}"] = scores
        columns[f"predicted_class{suffix}"] = (scores > 0.5).astype(int)
    result = rows.select("id", **columns)
    kind = output.suffix[1:].replace("jsonl", "ndjson")
    getattr(pl.DataFrame, f"write_{kind}", _write_tfrecord)(result.rechunk(), output)


def as_matrix(features: pl.DataFrame) -> object:
    if pl.String in features.dtypes:
        return features.to_arrow().to_pandas(strings_to_categorical=True)
    return features.cast(pl.Float32).to_numpy(order="c")


def _read_tfrecord(source: Path) -> pl.DataFrame:
    import tensorflow as tf

    spec = {"id": tf.io.FixedLenFeature([], tf.int64)}
    spec |= {f"f{index}": tf.io.FixedLenFeature([], tf.float32, np.nan) for index in range(50)}
    records = tf.data.TFRecordDataset(str(source), buffer_size=2**22).batch(_RECORDS_AT_ONCE)
    parsed = records.map(lambda batch: tf.io.parse_example(batch, spec), tf.data.AUTOTUNE)
    return pl.concat(pl.DataFrame(batch) for batch in parsed.as_numpy_iterator()).select(*spec)


def _write_tfrecord(result: pl.DataFrame, output: Path) -> None:
    import tensorflow as tf
    from tfx_bsl.coders.example_coder import RecordBatchToExamples

    with tf.io.TFRecordWriter(str(output)) as writer:
        for batch in result.select(pl.all().repeat_by(1)).to_arrow().to_batches(_RECORDS_AT_ONCE):
            for record in RecordBatchToExamples(batch):
                writer.write(record)


def main(model: str, source: Path, output: Path) -> None:
    rows = read(source)
    if model == "-":
        scores = [rows[:, 1].to_numpy()]
    else:
        import xgboost

        matrix = as_matrix(rows.drop("id"))
        scores = [xgboost.Booster(model_file=m).inplace_predict(matrix) for m in model.split(",")]
    write(rows, output, *scores)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
