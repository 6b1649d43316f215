"""MODEL INPUT OUTPUT: Polars reads and writes, and XGBoost predicts, both on every core.

With `-` for the model it only reads and writes, which is the floor for any scorer.
"""

import sys
from pathlib import Path

import polars as pl


def main(model: str, source: Path, output: Path) -> None:
    read = {".csv": pl.read_csv, ".jsonl": pl.read_ndjson, ".avro": pl.read_avro}
    rows = read.get(source.suffix, pl.read_parquet)(source)
    features = rows.drop("id")
    if model == "-":
        scores = features[:, 0].to_numpy()
    else:
        import xgboost

        booster = xgboost.Booster(model_file=model)
        if pl.String in features.dtypes:
            matrix = features.to_arrow().to_pandas(strings_to_categorical=True)
        else:
            matrix = features.cast(pl.Float32).to_numpy(order="c")
        scores = booster.inplace_predict(matrix)
    result = rows.select("id", prediction=scores, predicted_class=(scores > 0.5).astype(int))
    result = result.rechunk()
    write = {".csv": result.write_csv, ".jsonl": result.write_ndjson, ".avro": result.write_avro}
    write.get(output.suffix, result.write_parquet)(output)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
