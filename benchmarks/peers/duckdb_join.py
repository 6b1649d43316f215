"""INPUT PREDICTIONS OUTPUT: DuckDB's join, in memory and on every core."""

import sys

import duckdb


def main(inputs, predictions, output):
    duckdb.execute("set preserve_insertion_order = false")
    joined = duckdb.read_parquet(inputs).join(duckdb.read_parquet(predictions), "id", how="left")
    joined.write_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
