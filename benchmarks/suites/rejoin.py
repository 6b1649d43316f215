"""`scorebeam rejoin` on Parquet, with the predictions in a random order."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import data
from benchmarks.measure import Comparison, Usage
from benchmarks.programs import by_wall_time, peer, scorebeam, steady_rate

M = 1_000_000


def rejoin(rows: int, text_keys: bool = False) -> Usage:
    inputs, predictions = data.join_sides(rows, text_keys)
    return scorebeam("rejoin", "--input", inputs, "--predictions", predictions)


def against_beam(case: str) -> Comparison:
    theirs = steady_rate(lambda rows: peer("co_group_by_key", *data.join_sides(rows)), 300_000)
    return Comparison(case, steady_rate(rejoin, 5 * M), {"CoGroupByKey": theirs}, "rows/CPU s", 10)


def against_duckdb(case: str, rows: int, text_keys: bool = False) -> Comparison:
    ours, theirs = rejoin(rows, text_keys), peer("duckdb_join", *data.join_sides(rows, text_keys))
    note = f"; {ours.peak_bytes / 1e9:.2f} GB against {theirs.peak_bytes / 1e9:.2f} GB"
    return by_wall_time(case, rows, ours, {"DuckDB": theirs}, 0.5, note)


def linear_time(case: str) -> Comparison:
    peers = {"at 5M rows": steady_rate(rejoin, 5 * M)}
    return Comparison(case, steady_rate(rejoin, 50 * M), peers, "rows/CPU s", 0.8)


CASES = {
    "CPU per row, 5M rows": against_beam,
    "Wall time, 50M rows": partial(against_duckdb, rows=50 * M),
    "Wall time, 20M rows with text keys": partial(against_duckdb, rows=20 * M, text_keys=True),
    "Wall time, 5M rows": partial(against_duckdb, rows=5 * M),
    "CPU per row at 50M rows": linear_time,
}


def run(wanted: Callable[[str], bool]) -> Iterator[Comparison]:
    return (measure(case) for case, measure in CASES.items() if wanted(case))
