"""`scorebeam rejoin` on Parquet, with the predictions in a random order."""

from collections.abc import Callable, Iterator

from benchmarks import data
from benchmarks.measure import Comparison, Usage
from benchmarks.programs import peer, scorebeam, steady_rate

M = 1_000_000


def rejoin(rows: int) -> Usage:
    inputs, predictions = data.join_sides(rows)
    return scorebeam("rejoin", "--input", inputs, "--predictions", predictions)


def against_beam(case: str) -> Comparison:
    theirs = steady_rate(lambda rows: peer("co_group_by_key", *data.join_sides(rows)), 300_000)
    return Comparison(case, steady_rate(rejoin, 5 * M), {"CoGroupByKey": theirs}, "rows/CPU s", 10)


def against_duckdb(case: str) -> Comparison:
    ours, theirs = rejoin(50 * M), peer("duckdb_join", *data.join_sides(50 * M))
    note = f"peak memory {ours.peak_bytes / 1e9:.2f} GB against {theirs.peak_bytes / 1e9:.2f} GB"
    return Comparison(
        case, 50 * M / ours.wall, {"DuckDB": 50 * M / theirs.wall}, target=0.5, note=note
    )


def linear_time(case: str) -> Comparison:
    peers = {"at 5M rows": steady_rate(rejoin, 5 * M)}
    return Comparison(case, steady_rate(rejoin, 50 * M), peers, "rows/CPU s", 0.8)


CASES = {
    "CPU per row, 5M rows": against_beam,
    "Wall time, 50M rows": against_duckdb,
    "CPU per row at 50M rows": linear_time,
}


def run(wanted: Callable[[str], bool]) -> Iterator[Comparison]:
    return (measure(case) for case, measure in CASES.items() if wanted(case))
