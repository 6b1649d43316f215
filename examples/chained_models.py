"""Feeds a tree model's prediction to an Estimator, in one read, with the key kept through both.

    python examples/chained_models.py out/chained

The same job as a command:

    scorebeam score --model trees=examples/churn/trees.json --model net=out/chained/export \\
        --bind tree_score=trees/prediction --input examples/churn/customers.csv --output ...
"""

import sys
from pathlib import Path

import pandas as pd
import tensorflow as tf

import scorebeam
from scorebeam.models import estimator

CHURN = Path(__file__).parent / "churn"


def input_fn():
    rows = pd.read_csv(CHURN / "customers.csv", dtype={"customer_id": str})
    rows["tree_score"] = scorebeam.load_model(CHURN / "trees.json").predict(rows)["prediction"]
    spend_at_risk = rows.tree_score * rows.monthly_spend
    return tf.data.Dataset.from_tensor_slices((dict(rows), spend_at_risk)).repeat(20).batch(100)


def main(folder):
    columns = [tf.feature_column.numeric_column(name) for name in ["tree_score", "monthly_spend"]]
    net = estimator.DNNRegressor([16], columns, folder / "model").train(input_fn)
    estimator.forward_features(net, "customer_id").export_saved_model(folder / "export")

    scorebeam.score(
        model={"trees": CHURN / "trees.json", "net": folder / "export"},
        bind={"tree_score": "trees/prediction"},
        input=CHURN / "customers.csv",
        output=folder / "scored",
        overwrite=True,
    )
    print(pd.read_parquet(folder / "scored").head())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
