"""MODEL TABLE OUTPUT: the Polars script, on a Delta table's folder or an Iceberg table's."""

import sys
from pathlib import Path

import polars as pl
import xgboost

from benchmarks.peers.polars_xgboost import as_matrix, write


def main(model: Path, table: Path, output: Path) -> None:
    if metadata := sorted(table.glob("metadata/*.metadata.json")):
        rows = pl.scan_iceberg(str(metadata[-1])).collect()
    else:
        rows = pl.read_delta(str(table))
    scores = xgboost.Booster(model_file=model).inplace_predict(as_matrix(rows.drop("id")))
    write(rows, output, scores)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
