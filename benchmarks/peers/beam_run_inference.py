"""MODEL INPUT OUTPUT: Beam's RunInference over Parquet, with a keyed, batched XGBoost handler."""

import sys

import apache_beam as beam
import numpy as np
import pyarrow as pa
import xgboost
from apache_beam.ml.inference.base import KeyedModelHandler, ModelHandler, RunInference
from apache_beam.runners.portability.fn_api_runner import FnApiRunner


class BatchedXGBoost(ModelHandler):
    """Beam's own XGBoost handler calls `predict` for each element, which is far slower."""

    def __init__(self, path):
        super().__init__()
        self._path = path

    def load_model(self):
        return xgboost.Booster({"nthread": 1}, model_file=self._path)

    def run_inference(self, batch, model, inference_args=None):
        return model.inplace_predict(np.stack(batch)).tolist()

    def batch_elements_kwargs(self):
        return {"min_batch_size": 4096, "max_batch_size": 4096}


def keyed(row):
    return row.pop("id"), np.array(list(row.values()), np.float32)


def main(model, source, output):
    schema = pa.schema({"id": pa.int64(), "prediction": pa.float32()})
    with beam.Pipeline(FnApiRunner()) as pipeline:
        (
            pipeline
            | beam.io.ReadFromParquet(source)
            | beam.Map(keyed)
            | RunInference(KeyedModelHandler(BatchedXGBoost(model)))
            | beam.MapTuple(lambda key, score: {"id": key, "prediction": score})
            | beam.io.WriteToParquet(output, schema)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
