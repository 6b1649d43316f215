"""One small model of every kind, with the scores that its own library gives."""

import functools
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FIXTURES = Path(__file__).parents[1] / "fixtures"
NUMBERS = ["age", "visits"]
_FOLDER = tempfile.TemporaryDirectory(prefix="scorebeam-kinds-")


class Case(NamedTuple):
    path: Path
    rows: pa.Table
    engine: str
    output: str
    expected: np.ndarray


def xgboost(frame, labels, path, linear=False):
    from xgboost import XGBClassifier

    settings = {"booster": "gblinear"} if linear else {"enable_categorical": True}
    frame = frame[NUMBERS] if linear else frame
    trained = XGBClassifier(n_estimators=5, n_jobs=1, **settings).fit(frame, labels)
    path.write_bytes(trained.get_booster().save_raw("json"))
    return trained.predict_proba(frame)


def lightgbm(frame, labels, path, **settings):
    from lightgbm import LGBMClassifier

    trained = LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1, **settings).fit(frame, labels)
    trained.booster_.save_model(path)
    return trained.predict_proba(frame)


def sklearn(frame, labels, path):
    from sklearn.ensemble import RandomForestClassifier
    from skops.io import dump

    dump(trained := RandomForestClassifier(5, random_state=0).fit(frame[NUMBERS], labels), path)
    return trained.predict_proba(frame[NUMBERS])


class SquareLink:
    def inverse(self, margins):
        return margins**2


def sklearn_with_own_link(frame, labels, path):
    from sklearn.ensemble import HistGradientBoostingRegressor

    trained = HistGradientBoostingRegressor(max_iter=5).fit(frame, labels)
    trained._loss.link = SquareLink()
    path.write_bytes(pickle.dumps(trained))
    return trained.predict(frame)


def catboost(frame, labels, path, categories=None, **settings):
    from catboost import CatBoostClassifier

    frame = frame if categories else frame[NUMBERS]
    trained = CatBoostClassifier(
        5, cat_features=categories, thread_count=1, allow_writing_files=False, **settings
    )
    trained.fit(frame, labels, verbose=False).save_model(str(path))
    return trained.predict_proba(frame)


def ydf(frame, labels, path, learner="GradientBoostedTreesLearner", **settings):
    import ydf

    frame = frame.astype({"plan": str}).assign(label=labels)
    untrained = getattr(ydf, learner)("label", num_trees=5, num_threads=1, **settings)
    trained = untrained.train(frame, verbose=0)
    trained.save(str(path))
    return trained.predict(frame)


def onnx(frame, labels, path, linear=False):
    from onnxruntime import InferenceSession
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    numbers = frame[NUMBERS].astype(np.float32)
    if linear:
        columns = make_column_transformer(("passthrough", NUMBERS))
        estimator = make_pipeline(columns, LogisticRegression())
    else:  # The kernel takes a graph of one input.
        estimator, numbers = RandomForestClassifier(5, random_state=0), numbers[["age"]]
    graph = to_onnx(estimator.fit(numbers, labels), numbers, options={"zipmap": False})
    path.write_bytes(graph.SerializeToString())
    feeds = {name: numbers[[name]].to_numpy() for name in numbers}
    return InferenceSession(path).run(["probabilities"], feeds)[0]


def own(frame, labels, path):
    path.write_text("SLOPE 0.5")
    return 0.5 * frame.age


TRAINED = {
    "xgboost": (xgboost, "scorebeam"),
    "xgboost_fallback": (functools.partial(xgboost, linear=True), "xgboost"),
    "lightgbm": (lightgbm, "scorebeam"),
    "lightgbm_fallback": (functools.partial(lightgbm, linear_tree=True), "lightgbm"),
    "sklearn": (sklearn, "scorebeam"),
    "sklearn_fallback": (sklearn_with_own_link, "sklearn"),
    "catboost": (catboost, "scorebeam"),
    "catboost_deferred": (functools.partial(catboost, categories=["plan"]), "catboost, then"),
    "catboost_fallback": (
        functools.partial(catboost, grow_policy="Depthwise", categories=["plan"]),
        "catboost",
    ),
    "ydf": (ydf, "scorebeam"),
    "ydf_deferred": (functools.partial(ydf, learner="RandomForestLearner"), "ydf, then"),
    "ydf_fallback": (
        functools.partial(ydf, learner="RandomForestLearner", split_axis="SPARSE_OBLIQUE"),
        "ydf",
    ),
    "onnx": (onnx, "scorebeam"),
    "onnx_fallback": (functools.partial(onnx, linear=True), "ONNX Runtime"),
    "own": (own, "Python"),
}
EXPORTS = [
    "tf115_dnn_forwarded",
    "tf115_linear_raw_forwarded",
    "tf221_keras3",
    "tf28_boosted_multiclass",
    "tf114_gtflow",
]


@functools.cache
def case_of(kind):
    if kind in EXPORTS:
        rows, scores = (
            pq.read_table(FIXTURES / kind / f"{n}.parquet") for n in ["input", "expected"]
        )
        output = next(
            f.name for f in scores.schema if "float" in str(f.type) or "double" in str(f.type)
        )
        expected = np.array(scores[output].to_pylist())
        return Case(FIXTURES / kind / "model", rows, "tensorflow", output, expected)
    rng = np.random.default_rng(0)
    age, visits, plan = rng.normal(40, 9, 300), rng.poisson(3, 300), rng.choice(["a", "b"], 300)
    rows, path = pa.table({"age": age, "visits": visits, "plan": plan}), Path(_FOLDER.name, kind)
    train, engine = TRAINED[kind]
    labels = np.digitize(age / 9 + visits + 2 * (plan == "a"), [7, 9])
    expected = train(rows.to_pandas().astype({"plan": "category"}), labels, path)
    output = "probabilities" if kind.startswith("onnx") else "prediction"
    return Case(path, rows, engine, output, np.asarray(expected))


def assert_library_scores(case, column):
    scores = np.reshape(column.to_pylist(), case.expected.shape)
    np.testing.assert_allclose(scores, case.expected, rtol=1e-5, atol=1e-5)
