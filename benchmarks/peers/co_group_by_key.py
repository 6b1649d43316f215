"""INPUT PREDICTIONS OUTPUT: the join that Beam's documentation teaches."""

import sys

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
from apache_beam.runners.portability.fn_api_runner import FnApiRunner


def main(inputs, predictions, output):
    schema = pa.unify_schemas([pq.read_schema(inputs), pq.read_schema(predictions)])
    with beam.Pipeline(FnApiRunner()) as pipeline:
        sides = [
            pipeline
            | f"Read {index}" >> beam.io.ReadFromParquet(path)
            | f"Key {index}" >> beam.Map(lambda row: (row["id"], row))
            for index, path in enumerate([inputs, predictions])
        ]
        (
            sides
            | beam.CoGroupByKey()
            | beam.FlatMapTuple(lambda _, both: [a | b for a in both[0] for b in both[1]])
            | beam.io.WriteToParquet(output, schema)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
