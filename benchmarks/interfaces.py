"""INTERFACE MODEL INPUT OUTPUT: the tree job through scorebeam's Python interfaces."""

import sys


def function(model, source, output):
    import scorebeam

    scorebeam.score(model=model, input=source, output=output, key="id")


def transforms(model, source, output):
    from scorebeam.transforms import Predict, ReadBatches, WriteBatches

    predict = Predict(model, key="id")
    with _pipeline() as pipeline:
        pipeline | ReadBatches(source, needed_by=predict) | predict | WriteBatches(output)


def dicts(model, source, output):
    """Only `Predict` is ours, in the place of RunInference."""
    import apache_beam as beam
    import pyarrow as pa

    from scorebeam.transforms import Predict

    schema = pa.schema({"id": pa.int64(), "prediction": pa.float32()})
    with _pipeline() as pipeline:
        rows = pipeline | beam.io.ReadFromParquet(source)
        (
            rows
            | Predict(model, key="id", outputs=["prediction"])
            | beam.io.WriteToParquet(output, schema)
        )


def _pipeline():
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    return beam.Pipeline(FnApiRunner(), PipelineOptions(["--direct_num_workers=0"]))


if __name__ == "__main__":
    {"function": function, "transforms": transforms, "dicts": dicts}[sys.argv[1]](*sys.argv[2:])
