"""What training learns and saves, with XGBoost and scikit-learn as the oracles."""

import json
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from sklearn import datasets, metrics

import scorebeam
from scorebeam import train

TESTS = Path(__file__).parents[2]


def make_frame(rows, seed=0, shops=300):
    random = np.random.default_rng(seed)
    x, count = random.normal(size=rows), random.integers(0, 20, rows)
    colour, shop = random.integers(0, 4, rows), random.integers(0, shops, rows)
    amount = x * (colour % 2) + count / 10 + shop % 2 + random.normal(size=rows) / 3
    frame = pd.DataFrame(
        {
            "x": np.where(random.random(rows) < 0.1, np.nan, x),
            "count": count,
            "colour": pd.Categorical.from_codes(colour - 1, ["blue", "green", "red"]),
            "shop": pd.Categorical(shop * 7 - 50),
        }
    )
    grade = np.array(["low", "mid", "high"])[np.digitize(amount, [1, 2])]
    return frame, {"amount": amount, "answer": np.where(amount > 1.5, "yes", "no"), "grade": grade}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def predictions(path, rows, **options):
    return np.array(scorebeam.load_model(path, **options).predict(rows)["prediction"].to_pylist())


@pytest.mark.parametrize(
    ("label", "classes"),
    [("amount", None), ("answer", ["no", "yes"]), ("grade", ["high", "low", "mid"])],
)
def test_xgboost_and_scoring_give_the_scores_that_training_saw(path, label, classes):
    frame, labels = make_frame(3000)
    truth = labels[label]
    summary = train(input=frame.assign(y=truth), label="y", output=path, num_trees=15)
    assert (summary["classes"], summary["categorical"]) == (classes, ["colour", "shop"])
    ours = predictions(path, frame)
    loss = metrics.log_loss if classes else metrics.root_mean_squared_error
    assert loss(truth, ours) == pytest.approx(summary["training_loss"], rel=1e-5)

    booster = xgboost.Booster(model_file=path)
    recoded = frame.assign(colour=frame.colour.cat.reorder_categories(["red", "blue", "green"]))
    rows = xgboost.DMatrix(recoded, enable_categorical=True)
    np.testing.assert_allclose(booster.predict(rows), ours, atol=1e-6)
    reasons = booster.predict(rows, pred_contribs=True).sum(axis=-1)
    np.testing.assert_allclose(reasons, booster.predict(rows, output_margin=True), atol=1e-5)
    gains = booster.get_score(importance_type="total_gain")
    shares = {name: gain / sum(gains.values()) for name, gain in gains.items()}
    assert summary["importances"] == pytest.approx(shares, rel=1e-4)
    if classes:
        assert set(scorebeam.load_model(path).predict(frame)["predicted_class"].to_pylist()) == {
            *classes
        }


@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic", "multi:softprob"])
def test_with_few_distinct_values_the_trees_are_xgboosts(path, objective):
    frame, labels = make_frame(2000)
    frame = frame[["x", "count"]].round(1)
    classes = {"reg:squarederror": 0, "binary:logistic": 2, "multi:softprob": 3}[objective]
    y = np.digitize(labels["amount"], [1, 2][: classes - 1]) if classes else labels["amount"]
    weight = np.random.default_rng(1).uniform(0, 2, len(frame))
    train(
        input=frame.assign(y=y, w=weight),
        label="y",
        weight="w",
        output=path,
        objective="multiclass" if classes == 3 else None,
        num_trees=8,
        max_depth=4,
        learning_rate=0.3,
        l1=0.5,
        l2=3,
        tree_complexity=0.4,
        min_node_weight=5,
    )
    base_score = json.loads(path.read_text())["learner"]["learner_model_param"]["base_score"]
    settings = {"objective": objective, "base_score": json.loads(base_score), "max_depth": 4}
    settings |= {"eta": 0.3, "alpha": 0.5, "lambda": 3, "gamma": 0.4, "min_child_weight": 5}
    rows = xgboost.DMatrix(frame, y, weight=weight)
    booster = xgboost.train(settings | {"num_class": 3 * (classes == 3)}, rows, 8)
    np.testing.assert_allclose(predictions(path, frame), booster.predict(rows), atol=1e-5)
    if classes < 3:
        assert json.loads(base_score) == pytest.approx([np.average(y, weights=weight)])


def test_breast_cancer_is_learned_as_well_as_by_tensorflows_trees(path):
    original = json.loads((TESTS / "fixtures/tf114_gtflow_breast_cancer/quality.json").read_text())
    given = original["settings"]
    frame = datasets.load_breast_cancer(as_frame=True).frame
    order = np.random.RandomState(given["split_seed"]).permutation(len(frame))
    test, rest = frame.iloc[order[: given["test_rows"]]], frame.iloc[order[given["test_rows"] :]]
    same = {"num_trees": given["count"], "max_depth": given["depth"], "l2": given["l2"]}
    train(input=rest, label="target", output=path, learning_rate=given["learning_rate"], **same)
    loss = metrics.log_loss(test.target, predictions(path, test))
    assert loss <= original["log_loss"] + 0.02


def test_the_seed_decides_the_model_and_threads_do_not(path):
    frame, labels = make_frame(80_000)
    rows, scores = frame.assign(y=labels["answer"]), []
    sampled = {"row_fraction": 0.5, "feature_fraction": 0.5, "num_trees": 6}
    for workers, seed in (1, 0), (3, 0), (1, 1):
        train(input=rows, label="y", output=path, workers=workers, seed=seed, **sampled)
        scores.append(predictions(path, frame))
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-6)
    assert np.abs(scores[0] - scores[2]).max() > 0.01
    share = (rows.y == "yes").mean()
    first = json.loads(path.read_text())["learner"]["gradient_booster"]["model"]["trees"][0]
    assert first["sum_hessian"][0] == pytest.approx(40_000 * share * (1 - share), rel=0.02)
    assert (
        len(
            {
                f
                for f, c in zip(first["split_indices"], first["left_children"], strict=True)
                if c > 0
            }
        )
        <= 2
    )


