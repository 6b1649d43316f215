"""MODEL INPUT OUTPUT: the Polars script, with the fastest of the other tree engines."""

import sys
from pathlib import Path

import daal4py
import xgboost

from benchmarks.peers.polars_xgboost import as_matrix, read, write


def main(model: Path, source: Path, output: Path) -> None:
    rows, converted = read(source), daal4py.mb.convert_model(xgboost.Booster(model_file=model))
    write(rows, output, converted.predict_proba(as_matrix(rows.drop("id")))[:, 1])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
