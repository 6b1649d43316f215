"""INTERFACE PATH PATH OUTPUT: a job through one of scorebeam's Python interfaces."""

import sys


def function(model, source, output):
    import scorebeam

    scorebeam.score(model=model, input=source, output=output, key="id")


def transforms(model, source, output):
    from scorebeam.transforms import Predict, ReadBatches, WriteBatches

    predict = Predict(model, key="id")
    with _pipeline() as pipeline:
        pipeline | ReadBatches(source, needed_by=predict) | predict | WriteBatches(output)


def evaluate_function(model, source, output):
    import scorebeam

    scorebeam.evaluate(model=model, input=source, label="label", output=output)


def evaluate_transforms(model, source, output):
    import apache_beam as beam

    from scorebeam.transforms import Predict, ReadBatches
    from scorebeam.transforms.evaluate import Evaluate
    from scorebeam.transforms.evaluation.candidate import Candidate
    from scorebeam.transforms.evaluation.evaluator import Evaluator

    task, predict = "classification", Predict(model, key="id", forward="label")
    scores = Candidate(name="model", column="prediction", width=1, task=task, classes=("0", "1"))
    unused = {"weight": None, "slices": (), "key": (), "custom": {}, "joined": False}
    evaluator = Evaluator(candidates=(scores,), task=task, label="label", **unused)

    def save(summed):
        ((totals,),) = summed.totals.values()
        with open(output, "w") as file:
            print(totals.metrics({}), file=file)

    with _pipeline() as pipeline:
        batches = pipeline | ReadBatches(source, needed_by=predict) | predict
        batches | Evaluate(evaluator) | beam.Map(save)


def rejoin_function(source, predictions, output):
    import scorebeam

    scorebeam.rejoin(input=source, predictions=predictions, output=output, key="id")


def rejoin_transforms(source, predictions, output):
    from scorebeam.transforms import ReadBatches, Rejoin, WriteBatches

    with _pipeline() as pipeline:
        inputs = pipeline | "Inputs" >> ReadBatches(source)
        scores = pipeline | "Predictions" >> ReadBatches(predictions)
        (inputs, scores) | Rejoin("id") | WriteBatches(output)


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
