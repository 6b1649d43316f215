"""A partitioned hash join through files, as plain functions: keys, the spill, and the join."""
