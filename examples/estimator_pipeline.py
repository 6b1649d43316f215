"""Trains an Estimator, forwards its key, scores rows on Beam and joins the scores back to them.

python examples/estimator_pipeline.py out/estimator
"""

import sys
from pathlib import Path

import apache_beam as beam
import pandas as pd
import tensorflow as tf
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from scorebeam.models import estimator
from scorebeam.transforms import Predict, ReadBatches, Rejoin, WriteBatches

CUSTOMERS = Path(__file__).parent / "churn" / "customers.csv"


def input_fn():
    rows = pd.read_csv(CUSTOMERS, dtype={"customer_id": str})
    calls_often = (rows.support_calls > 1).astype(int)
    return tf.data.Dataset.from_tensor_slices((dict(rows), calls_often)).repeat(5).batch(100)


def main(folder):
    columns = [tf.feature_column.numeric_column(name) for name in ["age", "monthly_spend"]]
    model = estimator.DNNClassifier([16, 8], columns, folder / "model").train(input_fn)
    keyed = estimator.forward_features(model, "customer_id")

    with beam.Pipeline(FnApiRunner()) as pipeline:
        rows = pipeline | ReadBatches(CUSTOMERS)
        scores = rows | Predict(keyed, outputs=["logistic"], key="customer_id")
        (rows, scores) | Rejoin("customer_id") | WriteBatches(folder / "scored", overwrite=True)
    print(pd.read_parquet(folder / "scored").head())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
