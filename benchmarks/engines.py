"""ENGINE MODEL ROWS.npy: times one engine on one core, and prints its seconds and first scores.

Each has a process of its own, since some need another environment or another instruction set.
What an engine compiles or converts is kept beside the model, and is not timed.
"""

import functools
import json
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import best_seconds

CHECKED_ROWS = 1000


def as_table(matrix, labelled=()):
    """With text in place of the codes in the columns `labelled`."""
    import pyarrow as pa

    columns = list(matrix.T.copy())
    for index in labelled:
        columns[index] = np.char.mod("label-%d", columns[index])
    return pa.table(columns, [f"f{index}" for index in range(len(columns))])


def with_scorebeam(path, matrix):
    import scorebeam

    names = [f"f{index}" for index in range(matrix.shape[1])]
    options = {"features": names} if path.suffix == ".onnx" else {"outputs": ["prediction"]}
    model = scorebeam.load_model(path, threads=1, trust_pickle=True, **options)
    labelled = [index for index, feature in enumerate(model.features) if feature.vocabulary]
    table = as_table(matrix, labelled).rename_columns([feature.name for feature in model.features])
    return lambda: model.predict(table).columns[-1]


def with_xgboost(path, matrix):
    return functools.partial(_booster(path).inplace_predict, matrix)


def with_lightgbm(path, matrix):
    return functools.partial(_booster(path).predict, matrix, num_threads=1)


def with_sklearn(path, matrix):
    return functools.partial(_booster(path).predict, matrix)


def with_catboost(path, matrix):
    import catboost

    model, columns = catboost.CatBoostClassifier().load_model(path), np.asfortranarray(matrix)
    if labelled := model.get_cat_feature_indices():  # A Pool has its labels hashed already.
        columns = catboost.Pool(as_table(matrix, labelled).to_pandas(), cat_features=labelled)
    return lambda: model.predict_proba(columns, thread_count=1)[:, 1]


def with_ydf(path, matrix):
    import ydf

    if path.is_dir():
        model = ydf.load_model(str(path))
        columns = {f"f{index}": column for index, column in enumerate(matrix.T.copy())}
    else:
        model, columns = ydf.from_sklearn(_booster(path)), {"features": matrix}
    return functools.partial(model.predict, columns, num_threads=1)


def with_onedal(path, matrix):
    import daal4py
    import joblib

    daal4py.daalinit(1)
    if path.suffix == ".joblib":
        forest = joblib.load(path.with_suffix(".onedal")).set_params(n_jobs=1)
        return functools.partial(forest.predict, matrix)
    return functools.partial(daal4py.mb.convert_model(_booster(path)).predict_proba, matrix)


def with_onnx_runtime(path, matrix):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3  # Errors only.
    session = onnxruntime.InferenceSession(as_onnx(path, matrix.shape[1]), settings)
    return lambda: session.run(None, {"input": matrix.astype(np.float32, copy=False)})[-1]


def with_tl2cgen(path, matrix):
    import tl2cgen
    import treelite

    if not (library := path.with_suffix(".so")).exists():
        readers = {".json": treelite.frontend.from_xgboost, ".txt": treelite.frontend.from_lightgbm}
        settings = {"parallel_comp": 32, "quantize": 1}
        tl2cgen.export_lib(readers[path.suffix](_booster(path)), "gcc", library, settings)
    predictor = tl2cgen.Predictor(library, nthread=1)
    matrix = matrix.astype(predictor.threshold_type)
    return lambda: predictor.predict(tl2cgen.DMatrix(matrix))


def with_lleaves(path, matrix):
    import lleaves

    model = lleaves.Model(path)
    model.compile(cache=path.with_suffix(".elf"))
    return functools.partial(model.predict, matrix.astype(np.float64), n_jobs=1)


def as_onnx(path, features):
    if not (converted := path.with_suffix(".onnx")).exists():
        import onnxmltools
        from onnxmltools.convert.common.data_types import FloatTensorType

        convert = {
            ".json": onnxmltools.convert_xgboost,
            ".txt": functools.partial(onnxmltools.convert_lightgbm, zipmap=False),
        }[path.suffix]
        inputs = [("input", FloatTensorType([None, features]))]
        converted.write_bytes(convert(_booster(path), initial_types=inputs).SerializeToString())
    return converted


def _booster(path):
    if path.suffix == ".json":
        import xgboost

        return xgboost.Booster({"nthread": 1}, model_file=path)
    if path.suffix == ".txt":
        import lightgbm

        return lightgbm.Booster(model_file=path)
    import joblib

    return joblib.load(path)


ENGINES = {
    "scorebeam": with_scorebeam,
    "XGBoost": with_xgboost,
    "LightGBM": with_lightgbm,
    "scikit-learn": with_sklearn,
    "CatBoost": with_catboost,
    "YDF": with_ydf,
    "oneDAL": with_onedal,
    "ONNX Runtime": with_onnx_runtime,
    "TL2cgen": with_tl2cgen,
    "lleaves": with_lleaves,
}


def main(engine, path, rows):
    matrix = np.load(rows)
    predict = ENGINES[engine](Path(path), matrix)
    seconds = best_seconds(predict, 3 if len(matrix) > CHECKED_ROWS else 200, time.process_time)
    scores = predict()[:CHECKED_ROWS]
    print(json.dumps([seconds, scores.to_pylist() if engine == "scorebeam" else scores.tolist()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
