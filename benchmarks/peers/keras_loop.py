"""EXPORT INPUT OUTPUT: a loop that feeds Parquet columns to a signature of raw tensors."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf


def main(export, source, output):
    loaded = tf.saved_model.load(export)
    signature = loaded.signatures["serving_default"]
    names = list(signature.structured_input_signature[1])
    schema = pa.schema({"id": pa.string(), "score": pa.float32()})
    with pq.ParquetWriter(output, schema) as writer:
        for batch in pq.ParquetFile(source).iter_batches(8192, columns=["id", *names]):
            [scores] = signature(**{n: batch[n].to_numpy()[:, None] for n in names}).values()
            writer.write(pa.record_batch([batch["id"], scores.numpy()[:, 0]], schema))


if __name__ == "__main__":
    main(*sys.argv[1:])
