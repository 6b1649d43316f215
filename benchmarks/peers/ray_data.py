"""MODEL INPUT OUTPUT: Ray Data maps XGBoost over Parquet, in tasks on every core.

Ray listens on every interface, so `programs.peer` gives it a network of nothing but loopback.
"""

import functools
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray


@functools.cache
def booster(model):
    import xgboost

    return xgboost.Booster({"nthread": 1}, model_file=model)


def predict(batch, model):
    from benchmarks.peers.ray_data import booster  # The worker's own copy keeps its cache.

    matrix = np.stack([column.to_numpy() for column in batch.drop_columns("id").columns], axis=1)
    return pa.table({"id": batch["id"], "prediction": booster(model).inplace_predict(matrix)})


def main(model, source, output):
    # Ray asks the clouds' metadata servers where it runs, unless this file is in its home.
    home = Path(output).with_name("ray-home")
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ["HOME"] = str(home)
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    rows = ray.data.read_parquet(source)
    scored = rows.map_batches(predict, batch_size=65_536, batch_format="pyarrow", fn_args=[model])
    scored.write_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
