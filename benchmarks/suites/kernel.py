"""`model.predict` on one core, in CPU time, against each peer on the input that suits it best.

For the figures of a processor without AVX-512, run with NUMBA_CPU_NAME=haswell and
NUMBA_CPU_FEATURES= (empty). That restricts scorebeam alone.
"""

import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import daal4py
import joblib
import lightgbm
import numpy as np
import pyarrow as pa
import xgboost

from benchmarks.kernel_models import (
    FLIGHT_CATEGORIES,
    Rows,
    flights,
    lightgbm_model,
    numbers,
    random_forest,
    xgboost_model,
)
from benchmarks.measure import Comparison, best_seconds
from scorebeam.models.loading import load_model

Peers = dict[str, Callable[[np.ndarray], np.ndarray]]


class Case(NamedTuple):
    train: Callable[[Rows], Path]
    target: float
    make_rows: Rows = numbers(50)
    rows: int = 50_000


def _xgboost(rounds: int, depth: int, classes: int = 2) -> Callable[[Rows], Path]:
    return functools.partial(xgboost_model, rounds=rounds, depth=depth, classes=classes)


def _lightgbm(rounds: int, leaves: int, categorical: int = 0) -> Callable[[Rows], Path]:
    return functools.partial(lightgbm_model, rounds=rounds, leaves=leaves, categorical=categorical)


_FOREST = functools.partial(random_forest, trees=100)
CASES = {
    "XGBoost, 500 trees of depth 6": Case(_xgboost(500, 6), 7),
    "LightGBM, 500 trees of 31 leaves": Case(_lightgbm(500, 31), 7),
    "LightGBM, 200 trees of 255 leaves": Case(_lightgbm(200, 255), 7),
    "XGBoost, 300 trees of depth 8": Case(_xgboost(300, 8), 4),
    "XGBoost, 100 trees of depth 12": Case(_xgboost(100, 12), 2),
    "XGBoost, 10 classes, 500 trees": Case(_xgboost(50, 6, classes=10), 2),
    "LightGBM, categorical, 100 trees": Case(
        _lightgbm(100, 31, len(FLIGHT_CATEGORIES)), 2, flights
    ),
    "Random forest, 100 full trees": Case(_FOREST, 1, numbers(50, missing=0)),
    "XGBoost, depth 6, 5 features": Case(_xgboost(500, 6), 2, numbers(5)),
    "XGBoost, depth 6, 1,000 features": Case(_xgboost(500, 6), 2, numbers(1000), 20_000),
    "XGBoost, depth 6, float64": Case(_xgboost(500, 6), 2, numbers(50, np.float64)),
    "LightGBM, 31 leaves, float64": Case(_lightgbm(500, 31), 2, numbers(50, np.float64)),
    "XGBoost, depth 6, batch of 100 rows": Case(_xgboost(500, 6), 1, rows=100),
    "LightGBM, 31 leaves, batch of 100 rows": Case(_lightgbm(500, 31), 1, rows=100),
    "Random forest, batch of 100 rows": Case(_FOREST, 1, numbers(50, missing=0), rows=100),
}


def run(wanted: Callable[[str], bool]) -> Iterator[Comparison]:
    daal4py.daalinit(1)
    for name, case in CASES.items():
        if wanted(name):
            yield compare(name, case)


def compare(name: str, case: Case) -> Comparison:
    path, matrix = case.train(case.make_rows), case.make_rows(case.rows, 1)
    model = load_model(path, threads=1, outputs=["prediction"], trust_pickle=True)
    table = pa.table(list(matrix.T.copy()), [feature.name for feature in model.features])
    peers = _PEERS[path.suffix](path)

    expected = next(iter(peers.values()))(matrix[:1000])
    scores = model.predict(table)["prediction"][:1000].to_pylist()
    np.testing.assert_allclose(scores, expected, atol=1e-5)

    def rate(predict: Callable[[object], object], data: object) -> float:
        repeats = 3 if case.rows > 1000 else 50
        return case.rows / best_seconds(lambda: predict(data), repeats, time.process_time)

    rates = {peer: rate(predict, matrix) for peer, predict in peers.items()}
    restricted = os.environ.get("NUMBA_CPU_NAME")
    target = min(case.target, 2) if restricted else case.target
    note = f"compiled for {restricted}" if restricted else ""
    return Comparison(name, rate(model.predict, table), rates, target=target, note=note)


def _onedal(model: object) -> Callable[[np.ndarray], np.ndarray]:
    converted = daal4py.mb.convert_model(model)
    return converted.predict_proba if converted.is_classifier_ else converted.predict


def _xgboost_peers(path: Path) -> Peers:
    booster = xgboost.Booster({"nthread": 1}, model_file=path)
    return {"XGBoost": booster.inplace_predict, "oneDAL": _onedal(booster.copy())}


def _lightgbm_peers(path: Path) -> Peers:
    booster = lightgbm.Booster(model_file=path)
    peers: Peers = {"LightGBM": functools.partial(booster.predict, num_threads=1)}
    if "\ncat_threshold=" not in path.read_text():  # oneDAL has no categorical splits.
        peers["oneDAL"] = _onedal(booster)
    return peers


def _forest_peers(path: Path) -> Peers:
    onedal = joblib.load(path.with_suffix(".onedal")).set_params(n_jobs=1)
    return {"scikit-learn": joblib.load(path).predict, "oneDAL": onedal.predict}


_PEERS = {".json": _xgboost_peers, ".txt": _lightgbm_peers, ".joblib": _forest_peers}
