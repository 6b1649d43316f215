"""EXPORT INPUT OUTPUT: tfx-bsl's RunInference from TFRecord to Parquet.

It uses the classification signature, which it runs several times faster than `predict`.
"""

import sys

import apache_beam as beam
import pyarrow as pa
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tfx_bsl.public.beam import RunInference
from tfx_bsl.public.proto.model_spec_pb2 import InferenceSpecType, SavedModelSpec


def as_row(log):
    [example] = log.classify_log.request.input.example_list.examples
    [result] = log.classify_log.response.result.classifications
    key = example.features.feature["id"].bytes_list.value[0]
    return {"id": key.decode(), "logistic": result.classes[1].score}


def main(export, source, output):
    spec = SavedModelSpec(model_path=export, signature_name=["classification"])
    with beam.Pipeline(FnApiRunner()) as pipeline:
        (
            pipeline
            | beam.io.ReadFromTFRecord(source)
            | RunInference(InferenceSpecType(saved_model_spec=spec))
            | beam.Map(as_row)
            | beam.io.WriteToParquet(
                output, pa.schema({"id": pa.string(), "logistic": pa.float32()})
            )
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
