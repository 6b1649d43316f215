"""The tree job on Dask and in object stores, beside the same job on a disk with the default runner.

The cluster and the stores' emulators share this machine's cores. So the figures show what a runner
or a store's client adds to a job, and not what a real cluster or network would give.
"""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

from benchmarks import data
from benchmarks.measure import Comparison, Usage, run_command
from benchmarks.programs import by_wall_time, peer, score
from scorebeam import storage
from scorebeam.pipeline.runners.dask import local_cluster
from tests.cloud import servers

ROWS = 1_000_000
# No client may look for real credentials or a metadata server.
_OFFLINE = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "no_proxy": "*",
}


def job(*options: object) -> Usage:
    return score(data.tree_model(), data.parquet_rows(ROWS), *options)


def new_cluster(case: str) -> Comparison:
    ours = job("--runner", "DaskRunner", "--workers", 2)
    return by_wall_time(case, ROWS, ours, {"the default runner": job()}, _script())


def running_cluster(case: str) -> Comparison:
    """The fastest run finds the workers' modules and model already loaded."""
    with local_cluster(2) as cluster:
        ours = job("--runner", "DaskRunner", f"--dask_client_address={cluster.scheduler_address}")
    return by_wall_time(case, ROWS, ours, {"the default runner": job()}, _script())


def in_store(case: str, scheme: str) -> Comparison:
    root, traffic, runs = f"{scheme}://bucket", servers.Traffic(), []
    with _serving(scheme, traffic):
        storage.write_bytes(f"{root}/rows.parquet", data.parquet_rows(ROWS).read_bytes())
        for attempt in range(2):
            traffic.requests.clear()
            start = time.process_time()
            paths = "--input", f"{root}/rows.parquet", "--output", f"{root}/scores-{attempt}"
            command = "-m", "scorebeam", "score", "--model", data.tree_model(), "--key", "id"
            runs.append(run_command(sys.executable, *command, *paths))
            emulator = time.process_time() - start
    ours, on_disk = min(run.cpu for run in runs), job().cpu
    note = f"{len(traffic.requests)} requests; the emulator took {emulator:.1f} CPU s more"
    return Comparison(case, ours, {"on a disk": on_disk}, "s", note)


@contextlib.contextmanager
def _serving(scheme: str, traffic: servers.Traffic) -> Iterator[None]:
    for name in "werkzeug", "gcp_storage_emulator":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    is_s3 = scheme == "s3"
    with mock.patch.dict(os.environ, _OFFLINE):
        server = servers.moto_server(traffic) if is_s3 else servers.gcs_emulator(traffic, "bucket")
        with servers.running(server) as endpoint:
            os.environ["AWS_ENDPOINT_URL" if is_s3 else "STORAGE_EMULATOR_HOST"] = endpoint
            if is_s3:
                import boto3

                boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="bucket")
            yield


def _script() -> str:
    script = peer("polars_xgboost", data.tree_model(), data.parquet_rows(ROWS))
    return f"; Polars and XGBoost take {script.wall:.1f} s"


CASES = {
    "Dask, with starting two workers": new_cluster,
    "Dask, on two running workers": running_cluster,
    "In and out of S3, CPU time": partial(in_store, scheme="s3"),
    "In and out of GCS, CPU time": partial(in_store, scheme="gs"),
}


def run(wanted: Callable[[str], bool]) -> Iterator[Comparison]:
    return (measure(case) for case, measure in CASES.items() if wanted(case))