def test_early_stopping_records_the_best_round_and_scoring_uses_it(path):
    (frame, labels), (unseen, truth) = make_frame(400, shops=30), make_frame(400, seed=1, shops=40)
    summary = train(
        input=frame.assign(y=labels["answer"]),
        validation=unseen.assign(y=truth["answer"]),
        label="y",
        output=path,
        learning_rate=0.5,
        early_stopping=4,
    )
    losses, best = summary["validation_losses"], summary["rounds"]
    assert (best - 1, best + 4) == (np.argmin(losses), len(losses))
    assert xgboost.Booster(model_file=path).best_iteration == best - 1
    for rounds, expected in (None, losses[best - 1]), (0, losses[-1]):
        scores = predictions(path, unseen, rounds=rounds)
        assert metrics.log_loss(truth["answer"], scores) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("wrap", [pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
def test_awkward_values_keep_their_meaning(path, wrap):
    x = [-np.inf, -1e300, -1.0, 0.0, 1e-45, 3.0, np.inf, None]
    towns = ["Zürich", "東京", "", 'a"b', None]
    pairs = [(i, j) for i in range(len(x)) for j in range(len(towns))]
    y = [max(i, 1) * 3 % 7.5 + j * 10 for i, j in pairs]
    rows = wrap({"x": [x[i] for i, _ in pairs], "town": [towns[j] for _, j in pairs], "y": y})
    exact = {"learning_rate": 1, "l2": 0, "max_depth": 12, "num_trees": 50}
    train(input=rows, label="y", output=path, **exact)
    np.testing.assert_allclose(predictions(path, rows), y, atol=1e-4)
    xgboost.Booster(model_file=path)


def test_xgboost_finds_categories_that_are_not_ascii(path):
    towns = pa.array(["Zug", "Zürich", "Århus", "東京", "aa", "a"] * 5).dictionary_encode()
    rows = pa.table({"town": towns})
    train(
        input=rows.append_column("y", towns.indices), label="y", objective="regression", output=path
    )
    theirs = xgboost.Booster(model_file=path).predict(
        xgboost.DMatrix(rows, enable_categorical=True)
    )
    np.testing.assert_allclose(theirs, predictions(path, rows), atol=1e-6)
    np.testing.assert_allclose(theirs, towns.indices, atol=0.01)


def test_with_nothing_to_split_on_the_model_is_the_mean(path):
    rows = pa.table({"x": [1, 1, 1, 1], "y": [True, True, True, False]})
    summary = train(input=rows, label="y", output=path)
    assert "predicts a constant" in summary["notes"][0]
    assert scorebeam.load_model(path).predict(rows).to_pylist()[0] == {
        "prediction": pytest.approx(0.75),
        "predicted_class": True,
    }
    assert xgboost.Booster(model_file=path).inplace_predict(np.ones((1, 1))) == pytest.approx(0.75)


def test_a_model_saved_by_the_first_release_still_loads():
    saved = TESTS / "models/boosting/saved"
    expected = pa.Table.from_pylist(json.loads((saved / "0.1.0.expected.json").read_text()))
    found = scorebeam.load_model(saved / "0.1.0.json").predict(expected)
    np.testing.assert_allclose(
        found["prediction"].to_pylist(), expected["prediction"].to_pylist(), atol=1e-6
    )
    assert found["predicted_class"] == expected["predicted_class"]


@pytest.mark.parametrize("seed", range(3))
def test_a_useless_feature_with_many_categories_does_not_win_by_chance(path, seed):
    random = np.random.default_rng(seed)
    shop, x = random.integers(40, size=4000), random.normal(size=4000)
    y = random.normal(size=40)[shop] + x + random.normal(size=4000) / 2
    frame = pd.DataFrame({"shop": shop, "x": x, "noise": random.integers(500, size=4000), "y": y})
    errors = []
    for features in ["shop", "x"], ["shop", "x", "noise"]:
        categorical = [name for name in features if name != "x"]
        settings = {"features": features, "categorical": categorical, "num_trees": 40}
        train(input=frame[:2000], label="y", output=path, **settings)
        errors.append(metrics.root_mean_squared_error(y[2000:], predictions(path, frame[2000:])))
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("categories", [2, 20])
def test_categories_that_only_matter_together_are_learned(path, categories):
    a, b = np.random.default_rng(0).integers(categories, size=(2, 4000))
    frame = pd.DataFrame({"a": a.astype(str), "b": b.astype(str), "y": (a + b) % 2})
    assert train(input=frame, label="y", output=path, num_trees=50)["training_loss"] < 0.1


@pytest.mark.parametrize("classes", [3, 6])
def test_the_documented_learning_rate_takes_lightgbms_steps(path, classes):
    frame, labels = make_frame(4000)
    frame = frame[["x", "count"]].round(1)
    y = labels["amount"].argsort().argsort() * classes // len(frame)
    settings = {"objective": "multiclass", "max_depth": 2}
    ours = settings | {"learning_rate": 0.1 * 2 * (classes - 1) / classes, "l2": 0}
    train(input=frame.assign(y=y), label="y", output=path, num_trees=8, **ours)
    settings |= {"num_class": classes, "min_data_in_bin": 1, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(settings | {"min_data_in_leaf": 1}, lightgbm.Dataset(frame, y), 8)
    assert np.abs(predictions(path, frame) - booster.predict(frame)).mean() < 1e-3
