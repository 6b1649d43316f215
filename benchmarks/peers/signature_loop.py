"""EXPORT INPUT OUTPUT: a loop that turns Parquet batches into Examples and calls the signature."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from tfx_bsl.coders.example_coder import RecordBatchToExamples


def as_lists(column):
    values = column.cast(pa.large_binary()) if column.type == pa.string() else column
    return pa.LargeListArray.from_arrays(np.arange(len(column) + 1), values)


def main(export, source, output):
    loaded = tf.saved_model.load(export)
    schema = pa.schema({"id": pa.string(), "logistic": pa.float32()})
    with pq.ParquetWriter(output, schema) as writer:
        for batch in pq.ParquetFile(source).iter_batches(8192):
            lists = pa.record_batch(list(map(as_lists, batch.columns)), batch.schema.names)
            outputs = loaded.signatures["predict"](tf.constant(RecordBatchToExamples(lists)))
            writer.write(pa.record_batch([batch["id"], outputs["logistic"].numpy()[:, 0]], schema))


if __name__ == "__main__":
    main(*sys.argv[1:])
