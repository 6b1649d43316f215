from unittest.mock import ANY

import pyarrow as pa

import scorebeam
from scorebeam.transforms.joining import spill
from tests.cloud.support import scores_at
from tests.support import make_rows, trees, write_parquet


def test_a_spill_is_read_once_for_each_bucket_however_large_the_input(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "MAX_BUCKETS_IN_STORE", 3)
    sides = {
        side: write_parquet(tmp_path / side, pa.table({"id": range(5000), side: range(5000)}))
        for side in ("input", "predictions")
    }
    manifest = scorebeam.rejoin(**sides, key="id", output=f"{s3.root}/out", split_bytes=10_000)
    assert (manifest["rows_written"], manifest["counts"]) == (5000, {})
    parts = [(method, path) for method, path, _ in s3.traffic.requests if path.endswith(".part")]
    reads = [path for method, path in parts if method in ("GET", "HEAD")]
    assert len(set(reads)) > 10
    assert max(map(reads.count, reads)) == 3


def test_rows_out_of_step_with_our_scores_are_joined_in_a_store(s3, tmp_path):
    rows, scores = make_rows(300), f"{s3.root}/scores"
    path = write_parquet(tmp_path / "rows.parquet", rows, row_group_size=100)
    common = {"input": path, "key": "id", "split_bytes": 5000}
    scorebeam.score(model=trees().path, output=scores, **common)
    options = {"where": "id <> 'c00150'", "allow_unmatched": True, "output": f"{s3.root}/out"}
    manifest = scorebeam.rejoin(predictions=scores, **common, **options)
    assert manifest["counts"] == {"unmatched_predictions": 1}
    assert scores_at(options["output"]) | {"c00150": ANY} == scores_at(scores)
