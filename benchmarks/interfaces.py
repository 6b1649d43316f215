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
    from scorebeam.transforms import Predict

    _through_dicts(source, Predict(model, key="id", outputs=["prediction"]), output)


def dicts_alone(model, source, output):
    """The floor: Beam makes the dicts and writes them, and nothing scores them."""
    import apache_beam as beam

    _through_dicts(source, beam.Map(lambda row: {"id": row["id"], "prediction": 0.5}), output)


def _through_dicts(source, step, output):
    import apache_beam as beam
    import pyarrow as pa

    schema = pa.schema({"id": pa.int64(), "prediction": pa.float32()})
    with _pipeline() as pipeline:
        pipeline | beam.io.ReadFromParquet(source) | step | beam.io.WriteToParquet(output, schema)


def _pipeline():
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    return beam.Pipeline(FnApiRunner(), PipelineOptions(["--direct_num_workers=0"]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
