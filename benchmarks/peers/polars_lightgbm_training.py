"""LABEL INPUT OUTPUT: Polars reads, and LightGBM grows 100 trees of depth 6 on every core."""

import sys
from pathlib import Path

import lightgbm

from benchmarks.peers.polars_xgboost import as_matrix, read


def main(label: str, source: Path, output: Path) -> None:
    rows = read(source)
    data = lightgbm.Dataset(as_matrix(rows.drop("id", label)), rows[label].to_numpy())
    settings = {"objective": "binary", "max_depth": 6, "num_leaves": 64, "verbose": -1}
    lightgbm.train(settings, data, 100).save_model(output)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
