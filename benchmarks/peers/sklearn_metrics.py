"""MODEL INPUT OUTPUT: Polars reads, XGBoost predicts, and scikit-learn judges the scores."""

import sys
from pathlib import Path

import xgboost
from sklearn import metrics

from benchmarks.peers.polars_xgboost import as_matrix, read


def main(model: Path, source: Path, output: Path) -> None:
    rows = read(source)
    scores = xgboost.Booster(model_file=model).inplace_predict(as_matrix(rows.drop("id", "label")))
    judges = metrics.roc_auc_score, metrics.log_loss
    output.write_text(str([judge(rows["label"].to_numpy(), scores) for judge in judges]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
