"""The examples, run as a user would run them."""

import runpy

import pandas as pd
import pytest
import tensorflow as tf
import xgboost

import scorebeam
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
CUSTOMERS = pd.read_csv(EXAMPLES / "churn/customers.csv", dtype={"customer_id": str})


def run_example(name, folder):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](folder)
    return pd.read_parquet(folder / "scored").sort_values("customer_id", ignore_index=True)


def plain_tensorflow(exports, rows):
    loaded = tf.saved_model.load(str(max(exports.iterdir())))
    signature = loaded.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    return signature(
        **{name: tf.constant(rows[name].tolist(), s.dtype) for name, s in specs.items()}
    )


def xgboost_scores():
    features = CUSTOMERS.drop(columns="customer_id").astype({"plan": "category"})
    return xgboost.Booster(model_file=EXAMPLES / "churn/trees.json").inplace_predict(features)


def test_train_forward_predict_and_rejoin(tmp_path):
    scored = run_example("estimator_pipeline", tmp_path)
    expected = plain_tensorflow(tmp_path / "model/export/scorebeam", CUSTOMERS)
    assert list(scored) == [*CUSTOMERS, "logistic"]
    assert list(scored.customer_id) == [key.decode() for key in expected["customer_id"].numpy()]
    assert list(scored.plan) == list(CUSTOMERS.plan)
    assert list(scored.logistic) == pytest.approx(expected["logistic"].numpy()[:, 0], abs=1e-5)


def test_trees_chained_into_an_estimator(tmp_path):
    scored = run_example("chained_models", tmp_path)
    expected = plain_tensorflow(tmp_path / "export", CUSTOMERS.assign(tree_score=xgboost_scores()))
    assert list(scored) == [
        "customer_id",
        "trees/prediction",
        "trees/predicted_class",
        "net/predictions",
    ]
    assert list(scored.customer_id) == list(CUSTOMERS.customer_id)
    assert list(scored["trees/prediction"]) == pytest.approx(xgboost_scores(), abs=1e-6)
    assert list(scored["net/predictions"]) == pytest.approx(
        expected["predictions"].numpy()[:, 0], abs=1e-4
    )


def test_the_bundled_models_side_by_side(tmp_path):
    models = {"trees": EXAMPLES / "churn/trees.json", "net": EXAMPLES / "churn/estimator"}
    job = {"model": models, "input": EXAMPLES / "churn/customers.csv", "output": tmp_path}
    scorebeam.score(**job, outputs=["trees/prediction", "trees/contributions", "net/logistic"])
    scored = pd.read_parquet(tmp_path)
    assert list(scored) == [
        "customer_id",
        "trees/prediction",
        "trees/contributions",
        "net/logistic",
    ]
    assert list(scored["trees/prediction"]) == pytest.approx(xgboost_scores(), abs=1e-6)
    assert scored["trees/prediction"].corr(scored["net/logistic"]) > 0.9
