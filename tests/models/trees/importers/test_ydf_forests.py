"""YDF's random forests on our kernel give the very bits that YDF gives."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import ydf

from scorebeam.models.loading import load_model
from scorebeam.models.trees.importers.ydf import importer, trees
from scorebeam.models.trees.kernels.forest_kernel import ForestKernel

FOREST = ydf.RandomForestLearner


def make_rows(random, count, categories=True):
    """Few labels are saved as a bitmap, and a few out of many as a list, with codes past 127."""
    rows = {name: random.normal(size=count).round(1).astype(np.float32) for name in ("a", "b")}
    rows["a"][random.random(count) < 0.1] = np.nan
    if categories:
        rows["flag"] = random.random(count) < 0.3
        for labels in 7, 8, 200:
            codes = random.integers(labels - 1, size=count).astype(str)
            rows[f"of_{labels}"] = np.where(random.random(count) < 0.1, "", codes)
    return rows


def as_table(rows):
    return pa.table(
        {n: pa.array(v, mask=v == "" if v.dtype.kind == "U" else None) for n, v in rows.items()}
    )


def train(path, random, classes, learner=FOREST, categories=True, **settings):
    rows = make_rows(random, 800, categories)
    y = np.nan_to_num(rows["a"], nan=2) + rows["b"] + random.normal(size=800)
    if categories:
        y += rows["flag"] + (rows["of_8"] < "3") + np.char.endswith(rows["of_200"], "7")
    rows["y"] = y.argsort().argsort() * classes // len(y) if classes else y
    if "weights" in settings:
        rows["weight"] = random.uniform(0.1, 3, len(y))
    task = ydf.Task.CLASSIFICATION if classes else ydf.Task.REGRESSION
    settings = {"task": task, "min_vocab_frequency": 1, "num_threads": 1} | settings
    trained = learner("y", **settings).train(rows, verbose=0)
    trained.save(str(path))
    return trained


def unseen_rows(random, categories=True):
    rows = make_rows(random, 1500, categories)
    rows["b"] += np.float32(0.05) * (random.random(1500) < 0.5)  # Onto the thresholds.
    rows["b"][:3] = np.inf, -np.inf, np.nan
    if categories:
        rows["of_8"][3:30] = "new"
    return rows


def assert_same(model, trained, rows, **how):
    scored = model.predict(as_table(rows))
    assert scored["prediction"].to_pylist() == trained.predict(rows, **how).tolist()
    if trained.task() == ydf.Task.CLASSIFICATION:
        assert scored["predicted_class"].to_pylist() == trained.predict_class(rows, **how).tolist()
    return scored


@pytest.mark.parametrize("categories", [True, False])
@pytest.mark.parametrize("classes", [0, 2, 5])
@pytest.mark.parametrize("seed", range(4))
def test_any_forest_gives_ydfs_scores_classes_and_leaves(tmp_path, seed, classes, categories):
    random = np.random.default_rng([seed, classes])
    settings = {
        "num_trees": int(random.choice([2, 6, 14, 30])),  # Even, so that votes tie.
        "max_depth": int(random.choice([3, 16, -1])),
        "min_examples": int(random.choice([1, 5])),
        "categorical_algorithm": str(random.choice(["CART", "RANDOM"])),
        "honest": seed == 3,
    }
    settings |= {"winner_take_all": seed % 2 == 0} if classes else {}
    settings |= {"weights": "weight"} if seed == 1 else {}
    trained = train(tmp_path, random, classes, categories=categories, **settings)
    outputs = ["prediction", "leaves", *["predicted_class"] * bool(classes)]
    model, rows = load_model(tmp_path, outputs=outputs), unseen_rows(random, categories)
    assert model.describe()["engine"] == "scorebeam"
    leaves = assert_same(model, trained, rows)["leaves"].to_pylist()
    unused = {"y": np.zeros(len(leaves), int), "weight": np.ones(len(leaves))}
    assert leaves == trained.predict_leaves(rows | unused).tolist()


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize(
    ("learner", "settings", "engine"),
    [
        (ydf.CartLearner, {}, "scorebeam"),
        (FOREST, {"num_trees": 3, "max_depth": 1}, "scorebeam"),
        (FOREST, {"num_trees": 3, "pure_serving_model": True}, "scorebeam"),
        (FOREST, {"num_trees": 3, "split_axis": "SPARSE_OBLIQUE"}, "ydf"),
        (FOREST, {"num_trees": 3, "discretize_numerical_columns": True}, "ydf"),
        (FOREST, {"num_trees": 14, "missing_value_policy": "LOCAL_IMPUTATION"}, "ydf"),
    ],
)
def test_the_kernel_takes_the_forests_that_it_covers(tmp_path, learner, settings, engine, classes):
    random = np.random.default_rng(0)
    trained = train(tmp_path, random, classes, learner, **settings)
    model = load_model(tmp_path, verify=True)
    assert model.describe()["engine"] == engine
    is_slow = not trained.list_compatible_engines()
    assert_same(model, trained, unseen_rows(random), use_slow_engine=is_slow)


@pytest.mark.parametrize("settings", [{}, {"weights": "weight"}, {"honest": True}])
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_contributions_are_ydfs(tmp_path, classes, settings):
    random = np.random.default_rng(0)
    trained = train(tmp_path, random, classes, num_trees=4, max_depth=7, **settings)
    model, rows = load_model(tmp_path, outputs=["contributions"]), make_rows(random, 100)
    assert model.describe()["engine"] == "scorebeam"
    values, bias = trained.predict_shap(rows)
    values = [values[name] for name in model.describe()["feature_order"]]
    ours = np.array(model.predict(as_table(rows))["contributions"].to_pylist())
    np.testing.assert_allclose(ours[..., :-1], np.stack(values, axis=-1), atol=1e-5)
    sums = ours.sum(axis=-1)[:, 1] if classes == 2 else ours.sum(axis=-1)
    np.testing.assert_allclose(sums, trained.predict(rows), atol=1e-5)
    if not settings:  # Otherwise YDF's bias does not make its values add up to its prediction.
        np.testing.assert_allclose(ours[0, ..., -1], bias, atol=1e-5)


def test_compressed_prefixed_and_sharded_files(tmp_path):
    random = np.random.default_rng(0)
    trained = train(sharded := tmp_path / "sharded", random, 3, num_trees=3)
    whole = (sharded / "nodes-00000-of-00001").read_bytes()
    second = 12 + int.from_bytes(whole[8:12], "little")  # Within the first tree.
    (sharded / "nodes-00000-of-00001").unlink()
    (sharded / "nodes-00000-of-00002").write_bytes(whole[:second])
    (sharded / "nodes-00001-of-00002").write_bytes(whole[:8] + whole[second:])
    with open(sharded / "random_forest_header.pb", "ab") as header:
        header.write(b"\x08\x02")  # num_node_shards is 2.
    trained.set_node_format(ydf.NodeFormat.BLOB_SEQUENCE_GZIP)
    trained.save(str(tmp_path / "gzip"), ydf.ModelIOOptions(file_prefix="own_"))
    for path in sharded, tmp_path / "gzip":
        model = load_model(path, verify=True)
        assert model.describe()["engine"] == "scorebeam"
        assert_same(model, trained, unseen_rows(random))


@pytest.mark.parametrize(
    ("settings", "takes_over"), [({}, True), ({"split_axis": "SPARSE_OBLIQUE"}, False)]
)
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_ydf_scores_until_the_rows_repay_the_kernel(
    tmp_path, monkeypatch, classes, settings, takes_over
):
    random, batches, margins = np.random.default_rng(0), [], ForestKernel.margins
    monkeypatch.setattr(ForestKernel, "margins", lambda *a: batches.append(a[1]) or margins(*a))
    monkeypatch.setattr(importer, "_START_UP_BYTES", 200_000)
    trained = train(tmp_path / "model", random, classes, num_trees=14, max_depth=5, **settings)
    model, rows = load_model(tmp_path / "model"), unseen_rows(random)
    facts = model.describe()
    assert facts["engine"] == "ydf, then scorebeam"
    shutil.rmtree(tmp_path / "model")
    before = assert_same(model, trained, rows)
    assert not batches
    assert assert_same(model, trained, rows) == before
    assert [len(batch) for batch in batches[-1:]] == [1500] * takes_over
    assert model.describe() == facts


def test_a_forest_with_too_many_sets_of_categories_is_left_to_ydf(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "_MOST_FLIPS", 10)
    random = np.random.default_rng(0)
    trained = train(tmp_path, random, 2, num_trees=3)
    model = load_model(tmp_path, verify=True)
    assert model.describe()["engine"] == "ydf"
    assert_same(model, trained, unseen_rows(random))
